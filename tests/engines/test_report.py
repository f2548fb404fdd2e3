"""The HTML report, in a real browser."""

import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import reduce
from itertools import product
from pathlib import Path

import pytest
import torch
from flwr.serverapp.strategy import FedAvg

from benchmarks.validation.faults import Fault
from benchmarks.views import synthetic_log
from flwr_nmi import (
    Alert,
    AlertKind,
    Band,
    Cause,
    ClientScore,
    DriftMonitor,
    Evidence,
    NMIStrategy,
    RoundReport,
    Status,
)
from flwr_nmi.cli import main
from flwr_nmi.log.reader import load_log
from flwr_nmi.log.upgrade import with_listed_problems
from flwr_nmi.log.writer import LogWriter
from flwr_nmi.records.reports import utc_now
from flwr_nmi.records.verdict import RunTotals, with_verdict
from flwr_nmi.rounds.summary import summarize
from flwr_nmi.views.html.watching import WatchedReport
from tests.flower.apps import message_app, start
from tests.support import FINISHED, PUBLIC, SAMPLE_LOG, digits, federate, net
from tests.views.names import NAMES, awkward_log

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH (Debian: chromium)"),
]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        with playwright.chromium.launch(executable_path=CHROMIUM, args=flags) as launched:
            yield launched


def is_an_error(message):
    return message.type == "error" and "report.html." not in message.location["url"]


@pytest.fixture
def open_report(browser):
    page = browser.new_page()
    requests = []
    errors = []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: is_an_error(message) and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))

    def open_page(*logs, width=1_100, scheme="light"):
        """Without logs, it opens the report that is there."""
        assert not logs or main(["report", *map(str, logs), "-o", "report.html"]) == 0
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=scheme)
        page.goto(Path("report.html").resolve().as_uri())
        page.wait_for_selector(".chart .cartesianlayer", state="attached")
        return page

    yield open_page
    page.close()
    assert errors == []
    ours = Path("report.html").resolve().as_uri()
    assert [url for url in requests if not url.startswith(("data:", ours))] == []


def swap(x, y, classes):
    return x, torch.where((y == 3) | (y == 7), 10 - y, y)


def swapped_run():
    faults = {"c1": Fault("relabelled", swap)}
    options = {"log_dir": "swapped", "label_mix": True, "class_names": list("abcdefghij")}
    return federate(digits(), 9, lambda n: faults if n > 6 else {}, True, **options).log_path


def names_listed(page):
    return page.locator(".clients tbody button").all_inner_texts()


def test_an_old_log_shows_its_verdict_and_what_it_lacks(open_report):
    page = open_report(SAMPLE_LOG)
    assert "clinic-b has made the model worse since round 5" in page.inner_text(".verdict")
    assert page.inner_text(".figures").lower().count("not recorded in this log") == 2
    assert "an earlier release wrote it" in page.inner_text(".facts")
    assert "may show the cause" not in page.inner_text("main")
    assert page.locator(".scatterlayer .js-line").count() >= 4
    assert page.locator(".heatmaplayer image").count() == 2  # the scores, and the unmeasured
    area = page.locator(".chart").last.locator(".nsewdrag")
    size = area.bounding_box()
    for row, text in ((0, "round 6: low"), (1, "round 6: failed")):
        place = {"x": size["width"] - 9, "y": size["height"] * (row + 0.5) / 4}
        area.hover(position=place, force=True)
        page.locator(".hovertext", has_text=text).wait_for()


def test_one_of_many_clients_is_found_and_opened_by_keyboard(open_report):
    page = open_report(synthetic_log(Path("many"), 300, 8))
    assert len(names_listed(page)) == 300
    page.get_by_role("button", name="client", exact=True).press("Enter")
    assert names_listed(page)[:11] == [f"partition-{number}" for number in range(11)]
    page.locator(".clients .scroller").evaluate("box => box.scrollTop = 900")
    page.get_by_role("button", name="NMI on features", exact=True).press("Enter")
    assert page.locator(".clients .scroller").evaluate("box => box.scrollTop") == 0
    page.get_by_label("Search clients").fill("TION 217")
    assert names_listed(page) == ["partition-217"]
    page.locator(".clients tbody button").press("Enter")
    assert page.inner_text("dialog h2") == "partition-217"
    page.keyboard.press("Escape")
    assert not page.is_visible("dialog")


@pytest.mark.parametrize(("width", "scheme"), [(1_100, "light"), (390, "dark")])
def test_a_clients_story_tells_why_and_what_to_try(open_report, width, scheme):
    page = open_report(swapped_run(), width=width, scheme=scheme)
    assert "Its model mixes up" in page.inner_text(".concerns")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.locator(".chart .nsewdrag").first.bounding_box()["width"] > 0.75 * width
    is_light = (
        page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
    )
    assert is_light is (scheme == "light")
    page.click(".concerns button.client")
    story = page.inner_text("dialog")
    assert '"d" as "h"' in story
    assert "Try: " in story
    assert page.locator("dialog meter").count() == 10
    assert page.locator("dialog .cartesianlayer").count() == 6
    assert page.eval_on_selector("dialog", "box => box.scrollWidth <= box.clientWidth")


def test_names_stay_text(open_report):
    page = open_report(awkward_log(), width=390)
    assert set(names_listed(page)) >= {*NAMES[:4], "007"}
    assert page.locator(".chart").last.locator(".ytick text").count() == len(NAMES) + 1
    for name in NAMES[:3]:
        page.locator(".clients").get_by_role("button", name=name).click()
        assert page.inner_text("dialog h2") == name
        page.keyboard.press("Escape")
    assert page.evaluate("window.owned") is None
    assert page.locator("img, a").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_story_opens_from_a_chart_and_closes_on_back_and_on_the_backdrop(open_report):
    page = open_report(swapped_run())
    page.get_by_label("Search clients").fill("relabelled")
    assert names_listed(page) == ["c1"]

    def click(target, **place):
        target.scroll_into_view_if_needed()
        box = target.bounding_box()
        page.mouse.move(box["x"] + place.get("x", box["width"] / 2), box["y"] + 5, steps=3)
        page.wait_for_timeout(200)
        page.mouse.down(), page.mouse.up()
        page.locator("dialog[open]").wait_for()
        return page.inner_text("dialog h2")

    assert (
        click(page.locator(".chart").first.locator(".subplot.xy2 .point, .xy2 .point").first)
        == "c1"
    )
    page.locator("dialog").evaluate("box => box.scrollTop = 600")
    assert page.get_by_role("button", name="Close").bounding_box()["y"] > 0
    assert page.evaluate("getComputedStyle(document.documentElement).overflow") == "hidden"
    page.go_back()
    page.locator("dialog").wait_for(state="hidden")
    heat_map = page.locator(".chart:has(.heatmaplayer image)").first
    assert click(heat_map.locator(".nsewdrag"), x=20) == "c1"
    page.mouse.click(5, 5)
    page.locator("dialog").wait_for(state="hidden")


def test_a_watched_page_takes_in_a_new_round_and_keeps_its_place(open_report):
    lines = swapped_run().read_text().splitlines(keepends=True)
    (log := Path("live.jsonl")).write_text("".join(lines[:6]))
    report = WatchedReport(Path("report.html"))
    report.write([load_log(log)])
    page = open_report()
    assert page.inner_text(".verdict strong").startswith("Healthy")
    page.get_by_text("Settings").click()
    page.get_by_label("Search clients").fill("c1")
    page.click(".clients tbody button")
    top = page.locator(".clients").bounding_box()["y"]
    log.write_text("".join(lines))
    report.write([load_log(log)])
    page.locator("dialog[open]", has_text="Its model mixes up").wait_for()
    assert names_listed(page) == ["c1"]
    assert page.locator(".clients").bounding_box()["y"] == pytest.approx(top, abs=40)
    assert page.is_visible("dl")


def test_a_watched_page_outlives_a_failed_poll_and_keeps_the_focus(open_report):
    log = troubled_log("run", 4)
    report = WatchedReport(Path("report.html"))
    report.write([load_log(log)])
    Path("report.html.js").unlink()
    page = open_report()
    page.get_by_label("Search clients").fill("0002")
    page.locator(".updated", has_text="trying again").wait_for()
    troubled_log("later", 4, damage="the model is damaged").replace(log)
    report.write([load_log(log)])
    page.locator(".verdict", has_text="Needs attention").wait_for()
    page.locator("input[type=search]:focus").wait_for()
    assert page.input_value("input[type=search]") == "0002"
    assert "trying again" not in page.inner_text(".updated")
    report.close()
    page.locator(".updated", has_text="Updates have ended").wait_for()


def test_an_update_keeps_hidden_lines_and_the_open_storys_run(open_report):
    first, second, third = (load_log(troubled_log(name, 4)) for name in ("a", "b", "c"))
    report = WatchedReport(Path("report.html"))
    report.write([second, third])
    page = open_report()
    chart = page.locator(".chart").first
    chart.locator(".legendtoggle").first.click()
    hidden = "box => box.data.filter(x => x.visible === 'legendonly').map(x => x.legendgroup)"
    page.wait_for_function(f"() => ({hidden})(document.querySelector('.chart')).length")
    page.locator("details.run > summary").last.click()
    page.locator("details.run").last.locator(".clients tbody button").first.click()
    report.write([first, second, third])
    page.locator("h1", has_text="3 runs").wait_for()
    assert set(chart.evaluate(hidden)) == {"b"}
    assert "Run c;" in page.inner_text("dialog")


def test_a_running_federation_is_watched_to_its_end(open_report):
    from playwright.sync_api import expect

    command = [sys.executable, "-m", "flwr_nmi", "report", "live", "--watch", "-o", "report.html"]
    pages = []

    def follow(report):
        while not Path("report.html").exists():
            assert watcher.poll() is None
            time.sleep(0.1)
        pages.append(pages[0] if pages else open_report())
        tile = pages[0].locator(".figures .card").last
        expect(tile).to_contain_text(f"clients in round {report.round}", timeout=60_000)

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as watcher:
        try:
            assert "live does not exist yet" in watcher.stderr.readline()
            monitor = DriftMonitor(net(), PUBLIC, log_dir="live", callbacks=[follow], strict=True)
            start(NMIStrategy(FedAvg(), monitor), message_app(net()), net().state_dict())
            expect(pages[0].locator("main")).to_contain_text("Run: finished", timeout=60_000)
        finally:
            watcher.send_signal(signal.SIGINT)
    assert len(pages) == 2
    expect(pages[0].locator(".updated")).to_contain_text("Updates have ended", timeout=60_000)


def test_search_finds_the_pages_own_words_and_takes_no_round_for_a_name(open_report):
    changed = Alert(AlertKind.CLIENT_CHANGED, "partition-1", "It changed.")
    clients = {f"partition-{number}": sound() for number in range(6)}
    log = troubled_log("run", 0, clients=clients, alerts=(changed,), ongoing={"partition-1": 4})
    page = open_report(log)
    for words, found in (
        ("partition-4", ["partition-4"]),
        ("needs attention", ["partition-1"]),
        ("model worse", ["partition-1"]),
    ):
        page.get_by_label("Search clients").fill(words)
        assert names_listed(page) == found


def test_on_a_phone_no_row_hides_in_a_scroller_and_no_band_label_under_a_line(open_report):
    page = open_report(synthetic_log(Path("many"), 60, 8), width=390)
    scrollers = """() => [...document.querySelectorAll("main *")]
        .filter(box => /auto|scroll/.test(getComputedStyle(box).overflowY))
        .filter(box => box.scrollHeight > box.clientHeight)"""
    assert page.evaluate(scrollers) == []
    chart = open_report(swapped_run(), width=390).locator('[data-key="label skew"] .chart')
    plot = chart.locator(".nsewdrag").first.bounding_box()
    labels = [label.bounding_box() for label in chart.locator(".annotation-text").all()]
    assert labels
    assert min(label["x"] for label in labels) >= plot["x"] + plot["width"]


def test_long_names_and_large_groups_fit_a_phone_and_search_finds_the_exact_name(open_report):
    names = [*(f"phone-2{number}" for number in range(150)), "phone-2", "x" * 64]
    clients = {name: sound(nmi=0.95 if name == "phone-2" else 0.9) for name in names}
    groups = (tuple(names[:140]), tuple(names[140:]))
    page = open_report(troubled_log("run", 4, clients=clients, groups=groups), width=390)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert "no fault found as of round 3" in page.content()  # those who were last seen earlier
    page.get_by_label("Search clients").fill("phone-2")
    assert names_listed(page)[0] == "phone-2"
    page.get_by_label("Search clients").fill("group 2")
    assert "x" * 10 in "".join(names_listed(page))


def sound(**changes):
    return ClientScore(Status.OK, **{"nmi": 0.9, "band": Band.IID} | changes)


def troubled_log(name, count, **of_round_4):
    """Three sound rounds, and a fourth with these changes."""
    log = LogWriter(name, {"settings": {}, "data": {}})
    rounds = []
    clients = {str(10**19 + number): sound() for number in range(count)}
    for number in range(1, 5):
        report = RoundReport(number, Status.OK, clients=clients, open_alerts=0, time=utc_now())
        report = replace(summarize(report, None), **of_round_4 if number == 4 else {})
        rounds.append(with_listed_problems(report, rounds))
        judged = with_verdict(rounds[-1], reduce(RunTotals.after, rounds, RunTotals()), True)
        log.append(replace(judged, end=FINISHED if number == 4 else None))
    return log.path


NO_STEP = Alert(
    AlertKind.RUN_FAULT, None, "No step.", Cause.AGGREGATION, evidence=(Evidence("step", 0, 1),)
)
DOWN = {f"down-{number}": ClientScore(Status.FAILED, "it raised") for number in range(9)}


@pytest.mark.parametrize(
    ("count", "changes", "headline", "words"),
    [
        (4, {}, "Healthy", ["1000…0003\tno fault found", "client_name_mod"]),
        (4, {"status": Status.FAILED, "reason": "it halted"}, "Needs", ["failed: it halted"]),
        (4, {"damage": "the model is damaged"}, "Needs", ["go back to a checkpoint"]),
        (
            4,
            {"alerts": (NO_STEP,), "run_faults": {"aggregation": 2}},
            "Needs",
            ["round 4, step: 0"],
        ),
        (4, {"clients": DOWN}, "Needs", ["6 more clients", "no fault found as of round 3"]),
        (1_200, {}, "Healthy", ["1,200 of 1,200 clients", "Show more", "The 30 that differ most"]),
    ],
    ids=["healthy", "failed", "damaged", "run fault", "many concerns", "many clients"],
)
def test_each_kind_of_run(open_report, count, changes, headline, words):
    page = open_report(troubled_log("run", count, **changes))
    assert page.inner_text(".verdict strong").startswith(headline)
    text = page.inner_text("main")
    assert [each for each in words if each not in text] == []


def test_three_runs_of_which_one_is_old(open_report):
    screened = troubled_log("screened", 4, quarantine_is_on=True)
    page = open_report(swapped_run(), screened, SAMPLE_LOG, width=390)
    _, band, skew, model, health = page.locator("tbody tr").first.locator("td").all_inner_texts()
    assert "public accuracy" in model
    assert band.removeprefix("heterogeneity") in list(Band)
    assert "like a" in skew
    assert "Needs attention: c1" in health
    assert "different public data" in page.locator(".warning").first.inner_text()
    text = page.inner_text("main")
    for words in ("quarantine (off / on)", "samples (an old log)", "A higher NMI is not better"):
        assert words in text
    assert page.locator("tbody .label").first.is_visible()
    scales = {key.split("1.00")[0] for key in page.locator(".key:has(b)").all_text_contents()}
    assert len(scales) == 1
    page.locator("details.run > summary").last.click()
    page.locator("details.run").last.locator(".heatmaplayer image").first.wait_for()
    page.locator("details.run").last.locator(".concerns button").first.click()
    assert page.inner_text("dialog h2") == "clinic-b"
    assert "Run samples" in page.inner_text("dialog")


def test_hiding_a_line_of_a_sweep_hides_its_band(open_report):
    from playwright.sync_api import expect

    logs = []
    for alpha, seed in product((0.1, 1), (0, 1)):
        header = {"settings": {}, "data": {}, "tags": {"alpha": alpha, "seed": seed}}
        log = LogWriter("runs", header)
        for number in (1, 2):
            log.append(RoundReport(number, Status.OK, accuracy=alpha / 2 + seed / 10, loss=1.0))
        logs.append(log.path)
    chart = open_report(*logs).locator(".chart").first
    bands = chart.locator(".scatterlayer .js-fill")
    expect(bands).to_have_count(2)
    chart.locator(".legendtoggle").first.click()
    expect(bands).to_have_count(1)
