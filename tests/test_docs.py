"""The docs' snippets run, and their links lead somewhere. Recipes are run beside their topics."""

import inspect
import re
import shlex
import shutil
from pathlib import Path

import pytest
from flwr.serverapp.strategy import FedAvg
from torch.utils.data import DataLoader

import flwr_nmi
from flwr_nmi.cli import main
from tests.flower.apps import message_app, start
from tests.support import LABELS, PUBLIC, ROOT, SAMPLE_LOG, net, recipe

PAGES = [*ROOT.glob("*.md"), ROOT / "examples" / "README.md", *(ROOT / "docs").glob("*.md")]


def test_the_two_lines():
    names = recipe("flwr_nmi", "README.md", Net=net, strategy=FedAvg())
    start(names["strategy"], message_app(net()), net().state_dict())
    assert [report.counts for report in flwr_nmi.read_log("runs/nmi")] == [{"ok": 3}] * 2


def test_the_tutorial(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    samples = [{"img": image, "label": label} for image, label in zip(PUBLIC, LABELS, strict=False)]
    of_the_app = {
        "global_model": net(),
        "load_centralized_dataset": lambda: DataLoader(samples, 128),
    }
    names = recipe("2. Wrap the strategy", "docs/tutorial.md", strategy=FedAvg(), **of_the_app)
    start(names["strategy"], message_app(net()), net().state_dict())
    assert flwr_nmi.read_log(tmp_path / "nmi")[-1].accuracy > 0.1
    assert main(["report", "~/nmi", "-o", "report.html"]) == 0


def test_the_metrics_snippet(capsys):
    recipe("Metrics", "docs/api.md")
    assert capsys.readouterr().out == "0.82 iid\n"


def test_the_viewing_commands():
    for run in ("bad-client", "iid", "1-class"):
        Path("runs/demo", run).mkdir(parents=True)
        shutil.copy(SAMPLE_LOG, Path("runs/demo", run))
    page = (ROOT / "docs" / "viewing.md").read_text().replace("partition-3", "clinic-b")
    commands = re.findall(r"^flwr-nmi ([^>\n]*)", page.replace("--round 9", "--round 5"), re.M)
    assert [main(shlex.split(command)) for command in commands] == [0] * 8
    assert len(recipe("CSV and pandas", "docs/viewing.md")["frame"]) == 23


def test_every_public_name_and_option_is_documented():
    page = (ROOT / "docs" / "api.md").read_text()
    names = [*flwr_nmi.__all__, *inspect.signature(flwr_nmi.DriftMonitor).parameters]
    assert [name for name in names if f"`{name}" not in page] == []


def test_help_explains_every_option():
    options = inspect.signature(flwr_nmi.DriftMonitor).parameters
    explained = re.findall(r"^(\w+) : .*\n    \S", inspect.getdoc(flwr_nmi.DriftMonitor), re.M)
    assert explained == [*options, "history"]


@pytest.mark.parametrize("name", ["RoundReport", "ClientScore", "Problem", "Alert", "Evidence"])
def test_help_explains_every_field(name):
    record = getattr(flwr_nmi, name)
    headings = re.findall(r"^(\w[\w, ]*)\n    \S", inspect.getdoc(record), re.M)
    assert ", ".join(headings).split(", ") == list(record.__dataclass_fields__)


def public_callables():
    for name in flwr_nmi.__all__:
        value = getattr(flwr_nmi, name)
        if callable(value):
            yield name, value
        if inspect.isclass(value):
            for method, function in vars(value).items():
                if inspect.isfunction(function) and not method.startswith("_"):
                    yield f"{name}.{method}", function


def test_help_has_a_text_for_every_public_name_with_its_sections_set_apart():
    texts = {name: inspect.getdoc(value) for name, value in public_callables()}
    heading_without_a_gap = re.compile(r"\S\n\w+\n-{4,}\n")
    assert [n for n, text in texts.items() if not text or heading_without_a_gap.search(text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
