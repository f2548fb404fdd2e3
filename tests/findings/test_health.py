import re
from pathlib import Path

import pytest

from benchmarks.validation.faults import REPORTED
from flwr_nmi import ClientScore, DriftMonitor, Health, Status
from flwr_nmi.cli import main
from flwr_nmi.flower.errors import TIMED_OUT
from tests.support import PUBLIC, digits, federate, net, observe, one_round

DOWN = {"down": ClientScore(Status.FAILED, "connection lost")}


def test_the_report_holds_the_verdict_and_an_old_error_reply_is_no_news():
    model = net()
    monitor = DriftMonitor(model, PUBLIC)
    played = one_round(model)
    for number in range(1, 9):
        observe(monitor, *played, number, reported=DOWN if number in (2, 3) else {})
    attention = [r.round for r in monitor.history if r.health is Health.NEEDS_ATTENTION]
    assert attention == [2, 3, 4, 5, 6, 7]
    assert monitor.history[3].health_reason == "down has failed since round 2"
    assert monitor.history[-1].health is Health.HEALTHY


def test_a_log_without_the_verdict_is_shown_with_the_same_one(capsys):
    model = net()
    monitor = DriftMonitor(model, PUBLIC, log_dir="logs")
    played = one_round(model)
    for number in range(1, 5):
        observe(monitor, *played, number, reported=DOWN if number == 3 else {})
    text = monitor.log_path.read_text()
    bare = re.sub(r',"health(_reason)?":"[^"]*"', "", text).replace('"version":3', '"version":1')
    Path("bare.jsonl").write_text(bare)
    assert '"health' not in bare

    def headline(log, number):
        main(["show", str(log), "--round", str(number)])
        return capsys.readouterr().out.split("\n\n")[1].splitlines()[0]

    for number in (3, 4):
        assert headline("bare.jsonl", number) == headline(monitor.log_path, number)
    assert headline("bare.jsonl", 4) == "Needs attention: down has failed since round 3."


def test_too_little_evidence_is_not_healthy():
    history = federate(digits(), 3).history
    assert [report.health for report in history] == ["cannot-tell", "cannot-tell", "healthy"]
    assert federate(digits(clients=1), 5).history[-1].health is Health.CANNOT_TELL


def test_strong_skew_alone_is_no_fault():
    report = federate(digits(0.1), 10).history[-1]
    assert (report.health, report.skew_band.level > 2) == (Health.HEALTHY, True)


@pytest.mark.parametrize(
    ("silent", "rounds", "first"), [(1, [4], None), (1, [4, 5, 6], 6), (2, [4], 4)]
)
def test_silence_matters_when_it_is_widespread_or_lasts(silent, rounds, first):
    model = net()
    monitor = DriftMonitor(model, PUBLIC)
    played = one_round(model)
    absent = dict.fromkeys(map(str, range(silent)), TIMED_OUT)
    for number in range(1, 8):
        observe(monitor, *played, number, reported=absent if number in rounds else {})
    attention = (r.round for r in monitor.history if r.health is Health.NEEDS_ATTENTION)
    assert next(attention, None) == first


@pytest.mark.parametrize(
    ("rounds", "code", "word"), [(1, 4, "Cannot"), (4, 0, "Healthy"), (7, 3, "Needs")]
)
def test_check_exits_with_the_verdict(rounds, code, word, capsys):
    federate(digits(), rounds, lambda n: {"c1": REPORTED["stall"]} if n == 7 else {}, log_dir="l")
    assert main(["check", "l"]) == code
    assert capsys.readouterr().out.startswith(word)
