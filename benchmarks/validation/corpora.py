"""The study's data sets, and how much of each a federation gets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import data
from benchmarks.data import Samples


@dataclass(frozen=True)
class Corpus:
    """`labelled` rows stay on the server. A trained start has seen the `warm_up` rows."""

    load: Callable[[], Samples]
    models: tuple[str, ...] = ("mlp",)
    labelled: int = 2_000
    warm_up: int = 3_000
    warm_up_epochs: int = 3
    per_client: int = 400
    epochs: int = 1
    batch: int = 32


_BOTH = ("mlp", "cnn")
_table = partial(Corpus, labelled=500, warm_up=500, warm_up_epochs=10)

CORPORA = {
    "fashion": Corpus(partial(data.fashion_mnist, "train"), _BOTH),
    "digits": Corpus(data.digits, _BOTH, 400, 150, warm_up_epochs=30, epochs=2, batch=16),
    "two-class": Corpus(data.fashion_in_two, _BOTH),
    "unbalanced": Corpus(data.fashion_unbalanced, _BOTH),
    "100-class": Corpus(data.digit_pairs, per_client=1_000, warm_up_epochs=5),
    "letters": Corpus(partial(data.uci_table, "LetterRecognition", "lettr"), per_client=600),
    "satellite": _table(partial(data.uci_table, "Satellite", "classes")),
    "dna": _table(partial(data.uci_table, "DNA", "Class"), batch=16),
}
NEVER_TUNED_ON = ("satellite", "dna")

# For tuning alone: between two classes and ten.
FEW_CLASSES = {
    "three-class": Corpus(
        partial(data.first_classes, CORPORA["letters"].load, 12, 3),
        labelled=500,
        warm_up=500,
        warm_up_epochs=10,
        per_client=200,
    ),
    "five-class": Corpus(partial(data.first_classes, CORPORA["fashion"].load, 5, 5)),
}
CORPORA |= FEW_CLASSES
