"""The band and the skew of real federations."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from benchmarks.validation.bands import live, splits
from benchmarks.validation.bands.design import FIRST_REPORTED_SEED, Design, Training
from flwr_nmi import Band, BandChange, DriftMonitor, read_log
from flwr_nmi.findings.heterogeneity.scale import SkewScale
from flwr_nmi.records.bands import SKEWS
from flwr_nmi.views.console import round_lines
from flwr_nmi.views.events import events_of
from tests.support import PUBLIC, Federation, digits, federate, net, observe, one_round

SPLITS = dict(zip(Band, (splits.RANDOM, *splits.ALPHAS), strict=True))
STRONG = {Band.HIGH, Band.EXTREME}
USUAL = Design(
    seed=FIRST_REPORTED_SEED,
    source="digits",
    split=splits.RANDOM,
    difference=None,
    groups=2,
    onset=1,
    clients=8,
    sampled=8,
    samples=250,
    size_spread=0.0,
    model="MLP",
    is_pretrained=False,
    training=Training("SGD with momentum", pace=1.0, epochs=2, batch=32, proximal=0.0),
    server="FedAvg",
    public_samples=400,
    stand_in=False,
    rounds=6,
)


@cache
def run(mode=live.SERVER, **changes):
    return live.run_live(mode, replace(USUAL, **changes))


def bands(outcome, first=3):
    return {report.band for report in outcome.reports[first - 1 :]}


@pytest.mark.parametrize("model", ["MLP", "MLP with BatchNorm"])
@pytest.mark.parametrize("band", Band)
def test_the_band_and_the_skew_follow_the_split(band, model):
    outcome = run(split=SPLITS[band], model=model)
    assert all(abs(found.level - band.level) <= 1 for found in bands(outcome))
    last = outcome.reports[-1]
    low, high = last.skew_interval
    assert low < last.skew < high < low + 0.3
    assert last.skew == pytest.approx(outcome.truths[-1].skew, abs=0.15)
    assert (last.band, last.skew_reason) == (last.skew_band, None)
    assert last.band.split_name in last.band_reason


def test_a_random_split_is_iid_and_strong_skew_shows_in_the_first_round():
    assert bands(run()) == {Band.IID}
    assert run(split="Dirichlet 0.1").reports[0].band in STRONG


def test_the_band_does_not_creep_as_the_model_converges():
    outcome = run(split="Dirichlet 0.3", rounds=40)
    assert outcome.reports[-1].prediction_nmi > outcome.reports[2].prediction_nmi + 0.2
    assert bands(outcome) <= {Band.MODERATE, *STRONG}
    assert not any(report.band_change for report in outcome.reports)


@pytest.mark.parametrize("difference", ["turned inputs", "shifted labels"])
def test_other_inputs_and_labelling_rules_count_and_are_no_label_skew(difference):
    outcome = run(difference=difference)
    last = outcome.reports[-1]
    assert bands(outcome) <= {Band.MODERATE, *STRONG}
    assert last.skew_band in (Band.IID, Band.LOW)
    assert "their inputs or their labelling rules seem to differ" in last.band_reason


@pytest.mark.parametrize("difference", ["shifted labels", "inverted inputs"])
def test_the_one_client_that_differs_has_the_worst_band(difference):
    clients = dict(run(difference=difference, groups=1).reports[-1].clients)
    assert clients.pop("c0").band in STRONG
    assert {score.band for score in clients.values()}.isdisjoint(STRONG)


@pytest.mark.parametrize("seed", range(1, 5))
def test_a_few_clients_of_a_random_split_never_read_as_strong_skew(seed):
    outcome = run(seed=USUAL.seed + seed, clients=50, sampled=5, samples=100, rounds=4)
    assert not bands(outcome, first=1) & STRONG


@pytest.mark.parametrize("training", ["tiny rate", "one step", "strong FedProx"])
def test_clients_that_barely_train_never_read_as_iid(training):
    for report in federate(digits(0.3, trained=False, training=training), 6).history:
        assert Band.IID not in (report.band, report.skew_band)
        assert report.band_reason


def test_a_lasting_change_is_told_once_in_the_log_the_console_and_the_events():
    reports = run(split="Dirichlet 0.1", onset=7, rounds=16).reports
    assert (reports[5].band, reports[10].band in STRONG) == (Band.IID, True)
    (told,) = (report for report in reports if report.band_change)
    assert told.band_change == BandChange(Band.IID, told.band, told.round - 2)
    sentence = f"Heterogeneity rose from iid to {told.band} in round {told.round - 2}"
    assert sentence in round_lines(told, reports[told.round - 2])[1]
    (event,) = (event for event in events_of(reports) if event.kind == "band change")
    assert sentence in event.text


def test_clients_that_score_themselves_get_a_band_and_no_skew():
    last = run(live.MOD, split="Dirichlet 0.1").reports[-1]
    assert (last.band in STRONG, last.skew, last.prediction_nmi is None) == (True, None, False)
    assert "scores that the clients send" in last.band_reason
    assert "score themselves" in last.skew_reason


def test_another_task_gets_a_band_from_its_predictions_and_no_skew():
    last = run(source="a digit's ink", split=splits.FEW_CLASSES).reports[-1]
    assert last.band.level >= Band.MODERATE.level
    assert (last.skew, last.skew_interval) == (None, None)
    assert "the task is regression" in last.skew_reason


@pytest.mark.parametrize(
    ("options", "clients", "has_start", "reason"),
    [
        ({"task": "embedding"}, 3, True, "makes no predictions"),
        ({}, 1, True, "two sound clients"),
        ({}, 3, False, "pass previous_weights"),
    ],
)
def test_without_evidence_there_is_no_band_but_a_reason(options, clients, has_start, reason):
    start, end, sent = one_round(model := net(), clients=clients)
    report = observe(
        DriftMonitor(model, PUBLIC, **options), start if has_start else None, end, sent
    )
    assert report.nmi is not None
    assert {report.band, report.skew, *(score.band for score in report.clients.values())} == {None}
    assert reason in report.band_reason
    assert reason in round_lines(report)[1]


def test_a_round_without_evidence_has_the_last_band_with_its_date():
    monitor = federate(digits(0.1), 3)
    report = observe(monitor, None, None, {}, 4)
    assert report.band is monitor.history[2].band is not None
    assert "last read in round 3, as no client was measured" in report.band_reason


@pytest.mark.parametrize("classes", [2, 10, 100])
def test_a_bands_typical_skew_is_that_of_its_dirichlet_split(classes):
    rng = np.random.default_rng(0)
    scale = SkewScale(classes, clients=2_000, samples=1e9)
    for band, alpha in list(SKEWS.items())[1:]:
        mixes = rng.dirichlet([alpha] * classes, 2_000)
        skew = np.abs(mixes - mixes.mean(axis=0)).sum(axis=1).mean() / 2
        assert scale.typical(band) == pytest.approx(skew, abs=0.01)
        assert scale.band(skew) is band


def test_the_mix_is_recorded_only_when_asked_for():
    setup = digits(0.3)
    asked = federate(setup, 5, label_mix=True, log_dir="asked").history[-1]
    held = Federation(setup).data
    truth = [y.bincount(minlength=10).numpy() / len(y) for _, y in held.values()]
    mixes = [asked.clients[name].label_mix for name in held]
    assert np.corrcoef(np.ravel(mixes), np.ravel(truth))[0, 1] > 0.7
    assert np.sum(mixes, axis=1) == pytest.approx(1)
    assert np.mean([c.skew for c in asked.clients.values()]) == pytest.approx(asked.skew, abs=1e-3)
    assert read_log("asked")[-1] == asked
    for options in ({}, {"label_mix": True, "per_client": False}):
        monitor = federate(setup, 5, log_dir="other", **options)
        assert monitor.history[-1].skew == asked.skew
        assert '"label_mix":[' not in monitor.log_path.read_text()


def test_a_quiet_round_is_one_line_that_leads_with_the_band():
    figures = {"prediction_nmi": 0.41, "nmi": 0.89, "skew": 0.52, "accuracy": 0.82}
    report = replace(run().reports[-1], band=Band.HIGH, **figures)
    assert round_lines(report, report) == [
        "NMI round 6: heterogeneity high. NMI 0.41 on predictions, 0.89 on features. "
        "Label skew 0.52. Accuracy 0.82."
    ]
    assert next(iter(report.metrics().items())) == ("nmi-band", 3)
