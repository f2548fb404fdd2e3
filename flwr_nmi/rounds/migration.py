"""Migrate a state of an older version to today's. Every such migration is here."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from flwr_nmi.findings.behaviour.baselines import Baselines
from flwr_nmi.findings.behaviour.readings import NAMES
from flwr_nmi.findings.behaviour.shift import SHIFT_ROUNDS
from flwr_nmi.findings.client_table import ClientTable
from flwr_nmi.findings.heterogeneity.evidence import Source
from flwr_nmi.findings.heterogeneity.pooling import PooledEvidence, total_weight
from flwr_nmi.log.upgrade import WITHDRAWN_CAUSES
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import Check
from flwr_nmi.records.serialization import from_data, to_data
from flwr_nmi.rounds.names import pseudonym
from flwr_nmi.runtime.text import sentence, show_name
from flwr_nmi.tracker import CERTAIN, TURNS_TO_CLOSE

Data = dict[str, Any]

_BIASES = ("offsets", "shares", "logits")
_TINY = 1e-12
_BY_READING = ("level", "setting", "turns")
_DROPPED_COLUMNS = ("scatter", "latest", "log size", "shares", "flow")
# Where today's readings stood, by how many there were.
_READINGS_KEPT = {8: [0, 2, 3, 5, 7], 11: [0, 2, 4, 7, 10], 19: [0, 2, 4, 7, 17]}
_HARMFUL = 0.6  # the chance of harm from which those releases quarantined
_REPLY_CHECKS = {
    "example-count": Check.COUNT,
    "diverged": Check.BLOW_UP,
    "inputs": Check.INPUT_SCALE,
}
_START_CHECKS = {1: Check.NEW_START, 2: Check.OLD_START, 3: Check.OWN_START}  # by the turns needed


def migrated(state: Data, version: int, per_client: bool) -> Data:
    """Return a state's data in today's format. Version 1 differs from 2 only in its checksum."""
    if version <= 2:
        state = _from_version_2(state)
    if version <= 3:
        state = _from_version_3(state, per_client)
    if version <= 4:
        state = _from_version_4(state)
    if version <= 5:
        state = _from_version_5(state)
    return state


def _from_version_5(state: Data) -> Data:
    """Rename `fair_skill` in every grade and standing that the memories hold."""
    holders = ("quality", "achievements", "run_checks")
    renamed = {name: _with_todays_skill(state[name]) for name in holders if name in state}
    return state | renamed


def _with_todays_skill(memory: Data) -> Data:
    def rename(part: Data) -> Data:
        if "fair_skill" in part:
            part["bias_corrected_skill"] = part.pop("fair_skill")
        return part

    renamed: Data = json.loads(json.dumps(memory), object_hook=rename)
    return renamed


def _from_version_4(state: Data) -> Data:
    """Drop the readings that the baselines no longer have, and causes that are not given."""
    behaviour = state["behaviour"]
    baselines = _with_todays_readings(from_data(Baselines, behaviour["baselines"]))
    tracks = [_without_withdrawn_cause(track) for track in state["tracker"]["tracks"]]
    return state | {
        "behaviour": behaviour | {"baselines": to_data(baselines)},
        "tracker": state["tracker"] | {"tracks": tracks},
    }


def _without_withdrawn_cause(track: Data) -> Data:
    """Drop a track's cause if it is withdrawn. Its message still names it."""
    if track["last"].get("cause") in WITHDRAWN_CAUSES:
        return track | {"last": track["last"] | {"cause": None}}
    return track


def _from_version_3(state: Data, per_client: bool) -> Data:
    """Turn the skew's evidence into the band's. What else the band needs is gathered anew."""
    if not per_client:  # the roster had the nodes' raw ids
        state = state | {"roster": {pseudonym(n): entry for n, entry in state["roster"].items()}}
    totals = state["totals"] | {"has_nmi": state["totals"]["lowest"] is not None}
    skew = state["skew"]
    table = from_data(ClientTable, skew["clients"])
    columns = {}
    for index, measure in enumerate(_BIASES if table.names else ()):
        sums = table.columns["sums"][:, index]
        squares = table.columns["squares"][:, index]
        mean_square = np.mean(squares / total_weight(table.turns.astype(float))) + _TINY
        columns[measure] = (sums / np.sqrt(mean_square)).astype(np.float16)
        columns[f"squares of {measure}"] = (squares / mean_square).astype(np.float32)
        columns[f"turns of {measure}"] = table.turns.astype(np.float32)
    source = Source.CLASSES if table.names else None
    evidence = PooledEvidence(source, skew["rounds"], replace(table, columns=columns))
    return state | {"totals": totals, "heterogeneity": {"evidence": to_data(evidence)}}


def _from_version_2(state: Data) -> Data:
    """Gather the troubles that each finding followed by itself into the one tracker."""
    alerts = state["alerts"]
    evaluations = state.get("sites", {})
    return state | {
        "tracker": {"tracks": [*_of_clients(state), *_of_the_run(state)]},
        "totals": state["health"],
        "evaluations": evaluations | {"clients": evaluations.get("sites", {})},
        "attendance": alerts["attendance"],
        "behaviour": alerts,
    }


def _with_todays_readings(baselines: Baselines) -> Baselines:
    """Keep today's readings, and the diagonal where versions 1 and 2 had a whole matrix."""
    kept = _READINGS_KEPT[len(baselines.noise)]
    old = baselines.clients.columns
    columns = {
        name: column[:, kept] if name in _BY_READING else column
        for name, column in old.items()
        if name not in _DROPPED_COLUMNS
    }
    shares = old.get("shares")
    flow = old.get("flow")
    if shares is not None:
        columns["own_change"] = shares if flow is None else flow.diagonal(axis1=1, axis2=2)
    common = {name: levels for name, levels in baselines.common.items() if name in NAMES}
    return Baselines(replace(baselines.clients, columns=columns), common, baselines.noise[kept])


def _track(client: str | None, check: str, old: Data, text: str, **seen: Any) -> Data:
    """Make a track of `old`, which followed a trouble with its `since` and any counts."""
    who = "the run" if client is None else show_name(client)
    message = f"{who} is at fault since round {old['since']}: {text}."
    message = sentence(message) if client is None else message
    last = {"client": client, "check": check, "level": CERTAIN, "message": message} | seen
    calm_turns = old.get("calm_turns", old.get("clean_turns", 0))
    defaults = {"as_of": old["since"], "turns": TURNS_TO_CLOSE}
    return defaults | old | {"calm_turns": calm_turns, "last": last}


def _of_streak(client: str | None, check: str, streak: Data, kind: str) -> Data:
    fault = streak["fault"]
    seen = {name: fault[name] for name in ("cause", "evidence", "is_harmful") if name in fault}
    seen |= {"kind": kind, "turns_to_open": fault["turns"]}
    return _track(client, check, streak, fault["text"], **seen)


def _of_clients(state: Data) -> Iterator[Data]:
    alerted = state["health"]["alerted"]
    for name, episode in state["alerts"]["episodes"].items():
        cause = episode["told"]
        diagnosis = episode["diagnosis"]
        seen = {"kind": episode["kind"], "level": episode["level"], "cause": cause}
        seen["confirmed"] = not episode.get("is_explained")
        seen["is_harmful"] = diagnosis["harm"] >= _HARMFUL
        old = episode | {"turns": diagnosis["turns"]}
        yield _track(name, Check.BEHAVIOUR, old, cause or "the cause is unclear", **seen)
    for name, streak in state.get("client_checks", {}).get("streaks", {}).items():
        fault = streak["fault"]
        check = _REPLY_CHECKS.get(fault["cause"]) or _START_CHECKS[fault["turns"]]
        yield _of_streak(name, check, streak, alerted.get(name, {}).get("kind", "client-outlier"))
    for name, trouble in state["health"]["broken"].items():
        status = trouble["kind"]
        old = trouble | {"is_open": not trouble.get("is_minor")}
        check = Check.REPLY if status == "failed" else Check.WEIGHTS
        cause = Cause.DIVERGED if status in ("non-finite", "collapsed") else None
        seen = {"kind": "client-failed", "cause": cause, "status": status, "turns_to_close": 1}
        yield _track(name, check, old, status, **seen)
    for name, collapse in state.get("sites", {}).get("collapses", {}).items():
        since = collapse["since"]
        why = collapse["sentence"]
        message = f"The model fails {show_name(name)} since round {since}: {why}."
        seen = {"kind": "client-underserved", "message": message, "turns_to_close": 1}
        yield _track(name, Check.EVALUATION, collapse, "", **seen)


def _of_the_run(state: Data) -> Iterator[Data]:
    health = state["health"]
    quality = state["quality"]
    if streak := state.get("run_checks", {}).get("streak"):
        yield _of_streak(None, streak["fault"]["cause"], streak, "run-fault")
    if (since := quality["damaged_since"]) is not None:
        message = sentence(quality["damage"])
        yield _track(None, Check.DAMAGE, {"since": since}, "", message=message, turns_to_close=1)
    if rounds := health["broken_rounds"]:
        text = f"its rounds are {rounds['kind']}"
        yield _track(None, Check.ROUND, rounds, text, status=rounds["kind"], turns_to_close=1)
    if shift := health["shift"]:
        message = f"Most clients moved at once in round {shift['since']}."
        seen = {"kind": shift["kind"], "message": message, "turns_to_close": SHIFT_ROUNDS}
        yield _track(None, Check.SHIFT, shift | {"calm_turns": shift["age"]}, "", **seen)
