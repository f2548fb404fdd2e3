"""The stretches of rounds in which a client was suspected, needed attention or was left out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from flwr_nmi.records.reports import WITHHELD, RoundReport

Standing = Literal["suspected", "needed attention", "in quarantine"]


@dataclass(frozen=True)
class Spell:
    """The rounds from `first` to `last`, in all of which a client had one standing."""

    standing: Standing
    first: int
    last: int
    is_open: bool = True

    def __str__(self) -> str:
        if self.is_open:
            return f"{self.standing.replace('needed', 'needs')} since round {self.first}"
        if self.first == self.last:
            return f"{self.standing} in round {self.first}"
        return f"{self.standing} in rounds {self.first} to {self.last}"


def spells_of(rounds: Sequence[RoundReport]) -> dict[str, list[Spell]]:
    """Return each client's spells, in the order in which they began."""
    spells: dict[str, list[Spell]] = {}
    places: dict[tuple[str, Standing], int] = {}  # of the open ones
    held: tuple[str, ...] = ()
    for report in rounds:
        held = report.held_after(held)
        now = _standings(report, held)
        for name, standing in places.keys() - set(now):
            place = places.pop((name, standing))
            spells[name][place] = replace(spells[name][place], is_open=False)
        for name, standing in now:
            own = spells.setdefault(name, [])
            place = places.setdefault((name, standing), len(own))
            if place == len(own):
                own.append(Spell(standing, report.round, report.round))
            own[place] = replace(own[place], last=report.round)
    return spells


def _standings(report: RoundReport, held: Sequence[str]) -> list[tuple[str, Standing]]:
    confirmed = {problem.client for problem in report.problems if problem.confirmed}
    found: list[tuple[str, Standing]] = [
        (name, "needed attention" if name in confirmed else "suspected")
        for name in dict.fromkeys(problem.client for problem in report.problems)
        if name is not None
    ]
    found += [(name, "in quarantine") for name in held]
    return [(name, standing) for name, standing in found if name != WITHHELD]
