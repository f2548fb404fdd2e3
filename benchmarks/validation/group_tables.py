"""Score the groups that are found against the true ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from sklearn.metrics import adjusted_rand_score

from benchmarks.tables import share, table
from benchmarks.validation.federation import Federation, Setup
from benchmarks.validation.runner import Study, kept_in, run_all
from benchmarks.validation.studies import Job
from flwr_nmi import DriftMonitor

_ROUNDS = 10


@dataclass(frozen=True)
class Outcome:
    """`claims` says for each round whether there were groups. `agreement` is for the last."""

    setup: Setup
    claims: list[bool]
    agreement: float


def group_tables(study: Study) -> Iterator[str]:
    def outcomes(part: str) -> list[Outcome]:
        return run_all(part, kept_in(study.cache / "reports" / "groups", _run), study.jobs(part))

    runs = outcomes("groups")
    splits = dict.fromkeys(run.setup.split for run in runs)
    rows = []
    for grouping in [*dict.fromkeys(run.setup.grouping for run in runs), "all"]:
        chosen = [run for run in runs if grouping in (run.setup.grouping, "all")]
        means = (fmean(r.agreement for r in chosen if r.setup.split == split) for split in splits)
        rows.append([grouping, len(chosen), *(f"{mean:.2f}" for mean in means)])
    columns = ["groups", "runs", *(f"{split} inside" for split in splits)]
    yield table(f"Groups: adjusted Rand index in round {_ROUNDS}", columns, rows)

    rows = []
    for part in ("skew", "other data", "barely", "label sets"):
        runs = outcomes(part)
        last = fmean(r.claims[-1] for r in runs)
        ever = fmean(any(r.claims) for r in runs)
        rows.append([part, len(runs), share(last), share(ever)])
    columns = ["federations", "runs", "in the last round", "in any round"]
    yield table(f"Groups claimed where there are none, in up to {_ROUNDS} rounds", columns, rows)


def _run(job: Job) -> Outcome:
    """Run without labels. With them, a group of another labelling rule gets alerts instead."""
    federation = Federation(job.setup)
    monitor = DriftMonitor(federation.model, federation.public, strict=True)
    federation.run(monitor, job.rounds)
    found = monitor.history[-1].group_numbers()
    truth = federation.groups
    agreement = adjusted_rand_score(list(truth.values()), [found.get(name, -1) for name in truth])
    return Outcome(job.setup, [bool(report.groups) for report in monitor.history], agreement)
