"""From estimates to a band: when there is one, and when it changes."""

from dataclasses import replace

import pytest

from flwr_nmi import Band
from flwr_nmi.findings.heterogeneity.changes import Course, follow_band
from flwr_nmi.findings.heterogeneity.evidence import Source
from flwr_nmi.findings.heterogeneity.network import Estimate, network_for
from flwr_nmi.findings.heterogeneity.reading import blend, read_band, sharpen
from flwr_nmi.findings.heterogeneity.scale import USUAL_SCALE, to_log_odds


def estimate(low, middle, high, other_odds=-5.0):
    return Estimate(*map(to_log_odds, (low, middle, high)), other_odds, other_share=0.5)


def read(found, past=None, number=1):
    return read_band(number, Source.CLASSES, found, USUAL_SCALE, past)


@pytest.mark.parametrize(
    ("found", "band"),
    [
        (estimate(0.03, 0.06, 0.15), Band.IID),
        (estimate(0.03, 0.06, 0.35), None),
        (estimate(0.2, 0.35, 0.5), Band.MODERATE),
        (estimate(0.2, 0.35, 0.7), None),
        (estimate(0.03, 0.06, 0.1, other_odds=1.1), Band.LOW),
        (estimate(0.03, 0.06, 0.1, other_odds=5), Band.HIGH),
    ],
)
def test_a_band_needs_a_narrow_interval_and_iid_a_narrower_one(found, band):
    assert getattr(read(found), "band", None) is band


def test_an_estimate_that_strays_over_a_bound_keeps_its_band():
    bound = USUAL_SCALE.bounds[2]
    below, above = (estimate(0.35, bound + step, 0.55) for step in (-0.01, 0.01))
    assert (read(below).band, read(above).band) == (Band.MODERATE, Band.HIGH)
    assert read(above, past=read(below)).band is Band.MODERATE


def test_a_vague_estimate_moves_a_sharp_one_little_unless_it_rules_that_out():
    sharp = estimate(0.5, 0.55, 0.6)
    vague = estimate(0.05, 0.2, 0.7)
    other = estimate(0, 0.1, 0.3)
    assert blend(sharp, vague).middle == pytest.approx(sharp.middle, abs=0.02)
    assert (blend(vague, sharp), blend(sharp, other)) == (sharp, other)


def test_calibration_counts_most_where_the_estimate_is_vague():
    sharp = estimate(0.18, 0.2, 0.22)
    vague = estimate(0.02, 0.2, 0.8)
    assert sharpen(sharp, 0.6).middle == pytest.approx(sharp.middle, abs=0.05)
    assert sharpen(vague, 0.6).middle == pytest.approx(to_log_odds(0.6), abs=0.25)
    assert sharpen(vague, 0.6).width < vague.width / 2


@pytest.mark.parametrize(
    ("later", "told"),
    [
        ([estimate(0.5, 0.55, 0.6)] * 9, [(Band.MODERATE, Band.HIGH, 5)]),
        ([estimate(0.5, 0.55, 0.6)] * 2 + [estimate(0.3, 0.35, 0.4)] * 7, []),
        ([estimate(0.35, 0.5, 0.6)] * 9, []),
    ],
    ids=["lasting", "passing", "within the interval"],
)
def test_only_a_change_that_lasts_and_is_beyond_doubt_is_told(later, told):
    course = Course()
    changes = []
    for number, found in enumerate([estimate(0.3, 0.35, 0.4)] * 4 + later, start=1):
        course, change = follow_band(course, read(found, number=number))
        changes += [(change.before, change.after, change.since)] if change else []
    assert changes == told


@pytest.mark.parametrize("source", Source)
def test_features_unlike_the_studys_give_no_estimate(source):
    network = network_for(source)
    usual = dict(zip(network.features, network.means, strict=True))
    far = dict(zip(network.features, network.means + 3 * network.deviations, strict=True))
    assert network(usual).low < network(usual).middle < network(usual).high
    assert network(far) is None
    assert replace(network, farthest=4)(far) is not None
