"""Count how often the way in which sites differ is told rightly."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from benchmarks.tables import share_of, table
from benchmarks.validation.apps.app import AppResult
from benchmarks.validation.apps.splits import ALIKE, SPLITS
from benchmarks.validation.apps.trials import AppTrial, draw, run_trials
from benchmarks.validation.runner import Study
from flwr_nmi import Difference

_MANY_CLASSES = ("digits", "fashion", "letters"), ("satellite", "dna", "vehicle", "vowel")
_TWO_CLASSES = ("two-class", "rare coats"), ("rare stubble",)
_UNBALANCED = ("mostly one garment", "mostly one digit"), ("mostly one soil", "mostly one vowel")
_CONSORTIA = 8
_ROUNDS = 10
_TINY_SITES = 20
_TINY_ROUNDS = 25


def split_trials(study: Study) -> dict[str, list[AppTrial]]:
    def trials(
        names: Sequence[str], alpha: float | None, datasets: tuple[Sequence[str], Sequence[str]]
    ) -> list[AppTrial]:
        consortia = draw(study, f"splits {alpha}, drawn anew", _CONSORTIA, [alpha], 4, datasets)
        return [AppTrial(each, name, _ROUNDS) for each in consortia for name in names]

    both = {name: [name, f"{name}, BatchNorm"] for name in SPLITS if "BatchNorm" not in name}
    tiny = draw(study, "tiny, drawn anew", _CONSORTIA, [None], datasets=_MANY_CLASSES)
    return {
        "a random split": trials(both[ALIKE], None, _MANY_CLASSES),
        "Dirichlet 0.3": trials(both[ALIKE], 0.3, _MANY_CLASSES),
        "a random split, one class most of the data": trials(both[ALIKE], None, _UNBALANCED),
        "a random split, 20 samples a client": [
            AppTrial(
                replace(each, sites=_TINY_SITES, adam=True, is_tiny=True), "tiny", _TINY_ROUNDS
            )
            for each in tiny
        ],
        **{name: trials([name], None, _MANY_CLASSES) for name in SPLITS if ALIKE not in name},
        "another gain and offset, two classes": trials(
            both["another gain and offset"], None, _TWO_CLASSES
        ),
    }


def split_tables(study: Study) -> Iterator[str]:
    rows = split_trials(study)
    results = run_trials(study, [trial for trials in rows.values() for trial in trials])
    yield differences_table(rows, results)


def differences_table(
    rows: Mapping[str, Sequence[AppTrial]], results: Mapping[AppTrial, AppResult]
) -> str:
    def row(name: str) -> list[object]:
        histories = [results[trial].history for trial in rows[name]]
        lasts = [history[-1] for history in histories]
        return [
            name,
            len(lasts),
            share_of(Difference.INPUTS in report.differences for report in lasts),
            share_of(any(report.groups for report in history) for history in histories),
        ]

    columns = ["clients", "runs", "inputs", "groups in any round"]
    return table("What is said of the clients' data, in the last round", columns, map(row, rows))
