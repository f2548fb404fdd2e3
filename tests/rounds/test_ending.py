"""Only a killed run is left without an end, and it needs attention."""

import gc
import json
import shutil
import signal

import pytest
from flwr.clientapp import ClientApp
from flwr.server.strategy import FedAvg

from flwr_nmi import DriftMonitor, LegacyNMIStrategy, read_log
from flwr_nmi.cli import main
from tests.flower.apps import legacy_client_fn, run_workflow
from tests.support import PUBLIC, net


def legacy_run():
    strategy = LegacyNMIStrategy(FedAvg(), DriftMonitor(net(), PUBLIC, log_dir="logs"))
    run_workflow(strategy, ClientApp(legacy_client_fn(net())), 4)
    return strategy


def checked(capsys, log="logs"):
    code = main(["check", str(log), "--json"])
    facts = json.loads(capsys.readouterr().out)
    return code, facts["state"], facts["reason"]


@pytest.mark.parametrize(
    ("last_line", "code", "state", "reason"),
    [
        ("pass", 0, "finished", ""),
        ("1 / 0", 3, "died", "ZeroDivisionError"),
        (f"import os; os.kill(os.getpid(), {signal.SIGKILL:d})", 3, "unfinished", "is gone"),
    ],
    ids=["exits", "raises", "is killed"],
)
def test_how_a_process_ends_decides_the_verdict(last_line, code, state, reason, capsys, run_script):
    script = f"from tests.rounds.test_ending import legacy_run; kept = legacy_run(); {last_line}"
    run_script(script)
    found = checked(capsys)
    assert found[:2] == (code, state)
    assert reason in found[2]
    assert checked(capsys) == found


def test_a_run_is_going_while_its_monitor_lives_and_ends_with_it(capsys):
    strategy = legacy_run()
    copy = shutil.copy(strategy.monitor.log_path, "copy.jsonl")
    for log, state in (("logs", "still running;"), (copy, "still running, or stopped unseen;")):
        assert main(["check", log]) == 0
        assert f"Run: {state}" in capsys.readouterr().out
    del strategy
    gc.collect()
    assert checked(capsys)[:2] == (0, "finished")
    assert read_log("logs")[-1].end.reason == "the app let go of its monitor"
