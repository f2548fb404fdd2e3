"""The `flwr-nmi` command."""

import argparse
import gc
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from rich.console import Console, RenderableType

from flwr_nmi.log.contents import Log
from flwr_nmi.log.folders import find_log, logs_in
from flwr_nmi.log.following import find_runs, follow
from flwr_nmi.log.format import LogError, LogNotFoundError
from flwr_nmi.log.reader import load_log
from flwr_nmi.runtime.text import metric_key, printable
from flwr_nmi.runtime.version import __version__
from flwr_nmi.views import experiments, summaries
from flwr_nmi.views.answers import lines_about_the_data
from flwr_nmi.views.check import check_run
from flwr_nmi.views.conclusions import conclusions
from flwr_nmi.views.export import log_rows, write_csv
from flwr_nmi.views.grouping import group_runs
from flwr_nmi.views.terminal import draw, render, render_news

_EXIT_CODES = {"good": 0, "bad": 3, "unknown": 4}
_NO_PLOTLY = 'the HTML report needs the extra "report"; run: pip install plotly'


class CommandError(Exception):
    """An error that the user can fix, in one sentence."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    arguments = _parser().parse_args(argv)
    gc.set_threshold(100_000)  # a large log makes many objects and no garbage, so collect seldom
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may be in any script
        is_data = arguments.run is _export or getattr(arguments, "format", "text") != "text"
        encoding = "utf-8" if is_data else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    code = 0
    try:
        code = arguments.run(arguments) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # the program that reads our output, such as `head`, has exited
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 0 if vars(arguments).get("follow") or vars(arguments).get("watch") else 130
    except (CommandError, LogError, OSError) as error:
        _say("error", str(error))
        return 1
    return code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("flwr-nmi", description="See drift in a Flower federation.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    log_help = "a log file, or a folder whose newest log is taken"
    by_help = 'group every log in the folders by this tag, or by "strategy"; it may be repeated'

    demo = commands.add_parser("demo", help="run small federations on handwritten digits")
    demo.set_defaults(run=_demo)

    show = commands.add_parser("show", help="show a run in the terminal")
    show.add_argument("log", metavar="LOG", help=log_help)
    show.add_argument("--client", metavar="NAME", help="only this client")
    when = show.add_mutually_exclusive_group()
    when.add_argument("--round", type=int, metavar="N", help="only this round, with every client")
    when.add_argument("--follow", action="store_true", help="add each new round, until Ctrl-C")
    show.add_argument("--all", action="store_true", help="list every round, client and alert")
    show.add_argument("--explain", action="store_true", help="say what each term means")
    show.set_defaults(run=_show)

    exits = "exit 0 if healthy, 3 if it needs attention, 4 if unknown"
    check = commands.add_parser("check", help=f"print the verdict; {exits}")
    check.add_argument("log", metavar="LOG", help=log_help)
    check.add_argument("--json", action="store_true", help="print one JSON object")
    age_help = "exit with 3 if the run is unfinished, and has logged no round for this long"
    check.add_argument("--max-age", type=_seconds, metavar="SECONDS", help=age_help)
    check.set_defaults(run=_check)

    report = commands.add_parser("report", help="write a self-contained HTML report")
    report.add_argument(
        "logs", metavar="LOG", nargs="+", help="a log, or a folder of logs; several are compared"
    )
    output_help = "default: nmi-report.html or, with --client, nmi-client-NAME.html"
    report.add_argument("-o", "--output", metavar="FILE", type=Path, help=output_help)
    report.add_argument("--by", metavar="TAG", action="append", help=by_help)
    report.add_argument("--client", metavar="NAME", help="its own page, with no other's data")
    report.add_argument("--watch", action="store_true", help="rewrite it each round, until Ctrl-C")
    report.set_defaults(run=_report)

    compare = commands.add_parser("compare", help="give mean and standard deviation by tag")
    compare.add_argument("logs", metavar="PATH", nargs="+", help="a log, or a folder of logs")
    compare.add_argument("--by", metavar="TAG", action="append", required=True, help=by_help)
    compare.add_argument("--format", choices=("text", "csv", "markdown"), default="text")
    compare.set_defaults(run=_compare)

    export = commands.add_parser("export", help="print CSV, one row a client and round")
    export.add_argument("logs", metavar="LOG", nargs="+", help=log_help)
    export.set_defaults(run=_export)
    return parser


def _demo(_: argparse.Namespace) -> None:
    print("Loading torch and Flower...", flush=True)
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
    from flwr_nmi.demo.tour import run_tour

    folder = Path("runs", "demo")
    log_path = run_tour(folder)
    print(f"\nLogs:    {folder.resolve()}\nInspect: flwr-nmi show {folder / log_path.parent.name}")
    if find_spec("plotly"):
        _write_report([load_log(log_path)], folder / "report.html")
    else:
        print(f"Report:  none, as {_NO_PLOTLY}")


def _show(arguments: argparse.Namespace) -> None:
    console = Console(highlight=False)
    client = arguments.client
    path = Path(arguments.log)
    if arguments.follow:
        parts = _follow(path.expanduser(), client, arguments.all, arguments.explain)
    else:
        parts = render(_load(path), client, arguments.round, arguments.all, arguments.explain)
    for part in parts:
        console.print(part)


def _follow(
    path: Path, client: str | None, everything: bool, explains: bool
) -> Iterator[RenderableType]:
    """Yield a live log as it stands, and then each new round."""
    try:
        find_log(path)
    except LogNotFoundError:
        _say("note", f"there is no log at {path} yet; waiting for one")
    before = None
    for news in follow(path):
        if isinstance(news, Log):
            has_joined = any(client in report.clients for report in news.rounds)
            shown = client if has_joined else None
            yield from render(_warn_if_torn(news), shown, None, everything, explains)
            before = next(reversed(news.rounds), None)
        else:
            yield from render_news(news, before, client)
            before = news


def _check(arguments: argparse.Namespace) -> int:
    log = _load(arguments.log)
    verdict, facts = check_run(log, arguments.max_age)
    lines = [verdict.headline, *verdict.details, *lines_about_the_data(log.rounds)]
    if arguments.json:
        lines = [json.dumps(facts)]
    with suppress(BrokenPipeError):  # a closed pipe must not change the exit code
        print(*lines, sep="\n")
    return _EXIT_CODES[verdict.tone]


def _seconds(text: str) -> float:
    if not (seconds := float(text)) >= 0:
        raise argparse.ArgumentTypeError(f"must be a number of seconds from 0 up; got {text}")
    return seconds


def _report(arguments: argparse.Namespace) -> None:
    paths = arguments.logs
    by = arguments.by or ()
    client = arguments.client
    if client is not None and (by or len(paths) > 1):
        raise CommandError("--client makes a page of one run; pass one log, and no --by")
    logs = []
    if not arguments.watch:
        files = find_runs(paths) if client is None else paths
        logs = [_load(file) for file in files]
    if not find_spec("plotly"):
        raise CommandError(_NO_PLOTLY)
    output = arguments.output or _default_output(client)
    if arguments.watch:
        _watch(paths, output, by, client)
    for sentence in experiments.differences(logs):
        _say("warning", sentence)
    _write_report(logs, output, by, client)


def _default_output(client: str | None) -> Path:
    """Name the report's file.

    A client's page is passed on, so it has a name that no report with other clients' data takes.
    """
    return Path("nmi-report.html" if client is None else f"nmi-client-{metric_key(client)}.html")


def _watch(paths: Sequence[str], output: Path, by: Sequence[str], client: str | None) -> None:
    """Keep the report up to date until Ctrl-C."""
    from flwr_nmi.views.html.watching import WatchedReport, changes

    def find() -> list[Path]:
        return find_runs(paths) if client is None else [find_log(Path(paths[0]).expanduser())]

    for path in paths:
        if not Path(path).expanduser().exists():
            _say("note", f"{Path(path).expanduser().resolve()} does not exist yet; waiting for it")
    print(f"Keeping {output.resolve()} up to date, once there is a round to show.", flush=True)
    with closing(WatchedReport(output, by, client)) as report:
        for files in changes(find):
            report.show_life()
            if files is None:
                continue
            with suppress(LogNotFoundError):  # it was moved just now, and the next change will tell
                logs = [load_log(file) for file in files]
                rounds = [each for log in logs for each in log.rounds]
                if client is None or any(client in each.clients for each in rounds):
                    report.write(logs)
                elif rounds:
                    _say("note", f'"{client}" has not taken part up to round {rounds[-1].round}')


def _compare(arguments: argparse.Namespace) -> None:
    logs = [_load(path) for path in find_runs(arguments.logs)]
    experiment = group_runs(logs, arguments.by)
    for sentence in (*experiments.differences(logs), *summaries.caveats(logs)):
        _say("warning", sentence)
    if arguments.format == "csv":
        write_csv(summaries.number_table(experiment), sys.stdout)
        return
    table = replace(summaries.text_table(experiment), notes=conclusions(experiment))
    if arguments.format == "markdown":
        print(summaries.markdown(table))
        return
    for half in summaries.in_two(table, len(experiment.factors)):
        for part in draw(half):
            Console(highlight=False).print(part)


def _export(arguments: argparse.Namespace) -> None:
    write_csv(log_rows([_load(path) for path in arguments.logs], shows_names=True), sys.stdout)


def _write_report(
    logs: Sequence[Log], output: Path, by: Sequence[str] = (), client: str | None = None
) -> None:
    from flwr_nmi.views.html.page import write_report

    write_report(logs, output, by, client)
    print(f"Report:  {output.resolve()}")


def _load(path: str | Path) -> Log:
    """Read a log, and tell the user of anything odd about the choice of file or its end."""
    log = load_log(path)
    if Path(path).is_dir():
        newest = max(logs_in(Path(path), "**/nmi-*.jsonl"), key=_modified, default=log.path)
        if _modified(newest) > _modified(log.path):
            _say("note", f"{newest} is newer, but holds no round yet")
    return _warn_if_torn(log)


def _modified(file: Path) -> int:
    return file.stat().st_mtime_ns


def _warn_if_torn(log: Log) -> Log:
    if log.warning:
        _say("warning", log.warning)
    return log


def _say(level: str, sentence: str) -> None:
    print(f"flwr-nmi: {level}: {printable(sentence, 1_000)}", file=sys.stderr)
