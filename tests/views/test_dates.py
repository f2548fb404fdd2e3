"""No old finding is shown as today's."""

from dataclasses import replace
from pathlib import Path

import pytest

from flwr_nmi import Alert, AlertKind, Cause, ClientScore, Health, RoundReport, Status
from flwr_nmi.log.contents import Log
from flwr_nmi.views.answers import about_a_client, about_the_run, confusions, label_mix
from flwr_nmi.views.clients import client_histories
from flwr_nmi.views.phrases import show_time
from tests.support import as_from_an_old_log

SWAP = Alert(AlertKind.CLIENT_CHANGED, "a", "a swaps.", Cause.RELABELLED, ((1, 2),))
SCORE = ClientScore(Status.OK, nmi=0.9)


def run(rounds):
    """Client a is at fault, and in quarantine, in rounds 4 to 6. Client b came only once."""
    reports = []
    for number in range(1, rounds + 1):
        score = replace(SCORE, skew=0.2, label_mix=(0.4, 0.6)) if number < 4 else SCORE
        is_out = 4 <= number <= 6
        reports.append(
            RoundReport(
                number,
                Status.OK,
                clients={"a": score, "c": SCORE} | ({"b": SCORE} if number == 1 else {}),
                alerts=(SWAP,) * (number == 4),
                ongoing={"a": 4} if is_out else {},
                open_alerts=int(is_out) if number > 2 else None,
                health=Health.HEALTHY,
                quarantine_is_on=True,
                quarantined=("a",) * is_out,
                recovered=("a",) * (number == 7),
                returned=("a",) * (number == 7),
                skew_reason="it may be wrong",
            )
        )
    reports = as_from_an_old_log(reports)
    return reports, {history.name: history for history in client_histories(reports)}


def test_an_open_finding_has_its_round():
    rounds, histories = run(6)
    history = histories["a"]
    assert about_a_client(history).text == "a swaps. (Said in round 4.)"
    assert (confusions(history, []), history.skew_text) == (
        ["class 1 as class 2"],
        "0.20 as of round 3",
    )
    note, _ = label_mix(Log(Path(), {"settings": {}}, rounds), history)
    assert note.endswith("in round 3; it may be wrong")
    assert about_the_run(rounds)[0].text.startswith("a left out since round 4; a client is back")


def test_a_recovered_client_is_sound_and_one_that_was_never_judged_is_not():
    _, histories = run(9)
    assert {name: history.state for name, history in histories.items()} == {
        "a": "no fault found, recovered in round 7",
        "b": "too early to tell",
        "c": "no fault found",
    }
    assert (about_a_client(histories["a"]), confusions(histories["a"], [])) == (None, [])


@pytest.mark.parametrize(
    "time", ["2026-03-01T01:30:00+02:00", "2026-02-28T23:30Z", "2026-02-28T23:30"]
)
def test_a_time_is_shown_in_utc(time):
    assert show_time(time) == "2026-02-28 23:30 UTC"
