"""Broken clients, broken global models and the monitor's own failures."""

import resource
import signal
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from flwr_nmi import DriftMonitor, Status, read_log
from tests.support import PUBLIC, net, observe, one_round

FAULTS = {
    "NaN weights": (
        lambda s: s | {"head.bias": s["head.bias"] * torch.nan},
        "non-finite",
        "head.bias",
    ),
    "NaN outputs": (
        lambda s: s | {"body.1.running_var": -torch.ones(24)},
        "non-finite",
        "are finite",
    ),
    "dead": (lambda s: {key: 0 * value for key, value in s.items()}, "collapsed", "constant"),
    "wrong shape": (lambda s: s | {"head.bias": torch.ones(3)}, "incompatible", "shape (3,)"),
    "wrong key": (lambda s: s | {"extra": torch.ones(3)}, "incompatible", '"extra"'),
    "cut list": (lambda s: list(s.values())[:-1], "incompatible", '"head.weight" has shape ()'),
    "empty": (lambda s: {}, "incompatible", "no tensors"),
    "text": (lambda s: [np.array(["weights"])], "incompatible", "numeric arrays"),
    "nothing": (lambda s: None, None, None),
}


@pytest.fixture
def model():
    return net(batch_norm=True)


@pytest.mark.parametrize(("spoil", "status", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_broken_client_gets_a_reason_and_the_others_their_scores(model, spoil, status, reason):
    start, end, clients = one_round(model)
    expected = observe(DriftMonitor(model, PUBLIC), start, end, clients)
    monitor = DriftMonitor(model, PUBLIC, strict=True, log_dir="logs")
    report = observe(monitor, start, end, {"bad": spoil(clients["c0"])} | clients)
    bad = report.clients["bad"]
    assert (bad.status, bad.nmi, bad.cka, bad.band) == (status or "incompatible", None, None, None)
    assert (reason or "not a state dict") in bad.reason
    assert report.clients == expected.clients | {"bad": bad}
    assert (report.status, report.nmi) == (Status.OK, expected.nmi)
    assert read_log("logs") == monitor.history


@pytest.mark.parametrize(("spoil", "status", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_broken_global_model_marks_the_round_and_not_the_next(model, spoil, status, reason):
    start, end, clients = one_round(model)
    monitor = DriftMonitor(model, PUBLIC, strict=True)
    poison = FAULTS["NaN weights"][0](end)
    report = observe(monitor, start, spoil(end), clients | {"culprit": poison})
    assert (report.status, report.nmi, report.band) == (status or "failed", None, None)
    assert report.reason.startswith("global model")
    assert (reason or "gave none") in report.reason
    assert (report.counts, report.reference) == ({"ok": 3, "non-finite": 1}, "previous")
    assert report.clients["c1"] == monitor.score(clients["c1"], start)
    assert observe(monitor, spoil(end), end, clients, number=2).counts == {"ok": 3}


@pytest.mark.parametrize("start_is_known", [True, False])
def test_weights_that_differ_only_after_the_layer_are_not_a_perfect_score(start_is_known):
    model = net()
    model.body.requires_grad_(False)
    start, end, clients = one_round(model)
    monitor = DriftMonitor(model, PUBLIC, layer="body")
    report = observe(monitor, start if start_is_known else None, end, clients)
    assert (report.status, report.nmi, report.global_nmi) == (Status.NOT_MEASURABLE, None, None)
    assert 'layer="output"' in report.reason


def test_a_raising_callback_is_logged_once_and_the_next_still_runs(model, caplog):
    played = one_round(model)
    seen = []
    monitor = DriftMonitor(model, PUBLIC, callbacks=[lambda _: 1 / 0, seen.append])
    assert [observe(monitor, *played, number) for number in (1, 2)] == seen
    assert caplog.text.count("ZeroDivisionError") == 1
    with pytest.raises(ZeroDivisionError):
        observe(DriftMonitor(model, PUBLIC, callbacks=lambda _: 1 / 0, strict=True), *played)


@pytest.mark.parametrize("strict", [False, True])
def test_running_out_of_memory(model, caplog, strict):
    played = one_round(model)
    size = [1]

    def embed_fn(model, batch):
        np.empty(size[0])
        return model(batch)

    monitor = DriftMonitor(model, PUBLIC, embed_fn=embed_fn, strict=strict)
    threads = torch.get_num_threads()
    size[0] = 2**55
    if strict:
        with pytest.raises(MemoryError):
            observe(monitor, *played)
    else:
        reports = [observe(monitor, *played, number) for number in (1, 2)]
        assert {(report.status, report.nmi) for report in reports} == {(Status.FAILED, None)}
        assert caplog.text.count("MemoryError") == 1
    size[0] = 1
    assert observe(monitor, *played, number=3).status is Status.OK
    assert torch.get_num_threads() == threads


@contextmanager
def a_full_disk(log):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (log.stat().st_size + 20, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_loses_no_round_once_there_is_room_again(model, caplog):
    played = one_round(model)
    monitor = DriftMonitor(model, PUBLIC, log_dir="logs")
    with a_full_disk(monitor.log_path):
        assert all(observe(monitor, *played, number).nmi for number in (1, 2))
    observe(monitor, *played, number=3)
    assert caplog.text.count("could not write") == 1
    assert read_log(monitor.log_path) == monitor.history


def test_an_end_that_met_a_full_disk_is_written_when_it_is_recorded_again(model):
    monitor = DriftMonitor(model, PUBLIC, log_dir="logs")
    observe(monitor, *one_round(model))
    with a_full_disk(monitor.log_path):
        monitor.record_end()
    assert read_log("logs")[-1].end is None
    monitor.record_end()
    assert read_log("logs")[-1].end.state == "finished"


def test_every_finished_round_survives_kill_9(run_script):
    script = """
import os
from flwr_nmi import DriftMonitor
from tests.support import PUBLIC, net, observe, one_round
monitor = DriftMonitor(net(), PUBLIC, log_dir="logs")
for number in (1, 2, 3):
    observe(monitor, *one_round(net()), number)
os.kill(os.getpid(), 9)
"""
    assert run_script(script) == -signal.SIGKILL
    assert [report.round for report in read_log("logs")] == [1, 2, 3]
