"""One federation's run, with the truth about its clients."""

from dataclasses import dataclass

from benchmarks.validation.federation import Federation, Setup
from benchmarks.validation.recording import Array, RecordedRound, Recorder

FIRST_TUNING_SEED = 1_000


@dataclass(frozen=True)
class Trial:
    """`counts` are each client's samples of each class, and `labels` the public data's."""

    setup: Setup
    counts: dict[str, Array]
    groups: dict[str, int]
    labels: Array
    healthy: list[RecordedRound]


def run_trial(setup: Setup, rounds: int) -> Trial:
    federation = Federation(setup)
    held = federation.data.items()
    counts = {name: y.bincount(minlength=federation.classes).numpy() for name, (_, y) in held}
    labels = federation.public_labels.numpy()
    return Trial(setup, counts, federation.groups, labels, Recorder(federation).record(rounds))
