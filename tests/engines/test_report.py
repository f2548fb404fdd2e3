"""The HTML report, in a real browser."""

import shutil
from pathlib import Path

import pytest
import torch

from benchmarks.validation.faults import Fault
from benchmarks.views import synthetic_log
from flwr_nmi.cli import main
from tests.support import SAMPLE_LOG, digits, federate
from tests.views.names import NAMES, awkward_log

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH (Debian: chromium)"),
]


@pytest.fixture
def open_report():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        page, requests, errors = browser.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))

        def open_page(*logs, width=1_100, scheme="light"):
            assert main(["report", *map(str, logs), "-o", "report.html"]) == 0
            page.set_viewport_size({"width": width, "height": 900})
            page.emulate_media(color_scheme=scheme)
            page.goto(Path("report.html").resolve().as_uri())
            page.wait_for_selector(".chart .cartesianlayer", state="attached")
            return page

        yield open_page
        browser.close()
    assert errors == []
    assert [url for url in requests if not url.startswith("data:")] == [
        Path("report.html").resolve().as_uri()
    ]


def swapped_run():
    def swap(x, y, classes):
        return x, torch.where((y == 3) | (y == 7), 10 - y, y)

    faults = {"c1": Fault("relabelled", swap)}
    options = {"log_dir": "swapped", "label_mix": True, "class_names": list("abcdefghij")}
    return federate(digits(), 9, lambda n: faults if n > 6 else {}, True, **options).log_path


def names_listed(page):
    return page.locator(".clients tbody button").all_inner_texts()


def test_an_old_log_shows_its_verdict_and_what_it_lacks(open_report):
    page = open_report(SAMPLE_LOG)
    assert "clinic-b since round 5" in page.inner_text(".verdict")
    assert page.inner_text(".answers").count("not recorded in this log") == 2
    assert page.locator(".scatterlayer .js-line").count() >= 4
    assert page.locator(".heatmaplayer image").count() == 2  # the scores, and the unmeasured
    area = page.locator(".chart").last.locator(".nsewdrag")
    size = area.bounding_box()
    for row, text in ((0, "round 6: NMI 0."), (1, "round 6: failed")):
        place = {"x": size["width"] - 9, "y": size["height"] * (row + 0.5) / 4}
        area.hover(position=place, force=True)
        page.locator(".hovertext", has_text=text).wait_for()


def test_one_of_many_clients_is_found_and_opened_by_keyboard(open_report):
    page = open_report(synthetic_log(Path("many"), 300, 8))
    assert len(names_listed(page)) == 300
    page.get_by_role("button", name="client", exact=True).press("Enter")
    assert names_listed(page)[:11] == [f"partition-{number}" for number in range(11)]
    page.get_by_label("Search clients").fill("TION-217")
    assert names_listed(page) == ["partition-217"]
    page.locator(".clients tbody button").press("Enter")
    assert page.inner_text("dialog h2") == "partition-217"
    page.keyboard.press("Escape")
    assert not page.is_visible("dialog")


@pytest.mark.parametrize(("width", "scheme"), [(1_100, "light"), (390, "dark")])
def test_a_clients_story_tells_why_and_what_to_try(open_report, width, scheme):
    page = open_report(swapped_run(), width=width, scheme=scheme)
    assert "it seems to swap" in page.inner_text(".concerns")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.locator(".chart .nsewdrag").first.bounding_box()["width"] > 0.75 * width
    is_light = (
        page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
    )
    assert is_light is (scheme == "light")
    page.click(".concerns button")
    story = page.inner_text("dialog")
    assert '"d" as "h"' in story
    assert "Try: " in story
    assert page.locator("dialog meter").count() == 10
    assert page.locator("dialog .cartesianlayer").count() == 5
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


def test_a_comparison_leads_with_accuracy_skew_and_health(open_report):
    page = open_report(swapped_run(), SAMPLE_LOG)
    _, model, skew, health = page.locator("tbody tr").first.locator("td").all_inner_texts()
    assert model.startswith("public accuracy")
    assert "like a" in skew
    assert health.startswith("Needs attention: c1")
    assert "different public data" in page.locator(".warning").first.inner_text()
    assert "Lower drift is not better" in page.inner_text("main")
    page.locator("details.run > summary").last.click()
    page.locator("details.run").last.locator(".heatmaplayer image").first.wait_for()
    page.locator("details.run").last.locator(".concerns button").first.click()
    assert page.inner_text("dialog h2") == "clinic-b"
