import math
import re

import pytest

import flwr_nmi
from flwr_nmi import Band, ClientScore, RoundReport, Status, band
from flwr_nmi.runtime.text import show_nmi


@pytest.mark.parametrize(("bound", "level"), [(0.8, 0), (0.6, 1), (0.4, 2), (0.2, 3)])
def test_bands_include_their_lower_bound_and_agree_with_the_printed_score(bound, level):
    assert band(bound).level == level
    assert band(bound - 1e-9).level == band(float(show_nmi(bound - 1e-9))).level == level + 1


@pytest.mark.parametrize("value", [math.nan, -0.1, 1.1])
def test_band_refuses_what_is_no_nmi(value):
    with pytest.raises(ValueError, match="NaN"):
        band(value)


def test_scalars_leave_out_the_unmeasured_and_keep_awkward_names_apart():
    names = ["a/b", "a_b", "a b", "../..", "", "病院", "x" * 500, "x" * 501, "\ud800"]
    clients = {name: ClientScore(Status.OK, nmi=0.5) for name in names}
    clients["down"] = ClientScore(Status.FAILED)
    scalars = RoundReport(1, Status.OK, nmi=0.5, band=Band.MODERATE, clients=clients).scalars()
    keys = [key for key in scalars if key.startswith("nmi-client/")]
    assert len(keys) == len(names)
    assert all(re.fullmatch(r"nmi-client/[\w-]{1,64}", key) for key in keys)
    assert scalars["nmi-band"] == 2
    assert "nmi-global" not in scalars


def test_every_public_name_imports():
    names = set(flwr_nmi.__all__) - {"__version__"}
    assert all(getattr(flwr_nmi, name).__name__ == name for name in names)
