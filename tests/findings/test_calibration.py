import numpy as np
import pytest
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.validation.federation import Setup
from flwr_nmi import Band, Calibration, ClientScore, DriftMonitor, Status
from flwr_nmi.backend.simulator import LabelledPool
from flwr_nmi.findings.calibration import CalibrationRound, judge
from flwr_nmi.findings.heterogeneity.scale import to_log_odds
from tests.support import IMAGES, LABELS, PUBLIC, Federation, fit, net, observe, one_round, recipe

LABELLED = TensorDataset(IMAGES, LABELS)
SIZES = {"c0": 100, "c1": 100, "c2": 100}


def train_fn(model, dataset):
    fit(model, *next(iter(DataLoader(dataset, len(dataset)))))


@pytest.mark.parametrize(("alpha", "levels"), [(None, {"iid", "low"}), (0.1, {"high", "extreme"})])
def test_five_rounds_find_the_split_within_a_level_and_narrow_the_interval(alpha, levels):
    federation = Federation(Setup("digits", "mlp", alpha, True, 10, 10, seed=0))
    names = {"train_fn": federation.train_fn, "labelled_data": federation.calibration_data}
    names |= {"model": federation.model, "public_data": federation.public}
    monitor = recipe("Calibration", **names)["monitor"]
    state = federation.initial
    monitors = monitor, DriftMonitor(federation.model, federation.public)
    for number in range(1, 6):
        step = federation.play(number, state, {})
        sharp, plain = (
            observe(each, state, step.end, step.updates, number, num_examples=federation.sizes)
            for each in monitors
        )
        state = step.end
    assert sharp.band in levels
    widths = [np.diff([*map(to_log_odds, each.skew_interval)]) for each in (sharp, plain)]
    assert widths[0] < widths[1]


def test_the_schedule_bounds_the_cost_and_the_level_stands_in_between():
    model = net()
    calls = []

    def counted(model, dataset):
        calls.append(len(dataset))
        train_fn(model, dataset)

    calibration = Calibration(counted, LABELLED, references=2, first_rounds=2, every=4)
    monitor = DriftMonitor(model, PUBLIC, calibration=calibration)
    played = one_round(model)
    calls.clear()
    reports = [observe(monitor, *played, n, num_examples=SIZES) for n in range(1, 7)]
    assert [r.round for r in reports if r.calibration_seconds] == [1, 2, 4]
    assert calls == [100] * 3 * 2 * 5
    assert monitor.state_dict()["state"]["calibration"]["latest"]["level"] is not None
    assert "calibration" not in reports[5].band_reason


def test_without_sizes_or_with_a_failing_train_fn_there_is_a_reason_and_still_a_score(caplog):
    model = net()
    functions = [train_fn]
    calibration = Calibration(lambda *args: functions[0](*args), LABELLED)
    monitor = DriftMonitor(model, PUBLIC, calibration=calibration)
    played = one_round(model)
    functions.clear()
    assert "num_examples" in observe(monitor, *played).band_reason
    for number in (2, 3):
        report = observe(monitor, *played, number, num_examples=SIZES)
        assert report.status is Status.OK
        assert "IndexError" in report.band_reason
    assert caplog.text.count("IndexError") == 1


@pytest.mark.parametrize(
    ("real", "step", "band", "reason"),
    [
        (0.7, 0.1, Band.MODERATE, None),
        (0.9, 0.001, None, "told apart"),
        (0.01, 0.02, None, "unlike"),
    ],
)
def test_verdicts(real, step, band, reason):
    def around(nmi):
        return [ClientScore(Status.OK, nmi=nmi + noise) for noise in (-0.005, 0, 0.005)]

    verdict = judge(
        [CalibrationRound(around(real), {b: around(0.9 - step * b.level) for b in Band})]
    )
    assert (verdict.level and round(verdict.level)) == (band and band.level)
    assert verdict.reason is reason is None or reason in verdict.reason


def test_references_grow_more_skewed_level_by_level():
    rng = np.random.default_rng(0)
    pool = LabelledPool([{"img": x, "label": y} for x, y in LABELLED], rng)
    largest_class = [
        np.mean([LABELS[pool.draw(level, 300, rng).indices].bincount().max() for _ in range(30)])
        for level in Band
    ]
    assert largest_class == sorted(largest_class)


@pytest.mark.parametrize(
    ("function", "data", "message"),
    [
        (train_fn, PUBLIC, "cannot read class labels"),
        (train_fn, TensorDataset(PUBLIC, 0 * LABELS[:200]), "at least two"),
        (lambda model: None, LABELLED, r"must take \(model, dataset\)"),
        (lambda model, dataset: None, LABELLED, "in place"),
    ],
)
def test_a_wrong_set_up_fails_at_construction(function, data, message):
    with pytest.raises(ValueError, match=message):
        DriftMonitor(net(), PUBLIC, calibration=Calibration(function, data))
