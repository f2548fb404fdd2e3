"""Give every node one name for the whole run."""

from collections.abc import Container, Mapping

from flwr_nmi.text import cap_name


class Roster:
    """A node keeps the first name that it claims, so its error replies are named too."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._taken: set[str] = set()

    def name(self, claims: Mapping[str, object]) -> dict[str, str]:
        """Map node ids to distinct names. A name that is taken gains the node's id."""
        for node in sorted(claims.keys() - self._names.keys()):  # not in reply order, which varies
            if claims[node] is not None and str(claims[node]).strip():
                self._names[node] = self._free(str(claims[node]), node, claims)
                self._taken.add(self._names[node])
        return {node: self._names.get(node) or self._free(node, node, claims) for node in claims}

    def _free(self, wanted: str, node: str, nodes: Container[str]) -> str:
        while (name := cap_name(wanted)) in self._taken or (name != node and name in nodes):
            wanted = f"{wanted} ({node})"
        return name
