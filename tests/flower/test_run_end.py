"""The log says how a run ended, and the app gets its own exception."""

import json
import os
import re
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp import exception
from flwr.serverapp.exception import InconsistentMessageReplies
from flwr.serverapp.strategy import FedAvg
from torch.utils.data import TensorDataset

from flwr_nmi import (
    DriftMonitor,
    LegacyNMIStrategy,
    NMIStrategy,
    Quarantine,
    client_name_mod,
    read_log,
)
from flwr_nmi.cli import main
from tests.flower.apps import grid_for, legacy_client_fn, message_app, run_workflow
from tests.support import PUBLIC, SAMPLES, Federation, digits, net


def run(send=lambda state, client: state, evaluate_fn=None, quarantine=None, **options):
    model = net()
    monitor = DriftMonitor(model, PUBLIC, log_dir="logs", strict=True, **options)
    grid = grid_for(message_app(model, [client_name_mod], send))
    strategy = NMIStrategy(FedAvg(), monitor, quarantine)
    strategy.start(grid, ArrayRecord(model.state_dict()), 4, evaluate_fn=evaluate_fn)


def raising(error, in_round):
    def evaluate_fn(number, arrays):
        if number == in_round:
            raise error

    return evaluate_fn


def checked(capsys, *options):
    code = main(["check", "logs", "--json", *options])
    return code, json.loads(capsys.readouterr().out)


def test_a_finished_run_has_its_times_and_is_never_too_old(capsys):
    began = datetime.now(UTC).replace(microsecond=0)
    run()
    reports = read_log("logs")
    times = [
        datetime.fromisoformat(time) for time in (*(r.time for r in reports), reports[-1].end.time)
    ]
    assert [began, *times] == sorted([began, *times])
    code, facts = checked(capsys, "--max-age", "0")
    assert (code, facts["health"], facts["state"], facts["round"]) == (0, "healthy", "finished", 4)
    main(["show", "logs"])
    assert f"Run: finished on {times[-1]:%Y-%m-%d %H:%M} UTC" in capsys.readouterr().out


def test_a_finished_run_is_still_finished_when_an_earlier_round_is_shown(capsys):
    run()
    main(["show", "logs", "--round", "2"])
    text = capsys.readouterr().out
    assert "Run: finished on" in text
    assert "at round 4" in text


def test_an_interrupted_run_needs_attention_only_once_it_is_too_old(capsys):
    with pytest.raises(KeyboardInterrupt):
        run(evaluate_fn=raising(KeyboardInterrupt(), 3))
    code, facts = checked(capsys, "--max-age", "600")
    assert (code, facts["state"]) == (0, "interrupted")
    code, facts = checked(capsys, "--max-age", "0")
    assert (code, facts["health"]) == (3, "needs-attention")


@pytest.mark.parametrize("in_round", [0, 3])
@pytest.mark.parametrize("per_client", [True, False])
def test_a_run_that_dies_pages_once(in_round, per_client, capsys):
    error = OSError("secret disk")
    seen = []
    with pytest.raises(OSError, match="secret disk") as caught:
        run(evaluate_fn=raising(error, in_round), callbacks=seen.append, per_client=per_client)
    assert caught.value is error
    code, facts = checked(capsys)
    assert (code, facts["state"], facts["round"]) == (3, "died", in_round)
    assert facts["reason"] == "the run died of OSError" + ": secret disk" * per_client
    assert [alert.kind for report in seen for alert in report.alerts] == ["run-fault"]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: state | {"head.bias": torch.zeros(11)},
        lambda state: {name: state[name] for name in list(state)[:-1]},
    ],
    ids=["a wrong shape", "a missing array"],
)
@pytest.mark.parametrize("options", [{}, {"every": 5}, {"quarantine": Quarantine(0.1)}])
def test_a_failed_aggregation_is_recorded_with_its_cause(spoil, options):
    turns = []

    def send(state, client):
        turns.append(client)
        return spoil(state) if (client, turns.count(client)) == (2, 3) else state

    with pytest.raises(
        (ValueError, InconsistentMessageReplies), match=r"shape|broadcast|same keys"
    ):
        run(send, **options)
    last = read_log("logs")[-1]
    assert (last.round, last.status, last.end.state) == (3, "failed", "died")
    assert [(a.kind, a.client) for a in last.alerts] == [
        ("run-fault", None),
        ("client-failed", "partition-2"),
    ]


def test_the_legacy_api_records_a_death_in_the_strategy():
    model = net()
    inner = LegacyFedAvg(evaluate_fn=lambda number, *_: (1 / (2 - number), {}))
    strategy = LegacyNMIStrategy(inner, DriftMonitor(model, PUBLIC))
    with pytest.raises(ZeroDivisionError):
        run_workflow(strategy, ClientApp(legacy_client_fn(model)))
    assert [report.has_died for report in strategy.monitor.history] == [False, True]


def test_a_resumed_run_is_no_longer_dead(capsys):
    with pytest.raises(OSError, match="disk"):
        run(evaluate_fn=raising(OSError("disk"), 2), resume=True)
    run(resume=True, sensitivity=0.1)
    assert checked(capsys)[1]["state"] == "finished"
    assert "died" not in read_log("logs")[-1].health_reason


def test_a_log_of_format_1_says_what_it_lacks_and_resumes(capsys):
    Path("logs").mkdir()
    log = Path(shutil.copy(SAMPLES / "state-1.jsonl", "logs/nmi-old.jsonl"))
    shutil.copy(SAMPLES / "state-1.json", "logs/.nmi-old.state")
    os.utime(log, (0, 0))
    main(["check", "logs", "--max-age", "600"])
    assert re.search(
        "logged no round for.*earlier release wrote it, so it holds no times",
        capsys.readouterr().out,
        re.S,
    )
    before = read_log(log)
    federation = Federation(digits(clients=4))
    public = TensorDataset(federation.public[:100], federation.public_labels[:100])
    monitor = DriftMonitor(federation.model, public, log_dir="logs", resume=True, strict=True)
    report = monitor.observe(8, federation.initial, {})
    monitor.record_end()
    assert read_log(log) == [*before, report]
    assert report.ongoing == {"c1": 6}
    assert log.read_text().startswith((SAMPLES / "state-1.jsonl").read_text())


def test_format_2_opens_whole():
    *_, last = read_log(SAMPLES / "format-2.jsonl")
    assert (last.end.state, last.health) == ("died", "needs-attention")
    assert last.evaluations.keys() == last.clients.keys()
    assert all(score.metrics for score in last.clients.values())
    assert len(last.recall) == 10


@pytest.mark.skipif(not hasattr(exception, "PrivacyBudgetExhausted"), reason="needs a newer Flower")
def test_a_spent_privacy_budget_is_no_death(capsys):
    with pytest.raises(exception.PrivacyBudgetExhausted):
        run(evaluate_fn=raising(exception.PrivacyBudgetExhausted("epsilon is 8"), 3))
    code, facts = checked(capsys, "--max-age", "0")
    assert (code, facts["state"], facts["alerts"]) == (0, "finished", [])
    main(["check", "logs"])
    assert "at round 3, as its privacy budget is spent" in capsys.readouterr().out
