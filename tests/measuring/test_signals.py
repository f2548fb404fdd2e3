from dataclasses import fields

import pytest
from flwr.app import RecordDict

from flwr_nmi import ClientScore, DriftMonitor, read_log, to_dataframe
from flwr_nmi.flower.client_name import scalars_of
from flwr_nmi.flower.scoring_mod import add_score, read_score
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.records.reports import THRESHOLDS
from tests.support import PUBLIC, ROOT, net, observe, one_round


@pytest.mark.parametrize("signal", SIGNALS, ids=lambda signal: signal.name)
def test_a_signal_reaches_the_record_the_log_the_table_the_mod_and_the_docs(signal):
    model, content = net(), RecordDict()
    score = observe(DriftMonitor(model, PUBLIC, log_dir="logs"), *one_round(model)).clients["c0"]
    value = getattr(score, signal.name)
    add_score(content, score)
    assert signal.name in {field.name for field in fields(ClientScore)}
    assert signal.bounds[0] <= value <= signal.bounds[1]
    assert getattr(read_log("logs")[0].clients["c0"], signal.name) == value
    assert to_dataframe("logs")[signal.name][0] == value
    assert getattr(read_score(scalars_of(content), THRESHOLDS), signal.name) == value
    assert f"`{signal.name}`" in (ROOT / "docs" / "log-format.md").read_text()
