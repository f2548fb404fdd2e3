"""Text that came from other machines, made safe to show."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence

MAX_NAME = 64
MAX_REASON = 400

_HIDDEN = {"Cc", "Cf", "Cs", "Zl", "Zp"}  # controls, direction overrides, surrogates, line breaks
_JOINERS = "\u200c\u200d"  # part of ordinary spelling in Persian and Indic scripts


def cap_name(name: str) -> str:
    """Return at most `MAX_NAME` characters. A cut name ends in a hash, to stay distinct."""
    return name if len(name) <= MAX_NAME else f"{name[: MAX_NAME - 9]}…{_digest(name)}"


def show_name(name: str) -> str:
    """Return a capped name on one line, with the characters that steer a terminal spelled out."""
    return cap_name(_spelled(cap_name(name)))


def show_names(names: Sequence[str], most: int = 3) -> str:
    """Join names, as in "a and b" or "a, b, c and 2 more clients"."""
    shown = [show_name(name) for name in names[:most]]
    if len(names) > most:
        shown.append(plural(len(names) - most, "more client"))
    if len(shown) < 2:
        return "".join(shown)
    return f"{', '.join(shown[:-1])} and {shown[-1]}"


def show_class(index: int, class_names: Sequence[str]) -> str:
    """Return a class's name in quotes, or its number if it has no name."""
    return f'"{show_name(class_names[index])}"' if index < len(class_names) else f"class {index}"


def printable(text: str, limit: int = MAX_REASON) -> str:
    """Return up to `limit` characters, with those that steer a terminal spelled out."""
    text = _spelled(text[: limit + 1])
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def _spelled(text: str) -> str:
    return text if text.isprintable() else "".join(map(_spell, text))


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]


def _spell(char: str) -> str:
    hidden = unicodedata.category(char) in _HIDDEN and char not in _JOINERS
    return ascii(char)[1:-1] if hidden else char


def metric_key(name: str) -> str:
    """Return a key that experiment trackers accept.

    A changed name gains a hash, to stay distinct.
    """
    key = re.sub(r"[^\w-]", "_", name)[:48]
    if key and key == name:
        return key
    return f"{key}-{_digest(name)}"


def describe(error: BaseException) -> str:
    """Return an exception as one short line."""
    message = " ".join(str(error).split())
    return printable(f"{type(error).__name__}: {message}".removesuffix(": "), 200)


def show_nmi(value: float | None) -> str:
    """Return two decimals, never rounded up into the next band or to a perfect 1."""
    if value is None:
        return "-"
    rounded = round(value, 2)
    if rounded > value and rounded in (0.2, 0.4, 0.6, 0.8, 1.0):
        rounded -= 0.01
    return f"{rounded:.2f}"


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 client" and "2 clients"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def words_in(name: object) -> set[str]:
    """Return an identifier's words in the singular: "AuxLogits_2" has "aux" and "logit"."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name))
    return {_singular(word.lower()) for word in words}


def _singular(word: str) -> str:
    return word if word.endswith("ss") else word.removesuffix("s")


def sentence(text: str) -> str:
    """Return the text with a capital letter and a full stop."""
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."
