"""Keep the evidence of heterogeneity from round to round, and say what it shows."""

import math
from dataclasses import dataclass, field, replace

from flwr_nmi.findings.calibration import CALIBRATION
from flwr_nmi.findings.finding import Finding
from flwr_nmi.findings.heterogeneity.changes import Course, follow_band
from flwr_nmi.findings.heterogeneity.evidence import Source
from flwr_nmi.findings.heterogeneity.features import features_of
from flwr_nmi.findings.heterogeneity.gathering import broken_clients, gather_evidence
from flwr_nmi.findings.heterogeneity.network import Estimate, network_for
from flwr_nmi.findings.heterogeneity.own_bands import with_own_bands
from flwr_nmi.findings.heterogeneity.pooling import Pool, PooledEvidence, pool_of
from flwr_nmi.findings.heterogeneity.reading import Reading, blend, read_band, sharpen
from flwr_nmi.findings.heterogeneity.reporting import interval_of, with_reading
from flwr_nmi.findings.heterogeneity.scale import USUAL_SCALE, SkewScale
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.reports import RoundReport

_ODDS_OF_GROUPS = 1.5  # what groups add to the log odds of other inputs or labelling rules
_ODDS_OF_UNLIKE_VARIANCES = 2.2  # in BatchNorm, they show other inputs nine times in ten
_UNSURE = "the clients' training shows too little of their data"
_UNLIKE = "the clients' models are unlike any that the estimate was fitted on"


@dataclass(frozen=True)
class HeterogeneityMemory:
    """`estimate` blends every round's. `reading` is the last that was firm enough for a band."""

    evidence: PooledEvidence = field(default_factory=PooledEvidence)
    estimate: Estimate | None = None
    reading: Reading | None = None
    course: Course = field(default_factory=Course)


def find_heterogeneity(
    memory: HeterogeneityMemory, now: Measurements, report: RoundReport
) -> tuple[HeterogeneityMemory, RoundReport]:
    # Extreme skew can itself keep a model from learning, so that fault does not hide the band.
    if cause := next((each for each in report.run_faults if each is not Cause.NOT_LEARNING), None):
        why = f"the run is at fault ({cause})"  # so what the earlier rounds showed is void too
        return HeterogeneityMemory(), _without_news(report, None, why, now)
    broken = broken_clients(report)
    latest = gather_evidence(now, report, left_out=broken)
    if isinstance(latest, str):
        return memory, _without_news(report, memory.reading, latest, now)
    source = latest.source
    if source is not memory.evidence.source:
        memory = HeterogeneityMemory()
    memory = replace(memory, evidence=memory.evidence.after(latest))
    pool = pool_of(memory.evidence, list(latest.deviations), left_out=broken)
    newest = network_for(source)(features_of(memory.evidence, pool, latest))
    if newest is None:
        return memory, _without_news(report, memory.reading, _UNLIKE, now)
    estimate = blend(memory.estimate, newest)
    memory = replace(memory, estimate=estimate)

    scale = _scale_of(memory.evidence, pool)
    estimate, remarks = _with_further_evidence(estimate, scale, now, report)
    reading = read_band(report.round, source, estimate, scale, memory.reading)
    if reading is None:
        if memory.reading and not estimate.holds(memory.reading.estimate.middle):
            memory = replace(memory, reading=None)  # whatever the band is now, it has changed
        if source is Source.CLASSES:
            report = replace(report, skew_interval=interval_of(estimate))
        why = "; ".join([_UNSURE, *remarks])
        return memory, _without_news(report, memory.reading, why, now)

    course, change = follow_band(memory.course, reading)
    prior = now.profiles.prior if source is Source.CLASSES else None
    clients = with_own_bands(report, reading, pool, prior, now.settings.label_mix)
    report = with_reading(report, reading, remarks, now.profiles.why_none)
    report = replace(report, clients=clients, band_change=change)
    return replace(memory, reading=reading, course=course), report


def _without_news(
    report: RoundReport, last: Reading | None, why: str, now: Measurements
) -> RoundReport:
    """Report the last reading with its round, or else why there is none."""
    if last is None:
        return replace(
            report, band_reason=why, skew_reason=now.scorer.backend.why_no_profile or why
        )
    remark = f"last read in round {last.round}, as {why}"
    return with_reading(report, last, [remark], now.profiles.why_none)


def _scale_of(evidence: PooledEvidence, pool: Pool) -> SkewScale:
    if evidence.source is not Source.CLASSES:
        return USUAL_SCALE
    classes = pool.measures["offsets"].means.shape[1]
    return SkewScale(classes, len(pool.names), math.exp(evidence.figures["samples"]))


def _with_further_evidence(
    estimate: Estimate, scale: SkewScale, now: Measurements, report: RoundReport
) -> tuple[Estimate, list[str]]:
    """Add what other findings show. Return the estimate, and what is to be said of it."""
    remarks = []
    if now.settings.stand_in:
        remarks.append("read from stand-in data, which shows less than real data")
    if Cause.NOT_LEARNING in report.run_faults:
        remarks.append(f"it may be wrong, as the run is at fault ({Cause.NOT_LEARNING})")
    if report.groups:
        estimate = replace(estimate, other_odds=estimate.other_odds + _ODDS_OF_GROUPS)
    if report.data_difference:
        estimate = replace(estimate, other_odds=max(estimate.other_odds, _ODDS_OF_UNLIKE_VARIANCES))
    if now.scorer.simulator:
        calibrated = CALIBRATION.memory_in(now.memories).latest
        if calibrated.level is None:
            remarks.append(f"calibration did not sharpen it, as {calibrated.reason}")
        else:
            estimate = sharpen(estimate, scale.at(calibrated.level))
    return estimate, remarks


HETEROGENEITY = Finding(
    "heterogeneity", "read the heterogeneity", HeterogeneityMemory, find_heterogeneity
)
