"""Names that nodes were registered with on the SuperLink."""

import pytest
from flwr.app import ArrayRecord
from flwr.proto import node_pb2
from flwr.serverapp.strategy import FedAvg

from flwr_nmi import DriftMonitor, NMIStrategy
from flwr_nmi.demo.grid import LocalGrid
from flwr_nmi.findings.client_table import ClientTable
from flwr_nmi.records.serialization import from_data
from tests.flower.apps import message_app
from tests.support import PUBLIC, net

NodeInfo = getattr(node_pb2, "NodeInfo", None)
pytestmark = pytest.mark.skipif(
    NodeInfo is None or "name" not in NodeInfo.DESCRIPTOR.fields_by_name, reason="an older Flower"
)


def names_after(registered, claim=None, **options):
    """`registered` has each connected node's name, or None. Every node sends the `claim`."""

    class Grid(LocalGrid):
        def get_nodes(self):
            return [NodeInfo(node_id=node, name=name) for node, name in registered.items()]

    model = net()
    app = message_app(model, config=claim and {"client-name": claim})
    grid = Grid(app, {node: {"partition-id": node % 3, "clients": 3} for node in registered})
    strategy = NMIStrategy(
        FedAvg(fraction_evaluate=0), DriftMonitor(model, PUBLIC, strict=True, **options)
    )
    strategy.start(grid, ArrayRecord(model.state_dict()), 1)
    return set(strategy.monitor.history[-1].clients)


def test_a_registered_name_needs_no_mod():
    assert names_after({10: "st-anne", 11: "st-mary", 12: None}) == {"st-anne", "st-mary", "12"}


def test_no_client_can_take_a_registered_name():
    log = {"log_dir": "logs", "resume": True}
    assert names_after({10: None, 11: "st-mary"}, "st-mary", **log) == {"st-mary", "st-mary (10)"}
    assert "st-mary" not in names_after({10: None, 12: None}, "st-mary", **log)


@pytest.mark.parametrize("claim", [None, "ward"])
def test_a_resumed_run_keeps_its_names(claim):
    log = {"log_dir": "logs", "resume": True}
    before = names_after({10: None, 11: None}, claim, **log)
    assert names_after({10: "st-anne", 11: "st-mary"}, claim, **log) == before


def test_a_client_that_came_first_gives_a_registered_name_up_and_keeps_its_own_past():
    log = {"log_dir": "logs", "resume": True}
    assert "st-mary" in names_after({10: None, 12: None}, "st-mary", **log)
    names = names_after({10: None, 11: "st-mary", 12: None}, "st-mary", **log)
    assert names == {"st-mary", "st-mary (10)", "st-mary (12)"}
    state = DriftMonitor(net(), PUBLIC, **log).state_dict()["state"]
    assert state["roster"]["11"]["name"] == "st-mary"
    for table in (state["attendance"]["clients"], state["behaviour"]["baselines"]["clients"]):
        seen = from_data(ClientTable, table)
        assert seen.turns_of(["st-mary", "st-mary (10)"]).tolist() == [1, 2]
