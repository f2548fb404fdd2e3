"""Count false alerts, caught faults, right causes and recoveries."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from benchmarks.tables import share, share_of, table
from benchmarks.validation.corpora import NEVER_TUNED_ON
from benchmarks.validation.federation import Setup
from benchmarks.validation.runner import Study
from benchmarks.validation.verdicts import FIRST_TURN, Case, Outcome, Variant, replay
from flwr_nmi import Cause, Health
from flwr_nmi.records.causes import BY_BEHAVIOUR

_WHOLE_RUN = ("repaired", "lasting", "from the start", "most clients")
_LEARNED = 0.5  # Cohen's kappa
_RUINED, _RUINED_ROUNDS = 0.25, 3  # of the skill before the fault

SLICES: dict[str, Callable[[Setup], bool]] = {
    "all": lambda _: True,
    "IID to Dirichlet 1": lambda s: s.alpha is None or s.alpha >= 1,
    "Dirichlet 0.3": lambda s: s.alpha == 0.3,
    "Dirichlet 0.1": lambda s: s.alpha == 0.1,
    "two classes": lambda s: s.dataset == "two-class",
    "more classes": lambda s: s.dataset != "two-class",
    "tables, not fitted on": lambda s: s.dataset in NEVER_TUNED_ON,
    "SGD": lambda s: "SGD" in s.training,
    "Adam": lambda s: "Adam" in s.training,
    "all take part": lambda s: s.sampled == s.clients,
    "30% take part": lambda s: s.sampled < s.clients,
}
_VARIANTS = {
    "default": Variant(),
    "no labels": Variant(has_labels=False),
    "sensitivity 0.8": Variant(0.8),
    "sensitivity 1.25": Variant(1.25),
    "nmi_mod's scalars": Variant(has_profiles=False),
    "rule for other tasks": Variant(signals=("nmi", "cka", "update_norm", "reversal")),
}


def alert_tables(study: Study) -> Iterator[str]:
    runs = outcomes(study, Variant())
    yield quiet_table(runs, study.map(partial(replay, variant=Variant()), "long"))
    yield caught_table(runs)
    yield cause_table(runs)
    yield whole_run_table(
        runs,
        study.map(
            partial(replay, variant=Variant(has_labels=False, branches=("most clients",))), "faults"
        ),
    )
    variants = _VARIANTS | {"update norm alone": _matched(study, _quiet(runs))}
    by_variant = {n: runs if v == Variant() else outcomes(study, v) for n, v in variants.items()}
    rows = [
        ["healthy runs with no alert", *(share(_quiet(found)) for found in by_variant.values())]
    ]
    rows += [
        [fault, *(_caught(found, fault) for found in by_variant.values())]
        for fault in _faults(runs)
    ]
    yield table("Other settings, and the baseline", ["", *variants], rows)


def outcomes(study: Study, variant: Variant) -> list[Outcome]:
    of_run = partial(replay, variant=variant)
    return [*study.map(of_run, "faults"), *study.map(of_run, "healthy")]


def quiet_table(runs: Sequence[Outcome], long: Sequence[Outcome]) -> str:
    groups = _sliced(runs) | {"300 rounds, 10 of 100 clients": list(long)}
    rows = []
    for name, group in groups.items():
        verdicts = [report.health for run in group for report in run.healthy]
        attention = share_of((health is Health.NEEDS_ATTENTION for health in verdicts), decimals=1)
        rows.append([name, len(group), share_of(run.is_quiet for run in group), attention])
    return table("Healthy runs", ["", "runs", "with no alert", "rounds that need attention"], rows)


def caught_table(runs: Sequence[Outcome]) -> str:
    groups = dict(list(_sliced(runs).items())[:7])
    rows = [
        [fault, *(_caught(group, fault) for group in groups.values())] for fault in _faults(runs)
    ]
    return table("Faults caught within two turns", ["fault", *groups], rows)


def cause_table(runs: Sequence[Outcome]) -> str:
    cases = (run.cases[fault] for run in runs if run.cases for fault in _faults(runs))
    caught = [(case.branch, case.alerts[-1]) for case in cases if case.alerts]
    rows = []
    for cause in (*BY_BEHAVIOUR, "all"):
        found = [(branch, alert) for branch, alert in caught if cause in (branch.cause, "all")]
        named = [alert.cause == branch.cause for branch, alert in found if alert.cause]
        rows.append([cause, len(found), share(len(named) / max(len(found), 1)), share_of(named)])
    pairs = [
        (set(alert.classes), branch.relabelled)
        for branch, alert in caught
        if branch.fault in ("swapped pair", "relabelled class") and alert.classes
    ]
    text = table("Causes", ["true cause", "caught", "cause named", "of those, right"], rows)
    return (
        f"{text}\nOf {len(pairs)} swaps and relabellings that were named as such, "
        f"{share_of(said <= true for said, true in pairs)} name only right pairs of classes, and "
        f"{share_of(said == true for said, true in pairs)} name them all.\n"
    )


def whole_run_table(runs: Sequence[Outcome], unlabelled: Sequence[Outcome]) -> str:
    def cases(name: str, among: Sequence[Outcome] = runs) -> list[Case]:
        return [run.cases[name] for run in among if run.cases]

    def is_open(case: Case) -> bool:
        return case.branch.culprits[0] in case.reports[-1].ongoing

    def ruined(among: Sequence[Outcome]) -> list[bool]:
        found = (case for case in cases("most clients", among) if _is_ruined(case))
        return [case.reports[-1].health is Health.NEEDS_ATTENTION for case in found]

    lasting = [case for case in cases("lasting") if case.alerts]
    findings = {
        "a repaired client is cleared in five turns": [
            not is_open(case) for case in cases("repaired") if case.alerts
        ],
        "a harmless change is normal after ten turns": [
            not is_open(case) for case in lasting if Cause(case.branch.cause).is_benign
        ],
        "a harmful one is still open after ten": [
            is_open(case) for case in lasting if Cause(case.branch.cause).is_harmful
        ],
        "a fault from round 1 is caught by round 10": [
            bool(case.alerts) for case in cases("from the start")
        ],
        "a ruined model needs attention, with labels": ruined(runs),
        "the same without labels": ruined(unlabelled),
        "without labels, a healthy round reads as damaged": [
            bool(report.damage) for run in unlabelled for report in run.healthy
        ],
    }
    rows = [[name, len(found), share_of(found, 1)] for name, found in findings.items()]
    return table("Over a whole run", ["", "cases", "share"], rows)


def _matched(study: Study, quiet: float) -> Variant:
    """The update norm alone, at the highest sensitivity that is as quiet as the monitor."""
    low, high = Variant(0.6, signals=("update_norm",), branches=()), 2.4
    for _ in range(4):
        middle = replace(low, sensitivity=(low.sensitivity * high) ** 0.5)
        is_quiet = _quiet(outcomes(study, middle)) >= quiet
        low, high = (middle, high) if is_quiet else (low, middle.sensitivity)
    return replace(low, branches=None)


def _is_ruined(case: Case) -> bool:
    return (
        case.usual_skill >= _LEARNED / 2
        and max(case.skills[-_RUINED_ROUNDS:]) < _RUINED * case.usual_skill
    )


def _sliced(runs: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    return {name: [run for run in runs if fits(run.setup)] for name, fits in SLICES.items()}


def _faults(runs: Sequence[Outcome]) -> list[str]:
    return [name for name in runs[0].cases if name not in _WHOLE_RUN]


def _quiet(runs: Sequence[Outcome]) -> float:
    return fmean(run.is_quiet for run in runs)


def _caught(runs: Sequence[Outcome], fault: str) -> str:
    cases = (run.cases[fault] for run in runs if run.cases)
    return share_of(
        bool(c.alerts) for c in cases if fault != FIRST_TURN or c.usual_skill >= _LEARNED
    )
