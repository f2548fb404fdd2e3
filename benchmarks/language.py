"""A round of LoRA fine-tuning of distilgpt2, in which only the adapters travel."""

import torch
from torch import Tensor

from benchmarks import models
from benchmarks.data import prose
from benchmarks.rounds import TrainedRound

_NAME = "distilbert/distilgpt2"
_CLIENTS = 3
_TEXTS = 64
_OWN_TEXTS = 4


def lora_round() -> tuple[TrainedRound, dict[str, Tensor]]:
    """The round, and public texts of 4 to 35 words."""
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    words = prose().split()
    tokenizer = AutoTokenizer.from_pretrained(_NAME)
    tokenizer.pad_token = tokenizer.eos_token
    rows = range(_TEXTS + _CLIENTS * _OWN_TEXTS)
    passages = [" ".join(words[7 * row :][: 4 + 13 * row % 32]) for row in rows]

    def encode(texts: list[str]) -> dict[str, Tensor]:
        encoded = tokenizer(texts, padding=True, return_tensors="pt")
        return {key: encoded[key] for key in ("input_ids", "attention_mask")}

    lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(_NAME), lora)
    adapters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    start = {name: p.detach().clone() for name, p in adapters.items()}
    clients = {}
    for client in range(_CLIENTS):
        model.load_state_dict(start, strict=False)
        batch = encode(passages[_TEXTS + client :: _CLIENTS])
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        optimizer = torch.optim.Adam(adapters.values(), 0.003)
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        clients[f"client-{client}"] = {name: p.detach().clone() for name, p in adapters.items()}
    end = models.average(list(clients.values()), [_OWN_TEXTS] * _CLIENTS)
    return TrainedRound(model.eval(), start, end, clients), encode(passages[:_TEXTS])
