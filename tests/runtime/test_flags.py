import inspect
from functools import partial

import pytest
from flwr.serverapp.strategy import FedAvg

from flwr_nmi import DriftMonitor, NMIStrategy, RoundReport, Status, cka, nmi
from tests.support import PUBLIC, net

CALLS = [
    partial(DriftMonitor, net(), PUBLIC),
    partial(NMIStrategy, FedAvg(), DriftMonitor(net(), PUBLIC)),
    partial(RoundReport(1, Status.OK).scalars),
    partial(cka, PUBLIC, PUBLIC),
    partial(nmi, [0, 1], [0, 1]),
]
FLAGS = {
    name: call
    for call in CALLS
    for name, parameter in inspect.signature(call).parameters.items()
    if isinstance(parameter.default, bool)
}


@pytest.mark.parametrize("name", FLAGS)
def test_the_word_false_is_refused_by_every_flag(name):
    with pytest.raises(ValueError, match=f"{name} must be True or False"):
        FLAGS[name](**{name: "false"})
