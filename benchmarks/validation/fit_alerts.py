"""Fit the table that tells one cause from another."""

from collections.abc import Container, Iterator, Sequence
from itertools import compress, islice

import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks.validation.replay import Measured, Run
from benchmarks.validation.runner import Study
from flwr_nmi import thresholds as th
from flwr_nmi.findings.alerts.baselines import Baselines, ZScores
from flwr_nmi.findings.alerts.readings import read
from flwr_nmi.findings.alerts.score import AGAINST_ITS_PAST, blend, combine
from flwr_nmi.findings.alerts.symptoms import symptoms_of
from flwr_nmi.findings.linear import CONSTANT, LinearModel

_PLAIN = ("stall", "constant inputs")  # named without the table
_FAULTY_TURNS = 2  # of one branch; later ones would only repeat them

Example = tuple[dict[str, float], str]


def fit(study: Study) -> LinearModel:
    parts = (study.map(examples_of, part) for part in ("faults", "varied faults"))
    symptoms, causes = zip(*(each for part in parts for run in part for each in run), strict=True)
    model = LogisticRegression(max_iter=2_000).fit([[*each.values()] for each in symptoms], causes)
    weights = np.column_stack([model.intercept_, model.coef_]).T
    return LinearModel((CONSTANT, *symptoms[0]), tuple(map(str, model.classes_)), weights)


def examples_of(run: Run) -> list[Example]:
    """The symptoms and the true cause of each faulty turn that the score would suspect."""
    pasts = [Baselines(), *(past for _, past in _follow(Baselines(), run.healthy, ()))]
    examples = []
    for name, branch in run.trial.branches.items():
        rounds, (culprit, *others) = run.branches[name], branch.culprits
        if others or branch.fault in _PLAIN:
            continue
        followed = _follow(pasts[rounds[0].report.round - 1], rounds, [culprit])
        turns = (z for z, _ in followed if z and culprit in z.readings.names)
        for z_scores in islice(turns, _FAULTY_TURNS):
            row, by_past = z_scores.readings.names.index(culprit), rounds[0].report.round > 1
            score = combine(
                (blend(z_scores.own, z_scores.peers) if by_past else z_scores.peers)[row]
            )
            found = symptoms_of(z_scores, row, by_past)
            if found and score > th.CALM * AGAINST_ITS_PAST.if_repeated:
                examples.append((found[0], branch.cause))
    return examples


def _follow(
    past: Baselines,
    rounds: Sequence[Measured],
    culprits: Container[str],
) -> Iterator[tuple[ZScores | None, Baselines]]:
    """Each round's z_scores and the baselines after it, as if every fault were caught at once."""
    suspects: set[str] = set()
    for measured in rounds:
        z_scores, report = None, measured.report
        if clients := {name: s for name, s in report.clients.items() if s.is_measured}:
            z_scores = ZScores(
                past, read(clients, measured.profiles.clients, past.clients), suspects
            )
            is_sound = np.array([name not in culprits for name in clients])
            suspects |= set(compress(clients, ~is_sound))
            past = z_scores.learned(report.round, is_sound, renewed=np.zeros_like(is_sound))
        yield z_scores, past
