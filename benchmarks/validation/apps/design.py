"""Which whole apps the study runs. Each faulty run has a sound twin, which gives its cost."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import cycle, product

import numpy as np

from benchmarks.validation.apps.run_faults import FAULTS, SOUND
from benchmarks.validation.apps.site_faults import (
    APPS,
    HARMLESS,
    IN_MID_RUN,
    LATE_SPECIALIST,
    LONG,
    MENDED,
    OF_MASKS,
    OF_TARGETS,
    OTHER_INPUTS,
    SITE_FAULTS,
    TEXTBOOK_APPS,
)
from benchmarks.validation.apps.sites import TEXTBOOK
from benchmarks.validation.apps.trials import AppTrial, draw
from benchmarks.validation.runner import Study

# Each pair has the data sets for tuning, and then those that are reported.
_MIXED = (
    ("digits", "fashion", "letters", "two-class", "rare coats"),
    ("satellite", "dna", "vehicle", "vowel", "rare stubble"),
)
_MANY_CLASSES = ("digits", "fashion", "letters"), ("satellite", "vehicle", "vowel")
TASKS = {
    "regression": (
        ("a letter's width", "a digit's ink"),
        ("a satellite band", "a garment's ink", "a vehicle's compactness"),
    ),
    "segmentation": (("a digit's outline",), ("a garment's outline",)),
}
_SKEWS = (None, 1.0, 0.3, 0.1)
# A fault's first round, and the run's last.
_FROM_THE_START = (1, 10)
_MID_RUN = (9, 14)
_ROUNDS_TO_ADAPT = 13
_SOUND_ROUNDS = 20
_RUN_FAULT_ROUNDS = 10
_LONG_ROUNDS = 300


def sound_runs(study: Study) -> dict[str, list[AppTrial]]:
    mixed = draw(study, "sites", 60, fewest_sites=2, datasets=_MIXED)
    late = draw(study, LATE_SPECIALIST, 6, datasets=_MANY_CLASSES)
    long = draw(study, LONG, 2 if study.tuning else 6, _SKEWS[:3], 5, _MANY_CLASSES)
    each = 3 if study.tuning else 5
    return {
        "a few unequal clients": [
            AppTrial(c, app, _SOUND_ROUNDS) for c, app in zip(mixed, cycle(APPS))
        ],
        "textbook": _textbook(study),
        "other strategies and schedules": [
            AppTrial(c, name, 15) for name in SOUND for c in draw(study, name, each, _SKEWS)
        ],
        LATE_SPECIALIST: [AppTrial(c, LATE_SPECIALIST, _SOUND_ROUNDS) for c in late],
        f"{_LONG_ROUNDS} rounds": [AppTrial(c, LONG, _LONG_ROUNDS) for c in long],
    }


def faulty_runs(study: Study) -> list[AppTrial]:
    """One site is wrong, from its first round or from mid-run."""
    mixed = sound_runs(study)["a few unequal clients"]
    textbook = _textbook(study)[:12]
    return [
        *_with(product(mixed[:30], SITE_FAULTS), *_FROM_THE_START),
        *_with(product(_for_mid_run(study), IN_MID_RUN), *_MID_RUN),
        *_with(zip(textbook, cycle(list(SITE_FAULTS)[:5])), *_FROM_THE_START),
    ]


def faults_among_many_classes(study: Study) -> list[AppTrial]:
    """Only there can a swap of two classes be told from other faults."""
    many = ("digits", "fashion", "letters", "vowel")
    consortia = draw(study, "many classes", 16, datasets=(many, many))
    sound = [AppTrial(c, app, _SOUND_ROUNDS) for c, app in zip(consortia, cycle(APPS))]
    return _with(product(sound, SITE_FAULTS), *_FROM_THE_START)


def harmless_changes(study: Study) -> list[AppTrial]:
    return _with(product(_for_mid_run(study)[:12], HARMLESS), _MID_RUN[0], _SOUND_ROUNDS)


def other_input_runs(study: Study) -> list[AppTrial]:
    """Sound sites with inputs of their own. In a third of the runs those set in later."""
    datasets = ("digits", "fashion", "letters"), ("fashion", "satellite", "dna", "digits", "vowel")
    consortia = draw(study, "other inputs", 88 if study.tuning else 136, _SKEWS[:3], 4, datasets)
    sound = [AppTrial(c, app, 0) for c, app in zip(consortia, cycle(list(APPS)[:5]))]
    sound += _textbook(study)[:16]
    rng = np.random.default_rng(len(sound))
    onsets = rng.choice([1, 1, _MID_RUN[0]], len(sound)).tolist()
    return [
        replace(trial, rounds=onset + _ROUNDS_TO_ADAPT, site_fault=change, onset=onset)
        for trial, change, onset in zip(sound, cycle(OTHER_INPUTS), onsets)
    ]


def mended_runs(study: Study) -> list[AppTrial]:
    """One site's labels are wrong from round 6 to round 11."""
    return _with(product(_for_mid_run(study), MENDED), 6, 16)


def run_fault_runs(study: Study) -> list[AppTrial]:
    consortia = draw(study, "run faults", 2 if study.tuning else 6)
    trials = [
        AppTrial(c, name, _RUN_FAULT_ROUNDS) for c in consortia for name in ("FedAvg", *FAULTS)
    ]
    return [trial for trial in trials if not (study.tuning and trial.variation.is_held_out)]


def task_runs(study: Study, task: str) -> tuple[list[AppTrial], list[AppTrial]]:
    """The sound runs of regression or segmentation, and the faulty ones."""
    consortia = draw(study, task, 12 if study.tuning else 40, datasets=TASKS[task])
    sound = [AppTrial(consortium, task, _MID_RUN[1] + 2) for consortium in consortia]
    faults = [*(OF_TARGETS if task == "regression" else OF_MASKS), "inputs inverted"]
    pairs = list(zip(sound, cycle(faults)))
    half = len(pairs) // 2
    rounds = sound[0].rounds
    return sound, [*_with(pairs[:half], 1, rounds), *_with(pairs[half:], _MID_RUN[0], rounds)]


def _for_mid_run(study: Study) -> list[AppTrial]:
    return sound_runs(study)["a few unequal clients"][30:][: 15 if study.tuning else 20]


def _textbook(study: Study) -> list[AppTrial]:
    """Six clients, with one epoch of SGD at 0.01. A third of the runs have two classes."""
    datasets = (next(iter(TEXTBOOK)), *TEXTBOOK)
    consortia = draw(
        study,
        "textbook",
        18 if study.tuning else 36,
        (1.5, 1.0, 0.5, 0.3, 0.1),
        datasets=(datasets, datasets),
    )
    apps = cycle([*TEXTBOOK_APPS, "LeNet"])
    return [AppTrial(replace(c, sites=6, adam=False), next(apps), 12) for c in consortia]


def _with(pairs: Iterable[tuple[AppTrial, str]], onset: int, rounds: int) -> list[AppTrial]:
    return [replace(t, rounds=rounds, site_fault=fault, onset=onset) for t, fault in pairs]
