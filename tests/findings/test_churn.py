import json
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
