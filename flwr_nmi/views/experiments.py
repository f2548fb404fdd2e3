"""Name runs, and say how they differ."""

from collections.abc import Mapping, Sequence
from typing import Any

from flwr_nmi.log.contents import Log
from flwr_nmi.runtime.text import printable

_COSMETIC = ("class_names", "label_mix", "speedups")


def run_names(logs: Sequence[Log]) -> list[str]:
    """Name each run by the tags that tell it apart, or else by its folder or its file."""
    paths = [log.path.resolve() for log in logs]
    keys = that_differ([log.tags for log in logs])
    tags = [", ".join(f"{key} {log.tags[key]}" for key in keys if key in log.tags) for log in logs]
    for names in (tags, [path.parent.name for path in paths], [path.stem for path in paths]):
        if len(set(names) - {""}) == len(logs):
            return names
    return [f"{number}: {path.stem}" for number, path in enumerate(paths, start=1)]


def scoring_of(log: Log) -> dict[str, Any]:
    """Return the settings as they took effect: quarantine and `nmi_mod` override the reference."""
    return log.settings | {"reference": log.reference}


def experiment_of(log: Log) -> dict[str, Any]:
    """Return what a user varies on purpose."""
    is_on = any(report.quarantine_is_on for report in log.rounds)
    return {"quarantine": "on" if is_on else "off"} | log.tags | log.strategy_options


def contrast(logs: Sequence[Log]) -> str | None:
    """Return what sets the runs apart, for which they are compared."""
    listed = _in_words([experiment_of(log) for log in logs])
    return printable(f"The runs differ in {listed}.", 1_000) if listed else None


def differences(logs: Sequence[Log]) -> list[str]:
    """Return a sentence for each way in which the runs' scores are not comparable."""
    sentences = []
    if len(_distinct([log.header["data"].get("fingerprint") for log in logs])) > 1:
        sentences.append("the runs used different public data, so their scores do not compare.")
    settings = []
    for log in logs:
        own = {name: value for name, value in scoring_of(log).items() if name not in _COSMETIC}
        if experiment_of(log)["quarantine"] == "on":  # it sets the reference; `contrast` names it
            del own["reference"]
        settings.append(own)
    if listed := _in_words(settings):
        sentences.append(printable(f"the runs' settings differ: {listed}."))
    return sentences


def _in_words(runs: Sequence[Mapping[str, Any]]) -> str:
    """List the keys in which runs differ, with the values. A run may lack a key."""
    keys = dict.fromkeys(key for run in runs for key in run)
    values = {key: _distinct([run[key] for run in runs if key in run]) for key in keys}
    differing = {key: found for key, found in values.items() if len(found) > 1}
    return ", ".join(f"{key} ({' / '.join(found)})" for key, found in differing.items())


def show_setting(value: object) -> str:
    """Return a value as text, in which 1 and 1.0 read the same."""
    if isinstance(value, list):
        return ", ".join(map(show_setting, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _distinct(values: Sequence[object]) -> list[str]:
    return list(dict.fromkeys(map(show_setting, values)))


def that_differ(runs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys that some runs lack, or have another value for."""
    names = dict.fromkeys(name for run in runs for name in run)
    return [name for name in names if len(_distinct([run.get(name) for run in runs])) > 1]
