"""Count how often a run that is at fault is told so, and for the right cause."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.tables import share_of, table
from benchmarks.validation.apps.run_faults import FAULTS, SOUND
from benchmarks.validation.apps.trials import AppTrial, draw, run_trials
from benchmarks.validation.runner import Study
from flwr_nmi import Cause, Health

_ROUNDS, _SOUND_ROUNDS = 10, 15
_CONSORTIA, _SOUND_CONSORTIA = 6, 5
_COSTLY = 0.1  # in accuracy, against the same sites with plain FedAvg
_OF_THE_DATA = (None, Cause.RELABELLED, Cause.LABEL_NOISE, Cause.INPUTS, Cause.CLASS_MIX)


@dataclass(frozen=True)
class Diagnosed:
    name: str
    needs_attention: bool
    is_right: bool
    blames_data: bool


def run_fault_tables(study: Study) -> Iterator[str]:
    consortia = draw(study, "run faults", _CONSORTIA)
    trials = [AppTrial(c, name, _ROUNDS) for c in consortia for name in ("FedAvg", *FAULTS)]
    trials = [t for t in trials if not (study.tuning and t.variation.is_held_out)]
    results, found = run_trials(study, trials), []
    for trial, result in results.items():
        plain = results[AppTrial(trial.consortium, "FedAvg", _ROUNDS)]
        if plain.accuracy - result.accuracy >= _COSTLY:
            alerts, causes = result.alerts, trial.variation.causes
            named = (a.cause for a in alerts if a.cause and (not a.client or a.cause in causes))
            found.append(
                Diagnosed(
                    trial.name,
                    any(report.health is Health.NEEDS_ATTENTION for report in result.history),
                    next(named, None) in causes,
                    any(alert.is_of_drift and alert.cause in _OF_THE_DATA for alert in alerts),
                )
            )
    yield _fault_table(found)
    yield _sound_table(study)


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
    columns = ["fault", "runs", "needs attention", "of those, right cause", "a site's data blamed"]
    missed = sorted({e.name for e in found if not (e.needs_attention and e.is_right)})
    return f"{table('Faults of the run', columns, rows)}\nNot always right: {'; '.join(missed)}.\n"


def _sound_table(study: Study) -> str:
    trials = [
        AppTrial(consortium, name, _SOUND_ROUNDS)
        for name in SOUND
        for consortium in draw(study, name, _SOUND_CONSORTIA, (None, 1.0, 0.3, 0.1))
    ]
    results = run_trials(study, trials)
    faulted = [
        f"{trial.name} at {trial.consortium.split} ({cause}, accuracy {result.accuracy:.2f})"
        for trial, result in results.items()
        for cause in list({cause: 0 for r in result.history for cause in r.run_faults})[:1]
    ]
    quiet = share_of(not result.alerts for result in results.values())
    return (
        f"Of {len(trials)} sound runs, {1 - len(faulted) / len(trials):.0%} have no run fault and "
        f"{quiet} no alert at all. With a run fault: {'; '.join(faulted) or 'none'}.\n"
    )
