"""Tags, the strategy in the header, and many runs at once."""

import csv
import io
import re
import statistics
from pathlib import Path

import pytest
from flwr.serverapp.strategy import FedProx

from flwr_nmi import DriftMonitor, NMIStrategy, RoundReport, Status, to_dataframe
from flwr_nmi.cli import main
from flwr_nmi.log.reader import load_log
from flwr_nmi.log.writer import LogWriter
from flwr_nmi.records.verdict import RunTotals, with_verdict
from flwr_nmi.views.experiments import run_names
from flwr_nmi.views.html.page import render_content
from tests.flower.apps import message_app, start
from tests.support import FINISHED, PUBLIC, net

ACCURACIES = {10: [0.9, 0.8, 0.85], 0.5: [0.6, 0.7], "a|*b*": [0.5]}


@pytest.fixture
def logs():
    paths = []
    for alpha, accuracies in ACCURACIES.items():
        for seed, accuracy in enumerate(accuracies):
            tags = {"alpha": alpha, "seed": seed, "nmi": "=x"}
            log = LogWriter(f"runs/{seed}", {"settings": {}, "data": {}, "tags": tags})
            for number, value in enumerate((0.1, accuracy), start=1):
                report = RoundReport(number, Status.OK, accuracy=value, loss=1.0, end=FINISHED)
                log.append(with_verdict(report, RunTotals(number), alerts_on=True))
            paths.append(log.path)
    Path("runs/other.jsonl").write_text('{"a": 1}\n{"a": 2}\n')
    LogWriter("runs", {"settings": {}, "data": {}})
    return paths


def output(capsys, *arguments):
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def test_the_header_has_the_tags_and_the_strategy():
    monitor = DriftMonitor(net(), PUBLIC, log_dir="logs", tags={"seed": 3})
    strategy = NMIStrategy(FedProx(proximal_mu=0.25), monitor)
    start(strategy, message_app(net()), net().state_dict())
    log = load_log("logs")
    assert log.tags == {"strategy": "FedProx", "seed": 3}
    assert (log.strategy_options["proximal_mu"], len(log.rounds)) == (0.25, 2)


@pytest.mark.parametrize("tags", [["a"], {"a": [1]}, {1: "a"}, {"a": float("nan")}, {"a": None}])
def test_tags_must_be_flat(tags):
    with pytest.raises(TypeError, match="tags must be"):
        DriftMonitor(net(), PUBLIC, tags=tags)


def test_compare_gives_the_mean_and_the_sample_deviation(logs, capsys):
    text = output(capsys, "compare", "runs", logs[0], "--by", "alpha", "--format", "csv")
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [(row["alpha"], row["runs"]) for row in rows] == [
        ("0.5", "2"),
        ("10", "3"),
        ("a|*b*", "1"),
    ]
    assert float(rows[1]["accuracy_std"]) == pytest.approx(statistics.stdev(ACCURACIES[10]))
    assert (rows[2]["accuracy_mean"], rows[2]["accuracy_std"]) == ("0.5", "")
    assert "0.850 ± 0.050" in output(capsys, "compare", "runs", "--by", "alpha")
    markdown = output(capsys, "compare", "runs", "--by", "alpha", "--format", "markdown")
    assert markdown.splitlines()[4] == r"| a\|\*b\* | 1 | - | 0.500 | 0 | 0 |"


def test_an_unknown_tag_gets_the_closest(logs, capsys):
    assert main(["compare", "runs", "--by", "alfa"]) == 1
    assert 'no run has the tag "alfa"; closest: alpha' in capsys.readouterr().err


def test_many_logs_become_one_table_with_their_tags(logs, capsys):
    frame = to_dataframe(logs)
    last = frame[frame["round"] == 2]
    assert last.groupby("alpha", sort=False).round_accuracy.agg(list).to_dict() == ACCURACIES
    rows = list(csv.DictReader(io.StringIO(output(capsys, "export", *logs))))
    assert list(rows[0]) == list(frame.columns)
    assert (len({row["run"] for row in rows}), rows[0]["tag[nmi]"]) == (6, "'=x")


def test_a_report_draws_a_band_only_for_runs_that_differ_by_their_seed(logs):
    runs = [load_log(path) for path in logs]
    assert "0.850 ± 0.050" in render_content(runs).main
    assert "±" not in render_content([runs[0], runs[0], runs[3]]).main


def test_a_notebooks_copies_are_no_runs_and_equal_numbers_are_one_tag(capsys):
    for folder, mu in (("runs", 1), ("runs", 1.0), ("runs/.ipynb_checkpoints", 1)):
        log = LogWriter(folder, {"settings": {"sensitivity": mu}, "data": {}, "tags": {"mu": mu}})
        log.append(RoundReport(1, Status.OK, end=FINISHED))
    assert main(["compare", "runs", "--by", "mu", "--format", "csv"]) == 0
    assert tuple(capsys.readouterr()) == ("mu,runs,band,need_attention,cannot_tell\n1,2,,0,2\n", "")


def test_a_sweep_says_which_setting_leads_and_counts_the_runs_it_cannot_judge(logs, capsys):
    text = " ".join(output(capsys, "compare", "runs", "--by", "alpha").split())
    assert "cannot tell" in text
    assert re.search(r"10 leads", text), text


def test_runs_go_by_the_tags_that_tell_them_apart(logs):
    names = run_names([load_log(path) for path in logs[2:4]])
    assert names == ["alpha 10, seed 2", "alpha 0.5, seed 0"]
