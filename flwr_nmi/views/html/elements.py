"""The pieces that every page is made of."""

import plotly.graph_objects as go

from flwr_nmi.runtime.text import show_name
from flwr_nmi.views.markup import tag, wrap
from flwr_nmi.views.phrases import TERMS, explain
from flwr_nmi.views.verdict import Answer, Tone

_SIGNS = {"good": "✓", "bad": "!", "unknown": "?"}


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


def chart(figure: go.Figure) -> str:
    return f'<div class="chart"></div>{data_script(figure.to_json())}'


def note(*terms: str | None) -> str:
    known = (term for term in dict.fromkeys(terms) if term is not None and term in TERMS)
    return tag("p", " ".join(map(explain, known)), "note")


def folded(title: str, markup: str) -> str:
    return wrap("details", [tag("summary", title), markup])


def data_script(text: str) -> str:
    escaped = text.replace("<", "\\u003c")  # so that no name can close the script
    return f'<script type="application/json">{escaped}</script>'
