"""A run goes on in its log after a restart, a kill or housekeeping."""

import errno
import fcntl
import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from flwr.serverapp.strategy import FedAvg, FedProx

from benchmarks.validation.faults import REPORTED
from benchmarks.validation.federation import Setup
from flwr_nmi import ClientScore, DriftMonitor, NMIStrategy, RoundReport, Status, read_log
from flwr_nmi.cli import main
from flwr_nmi.log import writer
from flwr_nmi.log.locks import sidecar
from flwr_nmi.records.serialization import to_line
from tests.flower.apps import message_app, start
from tests.support import IMAGES, PUBLIC, ROOT, Federation, net, observe, one_round, recipe, untimed


@pytest.fixture(scope="module")
def run():
    federation = Federation(Setup("digits", "mlp", None, True, 6, 6, seed=0))
    steps = []
    for number in range(1, 11):
        faults = {"c1": REPORTED["label flip"]} if number >= 6 else {}
        steps.append(
            federation.play(number, steps[-1].end if steps else federation.initial, faults)
        )
    return federation, steps


def follow(run, steps, first=1, **options):
    federation, all_steps = run
    monitor = DriftMonitor(federation.model, federation.public, strict=True, **options)
    for number, step in enumerate(all_steps[steps], start=first):
        observe(monitor, step.start, step.end, step.updates, number)
    return monitor


@pytest.fixture(scope="module", params=[True, False])
def unbroken(run, request):
    return request.param, follow(run, slice(10), per_client=request.param).history


@pytest.mark.parametrize("first", [1, 8], ids=["Flower counts anew", "the app's true round"])
def test_a_resumed_run_is_the_unbroken_one(run, first, unbroken):
    per_client, history = unbroken
    expected = [untimed(report) for report in history]
    expected[7] = replace(expected[7], restarted=True)
    earlier = follow(run, slice(7), log_dir="logs", resume=True, per_client=per_client)
    later = follow(run, slice(7, 10), first, log_dir="logs", resume=True, per_client=per_client)
    assert later.log_path == earlier.log_path
    assert read_log("logs") == later.history
    assert list(map(untimed, later.history)) == expected
    assert expected[-1].ongoing
    assert per_client or not any('"c1"' in path.read_text() for path in Path("logs").iterdir())


def no_state(log):
    sidecar(log, "state").unlink()


def as_first_released(log):
    header, *rounds = map(json.loads, log.read_text().splitlines())
    del header["architecture"]
    for name in ("call", "output", "task", "task_is_assumed"):
        del header["settings"][name]
    log.write_text("".join(json.dumps(line) + "\r\n" for line in (header, *rounds)))
    no_state(log)


@pytest.mark.parametrize(
    ("harm", "rounds"),
    [
        (no_state, 10),
        (as_first_released, 10),
        (lambda log: sidecar(log, "state").write_text('{"after'), 10),
        (lambda log: log.write_bytes(log.read_bytes()[:-1]), 10),
        (lambda log: log.write_bytes(log.read_bytes() + b'{"round":9,"sta'), 10),
        (lambda log: log.write_bytes(log.read_bytes()[:-99]), 9),
    ],
)
def test_what_a_kill_leaves_can_be_resumed_with_its_open_alert(run, harm, rounds):
    killed = follow(run, slice(8), log_dir="logs", resume=True)  # held, so it records no end
    harm(killed.log_path)
    follow(run, slice(8, 10), log_dir="logs", resume=True)
    reports = read_log("logs")
    assert [report.round for report in reports] == list(range(1, rounds + 1))
    assert [alert.client for alert in reports[5].alerts] == ["c1"]
    assert not any(report.alerts for report in reports[7:])
    assert reports[-1].ongoing == {"c1": 6}


def test_the_newest_matching_log_is_taken_and_otherwise_the_reason_is_given(caplog):
    ours = recipe("Restarting the server", "docs/deployment.md", model=net())["monitor"]
    assert "holds no log yet" in caplog.text
    other = DriftMonitor(net(), IMAGES[200:400], log_dir="runs/nmi", resume=True)
    assert other.log_path != ours.log_path
    assert "other public data" in caplog.text
    assert DriftMonitor(net(), PUBLIC, log_dir="runs/nmi", resume=True).log_path == ours.log_path
    with pytest.raises(ValueError, match="needs log_dir"):
        DriftMonitor(net(), PUBLIC, resume=True)


def test_an_earlier_monitor_in_this_process_gives_way():
    played = one_round(net())
    earlier, later = (DriftMonitor(net(), PUBLIC, log_dir="logs", resume=True) for _ in range(2))
    shared = earlier.log_path
    for monitor in (later, earlier, later):
        observe(monitor, *played, len(monitor.history) + 1)
    assert later.log_path == shared != earlier.log_path
    assert (read_log(shared), read_log(earlier.log_path)) == (later.history, earlier.history)


def test_a_log_in_use_is_left_alone_until_its_process_is_killed(caplog):
    log = DriftMonitor(net(), PUBLIC, log_dir="logs").log_path
    script = (
        "import sys, pathlib; from flwr_nmi.log.locks import LogClaim; "
        "claim = LogClaim(pathlib.Path(sys.argv[1])); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, log], cwd=ROOT, **pipes) as other:
        assert other.stdout.readline()
        second = DriftMonitor(net(), PUBLIC, log_dir="logs", resume=True).log_path
        other.kill()
    assert "another process is writing" in caplog.text
    assert second != log
    second.unlink()
    assert DriftMonitor(net(), PUBLIC, log_dir="logs", resume=True).log_path == log


@pytest.mark.parametrize(
    "tidy",
    [
        Path.unlink,
        lambda log: log.rename("archive.jsonl"),
        lambda log: log.write_text(""),
        lambda log: log.write_text("notes"),
        lambda log: log.write_text(log.read_text(), encoding="utf-16"),
        lambda log: shutil.rmtree(log.parent),
    ],
)
def test_the_log_outlives_housekeeping(tidy):
    played = one_round(net())
    monitor = DriftMonitor(net(), PUBLIC, log_dir="logs", strict=True)
    observe(monitor, *played)
    tidy(monitor.log_path)
    later = [observe(monitor, *played, number) for number in (2, 3)]
    assert read_log(monitor.log_path) == later


def test_what_waits_for_a_broken_disk_is_bounded(monkeypatch):
    ten_lines = 10 * len(to_line(RoundReport(0, Status.OK)))
    monkeypatch.setattr(writer, "MAX_WAITING_BYTES", ten_lines)
    log = writer.LogWriter("logs", {"settings": {}, "data": {}})
    shutil.rmtree("logs")
    Path("logs").touch()
    for number in range(100):
        with pytest.raises(FileExistsError):
            log.append(RoundReport(number, Status.OK))
    Path("logs").unlink()
    log.append(RoundReport(100, Status.OK))
    rounds = [report.round for report in read_log("logs")]
    assert rounds == list(range(rounds[0], 101))
    assert 80 < rounds[0] < 99


@pytest.mark.parametrize(
    "score",
    [
        ClientScore(Status.OK, nmi=math.nan),
        ClientScore(Status.OK, nmi=7),
        ClientScore(Status.OK, "x" * 2**25),
    ],
    ids=["NaN", "out of range", "huge"],
)
def test_the_writer_writes_no_line_that_the_reader_refuses(score):
    log = writer.LogWriter("logs", {"settings": {}, "data": {}})
    log.append(RoundReport(1, Status.OK, nmi=0.5, clients={"c": score}))
    (report,) = read_log("logs")
    assert (report.nmi, report.clients) == (0.5, {})
    assert "could not be logged" in report.reason
    monitor = DriftMonitor(net(), PUBLIC, log_dir="other", strict=True)
    assert [observe(monitor, *one_round(net()), reported={"c": score})] == read_log("other")


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:500],
        lambda text: "[" * 100_000,
        lambda text: "[]",
        lambda text: text.replace("k05VTVBZAQB2AHsnZ", "k05VTVBZAQB2AAsnZ", 1),
        lambda text: text.replace('"rounds":8', '"rounds":9', 1),
        lambda text: text.replace('"after":[8', '"after":[9', 1),
    ],
    ids=["cut", "nested", "no state", "an array's header", "a digit", "the round"],
)
def test_a_damaged_state_gets_a_warning_and_is_rebuilt(run, damage, caplog):
    file = sidecar(follow(run, slice(8), log_dir="logs", resume=True).log_path, "state")
    file.write_text(damage(file.read_text()))
    history = follow(run, slice(8, 10), log_dir="logs", resume=True).history
    assert "rebuilt from the log" in caplog.text
    assert (len(history), history[-1].ongoing) == (10, {"c1": 6})


@pytest.mark.parametrize(
    ("rounds", "harm", "expected"),
    [
        (10, Path.touch, [1, 6, 11, 16]),
        (8, Path.touch, [1, 6, 9, 14]),
        (10, no_state, [1, 6, 11, 16]),
    ],
)
def test_rounds_that_every_leaves_out_count_after_a_restart(rounds, harm, expected):
    for _ in range(2):
        monitor = DriftMonitor(net(), PUBLIC, every=5, log_dir="logs", resume=True, strict=True)
        strategy = NMIStrategy(FedAvg(fraction_evaluate=0), monitor)
        start(strategy, message_app(net()), net().state_dict(), rounds)
        harm(monitor.log_path)
    assert [report.round for report in read_log("logs")] == expected


def test_a_log_with_only_a_header_hides_no_other(run, capsys):
    real = follow(run, slice(2), log_dir="logs")
    os.utime(real.log_path, (0, 0))
    follow(run, slice(0), log_dir="logs")
    assert read_log("logs") == real.history
    main(["check", "logs"])
    assert "is newer, but holds no round yet" in capsys.readouterr().err
    assert follow(run, slice(0), log_dir="logs", resume=True).log_path == real.log_path


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_gets_a_warning_and_a_log(run, code, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    follow(run, slice(2), log_dir="logs")
    assert caplog.text.count("cannot be locked") == 1
    follow(run, slice(2, 3), log_dir="logs", resume=True)
    assert len(read_log("logs")) == 3


def test_a_kill_after_an_evaluations_line_loses_nothing():
    played = one_round(net())
    monitor = DriftMonitor(net(), PUBLIC, log_dir="logs", resume=True, strict=True)
    file = sidecar(monitor.log_path, "state")
    for number in range(1, 6):
        observe(monitor, *played, number)
        before = file.read_text()
        figures = {"c0": {"recall": 0.9 if number < 4 else 0.1}, "c1": {"recall": 0.9}}
        monitor.record_evaluations(number, figures)
    file.write_text(before)
    resumed = DriftMonitor(net(), PUBLIC, log_dir="logs", resume=True, strict=True)
    assert resumed.state_dict()["state"]["tracker"] == monitor.state_dict()["state"]["tracker"]
    report = observe(resumed, *played, 6)
    assert (report.underserved, report.alerts) == ({"c0": 5}, ())


def test_a_leftover_file_does_not_make_the_state_readable_by_others():
    monitor = DriftMonitor(net(), PUBLIC, log_dir="logs", resume=True, strict=True)
    sidecar(monitor.log_path, "part").touch(mode=0o644)
    observe(monitor, *one_round(net()))
    assert sidecar(monitor.log_path, "state").stat().st_mode & 0o777 == 0o600


def test_the_header_is_rewritten_in_the_file_that_a_follower_has_open():
    monitor = DriftMonitor(net(), PUBLIC, log_dir="logs", strict=True)
    with monitor.log_path.open() as follower:
        monitor.record_strategy("a long name, and then a short one")
        monitor.record_strategy("FedAvg")
        assert json.loads(follower.read())["strategy"]["name"] == "FedAvg"


def test_a_dead_link_beside_a_log_is_passed_over(run):
    log = follow(run, slice(2), log_dir="logs").log_path
    log.with_name("nmi-9.jsonl").symlink_to("gone")
    assert main(["show", "logs"]) == 0
    assert follow(run, slice(0), log_dir="logs", resume=True).log_path == log


def test_without_resume_no_state_is_written(run):
    log = follow(run, slice(2), log_dir="logs").log_path
    assert set(Path("logs").resolve().iterdir()) == {log, sidecar(log, "lock")}


def experiment(strategy=None, start_from=None, **tags):
    monitor = DriftMonitor(net(), PUBLIC, log_dir="logs", resume=True, tags=tags, strict=True)
    wrapped = NMIStrategy(strategy or FedAvg(), monitor)
    result = start(wrapped, message_app(net()), start_from or net().state_dict())
    return monitor, result.arrays.to_torch_state_dict()


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"split": "skewed"}, "split was None and is 'skewed'"),
        ({"strategy": FedProx(proximal_mu=0.1)}, "name was 'FedAvg' and is 'FedProx'"),
        ({"strategy": FedAvg(fraction_evaluate=0.5)}, "fraction_evaluate was 1.0 and is 0.5"),
    ],
)
def test_each_experiment_resumes_its_own_log(other, cause, caplog):
    monitors = [experiment(**options)[0] for options in ({}, other, {}, other)]
    assert cause in caplog.text
    first, second, *resumed = (monitor.log_path for monitor in monitors)
    assert resumed == [first, second] != [first, first]
    assert [len(monitor.history) for monitor in monitors] == [2, 2, 4, 4]
    assert [read_log(log) for log in resumed] == [monitor.history for monitor in monitors[2:]]


@pytest.mark.parametrize("is_restored", [True, False])
def test_a_resumed_run_says_when_its_model_starts_afresh(is_restored, caplog, capsys):
    _, weights = experiment()
    monitor, _ = experiment(start_from=weights if is_restored else None)
    assert [r.round for r in monitor.history if r.model_was_reset] == ([] if is_restored else [3])
    main(["show", "logs", "--all"])
    for text in (caplog.text, " ".join(capsys.readouterr().out.split())):
        assert ("but its model has not" in text) is not is_restored
