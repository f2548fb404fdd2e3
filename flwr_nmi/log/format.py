"""What the log's reader and writer agree on: its version, its limits and its two kinds of line."""

from dataclasses import replace
from typing import Any

from flwr_nmi.records.reports import RoundReport
from flwr_nmi.records.serialization import from_data

FORMAT = "flwr-nmi-log"
VERSION = 3
UPDATE = "update"  # the key of a line that adds to the round before it
MAX_LINE = 32 << 20
MAX_DEPTH = 16


class LogError(ValueError):
    """A log cannot be read. The message is one sentence for the user."""


class LogNotFoundError(LogError, FileNotFoundError):
    """There is no log at the path."""


def decode_round(value: Any) -> RoundReport:
    """Read a round's line, or raise `ValueError` for anything but a round."""
    return from_data(RoundReport, value)


def apply_update(report: RoundReport, update: dict[str, Any]) -> RoundReport:
    """Return the round with each field of the update in place of its own."""
    changed = decode_round({"round": report.round, "status": str(report.status)} | update)
    return replace(report, **{name: vars(changed)[name] for name in vars(changed).keys() & update})
