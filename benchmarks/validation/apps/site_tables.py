"""Among a few unequal sites, count how often one that was always wrong is caught."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import cycle
from statistics import fmean

from benchmarks.tables import share_of, table
from benchmarks.validation.apps.app import AppResult
from benchmarks.validation.apps.site_faults import APPS, LATE_SPECIALIST, NO_LABELS, SITE_FAULTS
from benchmarks.validation.apps.trials import AppTrial, draw, run_trials
from benchmarks.validation.runner import Study
from flwr_nmi import Health

_DATASETS = (
    ("digits", "fashion", "letters", "two-class", "rare coats"),
    ("satellite", "dna", "vehicle", "vowel", "rare stubble"),
)
_MANY_CLASSES = ("digits", "fashion", "letters"), ("satellite", "vehicle", "vowel")
_FAULTY, _SOUND, _OF_EACH_OTHER_APP = 30, 60, 6  # consortia
_ROUNDS, _SOUND_ROUNDS, _LONG_ROUNDS = 10, 20, 100
_HARMFUL = 0.01  # in balanced accuracy over the last rounds, against the same sites when sound

Results = Mapping[AppTrial, AppResult]


def site_fault_tables(study: Study) -> Iterator[str]:
    sound = run_trials(study, sound_trials(study))
    yield from caught_tables(run_trials(study, faulty_trials(study)), sound)
    yield quiet_table(sound)
    yield _quarantine_cost(study, sound)


def sound_trials(study: Study) -> list[AppTrial]:
    mixed = draw(study, "sites, drawn anew", _SOUND, fewest_sites=2, datasets=_DATASETS)
    late, long = (
        draw(study, f"{name}, drawn anew", _OF_EACH_OTHER_APP, datasets=_MANY_CLASSES)
        for name in (LATE_SPECIALIST, NO_LABELS)
    )
    return [
        *(AppTrial(each, name, _SOUND_ROUNDS) for each, name in zip(mixed, cycle(APPS))),
        *(AppTrial(each, LATE_SPECIALIST, _SOUND_ROUNDS) for each in late),
        *(AppTrial(each, NO_LABELS, _LONG_ROUNDS) for each in long),
    ]


def faulty_trials(study: Study) -> list[AppTrial]:
    sound = sound_trials(study)[:_FAULTY]
    return [replace(t, rounds=_ROUNDS, site_fault=fault) for t in sound for fault in SITE_FAULTS]


def caught_tables(faulty: Results, sound: Results) -> Iterator[str]:
    def harms(trial: AppTrial) -> bool:
        twin = sound[replace(trial, rounds=_SOUND_ROUNDS, site_fault=None)]
        return _skill(twin) - _skill(faulty[trial]) >= _HARMFUL

    def of_labels(trial: AppTrial) -> bool:
        return _cause(trial) != "inputs"

    groups: dict[str, Callable[[AppTrial], bool]] = {
        "all": lambda _: True,
        "those that cost a point or more": harms,
        "wrong labels": of_labels,
        "wrong labels that cost a point or more": lambda t: of_labels(t) and harms(t),
    }
    rows = {name: [t for t in faulty if fits(t)] for name, fits in groups.items()}
    rows |= {fault: [t for t in faulty if t.site_fault == fault] for fault in SITE_FAULTS}
    rows |= {app: [t for t in faulty if t.name == app] for app in APPS}
    columns = ["", "runs", "by round 3", "by round 10", "cause named", "of those, right"]
    yield table(
        "A site that is wrong from its first round",
        [*columns, "a sound site named"],
        ([name, *_caught({t: faulty[t] for t in trials})] for name, trials in rows.items()),
    )


def _caught(results: Results) -> list[object]:
    first_rounds, causes, blamed = [], [], []
    for trial, result in results.items():
        alerts = [(r.round, a) for r in result.history for a in r.alerts if a.client]
        right = [(number, a) for number, a in alerts if a.client == result.culprit]
        first_rounds.append(right[0][0] if right else None)
        causes += [(_cause(trial), alert.cause) for _, alert in right[-1:]]
        blamed.append(any(a.is_of_drift and a.client != result.culprit for _, a in alerts))
    return [
        len(results),
        share_of(number is not None and number <= 3 for number in first_rounds),
        share_of(number is not None for number in first_rounds),
        share_of(named is not None for _, named in causes),
        share_of(true == named for true, named in causes if named),
        share_of(blamed),
    ]


def quiet_table(sound: Results) -> str:
    groups = {"all": list(sound.values())}
    for trial, result in sound.items():
        groups.setdefault(trial.name, []).append(result)
    rows = [
        [
            name,
            len(group),
            share_of(not result.alerts for result in group),
            share_of((r.health is Health.NEEDS_ATTENTION for e in group for r in e.history), 1),
        ]
        for name, group in groups.items()
    ]
    return table("Sound sites", ["", "runs", "with no alert", "rounds that need attention"], rows)


def _quarantine_cost(study: Study, sound: Results) -> str:
    """Quarantine changes nothing in a run without an alert, so only the others are run again."""
    alerted = [replace(t, quarantine=True) for t, result in sound.items() if result.alerts]
    again = {replace(t, quarantine=False): r for t, r in run_trials(study, alerted).items()}
    costs = {
        trial: 100 * (result.accuracy - again.get(trial, result).accuracy)
        for trial, result in sound.items()
        if trial.name != NO_LABELS
    }
    late = [cost for trial, cost in costs.items() if trial.name == LATE_SPECIALIST]
    return (
        f"In {len(costs)} sound runs with labels, quarantine costs {fmean(costs.values()):.2f} "
        f"points of accuracy in the mean and {max(costs.values()):.1f} at most. With a late "
        f"specialist it costs {fmean(late):.2f}.\n"
    )


def _cause(trial: AppTrial) -> str:
    return SITE_FAULTS[trial.site_fault or ""].cause


def _skill(result: AppResult) -> float:
    return fmean(r.balanced_accuracy or 0 for r in result.history[_ROUNDS - 3 : _ROUNDS])
