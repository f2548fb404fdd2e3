"""Print what the monitor finds into Flower's log."""

import logging
from collections.abc import Iterable
from itertools import islice

from flwr_nmi.monitor import DriftMonitor
from flwr_nmi.records.problems import Alert
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.runtime.guard import logger
from flwr_nmi.runtime.text import printable
from flwr_nmi.views import console

_MOST_ERRORS = 3


def print_settings(monitor: DriftMonitor) -> None:
    for line in console.settings_lines(monitor.describe(), monitor.log_path):
        logger.info("%s", line)


def print_round(report: RoundReport, before: RoundReport | None) -> None:
    """Print a round, with what is new since the round `before`."""
    is_fine = report.is_measured and not report.status.is_fault
    for line in console.round_lines(report, before):
        logger.log(logging.INFO if is_fine else logging.WARNING, "%s", line)
    for line in console.alert_lines(report) + console.quarantine_lines(report):
        logger.warning("%s", line)
    for line in console.watching_lines(report):
        logger.info("%s", line)


def print_skipped_round(number: int, quarantined: int) -> None:
    logger.warning("NMI round %d: not scored; %d still quarantined.", number, quarantined)


def print_late_alerts(number: int, alerts: Iterable[Alert]) -> None:
    for alert in alerts:
        logger.warning("NMI round %d: %s", number, printable(alert.message))


def print_errors(errors: Iterable[tuple[str, str]]) -> None:
    """Print who raised what. These words never reach a report."""
    for who, words in islice(errors, _MOST_ERRORS):
        logger.warning("NMI: %s raised: %s", who, words)
