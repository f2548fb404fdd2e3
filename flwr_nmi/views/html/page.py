"""A report as one page."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, FunctionLoader
from jinja2.utils import htmlsafe_json_dumps
from plotly.offline import get_plotlyjs

from flwr_nmi.log.contents import Log
from flwr_nmi.log.format import LogError
from flwr_nmi.records.reports import WITHHELD
from flwr_nmi.runtime.text import plural, sentence, show_name
from flwr_nmi.views.clients import client_histories, find_client
from flwr_nmi.views.experiments import run_names
from flwr_nmi.views.glossary import TERMS, explain
from flwr_nmi.views.grouping import find_repeats, group_runs
from flwr_nmi.views.html.client_page import client_page
from flwr_nmi.views.html.comparison import comparison_page
from flwr_nmi.views.html.heatmap import BAND_COLOURS, NMI_COLOURS
from flwr_nmi.views.html.run_page import run_page
from flwr_nmi.views.phrases import evidence_text
from flwr_nmi.views.templating import new_environment

_LONGEST_TERM = max(map(len, TERMS))
# They run as one script, in this order.
_SCRIPTS = (
    "elements",
    "charts",
    "search",
    "client_table",
    "signals",
    "story",
    "updating",
    "watching",
    "start",
)


@dataclass(frozen=True)
class Content:
    """A page's title, and the `main` HTML that changes from round to round."""

    title: str
    main: str


def render_content(
    logs: Sequence[Log], by: Sequence[str] = (), client: str | None = None
) -> Content:
    """Render the report on one run, on one of its clients, or on several runs.

    Raise `LogError` for a tag or a client that the logs do not have.
    """
    experiment = group_runs(logs, by) if by else find_repeats(logs)
    if len(logs) > 1:
        title = f"Comparison of {len(logs):,} runs"
        return _content(title, "comparison.html", comparison_page(logs, experiment))
    (log,) = logs
    (name,) = run_names(logs)
    if client is not None:
        history = find_client(client_histories(log.rounds), client)
        title = f"Report for {show_name(history.name)} · Run {name}"
        return _content(title, "client.html", client_page(log, history))
    tags = (f"{key} {value}".removeprefix("strategy ") for key, value in log.tags.items())
    return _content(" · ".join([f"Run {name}", *tags]), "one_run.html", run_page(name, log))


def _content(title: str, template: str, page: object) -> Content:
    body = _render(template, page=page)
    text = _prose_in(body)  # the glossary follows it, so that no term goes unexplained
    terms = [term for term in TERMS if re.search(_as_a_word(term), text)]
    return Content(title, _render("main.html", title=title, body=body, terms=terms))


def _prose_in(body: str) -> str:
    """Return each distinct piece of text once, without the settings and the charts' data."""
    body = re.sub(r'<dl class="settings">.*?</dl>', "", body, flags=re.DOTALL)
    pieces = set(re.split('["<>]', body))
    return "\n".join(piece for piece in pieces if " " in piece or len(piece) <= _LONGEST_TERM)


def _as_a_word(term: str) -> str:
    first = re.escape(term[0].upper() + term[0])
    rest = re.escape(json.dumps(term[1:])[1:-1]) + "|" + re.escape(term[1:])
    return rf"(?<![\w-])[{first}](?:{rest})(?![\w-])"


def render_page(content: Content, watch: dict[str, str] | None = None) -> str:
    """Return one HTML document that needs nothing else, not even a network.

    `watch` tells the page's script where to ask for updates.
    """
    return _render(
        "page.html",
        content=content,
        watch=watch,
        style=_read_template("page.css"),
        plotly=get_plotlyjs(),
        scripts=[_read_template(f"scripts/{name}.js") for name in _SCRIPTS],
    )


def write_report(
    logs: Sequence[Log], output: Path, by: Sequence[str] = (), client: str | None = None
) -> None:
    refuse_to_replace_a_log(output, logs)
    page = render_page(render_content(logs, by, client))
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8")
    except OSError as error:
        raise cannot_write(output, error) from error


def refuse_to_replace_a_log(output: Path, logs: Sequence[Log]) -> None:
    if output.suffix == ".jsonl" or any(output.exists() and output.samefile(g.path) for g in logs):
        raise LogError(f"the report would take the place of a log, {output}; use -o FILE.html")


def cannot_write(output: Path, error: OSError) -> LogError:
    return LogError(f"cannot write {output} ({error.strerror}); choose another -o")


def _render(template: str, **names: Any) -> str:
    return _environment().get_template(template).render(names)


@cache
def _environment() -> Environment:
    environment = new_environment(loader=FunctionLoader(_read_template))
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {
        "explain": explain,
        "evidence_text": evidence_text,
        "figure_json": lambda figure: htmlsafe_json_dumps(figure, type(figure).to_json),
        "plural": plural,
        "sentence": sentence,
        "show_name": show_name,
    }
    environment.globals |= {
        "BAND_COLOURS": BAND_COLOURS,
        "NMI_COLOURS": NMI_COLOURS,
        "WITHHELD": WITHHELD,
    }
    return environment


def _read_template(name: str) -> str:
    template = files(__package__) / "templates" / name
    if not template.is_file():
        raise FileNotFoundError(
            f"this copy of flwr_nmi lacks {name}, as one from an app bundle does; "
            "make the report where flwr-nmi is installed"
        )
    return template.read_text(encoding="utf-8")
