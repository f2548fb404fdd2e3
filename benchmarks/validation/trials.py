"""One federation's healthy run, and the faulty runs that branch off it."""

from dataclasses import dataclass, field

from benchmarks.models import State
from benchmarks.validation.faults import REPORTED, TUNING, VARIED, Fault
from benchmarks.validation.federation import Federation, Setup
from benchmarks.validation.recording import Array, RecordedRound, Recorder

FIRST_TUNING_SEED, FIRST_VARIED_SEED = 1_000, 2_000
_ONSETS = (8, 21)
_FAULTY_TURNS, _REPAIRED_TURNS, _LASTING_TURNS = 3, 5, 10
_HARMFUL = ("relabelled", "label-noise", "inputs")


@dataclass(frozen=True)
class Branch:
    """Rounds that leave the healthy run at the first of them, with `culprits` at fault.

    `relabelled` holds the (from, to) pairs of the first culprit. `repaired` is the first round
    without the fault, if there is one.
    """

    fault: str
    cause: str
    culprits: list[str]
    rounds: list[RecordedRound]
    relabelled: set[tuple[int, int]]
    repaired: int | None = None


@dataclass(frozen=True)
class Trial:
    """`counts` are each client's samples of each class, and `labels` the public data's."""

    setup: Setup
    counts: dict[str, Array]
    groups: dict[str, int]
    labels: Array
    healthy: list[RecordedRound]
    branches: dict[str, Branch] = field(default_factory=dict)


def run_trial(setup: Setup, rounds: int, with_faults: bool) -> Trial:
    federation = Federation(setup)
    recorder = Recorder(federation)
    healthy, starts = recorder.record(federation.initial, range(1, rounds + 1), {})
    held = federation.data.items()
    counts = {name: y.bincount(minlength=federation.classes).numpy() for name, (_, y) in held}
    branches = _Branches(recorder, starts).run() if with_faults else {}
    labels = federation.public_labels.numpy()
    return Trial(setup, counts, federation.groups, labels, healthy, branches)


class _Branches:
    def __init__(self, recorder: Recorder, starts: list[State]) -> None:
        self._recorder, self._starts, self._federation = recorder, starts, recorder.federation
        setup = self._federation.setup
        self._faults = TUNING if setup.seed >= FIRST_TUNING_SEED else REPORTED
        if setup.seed >= FIRST_VARIED_SEED:
            self._faults = VARIED
        self._rng = setup.rng("faults")

    def run(self) -> dict[str, Branch]:
        branches = {name: self._mid_run(name, turns=2) for name in self._faults}
        if self._faults is VARIED:
            return branches
        branches["repaired"] = self._mid_run(self._harmful(), _FAULTY_TURNS, repair=True)
        lasting = str(self._rng.choice(["more epochs", "new class mix", self._harmful()]))
        branches["lasting"] = self._mid_run(lasting, _LASTING_TURNS)
        culprit = str(self._rng.choice(self._federation.participants(1)))
        last = max(10, self._turns(culprit, 1)[2])
        branches["from the start"] = self._branch(self._harmful(), [culprit], 1, last)
        onset, everyone = int(self._rng.integers(*_ONSETS)), list(self._federation.data)
        most = self._rng.permutation(everyone)[: round(0.8 * len(everyone))].tolist()
        branches["most clients"] = self._branch(self._harmful(), most, onset, onset + 9)
        return branches

    def _harmful(self) -> str:
        return str(self._rng.choice([n for n, f in self._faults.items() if f.cause in _HARMFUL]))

    def _turns(self, name: str, first: int) -> list[int]:
        return [n for n in range(first, first + 100) if name in self._federation.participants(n)]

    def _mid_run(self, fault: str, turns: int, repair: bool = False) -> Branch:
        onset = int(self._rng.integers(*_ONSETS))
        # A change needs a past: any client that has taken part before may be the culprit.
        known = [n for n in self._federation.participants(onset) if self._turns(n, 1)[0] < onset]
        culprit = str(self._rng.choice(known))
        numbers = self._turns(culprit, onset)
        until = numbers[turns + _REPAIRED_TURNS - 1] if repair else None
        return self._branch(fault, [culprit], onset, numbers[turns - 1], until)

    def _branch(
        self, name: str, culprits: list[str], onset: int, last: int, until: int | None = None
    ) -> Branch:
        """The fault lasts from `onset` to `last`, and the run goes on without it up to `until`."""
        fault, record = self._faults[name], self._recorder.record
        spoiled = dict.fromkeys(culprits, fault)
        rounds, starts = record(self._starts[onset - 1], range(onset, last + 1), spoiled)
        if until:
            rounds += record(starts[-1], range(last + 1, until + 1), {})[0]
        pairs = self._relabelled(culprits[0], fault)
        return Branch(name, fault.cause, culprits, rounds, pairs, last + 1 if until else None)

    def _relabelled(self, name: str, fault: Fault) -> set[tuple[int, int]]:
        if fault.cause != "relabelled":
            return set()
        before, after = (self._federation.samples(name, f)[1].tolist() for f in (None, fault))
        return {(a, b) for a, b in zip(before, after, strict=True) if a != b}
