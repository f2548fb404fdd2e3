"""Stand-ins for training, and signals worked out by hand."""

import copy

import pytest
import torch
from torch import nn

from flwr_nmi import DriftMonitor, cka

BERT = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}


def nudged(model, by=0.5):
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data += by * parameter.data.abs().mean() * torch.randn_like(parameter)
    return model.eval()


def scored(model, client, data, **options):
    monitor = DriftMonitor(model, data, strict=True, **options)
    return monitor.score(client.state_dict(), model.state_dict())


def chosen(model, data, **options):
    return DriftMonitor(model, data, **options).describe()["settings"]


def by_hand(hidden, model, client):
    """The CKA of `hidden(model)` and `hidden(client)`."""
    return pytest.approx(cka(hidden(model.eval()), hidden(client), debiased=True), abs=1e-4)


def variation(shares, model, client, tolerance=1e-4):
    """The mean total variation between `shares(model)` and `shares(client)`, over the last axis."""
    moved = (shares(model.eval()) - shares(client)).abs().sum(dim=-1).mean().item() / 2
    return pytest.approx(moved, abs=tolerance)


def sharp(outputs=4):
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, outputs))
    model[2].weight.data *= 10
    return model


def texts(rows=60, length=12):
    """Token ids padded with 0, and their mask."""
    mask = (torch.arange(length) < torch.randint(2, length + 1, (rows, 1))).long()
    return torch.randint(1, 50, (rows, length)) * mask, mask


def masked_mean(states, mask):
    return (states * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)


def gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "initializer_range": 0.3}
    return GPT2LMHeadModel(GPT2Config(vocab_size=50, bos_token_id=1, eos_token_id=1, **sizes))
