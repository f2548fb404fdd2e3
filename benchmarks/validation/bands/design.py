"""Which federations the study runs. Each is drawn at random from its seed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from benchmarks.validation.bands import splits

Choice = TypeVar("Choice")

# Once a rule has been chosen by the reported runs, they say no more of it: take new seeds then.
FIRST_REPORTED_SEED = 200_000
TUNING_SEEDS = range(5_000)
# A fit gains more from many federations than from long ones, so most tuning runs are cut short.
_BRIEF_SEEDS = range(900, TUNING_SEEDS.stop)
_BRIEF_STEPS = 700  # of all clients' optimizers together

# Each choice has its weight in the draw.
_CLASSIFIERS = {
    "garments": 6,
    "noisy garments": 2,
    "digits": 4,
    "letters": 2,
    "two garments": 1,
    "three letters": 1,
    "five garments": 1,
    "unbalanced garments": 1,
    "digit pairs": 0.4,
    "easy blobs": 1,
    "hard blobs": 1,
    "many blobs": 1,
}
_OTHER_TASKS = {
    "a letter's width": 2,
    "a garment's ink": 2,
    "a digit's ink": 1,
    "a digit's outline": 2,
    "a letter's attributes": 1,
    "a garment's attributes": 1,
    "topics": 1.5,
    "unlabelled garments": 0.7,
}
_NEW_CLASSIFIERS = {"whole garments": 4, "satellite": 4, "dna": 2, "vowel": 2}
_NEW_TASKS = {
    "a satellite band": 3,
    "a garment's outline": 1.5,
    "a soil's attributes": 1,
    "other topics": 1,
}
_SPLITS = {
    splits.RANDOM: 3,
    **dict.fromkeys(splits.ALPHAS, 2.5),
    splits.FEW_CLASSES: 1.2,
    splits.OWN_CLASSES: 0.6,
}
_SPLITS_UNDER_A_DIFFERENCE = {splits.RANDOM: 8, **dict.fromkeys(splits.ALPHAS, 1.0)}
_MODELS = {"MLP": 6, "MLP with BatchNorm": 2, "CNN": 1.5, "CNN with BatchNorm": 0.7, "linear": 1.5}
_OPTIMIZERS = {"SGD with momentum": 5, "SGD": 2, "Adam": 3}
_SOLVERS = {"SGD": 1, "Adam": 1, "L-BFGS": 2, "SGDClassifier": 1}
_USUAL_RATES = {"SGD with momentum": 0.025, "SGD": 0.12, "Adam": 0.002}
_SERVERS = {"FedAvg": 10, "FedAvgM": 1, "FedMedian": 1}
# How many clients there are, and how many of them are sampled in a round.
_PARTICIPATION = {
    (2, 2): 0.4,
    (3, 3): 0.6,
    (4, 4): 1,
    (6, 6): 2,
    (10, 10): 4,
    (16, 16): 0.5,
    (20, 6): 2,
    (50, 5): 1.5,
    (100, 10): 0.7,
}


@dataclass(frozen=True)
class Training:
    """How a client trains. `pace` multiplies the optimizer's usual rate."""

    optimizer: str
    pace: float
    epochs: int
    batch: int
    proximal: float

    @property
    def rate(self) -> float:
        return self.pace * _USUAL_RATES[self.optimizer]


@dataclass(frozen=True)
class Design:
    """One federation. Before round `onset`, its split is random and no client differs.

    The clients fall into `groups`, of which all but the first have the `difference`. With one
    group, the first client alone has it.
    """

    seed: int
    source: str
    split: str
    difference: str | None
    groups: int
    onset: int
    clients: int
    sampled: int
    samples: int
    size_spread: float
    model: str
    is_pretrained: bool
    training: Training
    server: str
    public_samples: int
    stand_in: bool
    rounds: int

    def rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, *purpose.encode()])

    @property
    def has_labels(self) -> bool:
        """Whether the monitor is given the public labels."""
        return not self.stand_in and self.rng("labels").random() < 0.7

    def group_of(self, client: int) -> int:
        return client % self.groups if self.groups > 1 else int(client == 0)

    @property
    def twin(self) -> "Design":
        """The same federation without the difference, to measure what that costs."""
        return replace(self, difference=None)


def draw(seed: int) -> Design:
    rng = np.random.default_rng(seed)
    source = _pick(rng, _sources(rng, is_reported=seed >= FIRST_REPORTED_SEED))
    is_classifier = source in _CLASSIFIERS | _NEW_CLASSIFIERS
    difference = str(rng.choice(list(splits.DIFFERENCES))) if rng.random() < 0.22 else None
    if "topics" in source and difference:
        difference = "shifted labels"  # tokens cannot be turned or rescaled
    clients, sampled = _pick(rng, _PARTICIPATION)
    model = _pick(rng, _MODELS)
    has_solvers = model == "linear" and is_classifier
    onset = int(rng.integers(5, 11)) if rng.random() < 0.06 else 1
    design = Design(
        seed=seed,
        source=source,
        split=_pick(rng, _SPLITS_UNDER_A_DIFFERENCE if difference else _SPLITS),
        difference=difference,
        groups=min(_pick(rng, {1: 1, 2: 4, 3: 3, 4: 2}), clients),
        onset=onset,
        clients=clients,
        sampled=sampled,
        samples=_pick(rng, {40: 0.6, 100: 2, 200: 3, 400: 4, 1_000: 1}),
        size_spread=_pick(rng, {0.0: 3, 0.4: 1, 0.8: 1}),
        model=model,
        is_pretrained=rng.random() < 0.3,
        training=Training(
            optimizer=_pick(rng, _SOLVERS if has_solvers else _OPTIMIZERS),
            pace=round(math.exp(_pick(rng, {-2.5: 1, -1.0: 2, 0.0: 5, 0.8: 2})), 2),
            epochs=_pick(rng, {1: 5, 2: 3, 4: 1}),
            batch=_pick(rng, {16: 1, 32: 4, 64: 0.7}),
            proximal=_pick(rng, {0.0: 9, 0.1: 0.5, 1.0: 0.7}),
        ),
        server=_pick(rng, _SERVERS),
        public_samples=_pick(rng, {200: 1, 500: 4}),
        stand_in=is_classifier and not difference and rng.random() < 0.08,
        rounds=onset - 1 + _pick(rng, {10: 15, 30: 2, 100: 0.25}),
    )
    return _cut_short(design) if seed in _BRIEF_SEEDS else design


def _cut_short(design: Design) -> Design:
    training = design.training
    steps_a_round = design.sampled * training.epochs * design.samples / training.batch
    rounds = int(np.clip(_BRIEF_STEPS / steps_a_round, 3, 8))
    return replace(design, onset=1, rounds=rounds)


def _sources(rng: np.random.Generator, is_reported: bool) -> Mapping[str, float]:
    if rng.random() < 0.8:
        return _CLASSIFIERS | (_NEW_CLASSIFIERS if is_reported else {})
    return _OTHER_TASKS | (_NEW_TASKS if is_reported else {})


def _pick(rng: np.random.Generator, weights: Mapping[Choice, float]) -> Choice:
    chances = np.array(list(weights.values()), float)
    return list(weights)[rng.choice(len(chances), p=chances / chances.sum())]
