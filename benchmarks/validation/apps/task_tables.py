"""The same questions for regression and segmentation, where a fault's cost is a rise in loss."""

from collections.abc import Iterator
from statistics import fmean

from benchmarks.tables import share_of, table
from benchmarks.validation.apps.app import AppResult
from benchmarks.validation.apps.design import TASKS, task_runs
from benchmarks.validation.apps.statement_tables import names_a_faulty_client
from benchmarks.validation.apps.trials import run_trials
from benchmarks.validation.runner import Study

_COSTLY = 1.2  # the public loss over the last rounds, against the same clients when sound


def task_tables(study: Study) -> Iterator[str]:
    rows = []
    for task in TASKS:
        sound, faulty = (run_trials(study, trials) for trials in task_runs(study, task))
        twins = {trial.sound_twin: _loss(result) for trial, result in sound.items()}
        costly = [r for t, r in faulty.items() if _loss(r) >= _COSTLY * twins[t.sound_twin]]
        every = {**sound, **faulty}.items()
        rows.append(
            [
                task,
                f"{len(sound)}, {len(faulty)}, {len(costly)}",
                share_of(not result.needs_attention for result in sound.values()),
                share_of(right for t, r in every for right in names_a_faulty_client(t, r)),
                share_of(result.confirmed_in is not None for result in costly),
                share_of(result.stays_confirmed for result in costly),
            ]
        )
    columns = ["task", "sound, faulty and costly runs", "sound runs that never need attention"]
    columns += ["clients named that are faulty", "costly faults confirmed", "and open at the end"]
    yield table("Other tasks", columns, rows)


def _loss(result: AppResult) -> float:
    return fmean(report.loss or float("inf") for report in result.history[-3:])
