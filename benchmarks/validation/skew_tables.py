"""Score the skew's band, the calibrated band and the fixed table against the true split."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np

from benchmarks.tables import share, table
from benchmarks.validation.federation import Federation, Setup
from benchmarks.validation.replay import Measured, Run, with_new_names
from benchmarks.validation.runner import Study, kept_in, run_all
from flwr_nmi import Band, Calibration, DriftMonitor, RoundReport
from flwr_nmi.findings.skew.finding import SkewMemory, find_skew
from flwr_nmi.records.reports import SKEWS

_TRUTH = {alpha: level for level, alpha in SKEWS.items()}
_COLUMNS = ["runs", "exact", "within one", "cannot tell", "iid for Dirichlet 0.3 or 0.1"]
_CALIBRATED_RUNS, _ROUND = 40, 5


@dataclass(frozen=True)
class Outcome:
    setup: Setup
    true_skew: float
    reports: list[RoundReport]
    strangers: RoundReport  # round 5, had no client come twice
    mix_errors: list[float]


def skew_tables(study: Study) -> Iterator[str]:
    main, others = study.map(_replay, "skew"), study.map(_replay, "other data")
    rows = [
        [f"{name}, round {number}", *_score(_said(runs, number), runs), _error(runs, number)]
        for name, runs in (_by(main, lambda s: s.dataset) | {"both": main}).items()
        for number in (_ROUND, 20)
    ]
    slices: list[Callable[[Setup], str]] = [
        lambda s: "trained start" if s.pretrained else "from scratch",
        lambda s: "Adam" if "Adam" in s.training else "SGD",
        lambda s: "3 epochs" if "3 epochs" in s.training else "1 epoch",
        lambda s: s.model.upper(),
        lambda s: f"{s.sampled / s.clients:.0%} participation",
    ]
    parts = [*(_by(main, key) for key in slices), _by(others, lambda s: s.dataset)]
    for name, runs in (item for part in parts for item in part.items()):
        rows.append([name, *_score(_said(runs, _ROUND), runs), _error(runs, _ROUND)])
    rows.append(["no client comes twice", *_score([r.strangers.skew_band for r in main], main), ""])
    yield table("Skew band", ["federations", *_COLUMNS, "mean error of skew"], rows)
    errors = [error for run in main for error in run.mix_errors]
    yield f"A client's label mix is off by a total variation of {median(errors):.2f} (median).\n"
    yield _barely_table(study.map(_replay, "barely"))
    yield from _comparison(study, main[:_CALIBRATED_RUNS])


def _replay(run: Run) -> Outcome:
    reports, mixes = _reports(run.healthy), run.true_mixes
    errors = [
        float(np.abs(mixes[name] - score.label_mix).sum()) / 2
        for name, score in reports[_ROUND - 1].clients.items()
        if score.label_mix
    ]
    strangers = _reports(with_new_names(run.healthy[:_ROUND]))[-1]
    return Outcome(run.trial.setup, run.true_skew, reports, strangers, errors)


def _reports(rounds: Sequence[Measured]) -> list[RoundReport]:
    memory, reports = SkewMemory(), []
    for measured in rounds:
        memory, report = find_skew(memory, measured.report, measured.profiles, label_mix=True)
        reports.append(report)
    return reports


def _barely_table(runs: Sequence[Outcome]) -> str:
    rows = []
    for name, group in _by(runs, lambda s: s.training).items():
        said = [(r, _TRUTH[run.setup.alpha]) for run in group for r in run.reports[_ROUND - 1 :: 5]]
        rows.append(
            [
                name,
                len(said),
                sum(r.skew_band is None for r, _ in said),
                sum(r.skew_is_lower_bound for r, _ in said),
                sum(r.skew_band is Band.IID and truth is not Band.IID for r, truth in said),
            ]
        )
    columns = ["training", "readings", "cannot tell", "at least", "false iid"]
    return table("Clients that barely train, rounds 5 and 10", columns, rows)


def _comparison(study: Study, runs: Sequence[Outcome]) -> Iterator[str]:
    trial = kept_in(study.cache / "calibrated", _calibrated)
    live = run_all("calibration", trial, [run.setup for run in runs])
    bands = {
        "skew_band": _said(runs, _ROUND),
        "skew_band, with calibration": [report.skew_band for report in live],
        "calibrated_band": [report.calibrated_band for report in live],
        "band, the drift band": [run.reports[_ROUND - 1].band for run in runs],
    }
    rows = [[name, *_score(said, runs)] for name, said in bands.items()]
    yield table("The bands side by side, round 5", ["band", *_COLUMNS], rows)
    costs = (r.seconds / (r.seconds - r.calibration_seconds) for r in live if r.calibration_seconds)
    yield f"A calibration round takes {median(costs):.1f} times a plain one (median).\n"


def _calibrated(setup: Setup) -> RoundReport:
    federation = Federation(setup)
    calibration = Calibration(federation.train_fn, federation.calibration_data)
    monitor = DriftMonitor(federation.model, federation.public, calibration=calibration)
    state, sizes = federation.initial, federation.sizes
    for number in range(1, _ROUND + 1):
        step = federation.play(number, state, {})
        monitor.observe(number, step.end, step.updates, previous_weights=state, num_examples=sizes)
        state = step.end
    return monitor.history[-1]


def _by(runs: Sequence[Outcome], key: Callable[[Setup], str]) -> dict[str, list[Outcome]]:
    names = sorted({key(run.setup) for run in runs})
    return {name: [run for run in runs if key(run.setup) == name] for name in names}


def _said(runs: Sequence[Outcome], number: int) -> list[Band | None]:
    return [run.reports[number - 1].skew_band for run in runs]


def _error(runs: Sequence[Outcome], number: int) -> str:
    pairs = ((run.reports[number - 1].skew, run.true_skew) for run in runs)
    return f"{fmean(abs(skew - truth) for skew, truth in pairs if skew is not None):.3f}"


def _score(said: Sequence[Band | None], runs: Sequence[Outcome]) -> list[str]:
    pairs = [(band, _TRUTH[run.setup.alpha]) for band, run in zip(said, runs, strict=True)]
    errors = [abs(band.level - truth.level) if band else len(Band) for band, truth in pairs]
    skewed = [band for band, truth in pairs if truth.level >= Band.HIGH.level]
    return [
        str(len(runs)),
        share(fmean(error == 0 for error in errors)),
        share(fmean(error <= 1 for error in errors)),
        share(fmean(band is None for band in said)),
        f"{skewed.count(Band.IID)} of {len(skewed)}",
    ]
