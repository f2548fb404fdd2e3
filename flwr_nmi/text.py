"""Text that came from other machines, made safe to show."""

import hashlib
import re
import unicodedata

MAX_NAME = 64
MAX_REASON = 300

_HIDDEN = {"Cc", "Cf", "Cs", "Zl", "Zp"}  # controls, direction overrides, surrogates, line breaks
_JOINERS = "\u200c\u200d"  # part of ordinary spelling in Persian and Indic scripts


def shorten(text: str, limit: int) -> str:
    """Cut the middle out of a long text: names tend to differ at their ends."""
    if len(text) <= limit:
        return text
    tail = limit // 3
    return f"{text[: limit - tail - 1]}…{text[len(text) - tail :]}"


def printable(text: str, limit: int = MAX_NAME) -> str:
    """One line of at most `limit` characters, with those that steer a terminal spelled out."""
    text = shorten(text, limit)
    if text.isprintable():
        return text
    return shorten("".join(map(_spell, text)), limit)


def _spell(char: str) -> str:
    hidden = unicodedata.category(char) in _HIDDEN and char not in _JOINERS
    return ascii(char)[1:-1] if hidden else char


def metric_key(name: str) -> str:
    """A key that experiment trackers accept. A changed name gains a hash, to stay distinct."""
    key = re.sub(r"[^\w-]", "_", name)[:48]
    if key and key == name:
        return key
    return f"{key}-{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:8]}"


def describe(error: BaseException) -> str:
    """An exception as one short line."""
    message = " ".join(str(error).split())
    return printable(f"{type(error).__name__}: {message}".removesuffix(": "), MAX_REASON)


def plural(count: int, noun: str) -> str:
    """`1 client`, `2 clients`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
