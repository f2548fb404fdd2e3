import pytest

from flwr_nmi import RoundReport, Status
from flwr_nmi.records.reports import WITHHELD
from flwr_nmi.views.events import events_of


@pytest.mark.parametrize(("a", "b"), [("a", "b"), (WITHHELD, WITHHELD)])
def test_each_client_goes_into_quarantine_once(a, b):
    left_out = [(a,), (a,), (a, b), (a, b), (b,), (b,)]
    rounds = [
        RoundReport(number, Status.OK, quarantined=names, returned=(a,) * (number == 5))
        for number, names in enumerate(left_out, start=1)
    ]
    assert [(event.round, event.kind, event.client) for event in events_of(rounds)] == [
        (1, "quarantine", a),
        (3, "quarantine", b),
        (5, "return", a),
    ]
