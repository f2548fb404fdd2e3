from dataclasses import replace

import numpy as np
import pytest

from flwr_nmi import Band, Calibration, DriftMonitor, read_log
from flwr_nmi.findings.skew.estimate import SkewScale
from flwr_nmi.records.reports import SKEWS
from flwr_nmi.views.console import round_lines
from tests.support import Federation, digits, federate


def true_mixes(setup):
    held = Federation(setup).data.items()
    return {name: y.bincount(minlength=10).numpy() / len(y) for name, (_, y) in held}


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("band", Band)
def test_the_band_follows_the_split(band, trained):
    history = federate(digits(SKEWS[band], trained, training="SGD, 3 epochs"), 5).history
    assert abs(history[-1].skew_band.level - band.level) <= 1
    assert history[-1].skew_reason is None
    assert (history[0].skew, history[0].skew_reason) == (None, "it takes 3 scored rounds")


@pytest.mark.parametrize("classes", [2, 10, 100])
def test_a_bands_typical_skew_is_that_of_its_dirichlet_split(classes):
    rng, scale = np.random.default_rng(0), SkewScale(classes, clients=2_000, samples=1e9)
    for band, alpha in list(SKEWS.items())[1:]:
        mixes = rng.dirichlet([alpha] * classes, 2_000)
        skew = np.abs(mixes - mixes.mean(axis=0)).sum(axis=1).mean() / 2
        assert scale.typical(band) == pytest.approx(skew, abs=0.01)
        assert scale.band(skew) is band


@pytest.mark.parametrize("training", ["tiny rate", "one step", "strong FedProx"])
def test_clients_that_barely_train_never_read_as_iid(training):
    for report in federate(digits(0.3, trained=False, training=training), 6).history:
        assert report.skew_band is not Band.IID
        assert report.skew_band or report.skew_reason


def test_the_mix_is_recorded_only_when_asked_for():
    setup = digits(0.3)
    asked = federate(setup, 5, label_mix=True, log_dir="asked").history[-1]
    truth = true_mixes(setup)
    mixes = [asked.clients[name].label_mix for name in truth]
    assert np.corrcoef(np.ravel(mixes), np.ravel(list(truth.values())))[0, 1] > 0.7
    assert np.sum(mixes, axis=1) == pytest.approx(1)
    assert np.mean([c.skew for c in asked.clients.values()]) == pytest.approx(asked.skew, abs=1e-3)
    assert read_log("asked")[-1] == asked
    for options in ({}, {"label_mix": True, "per_client": False}):
        monitor = federate(setup, 5, log_dir="other", **options)
        assert monitor.history[-1].skew == asked.skew
        assert '"label_mix":[' not in monitor.log_path.read_text()


def test_it_follows_a_lasting_change():
    even, skewed = Federation(digits()), Federation(digits(0.1))
    monitor, state = DriftMonitor(even.model, even.public), even.initial
    for number in range(1, 15):
        step = (even if number <= 6 else skewed).play(number, state, {})
        monitor.observe(number, step.end, step.updates, previous_weights=state)
        state = step.end
    assert monitor.history[5].skew < 0.25
    assert monitor.history[-1].skew > 0.45


def test_calibration_reads_what_clients_that_barely_train_hide():
    setup = digits(0.1, trained=False, training="tiny rate")
    federation = Federation(setup)
    calibration = Calibration(federation.train_fn, federation.calibration_data)
    plain, sharp = (federate(setup, 5, calibration=c).history[-1] for c in (None, calibration))
    assert "barely" in plain.skew_reason
    assert sharp.skew_reason is None
    assert sharp.skew >= plain.skew


def test_another_task_gets_a_reason():
    report = federate(digits(0.3), 4, task="regression").history[-1]
    assert report.skew is None
    assert "the task is regression" in report.skew_reason


def test_a_quiet_round_is_one_line_with_the_skew_as_a_number_and_a_split():
    report = replace(federate(digits(0.3), 4).history[-1], skew=0.44, skew_band=Band.HIGH)
    (line,) = round_lines(report, report)
    assert line.endswith("over 8 clients. Label skew 0.44, like a Dirichlet 0.3 split.")
