import pytest
import torch

from benchmarks.validation.faults import REPORTED
from flwr_nmi import DriftMonitor
from tests.support import Federation, digits


def with_noise(setup, rounds, faults=lambda number: {}):
    federation = Federation(setup)
    noise = torch.rand(federation.public.shape, generator=torch.Generator().manual_seed(0))
    labels = federation.public_labels  # they belong to other inputs, and must be ignored
    monitor = DriftMonitor(federation.model, (noise, labels), stand_in=True, strict=True)
    federation.run(monitor, rounds, faults)
    return monitor.history[-1]


def test_the_skew_comes_with_its_doubt_and_the_rest_is_withheld():
    last = with_noise(digits(0.1), 6)
    assert last.skew_band in ("high", "extreme")
    assert "stand-in" in last.skew_reason
    assert "stand-in" in last.unchecked
    assert (last.accuracy, last.groups) == (None, ())
    assert {score.harm for score in last.clients.values()} == {None}


@pytest.mark.parametrize(("fault", "confirmed"), [("label flip", False), ("stall", True)])
def test_only_a_plain_fact_confirms(fault, confirmed):
    last = with_noise(digits(), 8, lambda n: {"c1": REPORTED[fault]} if n >= 7 else {})
    assert [(p.client, p.confirmed) for p in last.problems] == [("c1", confirmed)]
