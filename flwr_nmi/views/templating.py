"""The one way in which text from a log reaches HTML: through a template that escapes it."""

import re
from typing import Any

from jinja2 import Environment, StrictUndefined

from flwr_nmi.runtime.text import printable

# Flower's ids are random 64-bit numbers.
NODE_ID = re.compile(r"(?<![\w.,-])(\d{4})\d{8,12}(\d{4})(?![\w-])")
_LONGEST_TEXT = 1_000


def short_ids(text: str) -> str:
    """Shorten each node id in a text to its first and last four digits."""
    return NODE_ID.sub(r"\1…\2", text)


def new_environment(**options: Any) -> Environment:
    """Return a Jinja environment that escapes every value, and makes it printable."""
    return Environment(
        autoescape=True,
        finalize=_readable,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        **options,
    )


def _readable(value: Any) -> Any:
    is_plain_text = isinstance(value, str) and not hasattr(value, "__html__")
    return short_ids(printable(value, _LONGEST_TEXT)) if is_plain_text else value
