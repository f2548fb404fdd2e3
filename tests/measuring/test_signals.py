from dataclasses import fields

import numpy as np
import pytest
from flwr.app import RecordDict

from flwr_nmi import ClientScore, DriftMonitor, FunctionModel, read_log, to_dataframe
from flwr_nmi.flower.client_name import scalars_of
from flwr_nmi.flower.scoring_mod import add_score, read_score
from flwr_nmi.measuring.signals import SIGNALS
from tests.support import PUBLIC, ROOT, net, observe, one_round


@pytest.mark.parametrize("signal", SIGNALS, ids=lambda signal: signal.name)
def test_a_signal_reaches_the_record_the_log_the_table_the_mod_and_the_docs(signal):
    model = net()
    content = RecordDict()
    monitor = DriftMonitor(model, PUBLIC, log_dir="logs")
    score = observe(monitor, *one_round(model)).clients["c0"]
    value = getattr(score, signal.name)
    add_score(content, score, monitor.describe())
    assert signal.name in {field.name for field in fields(ClientScore)}
    assert signal.bounds[0] <= value <= signal.bounds[1]
    assert getattr(read_log("logs")[0].clients["c0"], signal.name) == value
    assert to_dataframe("logs")[signal.name][0] == value
    assert getattr(read_score(scalars_of(content), monitor.describe()), signal.name) == value
    assert f"`{signal.name}`" in (ROOT / "docs" / "log-format.md").read_text()


@pytest.mark.parametrize("width", [64, 512])
def test_unrelated_embeddings_get_a_cka_near_zero_however_wide(width):
    rng = np.random.default_rng(0)
    first, second = np.split(np.eye(2 * width), 2, axis=1)
    head = rng.standard_normal((width, 10))
    model = FunctionModel(lambda w, x: x @ w[0] @ w[1], [first, head], lambda w, x: x @ w[0])
    monitor = DriftMonitor(model, rng.standard_normal((300, 2 * width)))
    assert abs(monitor.score([second, head], [first, head]).cka) < 0.05
