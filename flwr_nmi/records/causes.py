"""What can go wrong at a client: each cause with its words and its advice."""

from enum import StrEnum


class Cause(StrEnum):
    """What seems to have happened at a client."""

    RELABELLED = "relabelled"
    LABEL_NOISE = "label-noise"
    INPUTS = "inputs"
    CLASS_MIX = "class-mix"
    TRAINING = "training"
    STALLED = "stalled"

    @property
    def is_harmful(self) -> bool:
        """Whether the client teaches the model something wrong."""
        return self in (Cause.RELABELLED, Cause.LABEL_NOISE, Cause.INPUTS)

    @property
    def is_benign(self) -> bool:
        """Whether it may well be meant, and so can become the client's new normal."""
        return self in (Cause.CLASS_MIX, Cause.TRAINING)


_WORDS = {
    Cause.RELABELLED: (
        "it seems to give its samples other classes' labels",
        "Have the site check its mapping from class names to numbers, and any recent relabelling.",
    ),
    Cause.LABEL_NOISE: (
        "many of its labels seem to be random",
        "Have the site check that samples and labels are still in step, and who labels them.",
    ),
    Cause.INPUTS: (
        "its inputs seem to be corrupted or prepared in another way",
        "Have the site look at a few samples after its preprocessing: scale, order, blanks.",
    ),
    Cause.CLASS_MIX: (
        "it seems to hold another mix of classes",
        "Ask whether the site's data has changed. If so, there is nothing to mend.",
    ),
    Cause.TRAINING: (
        "it seems to train harder, with more epochs, more data or a higher rate",
        "Check the site's training settings. If they are meant, there is nothing to mend.",
    ),
    Cause.STALLED: (
        "it has all but stopped training",
        "Have the site check its data loader, its learning rate and which weights it sends back.",
    ),
    None: (
        "the cause is unclear",
        "Ask the site what changed in its data or code. Another round or two may show the cause.",
    ),
}


def symptom(cause: Cause | None) -> str:
    return _WORDS[cause][0]


def advice(cause: Cause | None) -> str:
    return _WORDS[cause][1]
