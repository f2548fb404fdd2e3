"""Give every node one name for the whole run."""

from collections.abc import Mapping

from flwr_nmi.text import cap_name

Roster = Mapping[str, str]  # node id to name


def name_nodes(roster: Roster, claims: Mapping[str, object]) -> tuple[Roster, dict[str, str]]:
    """The new roster, and a distinct name for each node in `claims`.

    A node keeps the first name that it claims, so its error replies are named too. A name that
    is taken gains the node's id.
    """
    names, taken = dict(roster), set(roster.values())

    def free_name(wanted: str, node: str) -> str:
        while (name := cap_name(wanted)) in taken or (name != node and name in claims):
            wanted = f"{wanted} ({node})"
        return name

    for node in sorted(claims.keys() - names.keys()):  # not in reply order, which varies
        if claims[node] is not None and str(claims[node]).strip():
            names[node] = free_name(str(claims[node]), node)
            taken.add(names[node])
    return names, {node: names.get(node) or free_name(node, node) for node in claims}
