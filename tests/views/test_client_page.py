"""`report --client`: a page that may be sent to one client."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from flwr_nmi import (
    Alert,
    AlertKind,
    Cause,
    ClientScore,
    DriftMonitor,
    Evidence,
    RoundReport,
    Status,
)
from flwr_nmi.cli import main
from flwr_nmi.log.writer import LogWriter
from tests.support import PUBLIC, as_from_an_old_log, net, observe, one_round

VALUES = [0.1357, 0.2468, 0.4791, 0.8642, 0.9753]


def page_for(peers):
    clients = {f"other-{i}": ClientScore(Status.OK, nmi=v) for i, v in enumerate(VALUES[:peers])}
    clients["ours"] = ClientScore(Status.OK, nmi=0.55, peer_nmi={"other-0": 0.1357})
    evidence = (Evidence("AUC", 0.03, 0.4791),)
    message = "ours is unlike other-2, which has 0.4791"
    alerts = (
        Alert(
            AlertKind.CLIENT_CHANGED, "ours", message, Cause.RELABELLED, ((1, 2),), None, evidence
        ),
        Alert(AlertKind.RUN_FAULT, None, "first at other-1", Cause.DIVERGED),
    )
    report = RoundReport(1, Status.OK, clients=clients, alerts=alerts, ongoing={"ours": 1})
    log = LogWriter("logs", {"settings": {}, "data": {}, "tags": {"client": "other-3"}})
    report = replace(report, run_faults={Cause.DIVERGED: 1}, evaluations={"other-1": {"a": 0.2468}})
    log.append(*as_from_an_old_log([report]))
    assert main(["report", "logs", "--client", "ours", "-o", "client.html"]) == 0
    page = Path("client.html").read_text()
    return page[: page.index("<style>")] + page[page.index("<main>") : page.index("</dialog>")]


@pytest.mark.parametrize("peers", [1, 4, 5])
def test_it_holds_nothing_of_any_other_client(peers):
    page = page_for(peers)
    assert [text for text in ("other-", *(str(v)[:5] for v in VALUES)) if text in page] == []
    for words in ("Needs attention: you have", "class 1 as class 2", "AUC: 0.03", "diverged"):
        assert words in page
    (chart,) = re.findall(r'application/json">(.*?)</script>', page)
    lines = {line["name"]: line["y"] for line in json.loads(chart)["data"]}
    middle = {"your peers": [pytest.approx(sum(VALUES[1:4]) / 3)]}
    assert lines == {"you": [0.55], "alert": [0]} | (middle if peers == 5 else {})
    assert ("too few" in page) is (peers < 5)


def test_a_badly_served_client_is_told_so_without_anothers_figure():
    model = net()
    monitor = DriftMonitor(model, PUBLIC, log_dir="logs")
    played = one_round(model)
    for number in range(1, 6):
        observe(monitor, *played, number)
        figures = {"c0": 0.26, "c1": 0.97, "c2": 0.98}
        monitor.record_evaluations(number, {n: {"accuracy": v} for n, v in figures.items()})
    assert main(["report", "logs", "--client", "c0", "-o", "client.html"]) == 0
    page = Path("client.html").read_text()
    text = re.sub(r"<script.*?</script>", "", page[page.index("<main>") :], flags=re.DOTALL)
    for words in ("since round", "accuracy is 0.26", "data has changed"):
        assert words in text
    assert [words for words in ("No fault", "0.97", "0.98") if words in text] == []
