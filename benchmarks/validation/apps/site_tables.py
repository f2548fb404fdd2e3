"""Count how often a faulty client is caught, and how often sound ones are left in peace."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median

from benchmarks.tables import share_of, table
from benchmarks.validation.apps.app import AppResult
from benchmarks.validation.apps.design import faulty_runs, harmless_changes, sound_runs
from benchmarks.validation.apps.site_faults import HARMLESS, OF_LABELS, OTHER_INPUTS
from benchmarks.validation.apps.statement_tables import names_a_faulty_client
from benchmarks.validation.apps.trials import MODES, AppTrial, Results, run_quarantined, run_trials
from benchmarks.validation.runner import Study
from flwr_nmi import Health

_THINNED = 5  # the other modes replay every fifth run
_COSTLY = 0.01  # in balanced accuracy over the last rounds, against the same clients when sound


def site_fault_tables(study: Study) -> Iterator[str]:
    groups = sound_runs(study)
    faults = [trial for trial in faulty_runs(study) if trial.site_fault not in OTHER_INPUTS]
    trials = [trial for group in groups.values() for trial in group]
    every = {mode: 1 if mode == "labels" else _THINNED for mode in MODES}
    sound = {mode: run_trials(study, trials[:: every[mode]], mode) for mode in MODES}
    faulty = {mode: run_trials(study, faults[:: every[mode]], mode) for mode in MODES}
    twins = {trial.sound_twin: result for trial, result in sound["labels"].items()}
    costly = [
        trial
        for trial, result in faulty["labels"].items()
        if _skill(twins[trial.sound_twin], trial) - _skill(result, trial) >= _COSTLY
    ]
    yield _quiet_table(groups, sound)
    yield _caught_table(faulty, costly)
    yield _harmless(run_trials(study, harmless_changes(study)))
    yield _quarantine_cost(study, sound["labels"])


def _quiet_table(groups: Mapping[str, Sequence[AppTrial]], sound: Mapping[str, Results]) -> str:
    rows = {f"all, {mode}": list(results.values()) for mode, results in sound.items()}
    rows |= {name: [sound["labels"][trial] for trial in group] for name, group in groups.items()}

    def figures(results: Sequence[AppResult]) -> list[object]:
        rounds = [report for result in results for report in result.history]
        judged = [report for report in rounds if not report.unjudged]
        return [
            len(results),
            share_of((not result.needs_attention for result in results), 1),
            share_of((report.health is Health.NEEDS_ATTENTION for report in rounds), 1),
            share_of((any(not p.confirmed for p in report.problems) for report in judged), 1),
        ]

    columns = ["", "runs", "never need attention", "rounds that do", "rounds with a suspicion"]
    return table("Sound runs", columns, ([name, *figures(row)] for name, row in rows.items()))


def _caught_table(faulty: Mapping[str, Results], costly: Sequence[AppTrial]) -> str:
    labelled = faulty["labels"]
    rows = {f"costly, {m}": {t: runs[t] for t in costly if t in runs} for m, runs in faulty.items()}
    rows["costly, from round 1"] = {t: labelled[t] for t in costly if t.onset == 1}
    rows["costly, from mid-run"] = {t: labelled[t] for t in costly if t.onset > 1}
    rows["costly, of the labels"] = {t: labelled[t] for t in costly if t.site_fault in OF_LABELS}
    rows["all of the labels"] = {t: r for t, r in labelled.items() if t.site_fault in OF_LABELS}
    rows |= {f"all, {mode}": dict(results) for mode, results in faulty.items()}
    for fault in dict.fromkeys(trial.site_fault or "" for trial in labelled):
        rows[fault] = {t: result for t, result in labelled.items() if t.site_fault == fault}

    def figures(results: Results) -> list[object]:
        turns = [r.confirmed_in - t.onset + 1 for t, r in results.items() if r.confirmed_in]
        return [
            len(results),
            share_of(result.confirmed_in is not None for result in results.values()),
            share_of(result.is_suspected for result in results.values()),
            share_of(r.is_still_open for r in results.values() if r.is_suspected),
            f"{median(turns):g}" if turns else "-",
            share_of(right for t, r in results.items() for right in names_a_faulty_client(t, r)),
        ]

    columns = ["fault", "runs", "confirmed", "at least suspected", "of those, open at the end"]
    columns += ["median turns to confirm", "clients named that are faulty"]
    return table("One faulty client", columns, ([n, *figures(row)] for n, row in rows.items()))


def _harmless(results: Results) -> str:
    rows = []
    for change in HARMLESS:
        group = [result for trial, result in results.items() if trial.site_fault == change]
        lasts = (p.client == r.culprit for r in group for p in r.history[-1].problems)
        suspected = (r.is_suspected for r in group)
        confirmed = (r.confirmed_in for r in group)
        rows.append([change, len(group), sum(suspected), sum(map(bool, confirmed)), sum(lasts)])
    columns = ["change", "runs", "at least suspected", "confirmed", "still open after 12 turns"]
    return table("A harmless change at one client", columns, rows)


def _quarantine_cost(study: Study, sound: Results) -> str:
    """Quarantine changes nothing in a run without an alert, so only the others are run again."""
    alerted = [trial for trial, result in sound.items() if any(a.client for a in result.alerts)]
    again = run_quarantined(study, alerted)
    costs = [100 * (sound[trial].accuracy - again[trial].accuracy) for trial in alerted]
    return (
        f"In the {len(sound)} sound runs, quarantine costs {sum(costs) / len(sound):.2f} points of "
        f"accuracy in the mean and {max(costs, default=0):.1f} at most.\n"
    )


def _skill(result: AppResult, trial: AppTrial) -> float:
    return fmean(r.balanced_accuracy or 0 for r in result.history[trial.rounds - 3 : trial.rounds])
