"""Names and sentences."""

import pytest

from flwr_nmi.runtime.text import words_in


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("AuxLogits_2", {"aux", "logit"}),
        ("valLoss", {"val", "loss"}),
        ("attention_masks", {"attention", "mask"}),
    ],
)
def test_an_identifiers_words_are_in_the_singular(name, words):
    assert words_in(name) == words
