"""Count how often a run that is at fault is told so, and for the right cause."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.tables import share_of, table
from benchmarks.validation.apps.design import run_fault_runs
from benchmarks.validation.apps.run_faults import FAULTS
from benchmarks.validation.apps.trials import AppTrial, run_trials
from benchmarks.validation.runner import Study
from flwr_nmi import Cause

_COSTLY = 0.1  # in accuracy, against the same sites with plain FedAvg
_OF_THE_DATA = (None, Cause.RELABELLED, Cause.INPUTS)


@dataclass(frozen=True)
class Diagnosed:
    name: str
    needs_attention: bool
    is_right: bool
    blames_data: bool


def run_fault_tables(study: Study) -> Iterator[str]:
    results = run_trials(study, run_fault_runs(study))
    found = []
    for trial, result in results.items():
        plain = results[AppTrial(trial.consortium, "FedAvg", trial.rounds)]
        if plain.accuracy - result.accuracy >= _COSTLY:
            alerts = result.alerts
            causes = trial.variation.causes
            named = (a.cause for a in alerts if a.cause and (not a.client or a.cause in causes))
            found.append(
                Diagnosed(
                    trial.name,
                    result.needs_attention,
                    next(named, None) in causes,
                    any(alert.is_of_drift and alert.cause in _OF_THE_DATA for alert in alerts),
                )
            )
    yield _fault_table(found)


def _fault_table(found: Sequence[Diagnosed]) -> str:
    groups = {"all": list(found)}
    groups["forms not tuned on"] = [each for each in found if FAULTS[each.name].is_held_out]
    for each in found:
        groups.setdefault(FAULTS[each.name].causes[0], []).append(each)
    rows = [
        [
            name,
            len(group),
            share_of(each.needs_attention for each in group),
            share_of(each.is_right for each in group if each.needs_attention),
            share_of(each.blames_data for each in group),
        ]
        for name, group in groups.items()
    ]
    columns = [
        "fault",
        "runs",
        "needs attention",
        "of those, right cause",
        "a client's data blamed",
    ]
    missed = sorted({e.name for e in found if not (e.needs_attention and e.is_right)})
    return f"{table('Faults of the run', columns, rows)}\nNot always right: {'; '.join(missed)}.\n"
