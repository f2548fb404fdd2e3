"""One run, or a comparison of several, as one page."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.resources import files
from string import Template

from plotly.offline import get_plotlyjs

from flwr_nmi.log.reader import Log
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.views.clients import client_histories
from flwr_nmi.views.comparison import differences, run_names
from flwr_nmi.views.html.charts import Series, lines_chart, series_chart
from flwr_nmi.views.html.sections import chart, note, run_sections
from flwr_nmi.views.markup import table, tag, wrap
from flwr_nmi.views.phrases import Measure, quality_measure
from flwr_nmi.views.verdict import about_the_run, give_verdict

_NOT_A_RANKING = (
    "Lower drift is not better: clients that barely learn, as under a huge proximal term, drift "
    "least. Judge the runs by their accuracy."
)


def render_report(logs: Sequence[Log]) -> str:
    """One HTML document that needs nothing else, not even a network."""
    if len(logs) == 1:
        body = wrap("div", run_sections(logs[0], client_histories(logs[0].rounds), "h2"), "run")
    else:
        body = "\n".join(_comparison(logs))
    page, style, script = map(_read_template, ("page.html", "page.css", "page.js"))
    return Template(page).substitute(body=body, style=style, script=script, plotly=get_plotlyjs())


def _read_template(name: str) -> str:
    template = files(__package__) / name
    if not template.is_file():
        raise FileNotFoundError(
            f"this copy of flwr_nmi lacks {name}, as one from an app bundle does; "
            "make the report where flwr-nmi is installed"
        )
    return template.read_text(encoding="utf-8")


def _comparison(logs: Sequence[Log]) -> Iterator[str]:
    runs = dict(zip(run_names(logs), logs, strict=True))
    histories = {name: client_histories(log.rounds) for name, log in runs.items()}
    yield tag("h2", f"Comparison of {len(runs)} runs")
    rows = []
    for name, log in runs.items():
        texts = {a.topic: a.text for a in about_the_run(log.rounds)} if log.rounds else {}
        model = "; sites: ".join(texts[topic] for topic in ("Model", "Sites") if topic in texts)
        health = give_verdict(log, histories[name]).headline
        rows.append((name, model or "-", texts.get("Data skew", "-"), health))
    yield table(("run", "model", "data skew", "health"), rows, "stacked")
    yield from (tag("p", f"Warning: {line}", "warning") for line in differences(logs))
    measures = [measure for log in logs if (measure := quality_measure(log.rounds))]
    for term in dict.fromkeys(measure.term for measure in measures):
        measure = Measure(term, is_of_part=any(measure.is_of_part for measure in measures))
        figure = series_chart(_lines(runs, measure.of), ".3g" if term == "loss" else ".0%")
        yield from (tag("h3", measure.title.capitalize()), note(term), chart(figure))
    if lines := _lines(runs, lambda report: report.skew):
        yield from (tag("h3", "Data skew"), note("skew"), chart(series_chart(lines, ".2f", True)))
    if lines := _lines(runs, lambda report: report.nmi):
        yield from (tag("h3", "Drift"), tag("p", _NOT_A_RANKING), note("NMI", "drift band"))
        yield chart(lines_chart(lines, logs[0].thresholds))
    yield tag("h2", "Each run")
    for name, log in runs.items():
        yield wrap(
            "details", [tag("summary", name), *run_sections(log, histories[name], "h3")], "run"
        )


def _lines(
    runs: Mapping[str, Log], value: Callable[[RoundReport], float | None]
) -> dict[str, Series]:
    lines = {
        name: ([report.round for report in log.rounds], [value(report) for report in log.rounds])
        for name, log in runs.items()
    }
    return {name: line for name, line in lines.items() if any(y is not None for y in line[1])}
