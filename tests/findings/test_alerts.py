import random
from dataclasses import replace

import pytest

from flwr_nmi import ClientScore, DriftMonitor, Status
from flwr_nmi.rounds.privacy import withhold_clients
from tests.support import PUBLIC, net

pytestmark = pytest.mark.many_rounds


def score(rng, drift, size=100, is_harmless=False):
    """A plausible client whose update is `drift` times the usual size. A large one does harm."""
    harm = 0.5 if drift > 1.8 and not is_harmless else -0.01
    drift *= rng.lognormvariate(0, 0.05)
    nmi = 1 / (1 + 0.1 * drift)
    cka = 1 / (1 + 0.02 * drift**2)
    figures = {
        "nmi": nmi,
        "cka": cka,
        "update_norm": drift,
        "harm": harm,
        "input_novelty": 10 / max(drift, 1),
    }
    return ClientScore(Status.OK, num_examples=size, **figures)


def reviewer(**options):
    """A function that takes one round of self-scored clients through a monitor."""
    model = net()
    monitor = DriftMonitor(model, PUBLIC[:40], strict=True, **options)
    state = model.state_dict()
    return lambda number, scores: monitor.observe(
        number, state, {}, previous_weights=state, reported=scores
    )


def run(drift, clients=8, rounds=30, size=lambda client: 100, is_harmless=False, **options):
    """`drift(client, round)` is `None` for a client that is absent."""
    rng = random.Random(0)
    review = reviewer(**options)
    reports = []
    for number in range(1, rounds + 1):
        present = {c: d for c in range(clients) if (d := drift(c, number)) is not None}
        scores = {f"c{c}": score(rng, d, size(c), is_harmless) for c, d in present.items()}
        reports.append(review(number, scores))
    return reports


def alerts_in(reports):
    return [(r.round, a.kind, a.client) for r in reports for a in r.alerts]


def alerts(*args, **options):
    return alerts_in(run(*args, **options))


def goes_bad(client, number):
    return 5 if client == 1 and number >= 10 else 1


def test_convergence_and_ordinary_differences_raise_nothing():
    assert alerts(lambda client, number: (1 + client / 10) / number) == []


@pytest.mark.parametrize("clients", [2, 3, 8, 300])
def test_a_lasting_change_alerts_once_and_stays_open(clients):
    reports = run(goes_bad, clients)
    assert alerts_in(reports) == [(10, "client-changed", "c1")]
    assert reports[-1].ongoing == {"c1": 10}


def test_a_change_that_does_no_harm_is_suspected_for_as_long_as_it_stands_out():
    reports = run(goes_bad, is_harmless=True)
    assert not any(r.alerts or r.ongoing or r.health == "needs-attention" for r in reports)
    (problem,) = reports[9].problems
    assert (problem.client, problem.confirmed, problem.cause) == ("c1", False, None)
    assert "No harm is proven so far." in problem.message
    assert all(report.problems for report in reports[9:24])


def test_a_suspicion_stays_where_harm_cannot_be_measured():
    rng = random.Random(0)
    review = reviewer()
    for number in range(1, 25):
        scores = {f"c{c}": replace(score(rng, goes_bad(c, number)), harm=None) for c in range(8)}
        report = review(number, scores)
    (problem,) = report.problems
    assert not problem.confirmed
    assert "Harm cannot be measured here." in problem.message


def test_recovery_closes_the_alert_and_a_relapse_is_news():
    def drift(client, number):
        return goes_bad(client, number) if number not in range(14, 22) else 1

    assert run(drift)[19].ongoing == {}
    assert alerts(drift) == [(10, "client-changed", "c1"), (22, "client-changed", "c1")]


def test_a_client_that_stops_reinforcing_the_model_is_found_at_its_usual_norm():
    rng = random.Random(0)
    review = reviewer()
    found = []
    for number in range(1, 12):
        reversals = {f"c{c}": -0.2 if c == 1 and number >= 10 else -0.9 for c in range(8)}
        scores = {
            name: replace(score(rng, 1), reversal=r, harm=r + 0.7) for name, r in reversals.items()
        }
        found += review(number, scores).alerts
    assert [(alert.kind, alert.client) for alert in found] == [("client-changed", "c1")]


def test_a_small_rise_must_repeat_unless_the_sensitivity_is_raised():
    def rise(*rounds):
        return lambda client, number: 1.9 if client == 1 and number in rounds else 1

    assert alerts(rise(10)) == alerts(goes_bad, sensitivity=0) == []
    assert alerts(rise(10, 11)) == [(11, "client-changed", "c1")]
    assert alerts(rise(10), sensitivity=2) == [(10, "client-changed", "c1")]


def test_partial_participation_and_late_joiners():
    def drift(client, number):
        is_sampled = random.Random(100 * client + number).random() < 0.3
        has_joined = client < 15 or number > 12
        return (
            goes_bad(client, number) * (1 + client % 3 / 4) if is_sampled and has_joined else None
        )

    first_bad_turn = next(number for number in range(10, 31) if drift(1, number))
    assert alerts(drift, 20) == [(first_bad_turn, "client-changed", "c1")]


def test_bad_from_the_start_is_an_outlier_but_merely_large_is_not():
    assert alerts(lambda client, _: 6 if client == 1 else 1) == [(2, "client-outlier", "c1")]
    sizes = [90, 900, 100, 110, 80, 120, 100, 130]
    reports = run(lambda client, _: sizes[client] / 100, size=sizes.__getitem__, is_harmless=True)
    assert not any(report.problems for report in reports)


@pytest.mark.parametrize("clients", [2, 8])
def test_everyone_moving_is_one_shift_and_nobodys_fault(clients):
    assert alerts(lambda _, n: 4 if n >= 10 else 1, clients) == [(10, "federation-shifted", None)]


def test_without_per_client_an_alert_has_no_name_and_no_figure():
    report = withhold_clients(replace(run(goes_bad)[9], health_reason=None))
    assert "c1" not in repr(report)
    assert str(report.alerts[0]).startswith("A client changed in round 10 (per_client")


def test_a_client_that_has_left_no_longer_keeps_its_alert_open():
    reports = run(lambda client, n: None if client == 1 and n > 11 else goes_bad(client, n))
    assert [(r.round, r.departed) for r in reports if r.departed] == [(16, ("c1",))]
    assert (reports[14].ongoing, reports[15].ongoing) == ({"c1": 10}, {})
    assert not any(report.recovered for report in reports)


def test_a_client_that_comes_seldom_has_not_left():
    reports = run(lambda c, n: None if c == 1 and n % 8 != 1 else goes_bad(c, n), rounds=50)
    assert all(report.ongoing == {"c1": 17} for report in reports[16:])


def test_a_stranger_is_judged_against_its_peers():
    def drift(client, number):
        return (30 if client == 40 else 1) if client // 8 == number else None

    assert alerts(drift, clients=80, rounds=9) == [(5, "client-outlier", "c40")]


def test_a_client_that_stops_training_is_stalled_whatever_the_task():
    reports = run(lambda client, n: 1e-9 if client == 1 and n in (10, 11) else 1)
    assert [(a.client, a.cause) for r in reports for a in r.alerts] == [("c1", "stalled")]
    assert [r.round for r in reports if r.recovered == ("c1",)] == [13]


def test_however_many_stall_the_others_are_not_blamed():
    found = alerts(lambda client, n: 1e-30 if client < 5 and n >= 10 else 1)
    assert sorted(found) == [(10, "client-changed", f"c{client}") for client in range(5)]
