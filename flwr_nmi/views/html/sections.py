"""What the templates are given: a page is a list of sections, each with a table or a chart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from flwr_nmi.views.tables import Table


@dataclass(frozen=True)
class Section:
    """One titled part of a page.

    `key` stays the same from round to round, so that a watched page can keep its state. `term` is
    the glossary's word for what it shows.
    """

    key: str
    title: str
    term: str | None = None
    remark: str | None = None
    figure: Any = None
    table: Table | None = None
    lines: Sequence[str] = ()
    legend: Literal["bands", "scale"] | None = None
    floor: float | None = None  # the lowest value on its colour scale
    is_folded: bool = False
