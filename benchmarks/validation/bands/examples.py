"""Turn the tuning runs into examples for the networks: features, and the truth."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.validation.bands.design import Design
from benchmarks.validation.bands.recording import record
from benchmarks.validation.bands.replay import ReplayedRound, replay
from benchmarks.validation.bands.truth import Truth
from benchmarks.validation.runner import kept_in
from flwr_nmi.findings.heterogeneity.evidence import Source
from flwr_nmi.findings.heterogeneity.features import features_of
from flwr_nmi.findings.heterogeneity.pooling import PooledEvidence, pool_of

_LATE_ROUNDS = 3


@dataclass(frozen=True)
class Example:
    """One round of one run, as the monitor would see it from one source."""

    design: Design
    variant: str
    source: Source
    features: dict[str, float]
    truth: Truth


def examples_of(cache: Path, design: Design) -> list[Example]:
    return kept_in(cache / "examples", partial(_examples_of, cache))(design)


def _examples_of(cache: Path, design: Design) -> list[Example]:
    """Each run counts twice: as it was, and either among strangers or for a late monitor."""
    rounds = replay(kept_in(cache / "recordings", record)(design))
    variants = {"as it was": rounds}
    if design.seed % 3 == 0:
        variants["no client comes twice"] = list(_among_strangers(rounds))
    elif len(rounds) > _LATE_ROUNDS:
        variants["the last rounds alone"] = rounds[-_LATE_ROUNDS:]
    examples = []
    for variant, played in variants.items():
        pooled = dict.fromkeys(Source, PooledEvidence())
        for each in played:
            for source, latest in each.evidence.items():
                pooled[source] = pooled[source].after(latest)
                pool = pool_of(pooled[source], list(latest.deviations))
                features = features_of(pooled[source], pool, latest)
                examples.append(Example(design, variant, source, features, each.truth))
    return examples


def _among_strangers(rounds: Sequence[ReplayedRound]) -> Iterator[ReplayedRound]:
    for number, each in enumerate(rounds):
        evidence = {
            source: replace(latest, names=[f"{name}@{number}" for name in latest.names])
            for source, latest in each.evidence.items()
        }
        yield replace(each, evidence=evidence)
