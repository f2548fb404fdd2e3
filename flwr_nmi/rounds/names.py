"""Give every client one name for the whole run, through restarts of its node."""

import hashlib
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass, field, replace

from flwr_nmi.runtime.text import cap_name

_MOST_NODES = 1_000  # beyond this, those that claimed a name longest ago are forgotten
_ROUNDS_KEPT = 5  # the nodes of this many rounds are kept even beyond that limit


@dataclass(frozen=True)
class Node:
    """What is known of one of Flower's nodes.

    `awaits` is the name that it asked for, while another node that may be gone still holds it.

    A node `is_replaced` once another has taken over its name. If it `is_registered`, only another
    registered node can.
    """

    name: str
    awaits: str | None = None
    is_replaced: bool = False
    is_registered: bool = False


Roster = Mapping[str, Node]  # by node id


@dataclass(frozen=True)
class Presence:
    """The nodes that are connected, if that is known, and those that did not answer this round.

    `registered` has the names that the SuperLink knows nodes by, which no client can choose.
    """

    connected: Collection[str] | None = None
    silent: Collection[str] = field(default_factory=frozenset)
    registered: Mapping[str, str] = field(default_factory=dict)

    def is_gone(self, node: str, claims: Container[str]) -> bool:
        """Return whether a node was asked and is silent, or else is known not to be connected."""
        if node in claims:
            return node in self.silent
        return self.connected is not None and node not in self.connected


@dataclass(frozen=True)
class Naming:
    """The new roster, and a name for each node that was asked about and was not replaced.

    `renamed` has the new name of each client that had to give its own up to a registered node.
    """

    roster: Roster
    names: dict[str, str]
    renamed: dict[str, str]


def name_nodes(
    roster: Roster,
    claims: Mapping[str, object],
    presence: Presence,
    known_by_id: Container[str] = (),
    hide: Callable[[object], str] = str,
) -> Naming:
    """Give each node in `claims` a distinct name.

    A node keeps the first name that it is registered with or claims, so its error replies are
    named too. One that is `known_by_id` already keeps that. The roster holds every id and name as
    `hide` gives it, so that the same rules apply whether or not names are withheld.
    """
    registered = {node: name for node, name in sorted(presence.registered.items()) if name}
    hidden = Presence(
        None if presence.connected is None else set(map(hide, presence.connected)),
        set(map(hide, presence.silent)),
        {hide(node): cap_name(hide(name)) for node, name in registered.items()},
    )
    # Not in reply order, which varies.
    wishes = {hide(node): _as_name(claims[node], hide) for node in sorted(claims)}
    namer = _Namer(roster, wishes, hidden)
    for node in registered:  # they come first, whether they were sampled or not
        if node not in known_by_id:
            namer.grant(hide(node), hidden.registered[hide(node)])
    for node in sorted(claims):
        if node not in presence.silent and (node not in registered or node in known_by_id):
            namer.grant(hide(node), wishes[hide(node)])
    found = namer.finish()
    names = {node: found[hide(node)] for node in claims if hide(node) in found}
    names |= {node: node for node, name in names.items() if name == hide(node)}
    kept = max(_MOST_NODES, _ROUNDS_KEPT * len(claims)) + len(registered)
    return Naming(dict(list(namer.nodes.items())[-kept:]), names, namer.renamed)


class _Namer:
    """Hands out one round's names. `wishes` has each node that is asked about, with its claim."""

    def __init__(
        self, roster: Roster, wishes: Mapping[str, str | None], presence: Presence
    ) -> None:
        self.nodes = dict(roster)
        self.renamed: dict[str, str] = {}
        self._wishes = wishes
        self._presence = presence
        self._holders = {
            entry.name: node for node, entry in roster.items() if not entry.is_replaced
        }
        self._registered_names = set(presence.registered.values())

    def grant(self, node: str, claim: str | None) -> None:
        """Give a node the name that it wants, or else that name with the node's id."""
        entry = self.nodes.get(node)
        wanted = entry.awaits if entry and not entry.is_replaced else claim
        if wanted is None:
            return
        is_registered = self._presence.registered.get(node) == wanted
        if holder := self._holders.get(wanted):
            self._take_from(holder, is_registered)
        name = self._free_name(wanted, node)
        self.nodes[node] = Node(
            name, None if name == wanted else wanted, is_registered=is_registered
        )
        self._holders[name] = node

    def finish(self) -> dict[str, str]:
        """Return the name of each node that answered, or that still has its name."""
        answered = {node for node in self._wishes if node not in self._presence.silent}
        for node, entry in self.nodes.items():
            if entry.awaits and self._holders.get(entry.awaits) in answered:  # both are alive
                self.nodes[node] = replace(entry, awaits=None)
        names = {}
        for node in self._wishes:
            known = self.nodes.get(node)
            if known and not known.is_replaced:
                names[node] = known.name
            elif known is None or node in answered:
                names[node] = self._free_name(node, node)
        return names

    def _take_from(self, holder: str, is_for_a_registered_node: bool) -> None:
        """Free the holder's name if it is gone, or if it only claimed a name that is registered."""
        entry = self.nodes[holder]
        if entry.is_registered and not is_for_a_registered_node:
            return
        if self._presence.is_gone(holder, self._wishes):
            del self._holders[entry.name]
            self.nodes[holder] = replace(entry, is_replaced=True)
        elif is_for_a_registered_node and self._presence.registered.get(holder) != entry.name:
            del self._holders[entry.name]
            name = self._free_name(entry.name, holder)
            self.nodes[holder] = Node(name)
            self._holders[name] = holder
            self.renamed[entry.name] = name

    def _free_name(self, wanted: str, node: str) -> str:
        while not self._is_free(cap_name(wanted), node):
            wanted = f"{wanted} ({node})"
        return cap_name(wanted)

    def _is_free(self, name: str, node: str) -> bool:
        is_held = self._holders.get(name, node) != node
        is_anothers_id = name != node and name in self._wishes
        is_reserved = name in self._registered_names and self._presence.registered.get(node) != name
        return not (is_held or is_anothers_id or is_reserved)


def pseudonym(name: object) -> str:
    """Return what stands for a name or a node's id in the state, with `per_client=False`."""
    return hashlib.sha256(ascii(str(name)).encode()).hexdigest()[:16]


def _as_name(claim: object, hide: Callable[[object], str]) -> str | None:
    return cap_name(hide(claim)) if claim is not None and str(claim).strip() else None
