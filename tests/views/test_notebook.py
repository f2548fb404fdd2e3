import re

from flwr_nmi import read_log
from flwr_nmi.views.notebook import Rounds
from tests.support import SAMPLE_LOG, SAMPLES
from tests.views.names import awkward_log


def test_a_log_and_a_report_show_themselves():
    log = read_log(SAMPLE_LOG)
    assert "Needs attention: clinic-b has made the model worse since round 5" in log._repr_html_()
    assert "clinic-b changed in round 5" in log[4]._repr_html_()
    assert "No round has finished" in Rounds()._repr_html_()


def test_names_stay_text():
    markup = read_log(awkward_log())._repr_html_()
    assert "&lt;img" in markup
    assert "<img" not in markup
    assert "<script" not in markup


def test_one_report_alone_says_what_is_wrong_now():
    last = read_log(SAMPLES / "format-2-problems.jsonl")[-1]._repr_html_()
    (state,) = re.findall(r"<td>c2</td>.*?<td>([^<]*)</td></tr>", last)
    assert state.endswith("since round 7, quarantined")
