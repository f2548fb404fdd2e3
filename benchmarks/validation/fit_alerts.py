"""Fit the tables that tell a faulty turn from a healthy one, and one cause from another."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, islice

import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks.validation.recording import Array
from benchmarks.validation.replay import Measured, Run, without_profiles
from benchmarks.validation.runner import Study
from flwr_nmi import Cause
from flwr_nmi.findings.alerts.baselines import Baselines, ZScores
from flwr_nmi.findings.alerts.features import (
    deviation_of,
    features_as_new_clients,
    features_of,
    symptoms_of,
)
from flwr_nmi.findings.alerts.readings import read
from flwr_nmi.findings.linear import CONSTANT, LinearModel

_HEALTHY = "healthy"
_PARTS = ("faults", "varied faults", "healthy")
_FAULTY_TURNS = 3  # of one branch; later ones would only repeat them
_PENALTY = 0.3  # scikit-learn's C


@dataclass(frozen=True)
class Turns:
    """A row for each turn: its features, the same as if the client had no past, and the truth.

    `symptoms` has each faulty turn's, with its cause.
    """

    names: list[str]
    own: Array
    as_new_client: Array
    labels: Array
    has_past: Array
    symptoms: list[tuple[dict[str, float], str]]


def fit(study: Study) -> Iterator[tuple[str, LinearModel]]:
    for suffix, has_profiles in (("", True), ("-scalars", False)):
        of_run = partial(turns_of, has_profiles=has_profiles)
        turns = joined([found for part in _PARTS for found in study.map(of_run, part)])
        yield from ((name + suffix, model) for name, model in fit_tables(turns).items())


def fit_tables(turns: Turns) -> dict[str, LinearModel]:
    names, labels, known = turns.names, turns.labels, turns.has_past
    # A client that merely differs from its peers is no outlier.
    is_benign = np.isin(labels, [cause for cause in Cause if cause.is_benign])
    by_peers = np.array([not name.startswith("own") for name in names])
    symptoms, causes = zip(*turns.symptoms, strict=True)
    table = np.array([list(each.values()) for each in symptoms])
    return {
        "changed": _logistic(names, turns.own[known], labels[known]),
        "outlier": _logistic(
            names, turns.as_new_client * by_peers, np.where(is_benign, _HEALTHY, labels)
        ),
        "cause": _logistic(list(symptoms[0]), table, np.array(causes)),
    }


def turns_of(run: Run, has_profiles: bool) -> Turns:
    def prepared(rounds: Sequence[Measured]) -> Sequence[Measured]:
        return rounds if has_profiles else without_profiles(rounds)

    found, pasts = [], [Baselines()]
    for z_scores, past in _follow(pasts[0], prepared(run.healthy), ()):
        pasts.append(past)
        found += [_turns(z_scores, z_scores.readings.names, _HEALTHY)] if z_scores else []
    for name, branch in run.trial.branches.items():
        rounds, (culprit, *others) = prepared(run.branches[name]), branch.culprits
        if not others:
            followed = _follow(pasts[rounds[0].report.round - 1], rounds, [culprit])
            turns = (s for s, _ in followed if s and culprit in s.readings.names)
            found += [_turns(s, [culprit], branch.cause) for s in islice(turns, _FAULTY_TURNS)]
    return joined(found)


def joined(parts: Sequence[Turns]) -> Turns:
    columns = ("own", "as_new_client", "labels", "has_past")
    arrays = (np.concatenate([getattr(part, column) for part in parts]) for column in columns)
    own, as_new_client, labels, has_past = arrays
    symptoms = [each for part in parts for each in part.symptoms]
    return Turns(parts[0].names, own, as_new_client, labels, has_past, symptoms)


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


def _turns(z_scores: ZScores, clients: Container[str], label: str) -> Turns:
    rows = np.array([name in clients for name in z_scores.readings.names])
    views = features_of(z_scores), features_as_new_clients(z_scores)
    own, as_new_client = (np.column_stack(list(view.values()))[rows] for view in views)
    has_past = np.asarray(np.isfinite(z_scores.own[rows]).any(axis=1))
    names, symptoms = list(views[0]), []
    if label != _HEALTHY:
        for by_past in {False, bool(has_past[0])}:
            features = dict(
                zip(names, (own if by_past else as_new_client)[0].tolist(), strict=True)
            )
            deviation = deviation_of(z_scores.readings, int(rows.argmax()), by_past)
            symptoms.append((symptoms_of(features, deviation), label))
    return Turns(names, own, as_new_client, np.full(rows.sum(), label), has_past, symptoms)


def _logistic(names: Sequence[str], features: Array, labels: Array) -> LinearModel:
    """Log-odds of each cause against a healthy turn or, without those, against each other."""
    model = LogisticRegression(C=_PENALTY, max_iter=2_000).fit(features, labels)
    weights = dict(
        zip(model.classes_, np.column_stack([model.intercept_, model.coef_]), strict=True)
    )
    causes = tuple(str(cause) for cause in Cause if cause in weights)
    columns = np.column_stack([weights[cause] - weights.get(_HEALTHY, 0) for cause in causes])
    return LinearModel((CONSTANT, *names), causes, columns)
