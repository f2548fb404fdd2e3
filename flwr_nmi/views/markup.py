"""The one way in which text from a log reaches HTML."""

from collections.abc import Iterable, Sequence
from html import escape

from flwr_nmi.runtime.text import printable


def tag(name: str, text: object, style: str = "") -> str:
    return wrap(name, [escape(printable(str(text), 1_000))], style)


def wrap(name: str, markup: Iterable[str], style: str = "") -> str:
    """An element around what is HTML already."""
    attribute = f' class="{style}"' if style else ""
    return f"<{name}{attribute}>{''.join(markup)}</{name}>"


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], style: str = "") -> str:
    head = wrap("tr", (tag("th", column) for column in columns))
    body = (wrap("tr", (tag("td", cell) for cell in row)) for row in rows)
    return wrap("table", [wrap("thead", [head]), wrap("tbody", body)], style)
