"""Score the groups that are found against the true ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from sklearn.metrics import adjusted_rand_score

from benchmarks.tables import share, table
from benchmarks.validation.federation import Setup
from benchmarks.validation.replay import Run, without_labels
from benchmarks.validation.runner import Study
from benchmarks.validation.watcher import Watcher
from flwr_nmi.findings.groups import GroupMemory, find_groups

_ROUNDS = 10


@dataclass(frozen=True)
class Outcome:
    """`claims` says for each round whether there were groups. `agreement` is for the last."""

    setup: Setup
    claims: list[bool]
    agreement: float


def group_tables(study: Study) -> Iterator[str]:
    runs = study.map(_replay, "groups")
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
        runs = study.map(_replay, part)
        last = fmean(r.claims[-1] for r in runs)
        ever = fmean(any(r.claims) for r in runs)
        rows.append([part, len(runs), share(last), share(ever)])
    columns = ["federations", "runs", "in the last round", "in any round"]
    yield table(f"Groups claimed where there are none, in up to {_ROUNDS} rounds", columns, rows)


def _replay(run: Run) -> Outcome:
    """Without labels. With them, a group of another labelling rule gets alerts in its place."""
    memory = GroupMemory()
    detector = Watcher()
    claims = []
    for measured in without_labels(run.healthy[:_ROUNDS]):
        detector.review(measured.report, measured.profiles)
        groups = find_groups(memory, measured.report, measured.profiles, detector.tracker)
        memory = groups.memory
        claims.append(bool(groups.members))
    found = {name: number for number, group in enumerate(groups.members) for name in group}
    truth = run.trial.groups
    agreement = adjusted_rand_score(list(truth.values()), [found.get(name, -1) for name in truth])
    return Outcome(run.trial.setup, claims, agreement)
