"""Flower's own processes end a legacy app, which has no way to say that its run is over."""

import time
from contextlib import ExitStack

import pytest

from flwr_nmi.log.reader import load_log
from tests.loopback import run_example, server
from tests.support import ROOT

pytestmark = pytest.mark.engine

APP = ROOT / "tests" / "engines" / "legacy_app"
NODES = "num-supernodes=2 client-resources-num-cpus=1 init-args-num-cpus=1"


def once_its_writer_is_gone(folder):
    deadline = time.monotonic() + 60
    while (log := load_log(folder)).has_a_writer and time.monotonic() < deadline:
        time.sleep(0.2)
    return log


@pytest.mark.parametrize("engine", ["simulation", "deployment"])
def test_every_round_and_the_end_are_logged(tmp_path, engine):
    config = f"log-dir='{tmp_path}/logs'"
    with ExitStack() as servers:
        if engine == "simulation":
            link = server(tmp_path / "link", "flower-superlink", "--simulation")
            port = servers.enter_context(link)
            options = ("--federation-config", NODES)
        else:
            link = server(tmp_path / "link", "flower-superlink", gently=False)
            port = servers.enter_context(link)
            options = ()
            command = "flower-supernode", "--superlink", f"127.0.0.1:{port}"
            for home in "ab":
                servers.enter_context(server(tmp_path / home, *command, gently=False))
        output = run_example(tmp_path / "user", port, config, *options, app=APP)
        log = once_its_writer_is_gone(tmp_path / "logs")
    assert [report.counts for report in log.rounds] == [{"ok": 2}] * 2, output
    assert log.has_a_writer is False
    assert "process is gone" not in log.health()[1]
    assert log.rounds[-1].end.state == "finished"
