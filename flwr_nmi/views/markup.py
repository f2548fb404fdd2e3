"""The one way in which text from a log reaches HTML, and the pieces that a page is made of."""

import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from flwr_nmi.runtime.text import printable, show_name
from flwr_nmi.views.phrases import TERMS, explain
from flwr_nmi.views.tables import Table
from flwr_nmi.views.verdict import Answer, Tone

# Flower's ids are random 64-bit numbers.
NODE_ID = re.compile(r"(?<![\w.,-])(\d{4})\d{8,12}(\d{4})(?![\w-])")
_SIGNS = {"good": "✓", "bad": "!", "unknown": "?"}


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
    body = (wrap("tr", (wrap("td", c) for c in zip(labels, row, strict=True))) for row in rows)
    return wrap("table", [wrap("thead", [head]), wrap("tbody", body)], style)


def banner(tone: Tone, headline: str) -> str:
    sign = f'<span class="sign" aria-hidden="true">{_SIGNS[tone]}</span>'
    return wrap("div", [sign, tag("strong", headline)], f"verdict {tone}")


def card(answer: Answer) -> str:
    parts = [tag("span", answer.topic, "topic"), tag("p", answer.text, "text")]
    for title, text in (("Evidence", answer.evidence), ("Try", answer.advice)):
        parts += [wrap("p", [f"<b>{title}:</b> ", tag("span", text)])] if text else []
    parts += [folded("What is that?", note(answer.term))] if answer.term in TERMS else []
    parts += [client_button(answer.client)] if answer.client is not None else []
    return wrap("div", parts, "card")


def client_button(name: str) -> str:
    """The script finds the client by this text."""
    return tag("button", show_name(name), "client")


def chart(figure: Any) -> str:
    """A Plotly figure, which the page's script draws."""
    return f'<div class="chart"></div>{data_script(figure.to_json())}'


def note(*terms: str | None) -> str:
    known = (term for term in dict.fromkeys(terms) if term is not None and term in TERMS)
    return tag("p", " ".join(map(explain, known)), "note")


def folded(title: str, markup: str) -> str:
    return wrap("details", [tag("summary", title), markup])


def data_script(text: str) -> str:
    escaped = text.replace("<", "\\u003c")  # so that no name can close the script
    return f'<script type="application/json">{escaped}</script>'
