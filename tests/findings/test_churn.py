import cProfile
import json
import pstats
import random

import pytest

from flwr_nmi import ClientScore, DriftMonitor, Status
from tests.support import PUBLIC, net, weights

pytestmark = pytest.mark.many_rounds


def test_the_state_stops_growing_however_many_clients_pass_through():
    model = net()
    rng = random.Random(0)
    sizes = []
    monitor = DriftMonitor(model, PUBLIC, strict=True)
    state = weights(model)
    for number in range(100, 125):
        claims = {f"node-{number}-{i}": f"site-{number}-{i}" for i in range(100, 300)}
        names = monitor.name_nodes(claims).values()
        scores = {
            n: ClientScore(Status.OK, nmi=0.9, update_norm=rng.uniform(1, 1.2)) for n in names
        }
        monitor.observe(number, state, {}, previous_weights=state, reported=scores)
        sizes.append(len(json.dumps(monitor.state_dict())))
    assert sizes[-1] < 1.01 * sizes[10]


def calls_in_a_round(clients):
    """Count a round's function calls. A fifth of the clients fail, and the model fails a fifth."""
    model = net()
    state = weights(model)
    monitor = DriftMonitor(model, PUBLIC, strict=True)
    sound = ClientScore(Status.OK, nmi=0.9, update_norm=1.0)
    failed = ClientScore(Status.FAILED, "an error reply")
    scores = {f"c{i}": failed if i % 5 == 0 else sound for i in range(clients)}
    figures = {f"c{i}": {"accuracy": 0.1 if i % 5 == 1 else 0.9} for i in range(clients)}
    with cProfile.Profile() as profile:
        monitor.observe(1, state, {}, previous_weights=state, reported=scores)
        monitor.record_evaluations(1, figures)
    assert len(monitor.history[-1].problems) == 2 * clients // 5
    return pstats.Stats(profile).total_calls


def test_a_rounds_work_grows_no_faster_than_its_clients():
    assert calls_in_a_round(1_000) < 4.1 * calls_in_a_round(250)
