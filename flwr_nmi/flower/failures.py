"""Why a sampled client has no weights to score, in words."""

import re
from dataclasses import replace

from flwr_nmi.records.reports import ClientScore, Status
from flwr_nmi.runtime.text import printable

TIMED_OUT = ClientScore(Status.FAILED, "no reply came before the round's timeout", is_silent=True)

_WRAPPED = re.compile(r"<class '(?:[\w.<>]*\.)?(\w+)'>:<'(.*)'>", re.DOTALL)
_RAISED = re.compile(r"^[\w.]{0,200}(?:Error|Exception):", re.MULTILINE)
# What the SuperLink says for an offline node, an expired message and an unfinished upload.
_UNAVAILABLE = re.compile(
    r"(?:^|\(reason: )((?:Error: (?:Node|(?:Reply )?Message) Unavailable"
    r"|Reply message objects are unavailable)[^)]*)"
)
_READ_CHARACTERS = 20_000


def unreachable(reason: object) -> ClientScore:
    """For a node that the SuperLink answered for."""
    return replace(failure(f"no reply: {failure(reason).reason}"), is_silent=True)


def from_exception(error: BaseException) -> ClientScore:
    """The legacy API wraps every error reply in an exception, the SuperLink's own included."""
    detail = error.args[0] if len(error.args) == 1 else error
    reason = getattr(detail, "reason", None) or str(detail) or type(error).__name__
    unavailable = _UNAVAILABLE.search(str(reason))
    return unreachable(unavailable[1]) if unavailable else failure(reason)


def failure(reason: object) -> ClientScore:
    """An error's own words on one line, without Flower's wrapping or a traceback."""
    text, kind = str(reason).strip(), ""
    if wrapped := _WRAPPED.fullmatch(text):
        kind, text = f"{wrapped[1]}: ", wrapped[2]
    if "Traceback (most recent call last)" in text:
        text = text[-_READ_CHARACTERS:].strip()
        starts = [match.start() for match in _RAISED.finditer(text)]
        kind, text = "", text[starts[-1] :] if starts else text.rpartition("\n")[2]
    words = " ".join(f"{kind}{text[:_READ_CHARACTERS]}".split()).removesuffix(":")
    return ClientScore(Status.FAILED, printable(words or "an error reply with no reason"))
