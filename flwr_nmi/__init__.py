"""See which client is pulling your Flower federation somewhere else."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from flwr_nmi.runtime.version import __version__

if TYPE_CHECKING:
    from flwr_nmi.backend.frameworks.function_model import FunctionModel
    from flwr_nmi.backend.simulator import Calibration
    from flwr_nmi.flower.client_name import client_name_mod
    from flwr_nmi.flower.legacy import LegacyNMIStrategy
    from flwr_nmi.flower.scoring_mod import nmi_mod
    from flwr_nmi.flower.strategy import NMIStrategy
    from flwr_nmi.log.format import LogError
    from flwr_nmi.metrics.alignment import cka
    from flwr_nmi.metrics.information import ami, entropy, mutual_information, nmi
    from flwr_nmi.metrics.representations import NMIRepresentations
    from flwr_nmi.monitor import DriftMonitor
    from flwr_nmi.records.bands import Band, BandChange, band
    from flwr_nmi.records.causes import Cause
    from flwr_nmi.records.problems import Alert, AlertKind, Evidence, Problem
    from flwr_nmi.records.reports import ClientScore, Difference, RoundReport
    from flwr_nmi.records.statuses import Health, RunState, Status
    from flwr_nmi.rounds.quarantine import Quarantine
    from flwr_nmi.views.export import to_dataframe
    from flwr_nmi.views.notebook import read_log
else:
    # A name is imported on first use, so that reading a log loads neither torch nor Flower.
    # Type checkers do not see this, and so refuse a misspelt name.
    _MODULES = {
        "FunctionModel": "backend.frameworks.function_model",
        "Calibration": "backend.simulator",
        "client_name_mod": "flower.client_name",
        "LegacyNMIStrategy": "flower.legacy",
        "nmi_mod": "flower.scoring_mod",
        "NMIStrategy": "flower.strategy",
        "LogError": "log.format",
        "cka": "metrics.alignment",
        "ami": "metrics.information",
        "entropy": "metrics.information",
        "mutual_information": "metrics.information",
        "nmi": "metrics.information",
        "NMIRepresentations": "metrics.representations",
        "DriftMonitor": "monitor",
        "Cause": "records.causes",
        "Alert": "records.problems",
        "AlertKind": "records.problems",
        "Band": "records.bands",
        "BandChange": "records.bands",
        "ClientScore": "records.reports",
        "Difference": "records.reports",
        "Evidence": "records.problems",
        "Health": "records.statuses",
        "Problem": "records.problems",
        "RoundReport": "records.reports",
        "RunState": "records.statuses",
        "Status": "records.statuses",
        "band": "records.bands",
        "Quarantine": "rounds.quarantine",
        "to_dataframe": "views.export",
        "read_log": "views.notebook",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return resolve_name(f"{__name__}.{_MODULES[name]}:{name}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Alert",
    "AlertKind",
    "Band",
    "BandChange",
    "Calibration",
    "Cause",
    "ClientScore",
    "Difference",
    "DriftMonitor",
    "Evidence",
    "FunctionModel",
    "Health",
    "LegacyNMIStrategy",
    "LogError",
    "NMIRepresentations",
    "NMIStrategy",
    "Problem",
    "Quarantine",
    "RoundReport",
    "RunState",
    "Status",
    "__version__",
    "ami",
    "band",
    "cka",
    "client_name_mod",
    "entropy",
    "mutual_information",
    "nmi",
    "nmi_mod",
    "read_log",
    "to_dataframe",
]
