"""All that one round hands to the next, and how it is saved and checked."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, get_type_hints

import msgspec

from flwr_nmi.findings.memories import Memories
from flwr_nmi.measuring.global_models import LastGlobalModel, SavedGlobalModel
from flwr_nmi.measuring.updates import RecentWeights
from flwr_nmi.records.serialization import from_data, to_data
from flwr_nmi.records.verdict import RunTotals
from flwr_nmi.rounds.migration import migrated
from flwr_nmi.rounds.names import Roster
from flwr_nmi.rounds.scheduling import Numbering, Turns
from flwr_nmi.runtime.text import describe, printable
from flwr_nmi.tracker import Tracker

_FORMAT = "flwr-nmi-state"
_VERSION = 6
_UNCHECKED_VERSION = 1  # the same as version 2, without a checksum

# Options that change when and where models are scored, or how many alerts there are,
# but not what a score means.
_FREE_OPTIONS = {"batch_size", "device", "every", "max_clients", "max_samples", "sensitivity"}
_FREE_OPTIONS |= {"call", "task_is_assumed", "label_mix", "class_names", "speedups", "thresholds"}

_OF_THE_HEADER = ("settings", "data", "architecture")
_SCORING = ("layers", "task", "n_clusters", "clustering_method", "random_state", "average")

Header = Mapping[str, Any]  # as `DriftMonitor.describe` gives


@dataclass(frozen=True)
class MonitorState:
    """All that one round hands to the next. It never changes: `commit` makes the next one."""

    roster: Roster = field(default_factory=dict)
    turns: Turns = field(default_factory=dict)
    last_global: LastGlobalModel = field(default_factory=LastGlobalModel)
    quarantined: tuple[str, ...] = ()
    tracker: Tracker = field(default_factory=Tracker)
    totals: RunTotals = field(default_factory=RunTotals)
    numbering: Numbering = field(default_factory=Numbering)
    memories: Memories = field(default_factory=Memories)
    recent: RecentWeights = field(default_factory=RecentWeights)

    @property
    def watches_outputs(self) -> bool | None:
        """Whether the outputs stand in for the features, or `None` while that is open.

        The first NMI settles it, so that no series mixes two layers.
        """
        if self.last_global.watches_outputs:
            return True
        return False if self.totals.has_nmi else None


# The saved type of each part. The memories stand beside them. Weights are not saved.
_PARTS = get_type_hints(MonitorState) | {"last_global": SavedGlobalModel}
del _PARTS["memories"], _PARTS["recent"]


def save_state(state: MonitorState, header: Header) -> dict[str, Any]:
    """Return the state as JSON-ready data, with the set-up that it belongs to."""
    saved = {
        "format": _FORMAT,
        "version": _VERSION,
        **to_data({part: header[part] for part in _OF_THE_HEADER}),
        "state": state_to_data(state),
    }
    return saved | {"checksum": _checksum(saved)}


def load_state(saved: Mapping[str, Any], header: Header) -> MonitorState:
    """Read a saved state of any version.

    Raise `ValueError` unless it is intact, and from a monitor like the one with `header`.
    """
    if not isinstance(saved, Mapping) or saved.get("format") != _FORMAT:
        raise ValueError("this is not a monitor's state; pass what state_dict() returned")
    if saved.get("version") not in range(1, _VERSION + 1):
        raise ValueError(
            f"the state has version {saved.get('version')!r:.20}, but this flwr-nmi reads up to "
            f"version {_VERSION}; load it with the release that saved it"
        )
    try:
        data = migrated(saved["state"], saved["version"], saved["settings"]["per_client"])
        state = _state_from_data(data)
        cause = find_mismatch(saved, header)
        checksum = _checksum(saved)
        has_checksum = saved["version"] != _UNCHECKED_VERSION or "checksum" in saved
        if has_checksum and saved["checksum"] != checksum:
            raise ValueError("it differs from what was saved")
    except Exception as error:  # NumPy alone raises five kinds of error for a damaged array
        raise ValueError(
            f"the state is damaged ({describe(error)}); load an earlier one"
        ) from error
    if cause:
        raise ValueError(
            f"the state does not fit this monitor: {cause}; "
            "build the monitor as it was built then, or go on without the state"
        )
    return state


def state_to_data(state: MonitorState) -> Any:
    """Return the state's parts as JSON-ready data, with the findings' memories among them."""
    parts = {name: getattr(state, name) for name in _PARTS}
    last = state.last_global
    parts["last_global"] = SavedGlobalModel(last.clustering, last.inherited, last.watches_outputs)
    return to_data(parts | vars(state.memories))


def _state_from_data(data: Any) -> MonitorState:
    fields: list[Any] = list(_PARTS.items())
    parts = msgspec.structs.asdict(from_data(msgspec.defstruct("State", fields), data))
    memories = from_data(Memories, data)
    parts["last_global"] = LastGlobalModel(**vars(parts["last_global"]))
    return MonitorState(**parts, memories=memories)


def _checksum(saved: Mapping[str, Any]) -> str:
    """Return a digest of a saved state, or raise `ValueError` if it holds NaN.

    The digest stays the same if a JSON writer sorts the keys, or writes 1.0 as 1.
    """
    parts = [saved[key] for key in ("version", *_OF_THE_HEADER, "state")]
    as_floats = json.loads(json.dumps(parts, allow_nan=False), parse_int=float)
    return hashlib.sha256(json.dumps(as_floats, sort_keys=True).encode()).hexdigest()[:16]


def scoring_fingerprint(header: Header) -> str:
    """Return a digest that is equal for a client and a server whose scores mean the same."""
    shared = [header["data"]["fingerprint"], *(header["settings"][name] for name in _SCORING)]
    return hashlib.sha256(ascii(shared).encode()).hexdigest()[:16]


def find_mismatch(theirs: Header, ours: Header) -> str | None:
    """Return why scores made under one header cannot be continued under the other, or `None`."""
    then = theirs["settings"]
    now = ours["settings"]
    if then.get("model") != now["model"]:
        return printable(f"it is from another model ({then.get('model')}, not {now['model']})")
    if theirs.get("architecture", ours["architecture"]) != ours["architecture"]:
        return f"it is from another model (a {now['model']} with other layers or shapes)"
    if theirs["data"].get("fingerprint") != ours["data"]["fingerprint"]:
        counts = f"{theirs['data'].get('samples')} samples then, {ours['data']['samples']} now"
        return printable(f"it is from other public data ({counts})")
    changed = [
        f"{name} was {then[name]!r} and is {value!r}"
        for name, value in now.items()
        if name in then and then[name] != value and name not in _FREE_OPTIONS
    ]
    return printable(f"it is from other options ({', '.join(changed)})") if changed else None
