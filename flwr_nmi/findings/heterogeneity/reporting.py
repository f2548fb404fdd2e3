"""State a reading, with its reason in words."""

from collections.abc import Sequence
from dataclasses import dataclass

from flwr_nmi.findings.heterogeneity.evidence import Source
from flwr_nmi.findings.heterogeneity.network import Estimate
from flwr_nmi.findings.heterogeneity.reading import Reading
from flwr_nmi.findings.heterogeneity.scale import from_log_odds
from flwr_nmi.records.bands import Band

DECIMALS = 4

_RESTS_ON = {
    Source.OUTPUTS: "it is read from how the clients' predictions differ",
    Source.SCORES: "it is read from the scores that the clients send",
}
_OTHER_DIFFERENCES = "their inputs or their labelling rules seem to differ"


@dataclass(frozen=True)
class BandStatement:
    """What is said of the federation's heterogeneity. The fields are those of a `RoundReport`."""

    band: Band | None = None
    band_reason: str | None = None
    skew: float | None = None
    skew_interval: tuple[float, float] | None = None
    skew_band: Band | None = None
    skew_bounds: tuple[float, ...] = ()
    skew_reason: str | None = None


def state_reading(reading: Reading, remarks: Sequence[str], why_no_skew: str) -> BandStatement:
    """Put a reading into a report's terms. `remarks` qualify the band and the skew alike."""
    reason = "; ".join([_what_it_rests_on(reading), *remarks])
    if reading.source is not Source.CLASSES:
        return BandStatement(reading.band, reason, skew_reason=why_no_skew)
    if reading.others_differ:
        remarks = ["other inputs or labelling rules make it less sure", *remarks]
    return BandStatement(
        reading.band,
        reason,
        skew=round(from_log_odds(reading.estimate.middle), DECIMALS),
        skew_interval=interval_of(reading.estimate),
        skew_band=reading.skew_band,
        skew_bounds=tuple(round(min(bound, 1), DECIMALS) for bound in reading.scale.bounds),
        skew_reason="; ".join(remarks) or None,
    )


def interval_of(estimate: Estimate) -> tuple[float, float]:
    low = round(from_log_odds(estimate.low), DECIMALS)
    high = round(from_log_odds(estimate.high), DECIMALS)
    return low, high


def _what_it_rests_on(reading: Reading) -> str:
    if reading.source is not Source.CLASSES:
        if reading.others_differ:
            return f"{_RESTS_ON[reading.source]}; {_OTHER_DIFFERENCES}"
        lowest = reading.scale.band(from_log_odds(reading.estimate.low))
        highest = reading.scale.band(from_log_odds(reading.estimate.high))
        doubt = "" if lowest is highest else f", and may be anything from {lowest} to {highest}"
        return _RESTS_ON[reading.source] + doubt
    is_random = reading.skew_band is Band.IID
    mixes = f"differ as in a {reading.skew_band.split_name} split"
    if not reading.others_differ:
        alike = "are as alike as in a random split"
        return f"the clients' class mixes {alike if is_random else mixes}"
    if is_random:
        alike = "are alike but their predictions are not"
        return f"the clients' class mixes {alike}, so {_OTHER_DIFFERENCES}"
    return f"the clients' class mixes {mixes}, and {_OTHER_DIFFERENCES} too"
