"""Rich tables in which every cell is `Text`, so that nothing is read as markup."""

from collections.abc import Container, Iterable, Iterator, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from flwr_nmi.views.phrases import explain

_NUMBERS = {"round", "NMI", "min", "mean", "AMI", "CKA", "update", "examples", "scored"}
_NUMBERS |= {"accuracy", "balanced", "loss", "skew", "reversal", "its own", "peers"}


def table(
    title: str, names: Sequence[str], rows: list[list[str]], numbers: Container[str] = ()
) -> Iterator[RenderableType]:
    """`numbers` are further columns of figures. Their names are clients' text, and may wrap."""
    if not rows:
        return
    columns = (
        Column(
            Text(name),
            justify="right" if name.rstrip("*") in _NUMBERS or name in numbers else "left",
            no_wrap=name not in ("client", "layer", "") and name not in numbers,
            overflow="fold",
        )
        for name in names
    )
    grid = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for row in rows:
        grid.add_row(*(Text(str(cell)) for cell in row))
    yield Text(f"\n{title}", "bold")
    yield grid


def footnotes(terms: Iterable[str]) -> Iterator[Text]:
    return (Text(explain(term), "dim") for term in dict.fromkeys(terms))


def figure(value: float | None, style: str = ".2f") -> str:
    return "-" if value is None else format(value, style)
