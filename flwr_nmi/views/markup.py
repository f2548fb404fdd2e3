"""The one way in which text from a log reaches HTML."""

import re
from collections.abc import Iterable, Sequence
from html import escape

from flwr_nmi.runtime.text import printable
from flwr_nmi.views.tables import Table

# Flower's ids are random 64-bit numbers.
NODE_ID = re.compile(r"(?<![\w.,-])(\d{4})\d{8,12}(\d{4})(?![\w-])")


def short_ids(text: str) -> str:
    return NODE_ID.sub(r"\1…\2", text)


def tag(name: str, text: object, style: str = "") -> str:
    return wrap(name, [escape(short_ids(printable(str(text), 1_000)))], style)


def wrap(name: str, markup: Iterable[str], style: str = "") -> str:
    """An element around what is HTML already."""
    attribute = f' class="{style}"' if style else ""
    return f"<{name}{attribute}>{''.join(markup)}</{name}>"


def draw(table: Table, style: str = "") -> str:
    rows = ([tag("span", cell) for cell in row] for row in table.rows)
    return html_table(table.columns, rows, style)


def html_table(columns: Sequence[str], rows: Iterable[Sequence[str]], style: str = "") -> str:
    """Its cells are HTML already. With the style "labelled", each names its column on a phone."""
    head = wrap("tr", (tag("th", column) for column in columns))
    labels = [tag("span", column, "label") * ("labelled" in style) for column in columns]
    body = (
        wrap("tr", (wrap("td", cell) for cell in zip(labels, row, strict=True))) for row in rows
    )
    return wrap("table", [wrap("thead", [head]), wrap("tbody", body)], style)
