"""PEFT's payloads, in each of the forms that it gives them."""

import copy

import peft
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from flwr_nmi import DriftMonitor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CAUSAL = {"task_type": "CAUSAL_LM"}
CONFIGS = {
    "LoRA": lambda: peft.LoraConfig(r=2, target_modules=["q_proj"], **CAUSAL),
    "embeddings": lambda: peft.LoraConfig(
        r=2, target_modules=["embed_tokens", "lm_head"], **CAUSAL
    ),
    "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=3, **CAUSAL),
    "prefix": lambda: peft.PrefixTuningConfig(num_virtual_tokens=3, **CAUSAL),
}


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("as_list", [False, True])
def test_an_adapters_payload_scores_as_the_whole_model_does(kind, as_list):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes))
    model = peft.get_peft_model(base, CONFIGS[kind](), adapter_name="ours").eval()
    client = copy.deepcopy(model)
    for parameter in client.parameters():
        parameter.data += parameter.requires_grad * torch.randn_like(parameter)
    sent = peft.get_peft_model_state_dict(client, adapter_name="ours")
    text = torch.randint(20, (40, 6))
    monitor = DriftMonitor(model, {"input_ids": text, "labels": text}, strict=True)
    whole = client.state_dict()
    score = monitor.score(list(sent.values()) if as_list else sent, model.state_dict())
    assert score.output_shift == monitor.score(whole, model.state_dict()).output_shift > 0
    loss = client(input_ids=text, labels=text).loss.item()
    assert monitor.observe(1, whole, {"a": whole}).loss == pytest.approx(loss, rel=0.02)
