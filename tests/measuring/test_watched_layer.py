"""What is watched where only the head is trained, and `embed`."""

import json

import numpy as np
import pytest
import torch

from flwr_nmi import DriftMonitor, Status
from flwr_nmi.views.console import round_lines
from tests.support import (
    LABELS,
    PUBLIC,
    fit,
    net,
    observe,
    one_round,
    random_fingerprint,
    recipe,
    weights,
)


def rounds():
    """One of the head alone, and one of the whole model."""
    model = fit(net(), PUBLIC, LABELS[:200], steps=30)
    whole = one_round(model)
    model.body.requires_grad_(False)
    return one_round(model), whole


def test_the_outputs_are_watched_where_the_default_layer_stands_still():
    head_only, _ = rounds()
    report = observe(DriftMonitor(net(), PUBLIC, strict=True), *head_only)
    by_hand = observe(DriftMonitor(net(), PUBLIC, layer="output"), *head_only)
    assert report.nmi == by_hand.nmi < 1
    assert (report.watches_outputs, by_hand.watches_outputs) == (True, False)
    assert "the model's outputs stand in for its features" in "".join(round_lines(report))


def test_a_broken_first_client_does_not_decide():
    (start, end, clients), _ = rounds()
    report = observe(DriftMonitor(net(), PUBLIC), start, end, {"a": {}} | clients)
    assert report.counts == {"incompatible": 1, "ok": 3}


@pytest.mark.parametrize("restored_from", ["state", "log"])
def test_no_series_mixes_two_layers(restored_from):
    head_only, whole = rounds()
    for folder, first, second in (("a", head_only, whole), ("b", whole, head_only)):
        observe(monitor := DriftMonitor(net(), PUBLIC, log_dir=folder, resume=True), *first)
        if restored_from == "log":
            next(monitor.log_path.parent.glob(".*.state")).unlink()
        later = DriftMonitor(net(), PUBLIC, log_dir=folder, resume=restored_from == "log")
        if restored_from == "state":
            later.load_state_dict(json.loads(json.dumps(monitor.state_dict())))
        report = observe(later, *second, 2)
        expected = (True, Status.OK) if first is head_only else (False, Status.NOT_MEASURABLE)
        assert (report.watches_outputs, report.status) == expected


def test_a_layer_that_was_asked_for_is_kept():
    report = observe(DriftMonitor(net(), PUBLIC, layer="body"), *rounds()[0])
    assert (report.nmi, report.watches_outputs) == (None, False)


def test_embed_gives_the_watched_layer_and_leaves_no_trace():
    model = net()
    monitor = DriftMonitor(net(), PUBLIC)
    before = monitor.state_dict(), random_fingerprint()
    np.testing.assert_allclose(monitor.embed(weights(model)), model.body(PUBLIC).detach(), 0, 1e-6)
    assert (monitor.state_dict(), random_fingerprint(), monitor.history) == (*before, [])
    observe(monitor, *rounds()[0])
    np.testing.assert_allclose(monitor.embed(weights(model)), model(PUBLIC).detach(), 0, 1e-6)
    with pytest.raises(ValueError, match="other"):
        monitor.embed({"other": torch.ones(1)})


def test_the_recipe_that_plots_it():
    pytest.importorskip("matplotlib")
    _, end, clients = one_round(net())
    given = {"global_weights": end, "client_weights": clients["c0"], "public_labels": LABELS[:200]}
    figure = recipe("Plotting the embedding", monitor=DriftMonitor(net(), PUBLIC), **given)[
        "figure"
    ]
    assert [len(panel.collections[0].get_offsets()) for panel in figure.axes] == [200, 200]
