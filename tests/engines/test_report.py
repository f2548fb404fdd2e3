"""The HTML report, in a real browser."""

import shutil
from pathlib import Path

import pytest

from benchmarks.views import synthetic_log
from flwr_nmi.cli import main
from tests.support import SAMPLE_LOG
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

        def open_page(*logs, charts):
            assert main(["report", *map(str, logs), "-o", "report.html"]) == 0
            page.goto(Path("report.html").resolve().as_uri())
            page.locator(".chart .cartesianlayer").nth(charts - 1).wait_for(state="attached")
            assert page.locator(".chart").count() == charts
            return page

        yield open_page
        browser.close()
    assert errors == []
    assert [url for url in requests if not url.startswith("data:")] == [
        Path("report.html").resolve().as_uri()
    ]


def test_verdict_charts_and_hover(open_report):
    page = open_report(SAMPLE_LOG, charts=3)
    assert "clinic-b since round 5" in page.inner_text(".verdict")
    assert page.locator(".scatterlayer .js-line").count() >= 4
    assert page.locator(".heatmaplayer image").count() == 2  # the scores, and the unmeasured
    area = page.locator(".chart").nth(1).locator(".nsewdrag")
    size = area.bounding_box()
    for row, text in ((0, "round 6: NMI 0."), (1, "round 6: failed")):
        area.hover(
            position={"x": size["width"] - 9, "y": size["height"] * (row + 0.5) / 4}, force=True
        )
        page.locator(".hovertext", has_text=text).wait_for()


def test_names_stay_text(open_report):
    page = open_report(awkward_log(), charts=3)
    labels = page.locator(".chart").nth(1).locator(".ytick text").all_text_contents()
    assert len(labels) == len(NAMES) + 1
    assert set(labels) >= {*NAMES[:4], "007"}
    assert page.evaluate("window.owned") is None
    assert page.locator("img, .ytick a").count() == 0


def test_runs_that_differ_are_compared_with_a_warning(open_report):
    page = open_report(SAMPLE_LOG, synthetic_log(Path("many"), 500, 6, 0.5), charts=7)
    data, settings = page.locator(".warning").all_inner_texts()
    assert "different public data" in data
    assert "model (Sequential / synthetic)" in settings
