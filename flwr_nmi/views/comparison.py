"""What must be said before runs are set side by side."""

from collections.abc import Sequence

from flwr_nmi.log.reader import Log
from flwr_nmi.runtime.text import printable

_COSMETIC = ("class_names", "label_mix", "speedups")


def run_names(logs: Sequence[Log]) -> list[str]:
    """The folders' names if they tell the runs apart, else the files'."""
    paths = [log.path.resolve() for log in logs]
    for names in ([path.parent.name for path in paths], [path.stem for path in paths]):
        if len(set(names)) == len(logs):
            return names
    return [f"{number}: {path.stem}" for number, path in enumerate(paths, start=1)]


def differences(logs: Sequence[Log]) -> list[str]:
    """A sentence for each way in which the runs' scores are not comparable."""
    sentences = []
    if _distinct([log.header["data"].get("fingerprint") for log in logs])[1:]:
        sentences.append("the runs used different public data, so their scores do not compare.")
    settings = [log.settings | {"reference": log.reference} for log in logs]
    keys = dict.fromkeys(key for each in settings for key in each if key not in _COSMETIC)
    # A log that is older than a setting says nothing of it.
    values = {key: _distinct([each[key] for each in settings if key in each]) for key in keys}
    if listed := [f"{key} ({' / '.join(found)})" for key, found in values.items() if found[1:]]:
        sentences.append(printable(f"the runs' settings differ: {', '.join(listed)}."))
    return sentences


def _distinct(values: Sequence[object]) -> list[str]:
    return list(dict.fromkeys(map(str, values)))
