"""A client that differs is not at fault, and one that is at fault stays so until it is mended."""

from dataclasses import replace

import pytest
import torch

from benchmarks.validation.apps.app import Client, Variation, run_app
from benchmarks.validation.apps.site_faults import MENDED, OTHER_INPUTS, SITE_FAULTS, SiteFault
from benchmarks.validation.apps.sites import Consortium
from benchmarks.validation.faults import REPORTED
from flwr_nmi import Quarantine
from flwr_nmi.views.clients import client_histories
from tests.support import digits, federate

SITES = Consortium("digits", sites=6, alpha=None, adam=False, evaluates=True, seed=0)
TURNED = OTHER_INPUTS["inputs turned, at every second site"]


@pytest.mark.parametrize("evaluates", [True, False])
def test_clients_with_another_scanner_are_neither_named_nor_left_out(evaluates):
    sites = replace(SITES, evaluates=evaluates)
    result = run_app(sites, TURNED.within(Variation()), 14, Quarantine())
    assert not any(report.alerts or report.quarantined for report in result.history)
    assert min(result.served.values()) > 0.7
    assert result.history[-1].band != "iid"


def test_other_inputs_that_set_in_get_one_alert_which_closes_once_the_model_serves_them():
    result = run_app(SITES, TURNED.within(Variation(), onset=6), 14, Quarantine())
    (alert,) = result.alerts
    assert (alert.client, alert.cause) == (None, "other-inputs")
    assert alert.message.startswith("partition-1, partition-3 and partition-5 changed in round 6")
    assert not any(report.quarantined or report.recovered for report in result.history)
    assert result.history[-1].health != "needs-attention"


def test_inputs_that_are_plainly_broken_stay_a_fault():
    fault = SITE_FAULTS["inputs times 255"].within(Variation(model="batch norm"), onset=4)
    result = run_app(SITES, fault, 5, Quarantine())
    assert [(alert.client, alert.cause) for alert in result.alerts] == [(result.culprit, "inputs")]
    assert result.history[-1].quarantined == (result.culprit,)


def test_too_high_a_rate_is_not_blamed_on_the_inputs():
    fault = SiteFault("diverged", pace=25.0).within(Variation(model="batch norm"), onset=4)
    result = run_app(SITES, fault, 5)
    assert result.is_suspected
    assert "inputs" not in {problem.cause for r in result.history for problem in r.problems}


def test_a_mended_client_is_back_by_its_second_turn():
    fault = MENDED["labels shifted by one, then mended"].within(Variation(), onset=4)
    result = run_app(replace(SITES, alpha=1.0), fault, 12, Quarantine())
    left_out = [report.round for report in result.history if report.quarantined]
    assert left_out[-3:] in ([7, 8, 9], [8, 9, 10])


def test_a_fault_that_the_model_has_taken_on_has_not_recovered():
    def spreading(number):
        return {f"c{i}": REPORTED["swapped pair"] for i in range(4) if number >= 5 + 2 * i}

    history = federate(digits(clients=4), 18, spreading, labelled=True).history
    assert not any(report.recovered for report in history)
    assert history[-1].health == "needs-attention"
    assert {"c0", "c1"} <= history[-1].ongoing.keys()


def test_a_suspicion_that_has_ended_stays_in_the_clients_story():
    app = Variation(client=Client(pace=4.0), at_one_site=True, onset=6, mended_in=8)
    result = run_app(replace(SITES, evaluates=False), app, 11)
    story = next(h for h in client_histories(result.history) if h.name == result.culprit)
    assert [event.kind for event in story.events] == ["suspicion"]
    assert "suspected until round" in story.state


def test_the_signal_tells_other_inputs_from_other_labels():
    def novelty(change):
        result = run_app(SITES, change.within(Variation(), onset=4), 4)
        scores = {name: score.input_novelty for name, score in result.history[-1].clients.items()}
        return scores.pop(result.culprit) / torch.tensor([*scores.values()]).median()

    assert novelty(SITE_FAULTS["labels shifted by one"]) < 1
    assert novelty(OTHER_INPUTS["inputs turned"]) > 2
