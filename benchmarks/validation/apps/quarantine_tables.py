"""Count what becomes of clients that only differ, and what quarantine gains and costs."""

from collections.abc import Iterator
from statistics import fmean

from benchmarks.tables import share_of, table
from benchmarks.validation.apps.app import AppResult
from benchmarks.validation.apps.design import mended_runs, other_input_runs
from benchmarks.validation.apps.trials import AppTrial, Results, run_quarantined, run_trials
from benchmarks.validation.runner import Study
from flwr_nmi import Health

_COSTLY = 0.05  # in accuracy on a client's own data
_ROUNDS_TO_SETTLE = 10
_TURNS_TO_RETURN = 3


def quarantine_tables(study: Study) -> Iterator[str]:
    yield _other_inputs(study, run_trials(study, other_input_runs(study)))
    yield _mended(run_quarantined(study, mended_runs(study)))


def _other_inputs(study: Study, plain: Results) -> str:
    """Quarantine changes nothing in a run without an alert, so only the others are run again."""
    alerted = [trial for trial, result in plain.items() if any(a.client for a in result.alerts)]
    guarded = {**plain, **run_quarantined(study, alerted)}

    def is_harmed(trial: AppTrial) -> bool:
        before = plain[trial]
        sound = before.well_served | (before.served.keys() - before.changed)
        left_out = {name for report in guarded[trial].history for name in report.quarantined}
        losses = (before.served[site] - guarded[trial].served[site] for site in sound & left_out)
        return any(loss >= _COSTLY for loss in losses)

    def row(name: str, trials: list[AppTrial]) -> list[object]:
        served = [t for t in trials if plain[t].well_served == set(plain[t].changed)]
        return [
            name,
            len(trials),
            share_of(map(is_harmed, trials), 1),
            share_of((_needs_attention_later(t, plain[t]) for t in trials), 1),
            len(served),
            share_of(map(is_harmed, served), 1),
            share_of((_needs_attention_later(t, plain[t]) for t in served), 1),
        ]

    groups = {
        "all": list(plain),
        "from round 1": [trial for trial in plain if trial.onset == 1],
        "from mid-run": [trial for trial in plain if trial.onset > 1],
    }
    figures = ["quarantine costs a sound client five points", "need attention after ten rounds"]
    columns = ["other inputs", "runs", *figures, "runs in which the model serves them", *figures]
    return table("Clients with other inputs", columns, (row(*group) for group in groups.items()))


def _needs_attention_later(trial: AppTrial, result: AppResult) -> bool:
    return result.history[trial.onset - 1 + _ROUNDS_TO_SETTLE].health is Health.NEEDS_ATTENTION


def _mended(results: Results) -> str:
    are_back = []
    for trial, result in results.items():
        left_out = [r.round for r in result.history if result.culprit in r.quarantined]
        mended_in = trial.variation.mended_in or 0
        if mended_in - 1 in left_out:
            are_back.append(max(left_out) < mended_in + _TURNS_TO_RETURN - 1)
    return (
        f"Of {len(are_back)} clients that were in quarantine when they were mended, "
        f"{fmean(are_back):.0%} were back for good by their third turn.\n"
    )
