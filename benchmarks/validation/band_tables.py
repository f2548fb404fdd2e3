"""Score the calibrated band and the fixed table against the true split."""

from collections.abc import Iterator, Sequence
from itertools import product
from statistics import fmean, median

from benchmarks.tables import share, table
from benchmarks.validation.trials import ROUNDS, Trial
from flwr_nmi import Band
from flwr_nmi.findings.calibration.splits import SKEWS

_TRUTH = {alpha: level for level, alpha in SKEWS.items()}
_KINDS = {"calibrated": "calibrated_band", "fixed": "band"}


def band_tables(trials: Sequence[Trial]) -> Iterator[str]:
    by_data = {d: [t for t in trials if t.setup.dataset == d] for d in ("fashion", "digits")}
    rows = [
        [dataset, number, kind, *_accuracy(group, number, field)]
        for (dataset, group), number, (kind, field) in product(
            by_data.items(), (5, ROUNDS), _KINDS.items()
        )
    ]
    columns = ["exact", "within one", "cannot tell", "iid for Dirichlet 0.3 or 0.1"]
    yield table(f"Bands ({len(trials)} federations)", ["data", "round", "band", *columns], rows)

    fashion = by_data["fashion"]
    groups = {
        "MLP": [t for t in fashion if t.setup.model == "mlp"],
        "CNN": [t for t in fashion if t.setup.model == "cnn"],
        "from scratch": [t for t in fashion if not t.setup.pretrained],
        "trained start": [t for t in fashion if t.setup.pretrained],
        "full participation": [t for t in fashion if t.setup.sampled == t.setup.clients],
        "30% participation": [t for t in fashion if t.setup.sampled < t.setup.clients],
    }
    rows = [[name, *_accuracy(group, 5, "calibrated_band")] for name, group in groups.items()]
    yield table("Calibrated band, Fashion-MNIST, round 5", ["federations", *columns], rows)

    moments = ((False, 1), (False, 5), (False, ROUNDS), (True, 1), (True, ROUNDS))
    rows = [
        [
            dataset,
            next(t.setup.split for t in group if t.setup.alpha == alpha),
            level,
            *(_mean_nmi(group, alpha, *moment) for moment in moments),
        ]
        for (dataset, group), (alpha, level) in product(by_data.items(), _TRUTH.items())
    ]
    titles = [f"{'trained' if trained else 'scratch'}, round {n}" for trained, n in moments]
    yield table("Mean NMI", ["data", "split", "true level", *titles], rows)

    reports = [o.report for t in fashion for o in t.healthy]
    ratio = median(
        r.seconds / (r.seconds - r.calibration_seconds) for r in reports if r.calibration_seconds
    )
    yield f"A calibration round takes {ratio:.1f} times a plain one (median, Fashion-MNIST).\n"


def _accuracy(trials: Sequence[Trial], number: int, field: str) -> list[str]:
    pairs = [(getattr(t.healthy[number - 1].report, field), _TRUTH[t.setup.alpha]) for t in trials]
    errors = [abs(said.level - true.level) if said else len(Band) for said, true in pairs]
    skewed = [said for said, true in pairs if true.level >= Band.HIGH.level]
    return [
        share(fmean(error == 0 for error in errors)),
        share(fmean(error <= 1 for error in errors)),
        share(fmean(said is None for said, _ in pairs)),
        f"{skewed.count(Band.IID)} of {len(skewed)}",
    ]


def _mean_nmi(trials: Sequence[Trial], alpha: float | None, trained: bool, number: int) -> str:
    chosen = (t for t in trials if (t.setup.alpha, t.setup.pretrained) == (alpha, trained))
    values = (t.healthy[number - 1].report.nmi for t in chosen)
    return f"{fmean(value for value in values if value is not None):.2f}"
