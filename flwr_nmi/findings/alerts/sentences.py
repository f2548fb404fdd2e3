"""Each alert in words that a person can act on."""

from collections.abc import Collection, Mapping, Sequence
from statistics import median

from flwr_nmi.findings.alerts.episodes import Episode
from flwr_nmi.findings.alerts.turns import TurnVerdict
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.records.causes import symptom
from flwr_nmi.records.reports import Alert, AlertKind, ClientScore, Evidence
from flwr_nmi.runtime.text import sentence, show_class, show_name

Figures = Mapping[str, float]  # the signals that sentences quote, by name

_MOST_CHANGES = 2


def typical(scores: Collection[ClientScore]) -> Figures:
    quoted = (signal.name for signal in SIGNALS if signal.quote)
    found = {name: [v for s in scores if (v := getattr(s, name)) is not None] for name in quoted}
    return {name: median(values) for name, values in found.items() if values}


def about_client(
    name: str, episode: Episode, number: int, turn: TurnVerdict, class_names: Sequence[str]
) -> Alert:
    """What seems wrong, and then the measurement of round `number` that shows it."""
    cause, classes = episode.diagnosis.cause, episode.diagnosis.classes
    what = _relabelling(classes, class_names) if classes else symptom(cause)
    if cause is None and episode.by_labels:
        what = "its labels or its inputs seem to be wrong"
    how = f"changed in round {episode.since}"
    if episode.kind is AlertKind.CLIENT_OUTLIER:
        how = f"stands apart from its peers since round {episode.since}"
    alarm = turn.strongest
    evidence = alarm.evidence if alarm else ()
    message = f"{show_name(name)} {how}: {what}."
    if evidence:
        when = "" if number == episode.since else f"in round {number}, "
        message += " " + sentence(when + _figure(evidence, turn, class_names))
    return Alert(episode.kind, name, message, cause, classes, evidence=evidence)


def shifted(number: int, clients: int, now: Figures, before: Figures, evidence: Evidence) -> Alert:
    figures = _compare(now, before, "before")
    message = f"Most of {clients:,} clients moved at once in round {number}: median {figures}."
    return Alert(AlertKind.FEDERATION_SHIFTED, None, message, evidence=(evidence,))


def _figure(evidence: Sequence[Evidence], turn: TurnVerdict, class_names: Sequence[str]) -> str:
    first, labels = evidence[0], turn.labels
    if labels and evidence is labels.alarm.evidence:
        pair = " from ".join(show_class(label, class_names) for label in labels.pair or ())
        told = f"{pair or 'its own classes apart'} with an AUC of {first.value:.2f}"
        return f"its model tells {told}, where a sound one reaches {first.expected:.2f}"
    return f"the {first.name} is {first.value:z.3g}, where {first.expected:g} is usual"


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
