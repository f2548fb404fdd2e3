"""What stays true when the public data is noise, or another data set."""

import math
from collections.abc import Iterator

from benchmarks.tables import share_of, table
from benchmarks.validation.apps.design import sound_runs
from benchmarks.validation.apps.trials import Results, run_trials
from benchmarks.validation.runner import Study

_ALPHAS = (5.0, 1.0, 0.3, 0.1)  # of the bands above IID


def stand_in_tables(study: Study) -> Iterator[str]:
    groups = sound_runs(study)
    runs = {
        ("noise", "MLP on tables"): groups["a few unequal clients"][:30],
        **{
            (mode, f"{model} on images"): [t for t in groups["textbook"] if model in t.name]
            for mode in ("noise", "digits")
            for model in ("MLP", "LeNet")
        },
    }
    rows = ([*key, *_figures(run_trials(study, trials, key[0]))] for key, trials in runs.items())
    columns = ["stand-in", "model", "sound runs", "never need attention", "with a skew"]
    yield table("Stand-in data", [*columns, "of those, within one band"], rows)


def _figures(results: Results) -> list[object]:
    bands = [(_level(t.consortium.alpha), r.history[-1].skew_band) for t, r in results.items()]
    return [
        len(results),
        share_of(not result.needs_attention for result in results.values()),
        share_of(band is not None for _, band in bands),
        share_of(abs(band.level - true) <= 1 for true, band in bands if band),
    ]


def _level(alpha: float | None) -> int:
    gaps = [abs(math.log(alpha / each)) for each in _ALPHAS] if alpha else []
    return 1 + gaps.index(min(gaps)) if gaps else 0
