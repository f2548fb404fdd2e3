"""Each alert in words that a person can act on."""

from collections.abc import Collection, Mapping, Sequence
from statistics import median

from flwr_nmi.findings.alerts.episodes import Episode
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.records.causes import symptom
from flwr_nmi.records.reports import Alert, AlertKind, ClientScore
from flwr_nmi.runtime.text import show_class, show_name

Figures = Mapping[str, float]  # the signals that sentences quote, by name

_MOST_CHANGES = 2


def typical(scores: Collection[ClientScore]) -> Figures:
    quoted = (signal.name for signal in SIGNALS if signal.quote)
    found = {name: [v for s in scores if (v := getattr(s, name)) is not None] for name in quoted}
    return {name: median(values) for name, values in found.items() if values}


def about_client(
    name: str, episode: Episode, own: Figures, peers: Figures, class_names: Sequence[str]
) -> Alert:
    """The figures are quoted only where there is no cause to give."""
    cause, classes = episode.diagnosis.cause, episode.diagnosis.classes
    what = _relabelling(classes, class_names) if classes else symptom(cause)
    if cause is None and (figures := _compare(own, peers, "peers")):
        what = f"{figures}; {what}"
    how = f"changed in round {episode.since}"
    if episode.kind is AlertKind.CLIENT_OUTLIER:
        how = f"stands apart from its peers since round {episode.since}"
    return Alert(episode.kind, name, f"{show_name(name)} {how}: {what}.", cause, classes)


def shifted(number: int, clients: int, now: Figures, before: Figures) -> Alert:
    figures = _compare(now, before, "before")
    message = f"Most of {clients:,} clients moved at once in round {number}: median {figures}."
    return Alert(AlertKind.FEDERATION_SHIFTED, None, message)


def _relabelling(pairs: Sequence[tuple[int, int]], class_names: Sequence[str]) -> str:
    changes = []
    for place, (old, new) in enumerate(pairs):
        first, second = show_class(old, class_names), show_class(new, class_names)
        if (new, old) not in pairs:
            changes.append(f"label {first} as {second}")
        elif (new, old) not in pairs[:place]:
            changes.append(f"swap {first} and {second}")
    more = ", among others" if len(changes) > _MOST_CHANGES else ""
    return f"it seems to {', and to '.join(changes[:_MOST_CHANGES])}{more}"


def _compare(these: Figures, those: Figures, label: str) -> str:
    return ", ".join(
        f"{s.title} {s.quote(these[s.name])} ({label} {s.quote(those[s.name])})"
        for s in SIGNALS
        if s.quote and s.name in these and s.name in those
    )
