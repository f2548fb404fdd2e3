"""One run, one site's part in it, or a comparison of several runs, as one page."""

import json
from collections.abc import Iterable, Sequence
from importlib.resources import files
from string import Template

from plotly.offline import get_plotlyjs

from flwr_nmi.log.reader import Log
from flwr_nmi.runtime.text import show_name
from flwr_nmi.views.clients import client_histories, find_client
from flwr_nmi.views.comparison import run_names
from flwr_nmi.views.experiments import repeated_tags
from flwr_nmi.views.html.comparison import comparison
from flwr_nmi.views.html.elements import data_script
from flwr_nmi.views.html.sections import lowest_nmi, run_sections
from flwr_nmi.views.html.site_page import site_sections
from flwr_nmi.views.markup import tag, wrap


def render_report(
    logs: Sequence[Log],
    by: Sequence[str] = (),
    client: str | None = None,
    stamp: tuple[str, str] | None = None,
) -> str:
    """One HTML document that needs nothing else, not even a network.

    With a `stamp`, which is the address of a script and what that holds, the page reloads itself
    once the script holds something else.
    """
    title, body = _body(logs, by, client)
    page, style, script = map(_read_template, ("page.html", "page.css", "page.js"))
    return Template(page).substitute(
        title=tag("title", title),
        heading=tag("h1", f"{title} · flwr_nmi"),
        body="\n".join(body),
        stamp=data_script(json.dumps(stamp)),
        own_scripts="'self' file:" if stamp else "",
        style=style,
        script=script,
        plotly=get_plotlyjs(),
    )


def _body(logs: Sequence[Log], by: Sequence[str], client: str | None) -> tuple[str, Iterable[str]]:
    if len(logs) > 1:
        return "Comparison of runs", comparison(logs, by or repeated_tags(logs))
    (log,), (name,) = logs, run_names(logs)
    histories = client_histories(log.rounds)
    if client is not None:
        history = find_client(histories, client)
        return f"Report for {show_name(history.name)}", site_sections(log, history)
    tags = (
        str(value) if key == "strategy" else f"{key} {value}" for key, value in log.tags.items()
    )
    sections = run_sections(name, log, histories, "h2", lowest_nmi(logs))
    return " · ".join([f"Run {name}", *tags]), [wrap("div", sections, "run")]


def _read_template(name: str) -> str:
    template = files(__package__) / name
    if not template.is_file():
        raise FileNotFoundError(
            f"this copy of flwr_nmi lacks {name}, as one from an app bundle does; "
            "make the report where flwr-nmi is installed"
        )
    return template.read_text(encoding="utf-8")
