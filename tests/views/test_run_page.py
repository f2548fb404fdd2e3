"""What the page of one run says."""

import json
import re
from dataclasses import replace

from flwr_nmi import AlertKind, Band, Cause, ClientScore, Evidence, Problem, RoundReport, Status
from flwr_nmi.log.reader import load_log
from flwr_nmi.log.writer import LogWriter
from flwr_nmi.records.verdict import RunTotals, with_verdict
from flwr_nmi.rounds.summary import summarize
from flwr_nmi.views.html.page import render_content

CLIENTS = {name: ClientScore(Status.OK, nmi=0.9, band=Band.IID) for name in "abcdef"}
EVIDENCE = Evidence("AUC", 0.4, 0.983, whose="the median client has")
SUSPECTED = Problem(
    "a", AlertKind.CLIENT_CHANGED, None, 2, False, "a is odd.", (EVIDENCE,), as_of=2
)
CONFIRMED = replace(
    SUSPECTED, client="b", cause=Cause.RELABELLED, confirmed=True, message="b errs."
)


def page_of(*rounds, client=None):
    """Each round is given by its fields."""
    log = LogWriter("run", {"settings": {}, "data": {}})
    for number, fields in enumerate(rounds, start=1):
        report = summarize(RoundReport(number, Status.OK, clients=CLIENTS, open_alerts=0), None)
        log.append(with_verdict(replace(report, **fields), RunTotals(number), alerts_on=True))
    return render_content([load_log(log.path)], client=client).main


def text_of(page):
    return " ".join(re.sub(r"<script.*?</script>|<.*?>", " ", page, flags=re.DOTALL).split())


def test_a_tile_shows_the_whole_run_and_its_fall_from_the_best():
    values = [0.5, 0.99, 0.9, 0.8, 0.8]
    page = page_of(*({"loss": 1.0, "figures": {"r2": r2, "rmse": 0.3}} for r2 in values))
    assert "0.80 down from 0.99 in round 2" in text_of(page)
    assert text_of(page).count("down from") == 1
    _, points, *_ = re.findall(r'points="(.*?)"', page)
    heights = [24 - float(point.split(",")[1]) for point in points.split()]
    assert [round(height / 24, 2) for height in heights] == values
    assert "RMSE: " in text_of(page.split("What the terms mean")[1])


def test_a_balanced_accuracy_that_rests_on_one_sample_says_so():
    figures = {"accuracy": 0.99, "balanced_accuracy": 0.5, "auc": 0.7, "loss": 1.0}
    text = text_of(
        page_of(figures | {"recall": (1.0, 0.0), "class_samples": (99, 1), "is_unbalanced": True})
    )
    assert "one class has only 1 public sample" in text
    assert "AUC: " in text.split("What the terms mean")[1]


def test_a_headline_has_no_code_and_evidence_says_whose_figure_is_usual():
    text = text_of(page_of({}, {"problems": (CONFIRMED,)}))
    headline = text.split("Heterogeneity")[0]
    assert "Needs attention: b has" in headline
    assert not re.search("client-changed|relabelled", headline)
    assert "AUC: 0.4 (the median client has 0.983)" in text


def test_suspicions_and_quarantine_stay_on_the_page_and_on_the_heat_map():
    trouble = {"problems": (SUSPECTED, CONFIRMED), "quarantined": ("b",)}
    page = page_of({}, trouble, trouble, {"returned": ("b",)}, {})
    top = text_of(page.split('class="chart"')[0])
    assert "b needed attention in rounds 2 to 3 in quarantine in rounds 2 to 3" in top
    assert "a suspected in rounds 2 to 3" in top
    heat_map = re.search(r'data-key="heat map".*?json">(.*?)</script>', page, re.DOTALL)[1]
    marks = [trace for trace in json.loads(heat_map)["data"] if trace["type"] == "scatter"]
    assert [trace["x"] for trace in marks] == [[2, 3]] * 3
    assert len({trace["marker"]["symbol"] for trace in marks}) == 3


def test_a_clients_page_dates_its_evidence_and_speaks_to_that_client():
    rounds = [{}, *({"problems": (replace(CONFIRMED, as_of=number),)} for number in (2, 3, 4))]
    text = text_of(page_of(*rounds, client="b"))
    assert "Needs attention: you have" in text
    assert "What was measured in round 4" in text
    assert "the client" not in text.split("What the terms mean")[0].split("NMI")[0]


def test_a_client_whose_own_accuracy_has_fallen_is_not_told_that_all_is_well():
    def evaluated(own):
        return {
            "evaluations": {name: {"accuracy": own if name == "a" else 0.94} for name in CLIENTS}
        }

    last = evaluated(0.37) | {"served_worst": {"a": "its accuracy is 0.37, against 0.94"}}
    text = text_of(page_of(evaluated(0.78), evaluated(0.6), last, client="a"))
    assert "The model works badly on your data" in text
    assert "down from 0.78" in text
    assert not re.search("No fault|None is needed", text)
