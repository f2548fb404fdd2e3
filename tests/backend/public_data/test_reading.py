import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from flwr_nmi import DriftMonitor
from flwr_nmi.backend.public_data.reading import read_public_data
from tests.support import LABELS, PUBLIC, net, observe, one_round, signals, without_labels

PAIRS = TensorDataset(PUBLIC, LABELS[:200])
DICTS = [{"img": x, "label": int(y), "id": f"row {y}"} for x, y in PAIRS]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(PAIRS)


class Augmented(Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, row):
        return PUBLIC[row] + torch.randn(64) * np.random.rand()


@pytest.mark.parametrize(
    "data",
    [
        PUBLIC.double().numpy(),
        PUBLIC.tolist(),
        PAIRS,
        PAIRS.tensors,
        DICTS,
        [{"pixels": x.tolist(), "label": 1} for x in PUBLIC],
        Stream(),
        DataLoader(PAIRS, batch_size=33),
        DataLoader(DICTS, batch_size=7),
    ],
)
def test_every_form_of_the_same_data_gives_the_same_scores(data):
    model = net()
    played = one_round(model)
    expected, found = (
        observe(DriftMonitor(model, each), *played).clients for each in (PUBLIC, data)
    )
    assert [*map(without_labels, found.values())] == [*map(without_labels, expected.values())]


def test_a_shuffling_augmenting_loader_is_frozen_and_its_generator_left_alone():
    model = net()
    generator = torch.Generator().manual_seed(1)
    before = generator.get_state()
    loader = DataLoader(Augmented(), batch_size=16, shuffle=True, generator=generator)
    first = DriftMonitor(model, loader)
    second = DriftMonitor(model, loader)
    assert torch.equal(generator.get_state(), before)
    assert first.describe()["data"] == second.describe()["data"]
    assert first.observe(1, model.state_dict(), {"same": model.state_dict()}).nmi == 1


def test_later_changes_to_the_callers_data_are_not_seen():
    model = net()
    data = PUBLIC.clone()
    monitor = DriftMonitor(model, data)
    played = one_round(model)
    before = observe(monitor, *played).clients
    data.zero_()
    assert signals(observe(monitor, *played).clients) == signals(before)


@pytest.mark.parametrize("wrap", [lambda x: x, list, lambda x: DataLoader(x, batch_size=64)])
def test_max_samples_is_a_seeded_sample_of_the_whole(wrap):
    rows = torch.arange(5_000.0).unsqueeze(1)
    public = read_public_data(wrap(rows), 300, seed=1)
    assert (public.samples, public.total) == (300, 5_000)
    assert public.blocks[0].histc(5, 0, 5_000).min() > 40
    assert public.fingerprint == read_public_data(rows, 300, seed=1).fingerprint
    assert public.fingerprint != read_public_data(rows, 300, seed=2).fingerprint


def test_data_that_cannot_fit_is_refused_before_it_is_copied():
    huge = torch.zeros(1, 64).expand(10**10, 64)
    with pytest.raises(MemoryError, match="max_samples"):
        DriftMonitor(net(), huge, max_samples=None)


def test_the_monitor_says_when_it_samples(caplog):
    with caplog.at_level("INFO", "flwr"):
        DriftMonitor(net(), PUBLIC, max_samples=99)
    assert "sample of 99 of the 200 public rows" in caplog.text
