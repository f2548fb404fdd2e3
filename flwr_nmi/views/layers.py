"""Drift by layer in the terminal, where several are watched."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from flwr_nmi.records.reports import RoundReport
from flwr_nmi.runtime.text import show_name, show_nmi
from flwr_nmi.views.rich_tables import table

_BAR = 20  # characters for an NMI of 1


def latest_with_layers(rounds: Sequence[RoundReport]) -> RoundReport | None:
    return next((report for report in reversed(rounds) if report.layers), None)


def layer_table(rounds: Sequence[RoundReport]) -> Iterator[RenderableType]:
    if report := latest_with_layers(rounds):
        rows = [_row(report, layer, mean) for layer, mean in (report.layers or {}).items()]
        columns = ("layer", "NMI", "", "min", "client")
        yield from table(f"Drift by layer, in round {report.round}", columns, rows)


def _row(report: RoundReport, layer: str, mean: float | None) -> list[str]:
    found = (((score.layers or {}).get(layer), name) for name, score in report.clients.items())
    lowest, name = min((each for each in found if each[0] is not None), default=(None, "-"))
    bar = "unchanged, or collapsed" if mean is None else "#" * round(_BAR * mean)
    return [show_name(layer), show_nmi(mean), bar, show_nmi(lowest), show_name(name)]
