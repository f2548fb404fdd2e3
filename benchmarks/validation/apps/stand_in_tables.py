"""What stays true when the public data is noise, or another data set."""

from collections.abc import Iterator

from benchmarks.tables import share_of, table
from benchmarks.validation.apps.design import sound_runs
from benchmarks.validation.apps.trials import Results, run_trials
from benchmarks.validation.runner import Study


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
    yield table("Stand-in data", ["stand-in", "model", "sound runs", "never need attention"], rows)


def _figures(results: Results) -> list[object]:
    return [len(results), share_of(not result.needs_attention for result in results.values())]
