"""Give every client one name for the whole run, through restarts of its node."""

import hashlib
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

from flwr_nmi.runtime.text import cap_name

_MOST_NODES = 1_000  # beyond this, those that claimed a name longest ago are forgotten
_ROUNDS_KEPT = 5  # the nodes of this many rounds are kept even beyond that limit


@dataclass(frozen=True)
class Node:
    """`awaits` is the name that it asked for, while another node that may be gone still holds it.

    A node `is_replaced` once another has taken over its name. If it `is_registered`, only
    another registered node can.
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

    connected: Container[str] | None = None
    silent: Container[str] = field(default_factory=frozenset)
    registered: Mapping[str, str] = field(default_factory=dict)

    def is_gone(self, node: str, claims: Container[str]) -> bool:
        if node in claims:
            return node in self.silent
        return self.connected is not None and node not in self.connected


def name_nodes(
    roster: Roster, claims: Mapping[str, object], presence: Presence
) -> tuple[Roster, dict[str, str]]:
    """The new roster, and a distinct name for each node in `claims` that was not replaced.

    A node keeps the first name that it is registered with or claims, so its error replies are
    named too. A name whose node is gone passes to the next node that claims it. One that is in
    use, or registered for another node, gains the node's id.
    """
    nodes = dict(roster)
    holders = {entry.name: node for node, entry in nodes.items() if not entry.is_replaced}

    def free_name(wanted: str, node: str) -> str:
        while holders.get(name := cap_name(wanted), node) != node or (
            name != node and name in claims
        ):
            wanted = f"{wanted} ({node})"
        return name

    answered = {node for node in claims if node not in presence.silent}
    registered = {node: name for node, name in presence.registered.items() if name}
    # Not in reply order, which varies. The registered come first, whether they were sampled or not.
    for node in (*sorted(registered), *sorted(answered - registered.keys())):
        if wanted := _wanted_name(nodes.get(node), registered.get(node) or claims[node]):
            holder = holders.get(wanted)
            is_reserved = holder and nodes[holder].is_registered and node not in registered
            if holder and presence.is_gone(holder, claims) and not is_reserved:
                nodes[holder] = replace(nodes[holder], is_replaced=True)
                del holders[wanted]
            name = free_name(wanted, node)
            awaits = None if name == wanted else wanted
            nodes[node] = Node(name, awaits, is_registered=node in registered)
            holders[name] = node
    for node, entry in nodes.items():
        if entry.awaits and holders.get(entry.awaits) in answered:  # both are alive
            nodes[node] = replace(entry, awaits=None)

    names = {
        node: nodes[node].name if node in nodes else free_name(node, node)
        for node in claims
        if node not in nodes or not nodes[node].is_replaced
    }
    names |= {node: free_name(node, node) for node in answered - names.keys()}
    kept = max(_MOST_NODES, _ROUNDS_KEPT * len(claims)) + len(registered)
    return dict(list(nodes.items())[-kept:]), names


def pseudonym(name: object) -> str:
    """What stands for a name in the state, with `per_client=False`."""
    return hashlib.sha256(ascii(str(name)).encode()).hexdigest()[:16]


def _wanted_name(entry: Node | None, claim: object) -> str | None:
    if entry and not entry.is_replaced:
        return entry.awaits
    return cap_name(str(claim)) if claim is not None and str(claim).strip() else None
