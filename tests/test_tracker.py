"""How problems open and close, and that none can hide another."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.validation.faults import REPORTED
from flwr_nmi import AlertKind, Cause, DriftMonitor, Quarantine, RoundReport, Status
from flwr_nmi.rounds.assembly import with_news
from flwr_nmi.tracker import Observation, Tracker
from tests.support import Federation, digits, mean

FOUND = Observation("a", "check", 2.0, AlertKind.CLIENT_CHANGED, "a changed.")
CLEAR = Observation("a", "check")


def follow(*rounds):
    tracker = Tracker()
    reports = []
    for number, observations in enumerate(rounds, start=1):
        tracker, news = tracker.update(number, observations)
        reports.append(with_news(RoundReport(number, Status.OK), tracker, news, True))
    return reports


def test_a_problem_alerts_once_and_again_if_its_cause_changes():
    named = replace(FOUND, cause=Cause.INPUTS)
    reports = follow([FOUND], [FOUND], [named], [named])
    assert [len(report.alerts) for report in reports] == [1, 0, 1, 0]
    assert reports[-1].ongoing == {"a": 1}


def test_only_a_check_that_ran_closes_a_problem():
    reports = follow([FOUND], [FOUND], [], [], [CLEAR], [], [CLEAR])
    assert [len(report.problems) for report in reports] == [1, 1, 1, 1, 1, 1, 0]
    assert reports[-1].recovered == ("a",)


def test_a_finding_that_must_repeat_dates_from_its_first_round():
    weak = replace(FOUND, turns_to_open=2)
    reports = follow([weak], [CLEAR], [weak], [weak])
    assert [report.ongoing for report in reports] == [{}, {}, {}, {"a": 3}]


def test_a_suspicion_is_listed_and_raises_nothing():
    suspected, confirmed = follow([replace(FOUND, confirmed=False, is_harmful=True)], [FOUND])
    assert [problem.confirmed for problem in suspected.problems] == [False]
    assert (suspected.alerts, suspected.ongoing) == ((), {})
    assert (len(confirmed.alerts), confirmed.ongoing) == (1, {"a": 1})


def observations_of(clients, checks):
    seen = st.builds(
        Observation,
        st.sampled_from(clients),
        st.sampled_from(checks),
        st.sampled_from([0.0, 0.9, 2.0]),
        st.sampled_from(AlertKind),
        cause=st.sampled_from([None, *Cause]),
        confirmed=st.booleans(),
        turns_to_open=st.integers(1, 3),
        ending=st.sampled_from(["recovered", "departed", "accepted"]),
    )
    return st.lists(st.lists(seen, max_size=3), min_size=8, max_size=8)


@given(observations_of(["a", None], ["first"]), observations_of(["a", "b", None], ["x", "y"]))
def test_a_second_trouble_never_closes_the_first(first, second):
    together = follow(*(others + own for own, others in zip(first, second, strict=True)))
    for alone, report in zip(follow(*first), together, strict=True):
        assert {p for p in report.problems if p.check == "first"} == set(alone.problems)


def blown_up(state):
    return {name: 50 * tensor for name, tensor in state.items()}


# Each spoils a round's replies, or its aggregate, from round 8 on.
SECOND_TROUBLES = {
    "none": lambda start, sent: (sent, None),
    "identical replies": lambda start, sent: (sent | {"c3": sent["c2"]}, None),
    "a frozen server": lambda start, sent: (sent, start),
    "a reply that blows up": lambda start, sent: (sent | {"c3": blown_up(sent["c3"])}, None),
    "a broken model": lambda start, sent: (sent, {n: t * torch.nan for n, t in start.items()}),
}


@cache
def history_with(trouble, restart_at=None):
    """Client c1's labels flip in round 5, and quarantine is on."""
    federation = Federation(digits(clients=6))
    public = (federation.public, federation.public_labels)
    state = federation.initial
    monitor = DriftMonitor(federation.model, public, strict=True)
    history = []
    for number in range(1, 13):
        if number == restart_at:
            saved = monitor.state_dict()
            monitor = DriftMonitor(federation.model, public, strict=True)
            monitor.load_state_dict(saved)
        faults = {"c1": REPORTED["label flip"]} if number >= 5 else {}
        sent = federation.play(number, state, faults).updates
        sent, end = SECOND_TROUBLES[trouble if number >= 8 else "none"](state, sent)
        left_out, screening = monitor.screen(number, sent, Quarantine(), previous_weights=state)
        end = end or mean(update for name, update in sent.items() if name not in left_out)
        history.append(
            monitor.observe(number, end, sent, previous_weights=state, screening=screening)
        )
        state = state if end["1.bias"].isnan().any() else end
    return history


@pytest.mark.parametrize("trouble", list(SECOND_TROUBLES)[1:])
def test_in_a_real_run_both_troubles_are_open(trouble):
    history = history_with(trouble)
    assert all("c1" in report.quarantined for report in history[5:])
    assert {p.client for p in history[-1].problems if p.confirmed} > {"c1"}


@pytest.mark.parametrize("restart_at", [2, 5, 6, 9, 12])
def test_a_restart_changes_no_problem(restart_at):
    def problems(history):
        return [report.problems for report in history]

    trouble = "a frozen server"
    assert problems(history_with(trouble, restart_at)) == problems(history_with(trouble))
