"""Write a reading into a round's report, with its reason in words."""

from collections.abc import Sequence
from dataclasses import replace

from flwr_nmi.findings.heterogeneity.evidence import Source
from flwr_nmi.findings.heterogeneity.network import Estimate
from flwr_nmi.findings.heterogeneity.reading import Reading
from flwr_nmi.findings.heterogeneity.scale import from_log_odds
from flwr_nmi.records.reports import Band, RoundReport

DECIMALS = 4

_RESTS_ON = {
    Source.OUTPUTS: "it is read from how the clients' predictions differ",
    Source.SCORES: "it is read from the scores that the clients send",
}
_OTHER_DIFFERENCES = "their inputs or their labelling rules seem to differ"


def with_reading(
    report: RoundReport, reading: Reading, remarks: Sequence[str], why_no_skew: str
) -> RoundReport:
    """`remarks` qualify the band and the skew alike."""
    reason = "; ".join([_what_it_rests_on(reading), *remarks])
    report = replace(report, band=reading.band, band_reason=reason)
    if reading.source is not Source.CLASSES:
        return replace(report, skew_reason=why_no_skew)
    if reading.others_differ:
        remarks = ["other inputs or labelling rules make it less sure", *remarks]
    return replace(
        report,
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
