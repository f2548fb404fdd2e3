"""Each client's story, as the data from which the page's script builds its table and dialog."""

import base64
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from flwr_nmi.log.contents import Log
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.runtime.text import printable, sentence, show_name, show_nmi
from flwr_nmi.views.answers import about_a_client, confusions, label_mix
from flwr_nmi.views.client_figures import own_figures
from flwr_nmi.views.clients import STORY_SIGNALS, ClientHistory
from flwr_nmi.views.events import Event
from flwr_nmi.views.glossary import explain
from flwr_nmi.views.phrases import evidence_text
from flwr_nmi.views.spells import Spell
from flwr_nmi.views.templating import short_ids

_MOST_LINES = 50
_values_of = attrgetter(*(signal.name for signal in STORY_SIGNALS))


def stories(
    log: Log,
    histories: Sequence[ClientHistory],
    run_name: str,
    spells: Mapping[str, Sequence[Spell]],
) -> dict[str, Any]:
    """Return the clients' stories, and each signal's quartiles over the clients.

    A client's `turns` is a float32 table in Base64. Each row has a round's number and its signals.
    """
    rows = [(number, *_values_of(score)) for each in histories for number, score in each.turns]
    turns = np.array(rows, float).clip(-1e38, 1e38)
    groups = log.rounds[-1].group_numbers()
    by_client = np.split(turns, np.cumsum([len(history.turns) for history in histories])[:-1])
    return {
        "name": show_name(run_name),
        "signals": [
            {"title": signal.title, "meaning": explain(signal.title), "peers": peers}
            for signal, peers in zip(STORY_SIGNALS, _quartiles(turns), strict=True)
        ],
        "clients": [
            _story(log, history, spells.get(history.name, ()))
            | {"turns": _packed(own), "group": groups.get(history.name)}
            for history, own in zip(histories, by_client, strict=True)
        ],
    }


def _story(log: Log, history: ClientHistory, spells: Sequence[Spell]) -> dict[str, Any]:
    concern = about_a_client(history)
    last = history.last
    missed = history.missed[-_MOST_LINES:]
    note, mix = label_mix(log, history)
    events = history.events[-_MOST_LINES:]
    tone = "suspected" if history.problems else ""
    return {
        "name": short_ids(show_name(history.name)),
        "fullName": show_name(history.name),
        "state": history.state,
        "tone": "alerted" if history.trouble else tone,
        "words": _words_to_find(history, spells),
        "spells": [sentence(str(spell)) for spell in spells[-_MOST_LINES:]],
        "concern": concern and [*map(short_ids, (concern.text, *concern.notes))],
        "band": history.band and history.band[1].level,
        "bandText": history.band_text,
        "predictionNmi": last.prediction_nmi,
        "predictionNmiText": show_nmi(last.prediction_nmi),
        "nmi": last.nmi,
        "nmiText": show_nmi(last.nmi),
        "skew": history.skew and history.skew[1],
        "skewText": history.skew_text,
        "count": len(history.turns),
        "last": history.turns[-1][0],
        "alerts": [event.round for event in history.events if event.alert],
        "events": [short_ids(_event_line(event)) for event in events],
        "missed": [
            f"Round {number}, {score.status}: {printable(score.reason or '')}"
            for number, score in missed
        ],
        "figures": own_figures(history),
        "confuses": confusions(history, log.class_names),
        "mixNote": sentence(note),
        "mix": [(name, round(share, 3)) for name, share in mix],
    }


def _words_to_find(history: ClientHistory, spells: Sequence[Spell]) -> str:
    """Return what the page says of a client, and the log's own words for that."""
    words = [history.state, history.band_text, *map(str, spells)]
    for problem in history.problems:
        heading = "what needs attention, confirmed" if problem.confirmed else "being watched"
        words += [heading, problem.term, problem.cause or "", printable(problem.message)]
    if any(spell.standing == "in quarantine" for spell in spells):
        words.append("quarantined, left out of the aggregate")
    if any(event.alert for event in history.events):
        words.append("alerts")
    return " ".join(words)


def _event_line(event: Event) -> str:
    line = f"Round {event.round}: {event.text}"
    if event.alert and (evidence := evidence_text(event.alert)):
        line += f" Evidence: {evidence}."
    return line


def _packed(turns: Floats) -> str:
    return base64.b64encode(turns.astype("<f4").tobytes()).decode()


def _quartiles(turns: Floats) -> list[list[list[float]]]:
    """Return a row for each signal and round: its number, and the clients' three quartiles."""
    turns = turns[np.argsort(turns[:, 0], kind="stable")]
    found: list[list[list[float]]] = [[] for _ in STORY_SIGNALS]
    for one_round in np.split(turns, np.flatnonzero(np.diff(turns[:, 0])) + 1):
        for rows, column in zip(found, one_round.T[1:], strict=True):
            if len(known := column[np.isfinite(column)]):
                rows.append([one_round[0, 0], *np.quantile(known, [0.25, 0.5, 0.75]).tolist()])
    return found
