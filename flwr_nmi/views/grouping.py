"""Sort the runs of an experiment into groups of repeats."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flwr_nmi.log.contents import Log
from flwr_nmi.log.format import LogError
from flwr_nmi.runtime.text import show_name
from flwr_nmi.views.experiments import experiment_of, show_setting, that_differ

NO_VALUE = "(none)"
SEED = "seed"

Key = tuple[str, ...]


@dataclass(frozen=True)
class Experiment:
    """Runs in groups of repeats.

    A group's key has its values of the `factors`, of which the tags in `by` come first.
    """

    by: Sequence[str]
    factors: Sequence[str]
    groups: Mapping[Key, Sequence[Log]]

    @property
    def logs(self) -> list[Log]:
        return [log for group in self.groups.values() for log in group]


def group_runs(logs: Sequence[Log], by: Sequence[str]) -> Experiment:
    """Group by these tags, and by whatever else sets runs apart that share them.

    Raise `LogError` for a tag that no run has.
    """
    known = list(dict.fromkeys(name for log in logs for name in log.tags))
    for name in by:
        if name not in known:
            closest = ", ".join(map(show_name, difflib.get_close_matches(name, known, cutoff=0)))
            hint = f"closest: {closest}" if known else "pass tags={...} to DriftMonitor"
            raise LogError(f'no run has the tag "{show_name(name)}"; {hint}')
    runs = _settings_of(logs)
    by = list(dict.fromkeys(by))
    factors = list(by)
    for name in that_differ(runs):
        is_a_serial_number = len(_keys(runs, [name])) == len(runs) and name != "strategy"
        tells_more = len(_keys(runs, [*factors, name])) > len(_keys(runs, factors))
        if name != SEED and tells_more and not is_a_serial_number:
            factors.append(name)
    groups: dict[Key, list[Log]] = {}
    pairs = sorted(zip(runs, logs, strict=True), key=lambda pair: _order(pair[0], factors))
    for run, log in pairs:
        groups.setdefault(_key(run, factors), []).append(log)
    return Experiment(by, factors, groups)


def find_repeats(logs: Sequence[Log]) -> Experiment | None:
    """Group the runs by all that sets them apart, if some were repeated with another seed."""
    if not all(SEED in log.tags for log in logs):
        return None
    found = group_runs(logs, ())
    seeds = ([log.tags[SEED] for log in group] for group in found.groups.values())
    differ_by_seed = all(len(set(each)) == len(each) for each in seeds)
    has_repeats = found.factors and differ_by_seed and len(found.groups) < len(logs)
    return Experiment(found.factors, found.factors, found.groups) if has_repeats else None


def _settings_of(logs: Sequence[Log]) -> list[dict[str, Any]]:
    """Return each run's tags. Its strategy is named with the options in which namesakes differ."""
    runs = []
    for log in logs:
        run = log.tags | {"quarantine": experiment_of(log)["quarantine"]}
        namesakes = [each for each in logs if each.tags.get("strategy") == run.get("strategy")]
        differing = that_differ([each.strategy_options for each in namesakes])
        own = log.strategy_options
        if options := [f"{name} {show_setting(own[name])}" for name in differing if name in own]:
            run["strategy"] = f"{run.get('strategy')} ({', '.join(options)})"
        runs.append(run)
    return runs


def _key(run: Mapping[str, Any], names: Sequence[str]) -> Key:
    return tuple(show_name(show_setting(run.get(name, NO_VALUE))) for name in names)


def _keys(runs: Sequence[Mapping[str, Any]], names: Sequence[str]) -> set[Key]:
    return {_key(run, names) for run in runs}


def _order(run: Mapping[str, Any], names: Sequence[str]) -> list[tuple[bool, float, str]]:
    """Return a run's sort key, in which numbers come first and rise."""
    values = (run.get(name) for name in names)
    return [
        (False, value, "") if isinstance(value, int | float) else (True, 0, str(value))
        for value in values
    ]
