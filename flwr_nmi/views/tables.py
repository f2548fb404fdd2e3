"""Every table, described once. The terminal, the notebook and the HTML report only draw them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from flwr_nmi.records.figures import by_metric, direction, training_figures
from flwr_nmi.records.reports import ENOUGH_SAMPLES, ClientScore, RoundReport
from flwr_nmi.records.statuses import Status
from flwr_nmi.runtime.text import plural, printable, show_class, show_name, show_nmi
from flwr_nmi.views.client_figures import latest_figures, show_figure
from flwr_nmi.views.clients import STORY_SIGNALS, ClientHistory
from flwr_nmi.views.events import Event
from flwr_nmi.views.phrases import band_cell, quality_measure

_FIRST_ROUNDS = 1
_LAST_ROUNDS = 4
_BAR = 20  # characters for an NMI of 1
_NMI_COLUMNS = ("prediction NMI", "feature NMI")
_SCORE_COLUMNS = ("band", *_NMI_COLUMNS, "AMI", "CKA", "update", "examples")


@dataclass(frozen=True)
class Table:
    """A table whose cells are text. `notes` follow it, and `terms` are its glossary words."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    terms: Sequence[str] = ()


def figure(value: float | None, style: str = ".2f") -> str:
    return "-" if value is None else format(value, style)


def rounds_table(rounds: Sequence[RoundReport], everything: bool = False) -> Table:
    """Return a row a round: all with `everything`, or else the first and the last few."""
    measure = quality_measure(rounds)
    optional: dict[str, Callable[[RoundReport], str | None]] = {
        "label skew": lambda r: None if r.skew is None else figure(r.skew),
        _NMI_COLUMNS[0]: lambda r: None if r.prediction_nmi is None else show_nmi(r.prediction_nmi),
        _NMI_COLUMNS[1]: lambda r: show_nmi(r.nmi),
    }
    notes = []
    terms = ["heterogeneity"]
    if measure:
        heading = measure.term.split()[0]
        if measure.is_of_part:
            heading += "*"
            notes.append("* Not the clients' model: they keep a part of it to themselves.")
        optional[heading] = measure.show
        terms.append(measure.term)
    columns = {name: cell for name, cell in optional.items() if any(map(cell, rounds))}

    def row(report: RoundReport) -> list[str]:
        return [
            str(report.round),
            _band_or_status(band_cell(report), report.status),
            *(cell(report) or "-" for cell in columns.values()),
            f"{report.counts.get(Status.OK, 0)}/{sum(report.counts.values())}",
            plural(len(report.alerts), "alert") if report.alerts else "",
        ]

    names = ("round", "band", *columns, "scored", "")
    title = "Rounds"
    rows = [row(report) for report in rounds]
    if not everything and len(rows) > _FIRST_ROUNDS + _LAST_ROUNDS + 1:
        title = f"Rounds (of {len(rows):,}; --all lists them)"
        rows[_FIRST_ROUNDS:-_LAST_ROUNDS] = [["...", *[""] * (len(names) - 1)]]
    if "label skew" in columns:
        terms.append("label skew")
    return Table(title, names, rows, notes, [*terms, "NMI"])


def _band_or_status(band: str | None, status: Status) -> str:
    return band or ("-" if status is Status.OK else status)


def clients_table(histories: Sequence[ClientHistory], most: int | None) -> Table:
    """Return a row for each of the first few clients, as of its latest round."""
    shown = histories[:most]
    has_skew = any(history.skew for history in histories)
    rows = [
        [
            show_name(history.name),
            str(history.turns[-1][0]),
            history.band_text,
            *([history.skew_text] if has_skew else []),
            show_nmi(history.last.prediction_nmi),
            show_nmi(history.last.nmi),
            history.state,
        ]
        for history in shown
    ]
    title = (
        f"Clients that differ most, at their latest round ({len(shown):,} of {len(histories):,})"
    )
    notes = _reasons((show_name(h.name), h.last) for h in shown)
    columns = ("client", "round", "band", *(["skew"] if has_skew else []), *_NMI_COLUMNS, "")
    return Table(title, columns, rows, notes)


def scores_table(title: str, key: str, scores: Sequence[tuple[str, ClientScore]]) -> Table:
    """Return a row for each client of one round, or for each round of one client."""
    rows = [
        [
            label,
            _band_or_status(score.band, score.status),
            show_nmi(score.prediction_nmi),
            show_nmi(score.nmi),
            *map(figure, (score.ami, score.cka)),
            figure(score.update_norm, ".3g"),
            figure(score.num_examples, ","),
        ]
        for label, score in scores
    ]
    notes = _reasons((f"{key} {label}", score) for label, score in scores)
    return Table(title, (key, *_SCORE_COLUMNS), rows, notes, ("NMI", "AMI", "CKA", "update norm"))


def _reasons(scores: Iterable[tuple[str, ClientScore]]) -> list[str]:
    """Return each distinct reason once, with the first who had it."""
    labels: dict[str, list[str]] = {}
    for label, score in scores:
        if score.reason:
            labels.setdefault(f"{score.status}: {printable(score.reason)}", []).append(label)
    lines = []
    for reason, (first, *rest) in labels.items():
        who = f"{first} and {len(rest):,} more" if rest else first
        lines.append(f"{who}: {reason}")
    return lines


def peers_table(report: RoundReport, name: str) -> Table:
    """Return a client's signals in one round, beside those of its median peer."""
    peers = [score for other, score in report.clients.items() if other != name]
    rows = []
    for signal in STORY_SIGNALS:
        others = [value for peer in peers if (value := getattr(peer, signal.name)) is not None]
        if (own := getattr(report.clients[name], signal.name)) is not None:
            usual = figure(median(others) if others else None, ".3g")
            rows.append([signal.title, figure(own, ".3g"), usual, signal.meaning])
    title = f"In round {report.round}, beside its median peer"
    return Table(title, ("", "its own", "peers", ""), rows)


def classes_table(report: RoundReport, class_names: Sequence[str]) -> Table:
    """Return every class, the weakest first, with its public samples where those are known."""
    counts = report.class_samples or [None] * len(report.recall or ())
    rows = []
    for label, recall in sorted(enumerate(report.recall or ()), key=lambda item: item[1] or 0):
        count = counts[label] if label < len(counts) else None
        doubt = "too few to trust" if count is not None and count < ENOUGH_SAMPLES else ""
        name = show_class(label, class_names)
        rows.append([name, figure(recall, ".0%"), figure(count, ","), doubt])
    title = f"Recall by class, in round {report.round}"
    return Table(title, ("class", "recall", "public samples", ""), rows, terms=["recall"])


def latest_with_layers(rounds: Sequence[RoundReport]) -> RoundReport | None:
    return next((report for report in reversed(rounds) if report.layers), None)


def layers_table(rounds: Sequence[RoundReport]) -> Table | None:
    """Return the NMI at each layer, if several are watched."""
    if (report := latest_with_layers(rounds)) is None:
        return None
    rows = []
    for layer, mean in (report.layers or {}).items():
        found = (((score.layers or {}).get(layer), name) for name, score in report.clients.items())
        lowest, name = min((each for each in found if each[0] is not None), default=(None, "-"))
        bar = "unchanged, or collapsed" if mean is None else "#" * round(_BAR * mean)
        rows.append([show_name(layer), show_nmi(mean), bar, show_nmi(lowest), show_name(name)])
    title = f"NMI by layer, in round {report.round}"
    return Table(title, ("layer", "NMI", "", "min", "client"), rows)


def figures_table(rounds: Sequence[RoundReport], columns: int, most: int | None) -> Table | None:
    """Return the clients' own figures, from the client that fares worst by the first."""
    if (report := latest_figures(rounds)) is None:
        return None
    sent = report.evaluations or training_figures(report)
    others = (name for figures in sent.values() for name in figures if name != "num-examples")
    if not (names := list(dict.fromkeys([*by_metric(sent), *others]))[:columns]):
        return None

    def worst_first(client: str) -> tuple[bool, float, str]:
        value = sent[client].get(names[0])
        return value is None, direction(names[0]) * (value or 0.0), client

    rows = [
        [show_name(client), *(show_figure(sent[client].get(name)) for name in names)]
        for client in sorted(sent, key=worst_first)[:most]
    ]
    when = "evaluating the global model" if report.evaluations else "local training"
    title = f"Each client's own figures, from {when} in round {report.round}"
    if len(rows) < len(sent):
        title += f" (the worst {len(rows):,} of {len(sent):,})"
    return Table(title, ["client", *map(show_name, names)], rows)


def events_table(events: Sequence[Event], most: int | None) -> Table:
    """Return the last few events, or all of them if `most` is `None`."""
    shown = events[-most:] if most else events
    title = "Alerts and other events"
    if len(shown) < len(events):
        title += f" (the last {len(shown)} of {len(events):,})"
    rows = [[str(event.round), event.term, event.text] for event in shown]
    terms = [event.alert.kind for event in shown if event.alert]
    return Table(title, ("round", "kind", ""), rows, terms=terms)
