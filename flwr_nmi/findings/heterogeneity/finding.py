"""Keep the evidence of skew from round to round, and say what it shows, or why it shows nothing."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from statistics import fmean, median

from flwr_nmi import thresholds as th
from flwr_nmi.findings.calibration import CALIBRATION
from flwr_nmi.findings.client_table import ClientTable
from flwr_nmi.findings.finding import Finding
from flwr_nmi.findings.skew import estimate
from flwr_nmi.findings.skew.estimate import PooledBiases, SkewScale, TrainingEffort
from flwr_nmi.measuring.measurements import Measurements, Profiles
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.reports import Band, RoundReport

_DECIMALS = 4
_BARELY = "local training barely changes the predictions, which hides any skew"


@dataclass(frozen=True)
class SkewEstimate:
    """A skew and its band. `reason` says why there is none, or what qualifies it."""

    round: int = 0
    skew: float | None = None
    band: Band | None = None
    reason: str | None = None
    is_lower_bound: bool = False


@dataclass(frozen=True)
class SkewMemory:
    """`firm` is the last estimate from clients that trained hard enough to show their labels."""

    rounds: int = 0
    clients: ClientTable = field(default_factory=ClientTable)
    effort: TrainingEffort | None = None
    firm: SkewEstimate | None = None


def find_skew(
    memory: SkewMemory,
    report: RoundReport,
    profiles: Profiles,
    suspects: Container[str | None] = (),
    label_mix: bool = False,
    calibrated_level: float | None = None,
    per_client: bool = True,
) -> tuple[SkewMemory, RoundReport]:
    """`suspects` are left out: a faulty client's class bias does not show its label mix."""
    profiles = profiles.without(suspects)
    if profiles.prior is None or len(profiles.clients) < 2:
        why = profiles.why_none if profiles.prior is None else "it takes two sound clients a round"
        return memory, _with_estimate(report, _last_firm(memory.firm, why))
    memory = remember_biases(memory, report, profiles)
    pool = estimate.pool_of(memory.clients, left_out=suspects)
    if memory.rounds < th.FIRST_ESTIMATE or pool is None or memory.effort is None:
        reason = f"it takes {th.FIRST_ESTIMATE} scored rounds"
        return memory, _with_estimate(report, SkewEstimate(reason=reason))

    scale = scale_of(pool, report, len(profiles.prior))
    skew = estimate.estimate_skew(pool, memory.effort, scale)
    if scale.is_mostly_chance and scale.band(skew) is not Band.EXTREME:
        size = f"about {scale.samples:,.0f}" if per_client else "so few"
        reason = f"clients of {size} samples differ widely by chance alone"
        return memory, _with_estimate(report, SkewEstimate(reason=reason))
    report = replace(report, skew_bounds=tuple(round(min(b, 1), _DECIMALS) for b in scale.bounds))
    is_firm = _is_enough(memory.effort) and not _is_below_chance(skew, scale)
    if calibrated_level is not None:
        skew = _with_calibration(skew, scale.at(calibrated_level), is_firm)
    latest = SkewEstimate(report.round, round(skew, _DECIMALS), scale.band(skew))
    if is_firm and memory.rounds >= th.SETTLED_ROUND:
        memory = replace(memory, firm=latest)
    if not is_firm and (calibrated_level is None or latest.band is Band.IID):
        return memory, _with_estimate(report, _from_little_effort(latest, memory.firm))
    mixes = estimate.estimate_mixes(pool, profiles.prior, skew)
    return memory, _with_clients(_with_estimate(report, latest), pool, mixes, label_mix)


def remember_biases(memory: SkewMemory, report: RoundReport, profiles: Profiles) -> SkewMemory:
    shift = fmean(report.clients[name].output_shift or 0.0 for name in profiles.clients)
    unexplained = fmean(profile.unexplained for profile in profiles.clients.values())
    if before := memory.effort:
        shift += th.EFFORT_DECAY * (before.shift - shift)
        unexplained += th.EFFORT_DECAY * (before.unexplained - unexplained)
    clients = estimate.add_round(memory.clients, memory.rounds, profiles.clients)
    return SkewMemory(memory.rounds + 1, clients, TrainingEffort(shift, unexplained), memory.firm)


def scale_of(pool: PooledBiases, report: RoundReport, classes: int) -> SkewScale:
    sizes = [score.num_examples for score in report.clients.values() if score.num_examples]
    return SkewScale(classes, len(pool.names), median(sizes or [th.USUAL_SAMPLES]))


def _with_calibration(skew: float, calibrated: float, is_firm: bool) -> float:
    """Blend in the calibrated skew, which holds even where the clients barely train."""
    if not is_firm:
        return max(skew, calibrated)
    ours, theirs = estimate.to_scale(skew), estimate.to_scale(calibrated)
    return estimate.from_scale(ours + th.CALIBRATION_SHARE * (theirs - ours))


def _is_below_chance(skew: float, scale: SkewScale) -> bool:
    """Small clients differ by chance alone. If not even that shows, they train too little."""
    chance = scale.typical(Band.IID)
    return skew < min(th.LEAST_OF_CHANCE * chance, chance - th.USUAL_ERROR)


def _is_enough(effort: TrainingEffort) -> bool:
    return effort.shift >= th.LEAST_SHIFT and effort.unexplained >= th.LEAST_UNEXPLAINED


def _from_little_effort(latest: SkewEstimate, firm: SkewEstimate | None) -> SkewEstimate:
    """Clients that barely train give a lower bound. A converged model keeps its last estimate."""
    to_beat = firm.band.level + 1 if firm and firm.band else Band.IID.level
    if latest.band and latest.band.level > to_beat:
        return replace(latest, reason=_BARELY, is_lower_bound=True)
    return _last_firm(firm, _BARELY)


def _last_firm(firm: SkewEstimate | None, why: str) -> SkewEstimate:
    if firm is None:
        return SkewEstimate(reason=why)
    return replace(firm, reason=f"last read in round {firm.round}, as {why}")


def _with_estimate(report: RoundReport, latest: SkewEstimate) -> RoundReport:
    return replace(
        report,
        skew=latest.skew,
        skew_band=latest.band,
        skew_reason=latest.reason,
        skew_is_lower_bound=latest.is_lower_bound,
    )


def _with_clients(
    report: RoundReport, pool: PooledBiases, mixes: Floats, label_mix: bool
) -> RoundReport:
    clients, apart = dict(report.clients), estimate.distances(mixes, pool.weights)
    for name, mix, skew in zip(pool.names, mixes, apart.tolist(), strict=True):
        if name in clients and clients[name].is_measured:
            shares = tuple(mix.tolist()) if label_mix else None
            clients[name] = replace(clients[name], skew=round(skew, _DECIMALS), label_mix=shares)
    return replace(report, clients=clients)


def _find(
    memory: SkewMemory, now: Measurements, report: RoundReport
) -> tuple[SkewMemory, RoundReport]:
    cause = next(iter(report.run_faults), None)
    doubt = f"it cannot be trusted while the run is at fault ({cause})"
    if cause and cause is not Cause.NOT_LEARNING:  # what the earlier rounds showed is void too
        return SkewMemory(), _with_estimate(report, SkewEstimate(reason=doubt))
    suspects = {problem.client for problem in report.problems if problem.is_of_drift}
    level = CALIBRATION.memory_in(now.memories).latest.level
    mix, per_client = now.settings.label_mix, now.settings.per_client
    memory, report = find_skew(memory, report, now.profiles, suspects, mix, level, per_client)
    if cause:  # extreme skew can itself keep a model from learning, so the estimate stays
        return memory, replace(report, skew_reason=doubt)
    if now.settings.stand_in:
        report = _doubted(report, "it is read from stand-in data, and may be a band off")
    return memory, _with_doubt(report, now.scorer.backend.classes)


def _with_doubt(report: RoundReport, classes: int | None) -> RoundReport:
    """The skew is read from outputs, which inputs, labelling rules and chance move as well."""
    if report.skew_band is None:
        return report
    sizes = [score.num_examples for score in report.clients.values() if score.num_examples]
    tiny = th.TINY_CLIENT
    if difference := report.data_difference:
        doubt = f"it may be wrong, as the clients' {difference.words} seem to differ too"
    elif report.groups:
        doubt = "it may be wrong, as the clients fall into groups"
    elif classes == 2 and report.skew_band is not Band.IID:
        doubt = "with two classes, inputs that differ read the same"
    elif report.skew_band in (Band.LOW, Band.MODERATE) and any(size < tiny for size in sizes):
        doubt = f"it may be less, as a client of under {tiny} samples differs by chance alone"
    else:
        return report
    return _doubted(report, doubt)


def _doubted(report: RoundReport, doubt: str) -> RoundReport:
    return replace(report, skew_reason="; ".join(filter(None, (report.skew_reason, doubt))))


SKEW = Finding("skew", "estimate the skew", SkewMemory, _find)
