"""With per_client=False only what is allowed stays, whatever fields a report has or gains."""

from dataclasses import fields, replace

import pytest

from flwr_nmi import (
    Alert,
    AlertKind,
    Cause,
    ClientScore,
    Difference,
    DriftMonitor,
    Evidence,
    Problem,
    RoundReport,
    Status,
)
from flwr_nmi.rounds.privacy import ALLOWED, withhold_clients
from tests.support import PUBLIC, net, observe, one_round, untimed_log

PLAIN = RoundReport(1, Status.OK, counts={"ok": 5})
# For the fields of which something is kept. Any other is given the bare secret.
SHAPED = {
    "alerts": tuple(
        Alert(k, "secret", "secret", Cause.INPUTS, ((1, 2),), 0.123) for k in AlertKind
    ),
    "clients": {"secret": ClientScore(Status.OK, "secret", nmi=0.123)},
    "differences": {Difference.SIZES: "secret 0.123"},
    "groups": (("secret", "secret"),),
    "ongoing": {"secret": 1},
    "problems": tuple(
        Problem(
            "secret",
            k,
            Cause.INPUTS,
            1,
            True,
            "secret",
            (Evidence("secret", 0.123, 0),),
            classes=((1, 2),),
        )
        for k in AlertKind
    ),
    "underserved": {"secret": 1},
}


@pytest.mark.parametrize("name", [f.name for f in fields(RoundReport) if f.name not in ALLOWED])
def test_no_field_that_is_not_allowed_keeps_a_name_or_a_value(name):
    report = replace(PLAIN, **{name: SHAPED.get(name, ("secret", 0.123))})
    shown = repr(withhold_clients(report))
    assert [word for word in ("secret", "0.123", "INPUTS", "(1, 2)") if word in shown] == []


def test_what_is_allowed_is_kept():
    values = {name: f"the round's {name}" for name in ALLOWED if name not in ("counts", "reason")}
    report = replace(PLAIN, **values)
    assert withhold_clients(report) == report


@pytest.mark.parametrize("per_client", [True, False])
def test_no_sentence_quotes_a_clients_figure(per_client):
    monitor = DriftMonitor(net(), PUBLIC, log_dir="logs", per_client=per_client, strict=True)
    played = one_round(net())
    for number in range(1, 10):
        observe(monitor, *played, number, num_examples={"c0": 1, "c1": 13, "c2": 777})
        monitor.record_evaluations(number, {"c2": {"accuracy": 0.137}})
    figures = ("is 0.137", "777 times")
    assert [words in untimed_log(monitor) for words in figures] == [per_client] * 2
