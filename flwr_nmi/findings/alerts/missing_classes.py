"""Tell a client that teaches the model a class which it lacks from one that is at fault.

A newcomer may bring classes of its own. And while a class's only holder is at fault or left out,
the model forgets that class, so the client deviates more and more, even once it is repaired.
"""

import numpy as np

from flwr_nmi import thresholds as th
from flwr_nmi.findings.alerts.readings import gains
from flwr_nmi.measuring.measurements import Profiles
from flwr_nmi.metrics.arrays import Floats


def usual_prior(before: Floats | None, now: Floats | None, is_calm: bool) -> Floats | None:
    """The model's mean prediction, over the last rounds in which no client was suspect."""
    if before is None or now is None:
        return now if before is None else before
    return before + (now - before) / th.PRIOR_ROUNDS if is_calm else before


def restores_classes(name: str, profiles: Profiles, usual: Floats | None) -> bool:
    """Whether most of what a client moves goes to classes that the model has lost or lacks."""
    profile, prior = profiles.clients.get(name), profiles.prior
    if profile is None or prior is None or usual is None:
        return False
    gained = prior @ gains(profile.flow)
    is_missing = prior < np.maximum(th.FORGOTTEN * usual, th.UNKNOWN / len(prior))
    return bool(gained[is_missing].sum() > th.MOSTLY_RESTORES * gained.sum())
