"""What `compare` and `report` conclude from a sweep."""

from itertools import product
from pathlib import Path

import pytest
from scipy.stats import ttest_rel

from flwr_nmi import RoundReport, Status
from flwr_nmi.cli import main
from flwr_nmi.log.writer import LogWriter
from tests.support import FINISHED

SGD = {"iid": [0.80, 0.84, 0.76], "skewed": [0.40, 0.47, 0.33]}
GAINS = [0.09, 0.10, 0.11]


def write_run(accuracy, strategy=None, **tags):
    header = {"settings": {}, "data": {}, "tags": tags, "strategy": strategy}
    report = RoundReport(1, Status.OK, accuracy=accuracy, loss=1.0, end=FINISHED)
    LogWriter("runs", header).append(report)


@pytest.fixture
def sweep():
    for split, seed in product(SGD, range(3)):
        write_run(SGD[split][seed], optimizer="sgd", split=split, seed=seed)
        write_run(SGD[split][seed] + GAINS[seed], optimizer="adam", split=split, seed=seed)


def compare(capsys, *options):
    assert main(["compare", "runs", *options]) == 0
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("form", ["text", "markdown"])
def test_a_gain_in_every_pair_is_not_lost_in_another_tags_spread(sweep, capsys, form):
    text = compare(capsys, "--by", "optimizer", "--format", form)
    low, high = ttest_rel(GAINS, [0, 0, 0]).confidence_interval()
    gap = f"by 0.100 (95% interval {low:.3f} to {high:.3f}, from 3 pairs of runs)."
    for split in SGD:
        assert f"With split {split}, optimizer adam leads sgd in accuracy {gap}" in text
    assert "chance" not in text


def test_with_two_tags_each_has_its_leader(sweep, capsys):
    text = compare(capsys, "--by", "optimizer", "--by", "split")
    assert "With split iid, optimizer adam leads sgd" in text
    assert "With optimizer sgd, split iid leads skewed" in text


def test_a_small_gap_may_be_chance_and_none_is_a_tie(capsys):
    for seed, gain in enumerate((0.05, -0.04, 0.02)):
        write_run(0.5, rate=1, kind="even", seed=seed)
        write_run(0.5, rate=2, kind="even", seed=seed)
        write_run(0.5, rate=1, kind="noisy", seed=seed)
        write_run(0.5 + gain, rate=2, kind="noisy", seed=seed)
    text = compare(capsys, "--by", "rate")
    assert "With kind even, rate 1 and 2 tie in accuracy." in text
    assert "from 3 pairs of runs), which may be chance." in text


def test_a_strategys_options_set_its_runs_apart(capsys):
    for mu, seed in product((0.01, 1), range(2)):
        strategy = {"name": "FedProx", "options": {"proximal_mu": mu}}
        write_run(0.9 - mu / 2, strategy, seed=seed)
    text = compare(capsys, "--by", "strategy")
    assert "FedProx (proximal_mu 0.01) leads FedProx (proximal_mu 1)" in text


def test_a_report_of_a_folder_has_all_of_its_runs_in_groups(sweep):
    assert main(["report", "runs", "-o", "report.html"]) == 0
    page = Path("report.html").read_text(encoding="utf-8")
    for words in ("Comparison of 12 runs", "0.800 ± 0.040", "optimizer adam leads sgd"):
        assert words in page


@pytest.mark.parametrize("runs", [1, 2])
def test_a_report_refuses_a_tag_that_no_run_has(capsys, runs):
    for seed in range(runs):
        write_run(0.5, seed=seed)
    assert main(["report", "runs", "--by", "sead"]) == 1
    assert 'no run has the tag "sead"; closest: seed' in capsys.readouterr().err
