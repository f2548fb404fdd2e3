"""See which client is pulling your Flower federation somewhere else."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flwr_nmi.backend.simulator import Calibration
    from flwr_nmi.flower.client_name import client_name_mod
    from flwr_nmi.flower.legacy import LegacyNMIStrategy
    from flwr_nmi.flower.scoring_mod import nmi_mod
    from flwr_nmi.flower.strategy import NMIStrategy
    from flwr_nmi.log.reader import LogError
    from flwr_nmi.metrics.alignment import cka
    from flwr_nmi.metrics.information import ami, entropy, mutual_information, nmi
    from flwr_nmi.metrics.representations import NMIRepresentations
    from flwr_nmi.monitor import DriftMonitor
    from flwr_nmi.records.causes import Cause
    from flwr_nmi.records.reports import (
        Alert,
        AlertKind,
        Band,
        ClientScore,
        Difference,
        Evidence,
        Health,
        Problem,
        RoundReport,
        RunState,
        Status,
        band,
    )
    from flwr_nmi.rounds.quarantine import Quarantine
    from flwr_nmi.views.export import to_dataframe
    from flwr_nmi.views.notebook import read_log

# Imported on first use, so that reading a log loads neither torch nor Flower, and
# `client_name_mod` loads nothing but Flower.
_HOMES = {
    "Alert": "records.reports",
    "AlertKind": "records.reports",
    "Band": "records.reports",
    "Calibration": "backend.simulator",
    "Cause": "records.causes",
    "ClientScore": "records.reports",
    "DriftMonitor": "monitor",
    "Difference": "records.reports",
    "Evidence": "records.reports",
    "Health": "records.reports",
    "LegacyNMIStrategy": "flower.legacy",
    "LogError": "log.reader",
    "NMIRepresentations": "metrics.representations",
    "NMIStrategy": "flower.strategy",
    "Problem": "records.reports",
    "Quarantine": "rounds.quarantine",
    "RoundReport": "records.reports",
    "RunState": "records.reports",
    "Status": "records.reports",
    "ami": "metrics.information",
    "band": "records.reports",
    "cka": "metrics.alignment",
    "client_name_mod": "flower.client_name",
    "entropy": "metrics.information",
    "mutual_information": "metrics.information",
    "nmi": "metrics.information",
    "nmi_mod": "flower.scoring_mod",
    "read_log": "views.notebook",
    "to_dataframe": "views.export",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
