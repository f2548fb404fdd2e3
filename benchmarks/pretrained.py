"""The two lines on published models, against values computed apart from the package."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.data import fashion_mnist, prose
from benchmarks.tables import machine, table
from flwr_nmi import DriftMonitor

_ROWS = 64


@dataclass(frozen=True)
class Case:
    """`by_hand(model)` gives one hidden vector a sample, and the logits of every real unit."""

    model: nn.Module
    data: Any
    by_hand: Callable[[Any], tuple[Tensor, Tensor]]


def resnet() -> Case:
    import timm

    images = nn.functional.interpolate(fashion_mnist("t10k")[0][:_ROWS], 64).repeat(1, 3, 1, 1)

    def by_hand(model: Any) -> tuple[Tensor, Tensor]:
        return model.forward_features(images).mean(dim=(2, 3)), model(images)

    return Case(timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True), images, by_hand)


def distilbert() -> Case:
    from transformers import AutoModelForSequenceClassification

    name = "distilbert/distilbert-base-uncased"
    batch = _tokenize(name)

    def by_hand(model: Any) -> tuple[Tensor, Tensor]:
        hidden = model.pre_classifier(model.distilbert(**batch)[0][:, 0]).relu()
        return hidden, model.classifier(hidden)

    return Case(AutoModelForSequenceClassification.from_pretrained(name), batch, by_hand)


def distilgpt2() -> Case:
    import peft
    from transformers import AutoModelForCausalLM

    name = "distilbert/distilgpt2"
    batch = _tokenize(name)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)

    def by_hand(model: Any) -> tuple[Tensor, Tensor]:
        output = model(**batch, output_hidden_states=True)
        real = batch["attention_mask"] == 1
        return _mean_over(real, output.hidden_states[-1]), output.logits[real]

    return Case(
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(name), lora), batch, by_hand
    )


def t5() -> Case:
    from transformers import AutoModelForSeq2SeqLM

    name = "google-t5/t5-small"
    batch = _tokenize(name)
    real = batch["attention_mask"].flip(0) == 1
    batch["labels"] = batch["input_ids"].flip(0).masked_fill(~real, -100)

    def by_hand(model: Any) -> tuple[Tensor, Tensor]:
        output = model(**batch, output_hidden_states=True)
        return _mean_over(real, output.decoder_hidden_states[-1]), output.logits[real]

    return Case(AutoModelForSeq2SeqLM.from_pretrained(name), batch, by_hand)


def unet() -> Case:
    from monai.data import Dataset, MetaTensor
    from monai.networks.nets import UNet

    images = fashion_mnist("t10k")[0][:_ROWS]
    rows = [{"image": MetaTensor(x), "label": MetaTensor((2.9 * x).floor())} for x in images]

    def by_hand(model: Any) -> tuple[Tensor, Tensor]:
        return model.model[:2](images).mean(dim=(2, 3)), model(images).movedim(1, -1).flatten(0, 2)

    return Case(UNet(2, 1, 3, channels=(8, 16, 32), strides=(2, 2)), Dataset(rows), by_hand)


def measure(build: Callable[[], Case]) -> list[str]:
    torch.manual_seed(0)
    case = build()
    client = copy.deepcopy(case.model).eval()
    for parameter in client.parameters():
        if parameter.requires_grad:
            parameter.data *= 1 + 0.2 * torch.randn_like(parameter)
    monitor = DriftMonitor(case.model, case.data, strict=True)
    score = monitor.score(client.state_dict(), case.model.state_dict())
    with torch.no_grad():
        (x, p) = case.by_hand(case.model.eval())
        (y, q) = case.by_hand(client)
    cka = _unbiased_hsic(x, y) / (_unbiased_hsic(x, x) * _unbiased_hsic(y, y)).sqrt()
    shift = (p.softmax(dim=1) - q.softmax(dim=1)).abs().sum(dim=1).mean() / 2
    settings = monitor.describe()["settings"]
    figures = (f"{value:.4f}" for value in (score.cka, cka, score.output_shift, shift))
    return [build.__name__, settings["task"], settings["layers"][0], *figures]


def _tokenize(name: str) -> dict[str, Tensor]:
    """Passages of 4 to 19 words."""
    from transformers import AutoTokenizer

    words = prose().split()
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    passages = [" ".join(words[7 * row :][: 4 + row % 16]) for row in range(_ROWS)]
    encoded = tokenizer(passages, padding=True, return_tensors="pt")
    return {key: encoded[key] for key in ("input_ids", "attention_mask")}


def _mean_over(real: Tensor, states: Tensor) -> Tensor:
    return (states * real[..., None]).sum(dim=1) / real.sum(dim=1, keepdim=True)


def _unbiased_hsic(x: Tensor, y: Tensor) -> Tensor:
    """By its definition with explicit kernel matrices (Song et al., 2012), up to a factor."""
    n = len(x)
    a, b = ((rows.double() @ rows.double().T).fill_diagonal_(0) for rows in (x, y))
    return (a * b).sum() + a.sum() * b.sum() / (n - 1) / (n - 2) - 2 * (a @ b).sum() / (n - 2)


if __name__ == "__main__":
    columns = ["model", "task", "watched", "CKA", "by hand", "output shift", "by hand, all units"]
    rows = [measure(build) for build in (resnet, distilbert, distilgpt2, t5, unet)]
    print(machine(), table("Pretrained models", columns, rows), sep="\n")
