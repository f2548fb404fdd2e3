"""Say why a client sent no weights, from the error that Flower relays."""

import re
from dataclasses import dataclass

from flwr_nmi.records.reports import ClientScore
from flwr_nmi.records.statuses import Status
from flwr_nmi.runtime.text import cap_name, describe, printable

TIMED_OUT = ClientScore(Status.FAILED, "no reply came before the round's timeout", is_silent=True)

_WRAPPED = re.compile(r"<class '(?:[\w.<>]*\.)?(\w+)'>:<'(.*)'>", re.DOTALL)
_RELAYED = re.compile(r"Message contains an Error \(reason: (.*)\)\. It originated", re.DOTALL)
_RAISED = re.compile(r"^[\w.]{0,200}(?:Error|Exception):", re.MULTILINE)
_ERROR_TYPE = re.compile(r"(?:[\w.]{0,200}\.)?(\w{0,60}(?:Error|Exception))(?:[:(]|$)")
# What the SuperLink says for an offline node, an expired message and an unfinished upload.
_UNAVAILABLE = re.compile(
    r"(?:^|\(reason: )((?:Error: (?:Node|(?:Reply )?Message) Unavailable"
    r"|Reply message objects are unavailable)[^)]*)"
)
_READ_CHARACTERS = 20_000


@dataclass(frozen=True)
class Failure:
    """Why a client sent no weights.

    An error's `words` may quote the client's data. So they go to the console alone, and `score`,
    which goes into the log, holds no more than the error's type.
    """

    score: ClientScore
    words: str | None = None


def unreachable(reason: object) -> Failure:
    """Return the outcome for a node that the SuperLink answered for.

    The words are the SuperLink's own.
    """
    words = printable(f"no reply: {error_words(reason)}")
    return Failure(ClientScore(Status.FAILED, words, is_silent=True))


def from_exception(error: BaseException) -> Failure:
    """Read an exception of the legacy API, which wraps every error reply in one."""
    detail = error.args[0] if len(error.args) == 1 else error
    relayed = _RELAYED.match(str(error))
    reason = relayed[1] if relayed else getattr(detail, "reason", None)
    unavailable = _UNAVAILABLE.search(str(reason or detail))
    return unreachable(unavailable[1]) if unavailable else failure(reason or describe(error))


def failure(reason: object) -> Failure:
    """Return the outcome of an error reply, with only the error's type in its score."""
    words = error_words(reason)
    wrapped = _WRAPPED.fullmatch(str(reason).strip())
    named = _ERROR_TYPE.match(words)
    kind = named or wrapped
    what = f"it raised {cap_name(kind[1])}" if kind else "an error reply"
    return Failure(ClientScore(Status.FAILED, what), words)


def error_words(reason: object) -> str:
    """Return an error's own words on one line, without Flower's wrapping or a traceback."""
    text = str(reason).strip()
    kind = ""
    if wrapped := _WRAPPED.fullmatch(text):
        kind = f"{wrapped[1]}: "
        text = wrapped[2]
    if "Traceback (most recent call last)" in text:
        text = text[-_READ_CHARACTERS:].strip()
        starts = [match.start() for match in _RAISED.finditer(text)]
        kind = ""
        text = text[starts[-1] :] if starts else text.rpartition("\n")[2]
    words = " ".join(f"{kind}{text[:_READ_CHARACTERS]}".split()).removesuffix(":")
    return printable(words or "it gave no reason")
