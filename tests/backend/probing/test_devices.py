"""What goes to the device. Torch's "meta" device stands in for a GPU: it holds no values."""

import pytest
import torch
from transformers import BatchEncoding

from flwr_nmi import DriftMonitor
from flwr_nmi.backend.probing.trials import Batching
from flwr_nmi.backend.public_data.reading import read_public_data
from tests.backend.cases import by_hand, masked_mean, nudged, scored, texts
from tests.backend.probing.test_inputs import Tagger
from tests.backend.probing.test_names import LENGTHS, SERIES, Packing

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


@pytest.mark.parametrize("device", [name for name, is_there in DEVICES.items() if is_there])
def test_packed_sequences_labels_and_numpy_tokens_on_every_device_here(device):
    model = Packing()
    client = nudged(model)
    data = SERIES, LENGTHS, LENGTHS % 3
    expected = scored(model, client, data).cka
    assert scored(model, client, data, device=device).cka == pytest.approx(expected, abs=1e-3)
    monitor = DriftMonitor(model, data, device=device)
    assert monitor.observe(1, model.state_dict(), {"a": client.state_dict()}).accuracy is not None

    model, (ids, mask) = Tagger(), texts()
    client = nudged(model)
    options = {"embed_fn": lambda m, x: m.words(x).cpu().numpy(), "device": device}
    expected = by_hand(lambda m: masked_mean(m.words(ids), mask), model, client)
    assert scored(model, client, ids, **options).cka == expected
