"""A monitor with per_client=False makes the decisions of an open one, and keeps no name or id."""

import json
from types import SimpleNamespace

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import FedAvg
from hypothesis import given, settings
from hypothesis import strategies as st

from flwr_nmi import DriftMonitor, NMIStrategy, Quarantine, client_name_mod
from flwr_nmi.demo.grid import LocalGrid
from tests.flower.apps import message_app, seed_all
from tests.support import PUBLIC, net

pytestmark = pytest.mark.many_rounds

NODES = [7_000_000_001 + index for index in range(6)]
NAMES = st.sampled_from(["", "", " ", "st-anne", "st-mary", "st-paul"])


@st.composite
def federations(draw):
    return SimpleNamespace(
        registered={node: draw(NAMES).strip() for node in NODES},
        claimed={node: draw(NAMES) for node in NODES},
        broken=draw(st.sets(st.integers(0, 5), min_size=1, max_size=3)),
        connected=[draw(st.sets(st.sampled_from(NODES), min_size=3)) for _ in range(4)],
        max_clients=draw(st.sampled_from([None, 2])),
    )


def run(federation, per_client):
    class Grid(LocalGrid):
        rounds = 0

        def get_node_ids(self):
            return sorted(federation.connected[self.rounds])

        def get_nodes(self):
            names = federation.registered
            return [SimpleNamespace(node_id=n, name=names[n]) for n in self.get_node_ids()]

        def send_and_receive(self, messages, *, timeout=None):
            replies = super().send_and_receive(messages)
            self.rounds += bool(replies)
            return replies

    def send(state, client):
        """A blown-up model is quarantined for as long as its alert is open."""
        factor = 50 if client in federation.broken else 1
        return {name: factor * tensor for name, tensor in state.items()}

    seed_all()
    model = net()
    nodes = {
        node: {"partition-id": index, "clients": 6, "client-name": federation.claimed[node]}
        for index, node in enumerate(NODES)
    }
    options = {"per_client": per_client, "max_clients": federation.max_clients}
    monitor = DriftMonitor(model, PUBLIC, strict=True, speedups=False, **options)
    strategy = NMIStrategy(FedAvg(fraction_evaluate=0), monitor, Quarantine(0.4))
    grid = Grid(message_app(model, [client_name_mod], send), nodes)
    result = strategy.start(grid, ArrayRecord(model.state_dict()), 4)
    decisions = [
        (report.counts, report.health, len(report.quarantined), len(report.returned))
        for report in monitor.history
    ]
    return decisions, result.arrays.to_torch_state_dict(), json.dumps(monitor.state_dict())


@settings(max_examples=15)
@given(federations())
def test_a_private_monitor_decides_as_an_open_one(federation):
    open_decisions, open_weights, _ = run(federation, per_client=True)
    decisions, weights, state = run(federation, per_client=False)
    assert decisions == open_decisions
    torch.testing.assert_close(weights, open_weights, rtol=0, atol=0)
    assert [
        secret for secret in ("st-anne", "st-mary", "st-paul", *map(str, NODES)) if secret in state
    ] == []
