"""Score the band and the skew against the truth, in every round from the third."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from statistics import fmean, median

import numpy as np

from benchmarks.tables import share_of, table
from benchmarks.validation.bands import splits
from benchmarks.validation.bands.design import FIRST_REPORTED_SEED, Design, draw
from benchmarks.validation.bands.live import CALIBRATED, MOD, SERVER, Outcome, run_live
from benchmarks.validation.bands.sources import NEVER_TUNED_ON, load_source
from benchmarks.validation.bands.truth import Truth
from benchmarks.validation.runner import Study, kept_in, run_all
from flwr_nmi import Band, RoundReport, band

_RUNS = 450
_MOD_RUNS = 70
_CALIBRATED_RUNS = 24
_CALIBRATED_ROUNDS = 5
_FIRST_ROUND = 3
_USUAL_ROUNDS = 10
_DEADLINE = 8
_COSTLY = 0.05
_BAND_COLUMNS = ["runs", "exact", "within one", "two or more off", "no band"]
_BAND_COLUMNS += ["iid for Dirichlet 0.3 or beyond", "random splits that read iid"]


def is_ordinary(design: Design) -> bool:
    """Enough clients and samples, real public data, and a rate at which a model learns."""
    is_large_enough = design.sampled >= 5 and design.samples >= 100
    return is_large_enough and design.training.pace > 0.1 and not design.stand_in


_SLICES: Mapping[str, Callable[[Design], bool]] = {
    "all": lambda d: True,
    "ordinary": is_ordinary,
    "ordinary, data never tuned on": lambda d: is_ordinary(d) and d.source in NEVER_TUNED_ON,
    "ordinary, 400 samples or more": lambda d: is_ordinary(d) and d.samples >= 400,
    "no public labels": lambda d: not (d.has_labels or d.stand_in),
    "stand-in data": lambda d: d.stand_in,
    "two to four clients": lambda d: d.clients <= 4,
    "5 of 50 or 10 of 100 a round": lambda d: d.clients >= 50,
    "40 samples a client": lambda d: d.samples < 100,
    "two or three classes": lambda d: load_source(d.source).n_classes <= 3,
    "BatchNorm": lambda d: "BatchNorm" in d.model,
    "a twelfth of the usual rate": lambda d: d.training.pace < 0.1,
    "twice the usual rate": lambda d: d.training.pace > 2,
    "FedProx": lambda d: d.training.proximal > 0,
    "scikit-learn's solvers": lambda d: d.training.optimizer in ("L-BFGS", "SGDClassifier"),
    splits.OWN_CLASSES: lambda d: d.split == splits.OWN_CLASSES,
}


@dataclass(frozen=True)
class Scored:
    """One round of one run."""

    seed: int
    report: RoundReport
    truth: Truth

    @property
    def error(self) -> int | None:
        return abs(self.report.band.level - self.truth.band.level) if self.report.band else None


def band_tables(study: Study) -> Iterator[str]:
    def run(mode: str, designs: Sequence[Design]) -> list[Outcome]:
        trial = kept_in(study.cache / "bands" / "reports" / mode, partial(run_live, mode))
        return run_all(f"bands, {mode}", trial, designs)

    first = 0 if study.tuning else FIRST_REPORTED_SEED
    outcomes = run(SERVER, [draw(seed) for seed in range(first, first + _RUNS)])
    classifiers = [each for each in outcomes if each.task == "classification"]
    by_labels = [each for each in classifiers if _is_a_label_split(each)]
    yield _label_table(by_labels)
    yield _round_table(by_labels)
    yield _difference_table(classifiers)
    yield from _course(classifiers)
    yield from _own_bands(by_labels)

    designs = [each.design for each in by_labels]
    brief = [replace(each, rounds=_USUAL_ROUNDS) for each in designs[:_MOD_RUNS]]
    yield _task_table(outcomes, run(MOD, brief))
    yield _encoder_table([each for each in outcomes if each.task == "embedding"])
    real = [each for each in designs if not each.stand_in][:_CALIBRATED_RUNS]
    calibrated = run(CALIBRATED, [replace(each, rounds=_CALIBRATED_ROUNDS) for each in real])
    yield from _calibration(by_labels, calibrated)


def _is_a_label_split(outcome: Outcome) -> bool:
    return outcome.design.difference is None and outcome.design.onset == 1


def _rounds(
    outcomes: Iterable[Outcome], first: int = _FIRST_ROUND, last: int | None = None
) -> list[Scored]:
    return [
        Scored(outcome.design.seed, report, truth)
        for outcome in outcomes
        for report, truth in list(zip(outcome.reports, outcome.truths, strict=True))[
            first - 1 : last
        ]
    ]


def _band_figures(rounds: Sequence[Scored]) -> list[object]:
    """No band counts as a miss."""
    skewed = [each.report.band for each in rounds if each.truth.band.level >= Band.HIGH.level]
    return [
        len({each.seed for each in rounds}),
        share_of(each.error == 0 for each in rounds),
        share_of((each.error in (0, 1) for each in rounds), 1),
        share_of(((each.error or 0) > 1 for each in rounds), 1),
        share_of((each.error is None for each in rounds), 1),
        f"{skewed.count(Band.IID):,} of {len(skewed):,}",
        share_of(each.report.band is Band.IID for each in rounds if each.truth.band is Band.IID),
    ]


def _interval_figures(rounds: Sequence[Scored]) -> list[object]:
    known = [
        (*each.report.skew_interval, each.truth.skew)
        for each in rounds
        if each.report.skew_interval
    ]
    return [
        share_of(low <= truth <= high for low, high, truth in known),
        f"{median(high - low for low, high, _ in known):.2f}" if known else "-",
    ]


def _label_table(outcomes: Sequence[Outcome]) -> str:
    rows = []
    for name, belongs in _SLICES.items():
        rounds = _rounds(each for each in outcomes if belongs(each.design))
        rows.append([name, *_band_figures(rounds), *_interval_figures(rounds)])
    old = [
        replace(each, report=replace(each.report, band=band(nmi)))
        for each in _rounds(outcomes)
        if (nmi := each.report.nmi) is not None
    ]
    rows.append(["all, by `band(report.nmi)`", *_band_figures(old), "", ""])
    columns = ["federations", *_BAND_COLUMNS, "interval holds the skew", "its median width"]
    return table("Label splits", columns, rows)


def _round_table(outcomes: Sequence[Outcome]) -> str:
    spans = {"1": (1, 1), "2": (2, 2), "3 to 10": (3, 10), "11 to 30": (11, 30)}
    spans["31 to 100"] = 31, 100
    rows = []
    for name, span in spans.items():
        rounds = _rounds(outcomes, *span)
        errors = [r.report.band.level - r.truth.band.level for r in rounds if r.report.band]
        rows.append([name, *_band_figures(rounds)[:5], f"{fmean(errors or [0]):+.2f}"])
    return table("Label splits, by round", ["rounds", *_BAND_COLUMNS[:5], "mean error"], rows)


def _difference_table(outcomes: Sequence[Outcome]) -> str:
    def row(name: str, runs: Sequence[Outcome]) -> list[object]:
        costly = [each for each in runs if each.cost >= _COSTLY]
        return [name, len(runs), _share_seen(runs), len(costly), _share_seen(costly)]

    runs = [
        each
        for each in outcomes
        if each.design.difference and each.design.split == splits.RANDOM and each.design.onset == 1
    ]
    rows = [row("all", runs), row("ordinary", [each for each in runs if is_ordinary(each.design)])]
    for name in splits.DIFFERENCES:
        rows.append(row(name, [each for each in runs if each.design.difference == name]))
    seen = f"above iid in round {_DEADLINE}"
    columns = ["difference", "runs", seen, "runs that it costs five points", f"of those, {seen}"]
    return table("Other inputs and labelling rules, with the labels split at random", columns, rows)


def _share_seen(runs: Sequence[Outcome]) -> str:
    return share_of(each.reports[_DEADLINE - 1].band not in (None, Band.IID) for each in runs)


def _course(outcomes: Sequence[Outcome]) -> Iterator[str]:
    steady = [each for each in outcomes if each.design.onset == 1]
    steps = [pair for each in steady for pair in pairwise(each.reports[_FIRST_ROUND - 1 :])]
    flaps = share_of((before.band is not after.band for before, after in steps), 1)
    told = share_of((any(r.band_change for r in each.reports) for each in steady), 1)
    yield (
        f"Where the data stays the same, the band differs from the last round's in {flaps} of "
        f"rounds, and a change is told in {told} of {len(steady)} runs.\n"
    )
    changed = [
        each
        for each in outcomes
        if each.design.onset > 1 and each.truths[-1].band.level >= Band.MODERATE.level
    ]
    counts = [sum(bool(report.band_change) for report in each.reports) for each in changed]
    fifth = [_rounds([each], each.design.onset + 4)[0] for each in changed]
    yield (
        f"In {len(changed)} runs a random split turns into Dirichlet 1 or beyond. In the fifth "
        f"round of that, {sum(each.error in (0, 1) for each in fifth)} are within one band. The "
        f"change is told once in {counts.count(1)}, and more often in "
        f"{sum(count > 1 for count in counts)}.\n"
    )


def _own_bands(outcomes: Sequence[Outcome]) -> Iterator[str]:
    band_errors = []
    mix_errors = []
    for outcome in outcomes:
        mean_mix = np.mean(list(outcome.mixes.values()), axis=0)
        for name, score in outcome.reports[_USUAL_ROUNDS - 1].clients.items():
            if score.band and score.label_mix:
                mix = outcome.mixes[name]
                truth = outcome.truths[-1].scale.band(np.abs(mix - mean_mix).sum() / 2)
                band_errors.append(abs(score.band.level - truth.level))
                mix_errors.append(np.abs(mix - score.label_mix).sum() / 2)
    yield (
        f"In round {_USUAL_ROUNDS}, a client's own band is exact in "
        f"{share_of(error == 0 for error in band_errors)} and within one in "
        f"{share_of(error <= 1 for error in band_errors)}. Its label mix is off by a total "
        f"variation of {median(mix_errors):.2f} (median).\n"
    )


def _task_table(outcomes: Sequence[Outcome], through_the_mod: Sequence[Outcome]) -> str:
    by_labels = [each for each in outcomes if _is_a_label_split(each)]
    groups = {
        task: [each for each in by_labels if each.task == task]
        for task in ("regression", "segmentation", "multilabel", "language")
    }
    groups[f"classification, {MOD}"] = list(through_the_mod)
    rows = [[name, *_band_figures(_rounds(runs))] for name, runs in groups.items()]
    return table("Where no classes are read", ["task", *_BAND_COLUMNS], rows)


def _encoder_table(outcomes: Sequence[Outcome]) -> str:
    rounds = _rounds(filter(_is_a_label_split, outcomes))
    rows = []
    for each in Band:
        values = [r.report.nmi for r in rounds if r.truth.band is each and r.report.nmi]
        if values:
            rows.append([each.split_name, f"{min(values):.2f} to {max(values):.2f}"])
    return table("Bare encoders", ["split", "NMI on features"], rows)


def _calibration(plain: Sequence[Outcome], calibrated: Sequence[Outcome]) -> Iterator[str]:
    seeds = {each.design.seed for each in calibrated}
    groups = {"without": [each for each in plain if each.design.seed in seeds], "with": calibrated}
    rows = []
    for name, runs in groups.items():
        rounds = _rounds(runs, last=_CALIBRATED_ROUNDS)
        rows.append([name, *_band_figures(rounds)[:5], *_interval_figures(rounds)])
    columns = ["calibration", *_BAND_COLUMNS[:5], "interval holds the skew", "its median width"]
    yield table(f"Calibration, in rounds {_FIRST_ROUND} to {_CALIBRATED_ROUNDS}", columns, rows)
    reports = [report for each in calibrated for report in each.reports]
    costs = [
        r.seconds / (r.seconds - r.calibration_seconds) for r in reports if r.calibration_seconds
    ]
    yield f"A calibration round takes {median(costs):.1f} times a plain one (median).\n"
