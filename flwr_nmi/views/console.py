"""The few lines a round that go to Flower's log."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr_nmi.records.causes import advice
from flwr_nmi.records.problems import AlertKind
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.records.statuses import Status
from flwr_nmi.records.verdict import in_short
from flwr_nmi.runtime.text import plural, printable, sentence, show_name
from flwr_nmi.views import phrases
from flwr_nmi.views.client_figures import figures_text

_MOST = 3
_NOT_STUDIED = "how often alerts are right has not been studied for this task"


def settings_lines(header: Mapping[str, Any], log_path: Path | None) -> list[str]:
    """Return the lines that say, at start-up, what the monitor has chosen."""
    settings = header["settings"]
    data = header["data"]
    samples = f"{data['samples']:,} public samples"
    task = settings["task"]
    if settings["task_is_assumed"]:
        task += ", to judge by the shape alone; if not, pass task"
    lines = [
        "NMI monitor:",
        f"  watching: {', '.join(settings['layers'])} in {settings['model']}, on {samples}",
        f"  call: {printable(settings['call'])}",
        f"  predictions: {printable(settings['output'] or 'none are read')}",
        f"  task: {task}",
    ]
    if settings["task"] in ("multilabel", "embedding"):
        lines.append(f"  note: {_NOT_STUDIED}")
    lines.append(
        f"  clusters: {settings['n_clusters']}, {settings['clustering_method']}, "
        f"against the {settings['reference']} model"
    )
    if settings["calibration"]:
        lines.append(f"  calibration: {settings['calibration']}")
    lines.append(f"  log: {log_path or 'none (pass log_dir to keep one)'}")
    return lines


def round_lines(report: RoundReport, before: RoundReport | None = None) -> list[str]:
    """Return one line for a quiet round, and a handful at most. `before` is the last round."""
    lines = [_headline(report)]
    if report.reason and report.nmi is not None:
        lines.append(f"  {_status_text(report)}")
    lines += _news_of_the_band(report, before)
    if report.accuracy_reason and (text := figures_text([before, report] if before else [report])):
        lines.append(f"  clients: {text}")
    if report.watches_outputs and not (before and before.watches_outputs):
        lines.append(f"  {phrases.WATCHES_OUTPUTS}")
    lines += _news_of_data(report, before)
    if report.recovered:
        lines.append(f"  recovered: {phrases.names_text(report.recovered)}")
    if seconds := report.calibration_seconds:
        lines.append(f"  calibration took {seconds:.2f} s")
    for status, count in report.counts.items():
        if status != Status.OK:
            lines.append(_unscored_line(report, status, count))
    return lines


def _headline(report: RoundReport) -> str:
    """Return the band and then its evidence, or else why the round has no score."""
    if report.nmi is None and report.reason:
        parts = [f"{_status_text(report)}."]
    else:
        parts = [f"heterogeneity {phrases.band_cell(report) or 'unknown'}."]
        parts.append(f"NMI {phrases.nmi_text(report)}.")
        if report.skew is not None:
            parts.append(f"Label skew {report.skew:.2f}.")
    return " ".join([f"NMI round {report.round}:", *parts, phrases.quality_text(report)]).rstrip()


def _status_text(report: RoundReport) -> str:
    return f"{report.status}: {printable(report.reason or '').removesuffix('.')}"


def _news_of_the_band(report: RoundReport, before: RoundReport | None) -> list[str]:
    """Return a lasting change of the band, and the band's reason whenever that is new."""
    lines = []
    if report.band_change:
        lines.append(f"  {report.band_change}")
    is_new = report.band_reason != (before and before.band_reason)
    if report.band_reason and is_new and report.nmi is not None:
        reason = printable(report.band_reason)
        lines.append(f"  {sentence(reason if report.band else f'there is no band, as {reason}')}")
    return lines


def alert_lines(report: RoundReport) -> list[str]:
    """Return new alerts in full, and then what is still open.

    Clients that failed are left out, as `round_lines` tells of them.
    """
    alerts = [alert for alert in report.alerts if alert.kind is not AlertKind.CLIENT_FAILED]
    lines = []
    if report.model_was_reset:
        lines.append(f"  {phrases.MODEL_WAS_RESET}")
    for alert in alerts[:_MOST]:
        lines.append(f"  Needs attention: {printable(alert.message)}")
        if alert.cause in report.run_faults:
            lines.append(f"    Try: {advice(alert.cause)}")
    if len(alerts) > _MOST:
        lines.append(f"  and {len(alerts) - _MOST:,} more alerts; see flwr-nmi show")
    told = {(alert.client, alert.kind, alert.cause) for alert in alerts}
    untold = (each for each in report.problems if (each.client, each.kind, each.cause) not in told)
    if lasting := [problem for problem in untold if problem.confirmed and not problem.status]:
        lines.append(f"  Still needs attention: {printable('; '.join(in_short(lasting)))}.")
    return lines


def watching_lines(report: RoundReport) -> list[str]:
    """Return the suspicions, unless the run has a fault from which they may follow."""
    if report.run_faults:
        return []
    suspected = [problem for problem in report.problems if not problem.confirmed]
    lines = [f"  Watching: {printable(problem.message)}" for problem in suspected[:_MOST]]
    if len(suspected) > _MOST:
        lines.append(f"  and {len(suspected) - _MOST:,} more")
    return lines


def quarantine_lines(report: RoundReport) -> list[str]:
    """Return who was left out of the aggregate, and who is back in it."""
    lines = []
    if report.quarantined:
        names = phrases.names_text(report.quarantined)
        lines.append(f"  quarantine, left out of the aggregate: {names}; {phrases.RETURNS_WHEN}")
    if report.returned:
        lines.append(f"  quarantine, back in it: {phrases.names_text(report.returned)}")
    if report.quarantine_reason:
        lines.append(f"  quarantine: {printable(report.quarantine_reason)}")
    return lines


def _news_of_data(report: RoundReport, before: RoundReport | None) -> list[str]:
    """Return the clients' other differences and their groups, if those have changed."""
    lines = []
    if report.differences and report.data_difference != (before and before.data_difference):
        lines.append(f"  the clients seem to differ in: {phrases.differences_text(report)}")
    if len(report.groups) != len(before.groups if before else ()):
        lines.append(f"  groups of like clients: {phrases.groups_text(report)}")
    return lines


def _unscored_line(report: RoundReport, status: str, count: int) -> str:
    line = f"  {printable(status)}: {plural(count, 'client')}"
    for name, client in report.clients.items():
        if client.status == status and client.reason and client.reason != report.reason:
            return f"{line} ({show_name(name)}: {printable(client.reason)})"
    return line
