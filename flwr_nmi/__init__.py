"""See which client is pulling your Flower federation somewhere else."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flwr_nmi.runtime.version import __version__ as __version__

if TYPE_CHECKING:
    from flwr_nmi.backend.frameworks.function_model import FunctionModel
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
        BandChange,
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
_NAMES = {
    "backend.frameworks.function_model": "FunctionModel",
    "backend.simulator": "Calibration",
    "flower.client_name": "client_name_mod",
    "flower.legacy": "LegacyNMIStrategy",
    "flower.scoring_mod": "nmi_mod",
    "flower.strategy": "NMIStrategy",
    "log.reader": "LogError",
    "metrics.alignment": "cka",
    "metrics.information": "ami entropy mutual_information nmi",
    "metrics.representations": "NMIRepresentations",
    "monitor": "DriftMonitor",
    "records.causes": "Cause",
    "records.reports": "Alert AlertKind Band BandChange ClientScore Difference Evidence Health "
    "Problem RoundReport RunState Status band",
    "rounds.quarantine": "Quarantine",
    "views.export": "to_dataframe",
    "views.notebook": "read_log",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
