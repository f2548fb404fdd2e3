"""What can go wrong at a client or in a run: each cause with its advice."""

from enum import StrEnum


class Cause(StrEnum):
    """What seems to have happened, at a client or to the whole run."""

    RELABELLED = "relabelled"
    INPUTS = "inputs"
    OTHER_INPUTS = "other-inputs"
    STALLED = "stalled"
    WRONG_START = "wrong-start"
    IDENTICAL_REPLIES = "identical-replies"
    EXAMPLE_COUNT = "example-count"
    DIVERGED = "diverged"
    AGGREGATION = "aggregation"
    NORMALIZATION = "normalization"
    PUBLIC_DATA = "public-data"
    NOT_LEARNING = "not-learning"


_ADVICE = {
    Cause.RELABELLED: (
        "Have the client check its mapping from class names to numbers, and any recent relabelling."
    ),
    Cause.INPUTS: (
        "Have the client look at a few samples after its preprocessing: scale, order, blanks."
    ),
    Cause.OTHER_INPUTS: (
        "Ask whether the client has a new device or new preprocessing. If that is meant, there is "
        "nothing to mend, and the model needs some rounds to learn it."
    ),
    Cause.STALLED: (
        "Have the client check its data loader and rate, that it sends back the model that its "
        "optimizer trains, and that it does not round the weights."
    ),
    Cause.WRONG_START: (
        "Check that the client loads the weights that it receives, with strict=True, into the "
        "model that it then trains."
    ),
    Cause.IDENTICAL_REPLIES: (
        "Check that each client loads a partition of its own, and that replies share no array."
    ),
    Cause.EXAMPLE_COUNT: "Have the client report the number of its samples as num-examples.",
    Cause.DIVERGED: (
        "Lower the learning rate. Check that the loss fits the model's outputs and has the right "
        "sign, that gradients are cleared, and that the inputs are scaled and hold no NaN."
    ),
    Cause.AGGREGATION: (
        "Try plain FedAvg. If that learns, check the strategy's own arithmetic, its server "
        "learning rate, and any clipping norm and noise."
    ),
    Cause.NORMALIZATION: (
        "Average BatchNorm's statistics plainly, outside any server optimizer or noise, or use "
        "GroupNorm."
    ),
    Cause.PUBLIC_DATA: (
        "Prepare and label the public data with the clients' own code. Until then, do not go by "
        "the public accuracy."
    ),
    Cause.NOT_LEARNING: (
        "Train on one client's data alone. If that fails too, check the labels, the inputs, the "
        "loss and the learning rate. If it learns, compare strategies and local epochs, as the "
        "example sweep.py does."
    ),
    None: "Have the client check its labels, then its inputs, then its learning rate.",
}


def advice(cause: Cause | None) -> str:
    """Return what an operator should try about a cause, or about a fault that has none."""
    return _ADVICE[cause]
