"""The few large figures at the top of a page, each with a small chart of the whole run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import attrgetter

from flwr_nmi.records.bands import Band
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.records.statuses import Status
from flwr_nmi.runtime.text import plural, printable, sentence, show_nmi
from flwr_nmi.views import phrases
from flwr_nmi.views.answers import about_the_model, course_of_the_model

_WIDTH = 100
_HEIGHT = 24
_MOST_POINTS = 200

Figure = Callable[[RoundReport], float | None]


@dataclass(frozen=True)
class Tile:
    """One large figure.

    `trend` sets the `value` against the run's past. `points` are those of its small chart.
    """

    title: str
    value: str
    trend: str
    text: str
    points: Sequence[tuple[float, float]] = ()


def tiles_of(rounds: Sequence[RoundReport]) -> list[Tile]:
    return [_band(rounds), model_tile(rounds), _skew(rounds), *_nmi(rounds)]


def _band(rounds: Sequence[RoundReport]) -> Tile:
    last = rounds[-1]
    points = _points(rounds, lambda r: r.band.level if r.band else None, 0, Band.EXTREME.level)
    reason = sentence(printable(last.band_reason or phrases.NOT_RECORDED, 1_000))
    if last.band is None:
        return Tile("Heterogeneity", "unknown", f"in round {last.round}", reason, points)
    *_, first = takewhile(lambda report: report.band is last.band, reversed(rounds))
    trend = "the old kind of band" if last.band_is_of_features else f"since round {first.round}"
    return Tile("Heterogeneity", last.band, trend, reason, points)


def model_tile(rounds: Sequence[RoundReport]) -> Tile:
    course = course_of_the_model(rounds)
    if course is None:
        return Tile("The model", "unknown", "", sentence(about_the_model(rounds).text))
    measure = course.measure
    values = [value for report in rounds if (value := measure.of(report)) is not None]
    top = max(values) if measure.should_fall else 1
    return Tile(
        f"The model's {measure.title}",
        measure.show(course.now) or "",
        course.trend,
        sentence("; ".join([f"on the public data, in round {course.now.round}", *course.remarks])),
        _points(rounds, measure.of, 0, top),
    )


def _skew(rounds: Sequence[RoundReport]) -> Tile:
    last = rounds[-1]
    points = _points(rounds, attrgetter("skew"), 0, 1)
    if last.skew is None or last.skew_band is None:
        return Tile("Label skew", "unknown", "", sentence(phrases.skew_text(last)), points)
    trend = "or more" if last.skew_is_lower_bound else ""
    if interval := phrases.interval_text(last):
        trend = f"likely from {interval}"
    text = "; ".join(filter(None, [f"like a {last.skew_band.split_name} split", last.skew_reason]))
    return Tile("Label skew", f"{last.skew:.2f}", trend, sentence(text), points)


def _nmi(rounds: Sequence[RoundReport]) -> list[Tile]:
    scored = [report for report in rounds if report.nmi is not None]
    if not scored:
        return []
    first = scored[0]
    last = scored[-1]
    has_predictions = last.prediction_nmi is not None
    figure = attrgetter("prediction_nmi" if has_predictions else "nmi")
    text = f"over {plural(last.counts.get(Status.OK, 0), 'client')} in round {last.round}"
    if has_predictions:
        text += f"; on features it is {show_nmi(last.nmi)}"
    if last.watches_outputs:
        text += f"; {phrases.WATCHES_OUTPUTS}"
    trend = "" if first is last else f"from {show_nmi(figure(first))} in round {first.round}"
    title = f"NMI on {'predictions' if has_predictions else 'features'}"
    return [
        Tile(title, show_nmi(figure(last)), trend, sentence(text), _points(rounds, figure, 0, 1))
    ]


def _points(
    rounds: Sequence[RoundReport], figure: Figure, low: float, high: float
) -> list[tuple[float, float]]:
    """Return a small chart's points. It spans the figure's whole range, so noise looks small."""
    known = [(r.round, value) for r in rounds if (value := figure(r)) is not None]
    if len(known) < 2:
        return []
    step = len(known) // _MOST_POINTS + 1
    known = known[(len(known) - 1) % step :: step]  # so that the last round is among them
    first = rounds[0].round
    length = max(rounds[-1].round - first, 1)
    heights = (min(max((value - low) / ((high - low) or 1), 0), 1) for _, value in known)
    return [
        (round(_WIDTH * (number - first) / length, 1), round(_HEIGHT * (1 - height), 1))
        for (number, _), height in zip(known, heights, strict=True)
    ]
