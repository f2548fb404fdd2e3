"""Keep the evidence of heterogeneity from round to round, and say what it shows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from flwr_nmi.findings.calibration import CalibratedLevel
from flwr_nmi.findings.heterogeneity.changes import Course, follow_band
from flwr_nmi.findings.heterogeneity.evidence import Source
from flwr_nmi.findings.heterogeneity.features import features_of
from flwr_nmi.findings.heterogeneity.gathering import broken_clients, gather_evidence
from flwr_nmi.findings.heterogeneity.network import Estimate, network_for
from flwr_nmi.findings.heterogeneity.own_bands import OwnBand, own_bands
from flwr_nmi.findings.heterogeneity.pooling import Pool, PooledEvidence, pool_of
from flwr_nmi.findings.heterogeneity.reading import Reading, blend, read_band, sharpen
from flwr_nmi.findings.heterogeneity.reporting import BandStatement, interval_of, state_reading
from flwr_nmi.findings.heterogeneity.scale import USUAL_SCALE, SkewScale
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.records.bands import BandChange
from flwr_nmi.records.causes import Cause
from flwr_nmi.tracker import Tracker

_ODDS_OF_GROUPS = 1.5  # what groups add to the log odds of other inputs or labelling rules
_ODDS_OF_UNLIKE_VARIANCES = 2.2  # in BatchNorm, they show other inputs nine times in ten
_UNSURE = "the clients' training shows too little of their data"
_UNLIKE = "the clients' models are unlike any that the estimate was fitted on"


@dataclass(frozen=True)
class HeterogeneityMemory:
    """The evidence so far, and what has been read from it.

    `estimate` blends every round's. `reading` is the last that was firm enough for a band.
    """

    evidence: PooledEvidence = field(default_factory=PooledEvidence)
    estimate: Estimate | None = None
    reading: Reading | None = None
    course: Course = field(default_factory=Course)


@dataclass(frozen=True)
class Clues:
    """What other findings show. `calibrated` is `None` unless calibration is on."""

    has_groups: bool
    inputs_differ: bool
    calibrated: CalibratedLevel | None


@dataclass(frozen=True)
class Heterogeneity:
    """The new memory, the federation's band, each client's own, and any lasting change."""

    memory: HeterogeneityMemory
    statement: BandStatement = field(default_factory=BandStatement)
    clients: Mapping[str, OwnBand] = field(default_factory=dict)
    change: BandChange | None = None


def find_heterogeneity(
    memory: HeterogeneityMemory, now: Measurements, tracker: Tracker, clues: Clues
) -> Heterogeneity:
    """Add the round's evidence, and read the band or say why there is none."""
    # Extreme skew can itself keep a model from learning, so that fault does not hide the band.
    if causes := [cause for cause in tracker.run_faults if cause is not Cause.NOT_LEARNING]:
        # What the earlier rounds showed is void too.
        return _without_news(HeterogeneityMemory(), f"the run is at fault ({causes[0]})", now)
    broken = broken_clients(tracker.problems)
    latest = gather_evidence(now, left_out=broken)
    if isinstance(latest, str):
        return _without_news(memory, latest, now)
    source = latest.source
    if source is not memory.evidence.source:
        memory = HeterogeneityMemory()
    memory = replace(memory, evidence=memory.evidence.after(latest))
    pool = pool_of(memory.evidence, list(latest.deviations), left_out=broken)
    newest = network_for(source)(features_of(memory.evidence, pool, latest))
    if newest is None:
        return _without_news(memory, _UNLIKE, now)
    estimate = blend(memory.estimate, newest)
    memory = replace(memory, estimate=estimate)

    scale = _scale_of(memory.evidence, pool)
    estimate = _with_clues(estimate, scale, clues)
    remarks = _remarks(now, tracker, clues)
    reading = read_band(now.scores.round, source, estimate, scale, memory.reading)
    if reading is None:
        if memory.reading and not estimate.holds(memory.reading.estimate.middle):
            memory = replace(memory, reading=None)  # whatever the band is now, it has changed
        interval = interval_of(estimate) if source is Source.CLASSES else None
        return _without_news(memory, "; ".join([_UNSURE, *remarks]), now, interval)

    course, change = follow_band(memory.course, reading)
    prior = now.profiles.prior if source is Source.CLASSES else None
    measured = {name for name, score in now.scores.clients.items() if score.is_measured}
    clients = own_bands(reading, pool, prior, tracker.drifting, now.settings.label_mix)
    return Heterogeneity(
        replace(memory, reading=reading, course=course),
        state_reading(reading, remarks, now.profiles.why_none),
        {name: own for name, own in clients.items() if name in measured},
        change,
    )


def _without_news(
    memory: HeterogeneityMemory,
    why: str,
    now: Measurements,
    interval: tuple[float, float] | None = None,
) -> Heterogeneity:
    """State the last reading with its round, or else why there is none."""
    if last := memory.reading:
        remark = f"last read in round {last.round}, as {why}"
        return Heterogeneity(memory, state_reading(last, [remark], now.profiles.why_none))
    why_no_skew = now.output_reader.why_no_profile or why
    statement = BandStatement(band_reason=why, skew_interval=interval, skew_reason=why_no_skew)
    return Heterogeneity(memory, statement)


def _scale_of(evidence: PooledEvidence, pool: Pool) -> SkewScale:
    if evidence.source is not Source.CLASSES:
        return USUAL_SCALE
    classes = pool.measures["offsets"].means.shape[1]
    return SkewScale(classes, len(pool.names), math.exp(evidence.figures["samples"]))


def _with_clues(estimate: Estimate, scale: SkewScale, clues: Clues) -> Estimate:
    if clues.has_groups:
        estimate = replace(estimate, other_odds=estimate.other_odds + _ODDS_OF_GROUPS)
    if clues.inputs_differ:
        estimate = replace(estimate, other_odds=max(estimate.other_odds, _ODDS_OF_UNLIKE_VARIANCES))
    if clues.calibrated and clues.calibrated.level is not None:
        estimate = sharpen(estimate, scale.at(clues.calibrated.level))
    return estimate


def _remarks(now: Measurements, tracker: Tracker, clues: Clues) -> list[str]:
    """Return what qualifies a band."""
    remarks = []
    if now.settings.stand_in:
        remarks.append("read from stand-in data, which shows less than real data")
    if Cause.NOT_LEARNING in tracker.run_faults:
        remarks.append(f"it may be wrong, as the run is at fault ({Cause.NOT_LEARNING})")
    if clues.calibrated and clues.calibrated.level is None:
        remarks.append(f"calibration did not sharpen it, as {clues.calibrated.reason}")
    return remarks
