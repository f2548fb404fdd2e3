import re
from dataclasses import replace
from pathlib import Path

import pytest
from rich.cells import cell_len

from benchmarks.validation.faults import REPORTED
from benchmarks.views import synthetic_log
from flwr_nmi import Band, ClientScore, DriftMonitor, RoundReport, Status, read_log
from flwr_nmi.cli import main
from flwr_nmi.log.contents import Log
from flwr_nmi.log.writer import LogWriter
from flwr_nmi.records.reports import WITHHELD
from flwr_nmi.runtime.text import show_nmi
from flwr_nmi.views.clients import client_histories as client_stories
from flwr_nmi.views.console import alert_lines, round_lines
from flwr_nmi.views.verdict import give_verdict
from tests.support import (
    PUBLIC,
    SAMPLE_LOG,
    as_from_an_old_log,
    digits,
    federate,
    net,
    observe,
    one_round,
)
from tests.views.names import awkward_log

GOOD = RoundReport(1, Status.OK, nmi=0.9, band=Band.IID, counts={"ok": 3})


@pytest.fixture
def show(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def run(*arguments):
        assert main(["show", *map(str, arguments)]) == 0
        text = capsys.readouterr().out
        assert all(cell_len(line) <= 80 and "\x1b" not in line for line in text.split("\n"))
        return text

    return run


def test_the_band_comes_first_and_then_the_verdict(show):
    band, text = show(SAMPLE_LOG).split("\n\n", 1)
    assert band.startswith("Heterogeneity: iid; this is the old kind of band")
    assert text.startswith("Needs attention: clinic-b has made the model worse since round 5")
    assert text.index("Rounds") < text.index("Clients that differ most") < text.index("Alerts")


def test_narrowing(show):
    assert "clinic-a" not in show(SAMPLE_LOG, "--client", "clinic-b")
    assert "Alerts" not in show(SAMPLE_LOG, "--client", "clinic-a")
    text = show(SAMPLE_LOG, "--round", 2)
    assert "Clients in round 2" in text
    assert "Needs attention" not in text


@pytest.mark.parametrize("options", [["--all"], ["--round", 2], ["--client", "down"]])
def test_names_stay_text(show, options):
    text = show(awkward_log(), *options)
    assert not set(text) & set("\x07\x9b\r\u202e")
    assert "down" in options or "[bold red]x[/nope] :smile:" in " ".join(text.split())


def test_a_large_run_still_takes_few_lines(show):
    log = synthetic_log(Path("logs"), 1_000, 8)
    assert len(show(log).splitlines()) < 75
    assert max(len(round_lines(r) + alert_lines(r)) for r in read_log(log)) <= 7


@pytest.mark.parametrize(
    ("rounds", "settings", "headline"),
    [
        ([], {}, "No round has finished"),
        ([GOOD], {}, "Healthy: no alerts in 1 round"),
        ([GOOD], {"sensitivity": 0}, "alerts were off"),
        ([replace(GOOD, band=Band.EXTREME)], {}, "but heterogeneity is extreme"),
        (
            [replace(GOOD, ongoing={WITHHELD: 1})],
            {},
            "an unnamed client has made the model worse",
        ),
        ([RoundReport(1, Status.NOT_MEASURABLE)], {}, "Cannot tell"),
        ([GOOD, *(RoundReport(n, Status.NON_FINITE) for n in (2, 3))], {}, "since round 2"),
    ],
)
def test_a_verdict_claims_no_more_than_the_log_shows(rounds, settings, headline):
    judged = as_from_an_old_log(rounds, alerts_on=settings.get("sensitivity") != 0)
    log = Log(Path("log"), {"settings": settings}, judged)
    assert headline in give_verdict(log, client_stories(rounds)).headline


def test_the_top_says_why_what_to_try_and_what_an_old_log_lacks(show):
    federate(digits(), 7, lambda n: {"c1": REPORTED["stall"]} if n == 7 else {}, True, log_dir="l")
    top = " ".join(show("l").split("\nRounds")[0].split())
    for words in (
        "Label skew: ",
        "public accuracy",
        "all but stopped training",
        "Try: Have the client",
    ):
        assert words in top
    assert "beside its median peer" in show("l", "--client", "c1")
    assert "Label skew: not recorded in this log" in show(SAMPLE_LOG)


def test_every_listed_client_that_was_not_scored_has_its_reason(show):
    clients = {f"c{i}": ClientScore(Status.INCOMPATIBLE, f"reason number {i}") for i in range(5)}
    log = LogWriter("broken", {"settings": {}, "data": {}})
    log.append(RoundReport(1, Status.INCOMPATIBLE, clients=clients))
    for options, listed in (((), 3), (("--all",), 5)):
        text = show(log.path, *options)
        assert [text.count(f"reason number {i}") for i in range(listed)] == [1] * listed


def test_the_clients_that_the_headline_names_are_the_ones_explained():
    def broken(*names):
        return {name: ClientScore(Status.INCOMPATIBLE, "it does not fit") for name in names}

    rounds = [RoundReport(1, Status.OK, clients=broken("z"))]
    rounds.append(RoundReport(2, Status.OK, clients=broken("a", "b", "c", "z")))
    rounds = as_from_an_old_log(rounds)
    verdict = give_verdict(Log(Path("log"), {"settings": {}}, rounds), client_stories(rounds))
    named = re.findall(r"\b[a-z]\b", verdict.headline)[:3]
    assert named == [line[0] for line in verdict.details if "not fit" in line] == ["z", "a", "b"]


def test_drift_by_layer(show):
    monitor = DriftMonitor(net(), PUBLIC, layer=["body", "output"], log_dir="logs")
    report = observe(monitor, *one_round(net()))
    rows = show("logs").split("NMI by layer, in round 1")[1]
    for layer, value in report.layers.items():
        assert re.search(rf"{layer} +{show_nmi(value)} +#+ ", rows)
