"""The few lines a round that go to Flower's log."""

import heapq
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr_nmi.records.causes import advice
from flwr_nmi.records.reports import AlertKind, Check, RoundReport, Status
from flwr_nmi.runtime.text import plural, printable, show_name, show_nmi
from flwr_nmi.views.clients import figures_text
from flwr_nmi.views.phrases import (
    WATCHES_OUTPUTS,
    calibration_text,
    differences_text,
    groups_text,
    names_text,
    quality_text,
    skew_text,
)

_MOST = 3
_NOT_STUDIED = "how often alerts are right has not been studied for this task"


def settings_lines(header: Mapping[str, Any], log_path: Path | None) -> list[str]:
    settings, data = header["settings"], header["data"]
    samples = f"{data['samples']:,} public samples"
    assumed = ", to judge by the shape alone; if not, pass task" * settings["task_is_assumed"]
    return [
        "NMI monitor:",
        f"  watching: {', '.join(settings['layers'])} in {settings['model']}, on {samples}",
        f"  call: {printable(settings['call'])}",
        f"  predictions: {printable(settings['output'] or 'none are read')}",
        f"  task: {settings['task']}{assumed}",
        *[f"  note: {_NOT_STUDIED}"] * (settings["task"] in ("multilabel", "embedding")),
        f"  clusters: {settings['n_clusters']}, {settings['clustering_method']}, "
        f"against the {settings['reference']} model",
        *([f"  calibration: {settings['calibration']}"] if settings["calibration"] else []),
        f"  log: {log_path or 'none (pass log_dir to keep one)'}",
    ]


def round_lines(report: RoundReport, before: RoundReport | None = None) -> list[str]:
    """A handful of lines, however many clients there are. `before` is the last round."""
    title, reason = f"NMI round {report.round}", printable(report.reason or "")
    if report.nmi is None:
        lines = [
            f"{title}: {report.status}: {reason.removesuffix('.')}. {quality_text(report)}".rstrip()
        ]
    else:
        clients = plural(report.counts.get(Status.OK, 0), "client")
        score = f"{show_nmi(report.nmi)} over {clients} (drift band: {report.band})"
        lines = [f"{title}: {score}, in {report.seconds:.2f} s. {quality_text(report)}".rstrip()]
        lines += [f"  {report.status}: {reason}"] if reason else []
    if report.accuracy_reason and (text := figures_text([before, report] if before else [report])):
        lines.append(f"  clients: {text}")
    if report.watches_outputs and not (before and before.watches_outputs):
        lines.append(f"  {WATCHES_OUTPUTS}")
    lines += _news_of_data(report, before)
    lines += [f"  recovered: {names_text(report.recovered)}"] if report.recovered else []
    if report.calibrated_band or report.calibration_seconds is not None:
        cost = (
            f" (references took {report.calibration_seconds:.2f} s)"
            if report.calibration_seconds
            else ""
        )
        lines.append(f"  calibrated: {calibration_text(report)}{cost}")
    scored = ((c.nmi, name, c.band) for name, c in report.clients.items() if c.nmi is not None)
    if lowest := heapq.nsmallest(_MOST, scored):
        listed = ", ".join(
            f"{show_name(name)} {show_nmi(nmi)} ({band})" for nmi, name, band in lowest
        )
        lines.append(f"  lowest: {listed}")
    unscored = ((status, n) for status, n in report.counts.items() if status != Status.OK)
    return lines + [_unscored_line(report, status, count) for status, count in unscored]


def alert_lines(report: RoundReport) -> list[str]:
    """Clients that failed are left out, as `round_lines` has them."""
    alerts = [alert for alert in report.alerts if alert.kind is not AlertKind.CLIENT_FAILED]
    lines = []
    for alert in alerts[:_MOST]:
        lines.append(f"  {printable(alert.message)}")
        lines += [f"    Try: {advice(alert.cause)}"] * (alert.cause in report.run_faults)
    if len(alerts) > _MOST:
        lines.append(f"  and {len(alerts) - _MOST:,} more alerts; see flwr-nmi show")
    lasting = (p for p in report.problems if p.check == Check.DAMAGE and p.since < report.round)
    return lines + [f"  {printable(problem.message)}" for problem in lasting]


def quarantine_lines(report: RoundReport) -> list[str]:
    listed = {"left out of the aggregate": report.quarantined, "back in it": report.returned}
    lines = [
        f"  quarantine, {what}: {names_text(names)}" for what, names in listed.items() if names
    ]
    reason = report.quarantine_reason
    return lines + ([f"  quarantine: {printable(reason)}"] if reason else [])


def _news_of_data(report: RoundReport, before: RoundReport | None) -> list[str]:
    """The skew, other differences and the groups, when they have changed."""
    lines = []
    if report.skew_reason or report.skew_band:
        is_news = before is None or _skew_state(before) != _skew_state(report)
        lines += [f"  label skew: {skew_text(report)}"] if is_news else []
    if report.differences and report.data_difference != (before and before.data_difference):
        lines.append(f"  the clients seem to differ in: {differences_text(report)}")
    if len(report.groups) != len(before.groups if before else ()):
        lines.append(f"  groups of like clients: {groups_text(report)}")
    return lines


def _skew_state(report: RoundReport) -> tuple[object, ...]:
    if report.skew_band is None:
        return (report.skew_reason,)
    return report.skew_band, report.skew_is_lower_bound, report.data_difference


def _unscored_line(report: RoundReport, status: str, count: int) -> str:
    line = f"  {printable(status)}: {plural(count, 'client')}"
    for name, client in report.clients.items():
        if client.status == status and client.reason and client.reason != report.reason:
            return f"{line} ({show_name(name)}: {printable(client.reason)})"
    return line
