"""A report as one page, written once or after every round."""

import json
import secrets
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from urllib.parse import quote

from plotly.offline import get_plotlyjs

from flwr_nmi.log.following import find_runs
from flwr_nmi.log.locks import has_a_writer
from flwr_nmi.log.reader import Log, LogError, LogNotFoundError, find_log
from flwr_nmi.runtime.text import show_name
from flwr_nmi.views.clients import client_histories, find_client
from flwr_nmi.views.experiments import repeated_tags, run_names
from flwr_nmi.views.html.client_page import client_sections
from flwr_nmi.views.html.comparison import comparison
from flwr_nmi.views.html.sections import run_sections
from flwr_nmi.views.markup import data_script, tag, wrap

_POLL_SECONDS = 0.5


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
        return f"Report for {show_name(history.name)} · Run {name}", client_sections(log, history)
    tags = (f"{key} {value}".removeprefix("strategy ") for key, value in log.tags.items())
    sections = run_sections(name, log, histories, "h2")
    return " · ".join([f"Run {name}", *tags]), [wrap("div", sections, "run")]


def _read_template(name: str) -> str:
    template = files(__package__) / name
    if not template.is_file():
        raise FileNotFoundError(
            f"this copy of flwr_nmi lacks {name}, as one from an app bundle does; "
            "make the report where flwr-nmi is installed"
        )
    return template.read_text(encoding="utf-8")


def write_report(
    logs: Sequence[Log],
    output: Path,
    by: Sequence[str] = (),
    client: str | None = None,
    is_watched: bool = False,
) -> None:
    """A watched report gets a small script beside it, by which an open page learns of a new one."""
    if output.suffix == ".jsonl" or any(output.exists() and output.samefile(g.path) for g in logs):
        raise LogError(f"the report would take the place of a log, {output}; use -o FILE.html")
    script, stamp = output.with_name(f"{output.name}.js"), secrets.token_hex(8)
    page = render_report(logs, by, client, (quote(script.name), stamp) if is_watched else None)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        if is_watched:
            _replace(output, page)
            _replace(script, f"reportIs({json.dumps(stamp)});")
        else:
            output.write_text(page, encoding="utf-8")
    except OSError as error:
        raise LogError(f"cannot write {output} ({error.strerror}); choose another -o") from error


def _replace(file: Path, text: str) -> None:
    """In one step, so that a page which reloads never gets half of it. It waits for readers."""
    unfinished = file.with_name(f".{file.name}.part")
    unfinished.write_text(text, encoding="utf-8")
    while True:
        try:
            unfinished.replace(file)
        except PermissionError:
            if sys.platform != "win32":  # which replaces no file that a reader holds open
                raise
            time.sleep(_POLL_SECONDS)
        else:
            return


def changes(paths: Sequence[str], every_run: bool) -> Iterator[list[Path]]:
    """The logs at `paths`, each time that any has changed. It waits for those that do not exist."""
    seen = None
    while True:
        try:
            newest = (find_log(Path(path).expanduser()) for path in paths)
            logs = find_runs(paths) if every_run else list(newest)
            marks = [
                (log.stat().st_size, log.stat().st_mtime_ns, has_a_writer(log), log) for log in logs
            ]
        except (LogNotFoundError, FileNotFoundError):
            marks = None
        if marks and marks != seen and all(size for size, *_ in marks):
            seen = marks
            yield logs
        time.sleep(_POLL_SECONDS)
