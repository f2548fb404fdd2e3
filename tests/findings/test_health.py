import re
from pathlib import Path

from flwr_nmi import ClientScore, DriftMonitor, Health, Status, read_log
from flwr_nmi.cli import main
from tests.support import PUBLIC, net, observe, one_round

DOWN = {"down": ClientScore(Status.FAILED, "connection lost")}


def test_the_report_holds_the_verdict_and_an_old_error_reply_is_no_news():
    model = net()
    monitor, played = DriftMonitor(model, PUBLIC), one_round(model)
    for number in range(1, 9):
        observe(monitor, *played, number, reported=DOWN if number in (2, 3) else {})
    attention = [r.round for r in monitor.history if r.health is Health.NEEDS_ATTENTION]
    assert attention == [2, 3, 4, 5, 6, 7]
    assert monitor.history[3].health_reason == "down since round 2 (failed)"
    assert monitor.history[-1].health is Health.HEALTHY


def test_a_log_without_the_verdict_is_shown_with_the_same_one(capsys):
    model = net()
    monitor, played = DriftMonitor(model, PUBLIC, log_dir="logs"), one_round(model)
    for number in range(1, 5):
        observe(monitor, *played, number, reported=DOWN if number == 3 else {})
    text = monitor.log_path.read_text()
    Path("bare.jsonl").write_text(re.sub(r',"health(_reason)?":"[^"]*"', "", text))
    assert read_log("bare.jsonl")[-1].health is None

    def headline(log, number):
        main(["show", str(log), "--round", str(number)])
        return capsys.readouterr().out.splitlines()[0]

    for number in range(1, 5):
        assert headline("bare.jsonl", number) == headline(monitor.log_path, number)
    assert headline("bare.jsonl", 4) == "Needs attention: down since round 3 (failed)."
