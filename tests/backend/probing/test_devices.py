"""What goes to the device. Torch's "meta" device stands in for a GPU: it holds no values."""

import io
import pickle

import pytest
import torch
from torch.utils.data import TensorDataset
from transformers import BatchEncoding

from flwr_nmi import Calibration, DriftMonitor
from flwr_nmi.backend.payloads.copies import private_copy
from flwr_nmi.backend.probing.trials import Batching
from flwr_nmi.backend.public_data.reading import read_public_data
from tests.backend.cases import by_hand, masked_mean, nudged, scored, texts
from tests.backend.probing.test_inputs import Tagger
from tests.backend.probing.test_names import LENGTHS, SERIES, Packing
from tests.support import LABELS, PUBLIC, fit, net

META = torch.device("meta")


def devices(batch):
    parts = batch if isinstance(batch, tuple) else batch.values()
    return [part.device.type for part in parts]


@pytest.mark.parametrize("data", [(SERIES, LENGTHS), {"x": SERIES, "lengths": LENGTHS}])
def test_lengths_stay_on_the_cpu_unless_the_model_cannot_take_them_there(data):
    batching = Batching(Packing(), read_public_data(data, None, 0), None, META)
    assert devices(batching.blocks[0]) == devices(batching.trials[-1]) == ["meta", "cpu"]
    assert next(batching.alternatives())
    assert devices(batching.blocks[0]) == devices(batching.trials[-1]) == ["meta", "meta"]


def test_a_batch_of_any_class_is_moved():
    ids, mask = texts()
    loader = iter([BatchEncoding({"input_ids": ids, "attention_mask": mask})])
    data = read_public_data(loader, None, 0, keep_batches=True)
    (block,) = Batching(Tagger(), data, None, META).blocks
    assert (type(block), devices(block)) == (BatchEncoding, ["meta", "meta"])


DEVICES = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
on_every_device = pytest.mark.parametrize("device", [name for name in DEVICES if DEVICES[name]])


@on_every_device
def test_packed_sequences_labels_and_numpy_tokens_on_every_device_here(device):
    model = Packing()
    client = nudged(model)
    data = SERIES, LENGTHS, LENGTHS % 3
    expected = scored(model, client, data).cka
    assert scored(model, client, data, device=device).cka == pytest.approx(expected, abs=1e-3)
    monitor = DriftMonitor(model, data, device=device)
    assert monitor.observe(1, model.state_dict(), {"a": client.state_dict()}).accuracy is not None

    model = Tagger()
    (ids, mask) = texts()
    client = nudged(model)
    options = {"embed_fn": lambda m, x: m.words(x).cpu().numpy(), "device": device}
    expected = by_hand(lambda m: masked_mean(m.words(ids), mask), model, client)
    assert scored(model, client, ids, **options).cka == expected


@on_every_device
def test_calibration_trains_on_the_apps_device_and_leaves_its_random_stream(device):
    def train_fn(model, dataset):
        fit(model, *(part.to(device) for part in dataset[:]))

    model = net(batch_norm=True).to(device)
    calibration = Calibration(train_fn, TensorDataset(PUBLIC, LABELS[:200]))
    torch.manual_seed(1)
    expected = torch.rand(3, device=device)
    torch.manual_seed(1)
    DriftMonitor(model, PUBLIC, calibration=calibration)
    assert torch.equal(torch.rand(3, device=device), expected)


@on_every_device
def test_what_goes_to_the_clients_is_on_the_cpu(device):
    found = set()

    class Noting(pickle.Pickler):
        def persistent_id(self, value):
            found.update([value.device.type] if isinstance(value, torch.Tensor) else [])

    Noting(io.BytesIO()).dump(DriftMonitor(net().to(device), PUBLIC).for_clients())
    assert found == {"cpu"}


def test_a_model_goes_to_the_cpu_without_a_copy_on_its_own_device(monkeypatch):
    def to_cpu(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype)

    def out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    model = net(batch_norm=True).to(META)
    for kind in (torch.Tensor, torch.nn.Parameter):
        monkeypatch.setattr(kind, "__deepcopy__", out_of_memory)
    with pytest.raises(MemoryError, match="too little memory for a copy of Sequential"):
        private_copy(net())
    monkeypatch.setattr(torch.Tensor, "cpu", to_cpu)
    assert {tensor.device.type for tensor in private_copy(model).state_dict().values()} == {"cpu"}
