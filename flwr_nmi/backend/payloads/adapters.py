"""Know the keys that PEFT gives an adapter's weights."""

import warnings

from torch import nn

from flwr_nmi.backend.payloads.weights import tensors_of

_PROMPT = "prompt_embeddings"


def adapter_payloads(model: nn.Module) -> list[dict[str, str]]:
    """Return each form that `get_peft_model_state_dict` may give: its keys, with the model's names.

    The list is empty for a model without PEFT.
    """
    configs = getattr(model, "peft_config", None)
    if not configs:
        return []
    from peft import get_peft_model_state_dict

    tensors = tensors_of(model)
    names = {tensor.data_ptr(): name for name, tensor in tensors.items()}
    active = getattr(model, "active_adapter", None)
    adapter = active if isinstance(active, str) else next(iter(configs))
    payloads = []
    for with_embeddings in (False, True):  # PEFT's own choice between these asks the Hub
        with warnings.catch_warnings(action="ignore"):  # of a model that has no embeddings
            sent = get_peft_model_state_dict(
                model, adapter_name=adapter, save_embedding_layers=with_embeddings
            )
        keys = {key: names.get(tensor.data_ptr()) for key, tensor in sent.items()}
        if _PROMPT in keys:  # PEFT computes it, and loads it into this table
            keys[_PROMPT] = f"prompt_encoder.{adapter}.embedding.weight"
        payloads.append({key: name for key, name in keys.items() if name and name in tensors})
    return payloads


def count_virtual_tokens(model: nn.Module) -> int:
    """Return how many positions prompt tuning puts before the text. Prefix tuning puts none."""
    config = getattr(model, "active_peft_config", None)
    is_prompt = getattr(config, "is_prompt_learning", False) and not hasattr(
        config, "prefix_projection"
    )
    return int(getattr(config, "num_virtual_tokens", 0)) if is_prompt else 0
