"""Regress the true skew on the features that the monitor computes."""

import numpy as np
from sklearn.linear_model import Lasso

from benchmarks.validation.replay import Run, with_new_names
from benchmarks.validation.runner import Study
from flwr_nmi.findings.skew.estimate import features_of, knows_noise, pool_of, to_scale
from flwr_nmi.findings.skew.finding import SkewMemory, remember_biases, scale_of

_PARTS = ("skew", "other data", "few classes", "label sets")
_ROUNDS = (3, 5, 10, 20)
_SPARSITY = 0.0007

Example = tuple[bool, dict[str, float], float]  # whether clients return, features, and the target


def fit(study: Study) -> dict[str, list[float]]:
    """Each feature's weight where clients return, and where they come once."""
    parts = (study.map(_examples, part) for part in _PARTS)
    examples = [example for part in parts for run in part for example in run]
    columns = []
    for returning in (True, False):
        chosen = [example for example in examples if example[0] == returning]
        features = [list(features.values()) for _, features, _ in chosen]
        model = Lasso(_SPARSITY, max_iter=50_000).fit(features, [y for *_, y in chosen])
        columns.append([model.intercept_, *model.coef_])
    return dict(zip(("constant", *examples[0][1]), np.array(columns).T.tolist(), strict=True))


def _examples(run: Run) -> list[Example]:
    examples = []
    for rounds in (run.healthy, with_new_names(run.healthy)):
        memory = SkewMemory()
        for measured in rounds:
            report, profiles = measured.report, measured.profiles
            if len(profiles.clients) < 2:
                continue
            memory = remember_biases(memory, report, profiles)
            if report.round in _ROUNDS and (pool := pool_of(memory.clients)) and memory.effort:
                features = features_of(pool, memory.effort, scale_of(pool, report, run.classes))
                examples.append((knows_noise(pool), features, to_scale(run.true_skew)))
    return examples
