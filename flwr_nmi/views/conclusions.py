"""Say which setting of an experiment gives the better model, and how sure that is."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from flwr_nmi.log.contents import Log
from flwr_nmi.runtime.text import sentence, show_name
from flwr_nmi.views.grouping import SEED, Experiment, Key
from flwr_nmi.views.phrases import Measure, quality_measure

_CONFIDENCE = 0.95

# Each run's figure, under what pairs it with a run of another setting.
Results = Mapping[tuple[object, ...], float]


@dataclass(frozen=True)
class Gap:
    """A difference of means. `margin` is half its interval, which single runs do not give."""

    size: float
    margin: float | None
    pairs: int = 0


def conclusions(experiment: Experiment) -> list[str]:
    """Return a sentence for each tag that was asked for, within each value of the other factors."""
    measures = (quality_measure(log.rounds) for log in experiment.logs)
    measure = next(filter(None, measures), None)
    if measure is None:
        return []
    return [text for tag in experiment.by for text in _of_a_tag(experiment, tag, measure)]


def _of_a_tag(experiment: Experiment, tag: str, measure: Measure) -> Iterator[str]:
    place = experiment.factors.index(tag)
    others = [name for name in experiment.factors if name != tag]
    strata: dict[Key, dict[str, Results]] = {}
    for key, logs in experiment.groups.items():
        rest = key[:place] + key[place + 1 :]
        if results := _results(logs, measure, rest):
            strata.setdefault(rest, {})[key[place]] = results
    compared = {rest: values for rest, values in strata.items() if len(values) > 1}
    for rest, values in compared.items():
        where = " and ".join(map("{} {}".format, map(show_name, others), rest))
        text = _leader(tag, values, measure)
        yield sentence(f"with {where}, {text}") if where else f"{text}."
    names = {frozenset(values) for values in compared.values()}
    if len(compared) > 1 and len(names) == 1:
        pooled: dict[str, Results] = {}
        for values in compared.values():
            for value, results in values.items():
                pooled[value] = {**pooled.get(value, {}), **results}
        if len({frozenset(results) for results in pooled.values()}) == 1:  # every run has its pair
            yield sentence(f"over all of these, {_leader(tag, pooled, measure)}")
    if len(strata) > 1 and not compared:
        yield f"No two runs differ in {show_name(tag)} alone, so its effect cannot be told."


def _results(logs: Sequence[Log], measure: Measure, rest: Key) -> Results:
    """Return each run's figure under its seed or, if seeds repeat, under a key of its own."""
    figures = [(log, measure.of(log.rounds[-1])) for log in logs if log.rounds]
    seeds = [log.tags.get(SEED) for log, _ in figures]
    are_distinct = len(set(seeds)) == len(seeds)
    return {
        (rest, seed if are_distinct else log.path): value
        for seed, (log, value) in zip(seeds, figures, strict=True)
        if value is not None
    }


def _leader(tag: str, values: Mapping[str, Results], measure: Measure) -> str:
    """Say which of a tag's values gives the best model, and by how much."""
    sign = -1 if measure.should_fall else 1
    first, second, *_ = sorted(values, key=lambda name: -sign * fmean(values[name].values()))
    gap = _gap(values[first], values[second])
    if sign * gap.size < 0:  # the runs that have a pair say otherwise than all the runs
        first, second = second, first
    size = abs(gap.size)
    style = ".3g" if measure.should_fall else ".3f"
    if float(format(size, style)) == 0:
        return f"{show_name(tag)} {first} and {second} tie in {measure.term}"
    text = f"{show_name(tag)} {first} leads {second} in {measure.term} by {size:{style}}"
    if gap.margin is None:
        return f"{text}; it takes several runs of each to tell that from chance"
    low = size - gap.margin
    high = size + gap.margin
    interval = f"{_CONFIDENCE:.0%} interval {low:z{style}} to {high:{style}}"
    if gap.pairs:
        interval += f", from {gap.pairs} pairs of runs"
    text += f" ({interval})"
    return text if gap.margin < size else f"{text}, which may be chance"


def _gap(first: Results, second: Results) -> Gap:
    """Pair the runs where several can be, and otherwise take Welch's interval."""
    differences = [first[key] - second[key] for key in first if key in second]
    if (pairs := len(differences)) > 1:
        margin = _margin(variance(differences) / pairs, pairs - 1)
        return Gap(fmean(differences), margin, pairs)
    size = fmean(first.values()) - fmean(second.values())
    if min(len(first), len(second)) < 2:
        return Gap(size, None)
    parts = [(variance(each.values()) / len(each), len(each) - 1) for each in (first, second)]
    total = sum(part for part, _ in parts)
    freedom = total**2 / sum(part**2 / count for part, count in parts) if total else 1
    return Gap(size, _margin(total, freedom))


def _margin(variance_of_the_mean: float, degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit  # here, so that reading a log does not load NumPy

    quantile = float(stdtrit(degrees_of_freedom, (1 + _CONFIDENCE) / 2))
    return quantile * math.sqrt(variance_of_the_mean)
