"""What must hold for any input. conftest.py makes Hypothesis seeded and quick."""

import json
import math
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.metrics import normalized_mutual_info_score

from flwr_nmi import (
    Alert,
    AlertKind,
    Band,
    Cause,
    ClientScore,
    DriftMonitor,
    LogError,
    RoundReport,
    Status,
    ami,
    cka,
    entropy,
    mutual_information,
    nmi,
    read_log,
)
from flwr_nmi.cli import main
from flwr_nmi.log.writer import LogWriter
from tests.support import PUBLIC, SAMPLES, net, observe, one_round, untimed

labelings = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=2, max_size=60).map(
    lambda pairs: tuple(zip(*pairs, strict=True))
)
seeds = st.integers(0, 2**32 - 1)
shares = st.none() | st.floats(0, 1)
names = st.text(max_size=8) | st.sampled_from(["\ud800", "\u2028", '"[{'])
scores = st.builds(
    ClientScore,
    st.sampled_from(Status),
    reason=st.none() | names,
    nmi=shares,
    band=st.none() | st.sampled_from(Band),
    num_examples=st.none() | st.integers(0, 2**53),
    layers=st.none() | st.dictionaries(names, shares, max_size=2),
)
alerts = st.builds(
    Alert,
    st.sampled_from(AlertKind),
    st.none() | names,
    names,
    st.none() | st.sampled_from(Cause),
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=2).map(tuple),
)
reports = st.builds(
    RoundReport,
    st.integers(0, 10**6),
    st.sampled_from(Status),
    nmi=shares,
    accuracy=shares,
    alerts=st.lists(alerts, max_size=2).map(tuple),
    clients=st.dictionaries(names, scores, max_size=3),
    quarantined=st.lists(names, max_size=2).map(tuple),
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | names,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=2),
    max_leaves=3,
)


@given(labelings, st.permutations(range(6)))
def test_nmi_is_bounded_symmetric_and_blind_to_the_labels_names(pair, renamed):
    u, v = pair
    assume(len(set(u)) > 1 and len(set(v)) > 1)
    assert 0 <= nmi(u, v) <= 1
    assert nmi(v, u) == pytest.approx(nmi(u, v))
    assert nmi([renamed[label] for label in u], v) == nmi(u, v)
    assert nmi(u, u) == ami(u, u) == 1
    expected = normalized_mutual_info_score(u, v, average_method="geometric")
    assert nmi(u, v) == pytest.approx(expected, abs=1e-9)


@given(labelings)
def test_information_is_at_most_either_entropy_and_chance_only_lowers_it(pair):
    u, v = pair
    assert 0 <= mutual_information(u, v) <= min(entropy(u), entropy(v)) + 1e-12
    assert entropy(u) <= math.log(len(set(u))) + 1e-12
    assert ami(u, v) <= nmi(u, v, average="max") + 1e-9


@given(seeds, st.integers(1, 30), st.floats(1e-6, 1e6), st.sampled_from(["linear", "rbf"]))
def test_cka_is_bounded_symmetric_and_blind_to_rotation_and_scale(seed, width, scale, kernel):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(20, width))
    y = rng.normal(size=(20, 3))
    moved = scale * (x @ np.linalg.qr(rng.normal(size=(width, width)))[0] + 1)
    value = cka(x, y, kernel=kernel)
    assert 0 <= value <= 1
    assert cka(y, moved, kernel=kernel) == pytest.approx(value, abs=1e-6)


@given(st.lists(reports, max_size=3))
def test_records_come_back_from_a_log_as_they_were(rounds):
    log = LogWriter("logs", {"settings": {}, "data": {}})
    for report in rounds:
        log.append(report)
    assert read_log(log.path) == rounds


@cache
def played():
    torch.manual_seed(0)
    model = net()
    return model, one_round(model)


@cache
def monitors():
    """The state of a monitor with a past, and a second monitor to load it into."""
    model, round_ = played()
    first = DriftMonitor(model, PUBLIC, strict=True)
    for number in range(1, 5):
        observe(first, *round_, number)
    return json.dumps(first.state_dict()), DriftMonitor(model, PUBLIC, strict=True)


@given(st.lists(st.lists(names, max_size=3, unique=True), min_size=1, max_size=2))
def test_a_restored_state_gives_the_same_next_round(attendance):
    (saved, monitor) = monitors()
    (_, (start, end, clients)) = played()
    monitor.load_state_dict(json.loads(saved))
    for number, present in enumerate(attendance, start=5):
        before = json.dumps(monitor.state_dict())
        replies = dict(zip(present, clients.values(), strict=False))
        expected = untimed(observe(monitor, start, end, replies, number))
        monitor.load_state_dict(json.loads(before))
        assert untimed(observe(monitor, start, end, replies, number)) == expected


def with_damaged_bytes(data, content):
    start = data.draw(st.integers(0, len(content)))
    end = data.draw(st.sampled_from([start, start + 1, start + 40, len(content)]))
    return content[:start] + data.draw(st.binary(max_size=2) | st.just(b"7")) + content[end:]


def with_damaged_value(data, value):
    """One value at any depth is replaced or removed."""
    if not (isinstance(value, dict | list) and value and data.draw(st.integers(0, 9))):
        return data.draw(json_values)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    damaged = value.copy()
    if data.draw(st.integers(0, 9)):
        damaged[key] = with_damaged_value(data, value[key])
    else:
        del damaged[key]
    return damaged


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*.jsonl")), ids=lambda path: path.stem)
@given(data=st.data())
def test_a_damaged_log_is_shown_or_gets_one_clear_error(sample, data):
    lines = sample.read_bytes().splitlines(keepends=True)
    number = data.draw(st.integers(0, len(lines) - 1))
    if data.draw(st.booleans()):
        lines[number] = with_damaged_bytes(data, lines[number])
    else:
        value = with_damaged_value(data, json.loads(lines[number]))
        lines[number] = json.dumps(value).encode() + b"\n"
    Path("log").write_bytes(b"".join(lines))
    try:
        with warnings.catch_warnings(action="ignore"):
            read_log("log")
    except LogError:
        assert main(["show", "log"]) == 1
    else:
        assert main(["show", "log"]) == main(["export", "log"]) == 0


@given(st.data())
def test_any_damage_to_a_state_is_a_value_error_and_changes_nothing(data):
    saved, monitor = monitors()
    if data.draw(st.booleans()):
        place = data.draw(st.integers(0, len(saved) - 1))
        try:
            damaged = json.loads(f"{saved[:place]}7{saved[place + 1 :]}")
        except ValueError:
            assume(False)
    else:
        damaged = with_damaged_value(data, json.loads(saved))
    assume(damaged != json.loads(saved))
    before = monitor.state_dict()
    with pytest.raises(ValueError, match="state"):
        monitor.load_state_dict(damaged)
    assert monitor.state_dict() == before
