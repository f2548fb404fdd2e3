"""Call the user's `embed_fn` and `output_fn`."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from flwr_nmi.backend.probing import calls
from flwr_nmi.backend.probing.signatures import BoundCall
from flwr_nmi.backend.probing.tracing import ForwardTrace
from flwr_nmi.backend.public_data import batches
from flwr_nmi.backend.public_data.batches import Batch, Path
from flwr_nmi.backend.running.hooks import listening
from flwr_nmi.backend.running.plan import Call

# The two parts of what an `EmbedAndPredict` returns.
EMBEDDED = (0,)
PREDICTED = (1,)


@dataclass(frozen=True)
class UserOutput:
    """Calls `output_fn`, and makes a tensor of any array that it returns."""

    function: Call

    def __call__(self, model: nn.Module, batch: Batch) -> Any:
        output = self.function(model, batch)
        return torch.as_tensor(output) if hasattr(output, "__array__") else output

    def __str__(self) -> str:
        return "output_fn(model, batch)"


@dataclass(frozen=True)
class EmbedAndPredict:
    """Calls `embed_fn`, and gets the predictions too where it can.

    With `reuses_forward`, the predictions are those of the call that `embed_fn` itself makes.
    """

    embed_fn: Call
    predict: Call | None = None
    reuses_forward: bool = False

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[Any, Any]:
        if self.reuses_forward:
            outputs: list[Any] = []
            with listening(model, lambda _, output: outputs.append(output)):
                embedding = self.embed_fn(model, batch)
            return embedding, outputs[0] if len(outputs) == 1 else None
        predictions = self.predict(model, batches.duplicate(batch)) if self.predict else None
        return self.embed_fn(model, batch), predictions

    def __str__(self) -> str:
        return "embed_fn(model, batch)" + (f" and {self.predict}" if self.predict else "")


def with_predictions(
    embedded: ForwardTrace, embed_fn: Call, lengths: Path | None
) -> EmbedAndPredict:
    """Return a call of `embed_fn`, with the predictions if those can be had without a guess."""
    model = embedded.model
    batch = embedded.batch
    reusing = EmbedAndPredict(embed_fn, reuses_forward=True)
    is_script = isinstance(model, torch.jit.ScriptModule)
    if not is_script and reusing(model, batches.duplicate(batch))[1] is not None:
        return reusing
    with suppress(ValueError):
        call = calls.choose_call(model, [batch], lengths)
        if _gives_the_same_input(call, embedded):
            return EmbedAndPredict(embed_fn, call)
    return EmbedAndPredict(embed_fn)


def _gives_the_same_input(call: BoundCall, embedded: ForwardTrace) -> bool:
    """Return whether a plain call gives the model the same input as `embed_fn` does.

    `embed_fn` may prepare the batch, and then a plain call would get the wrong one.
    """
    plain = ForwardTrace(embedded.model, call, embedded.batch, embedded.rows, may_rearrange=False)
    ours = plain.first_input
    theirs = embedded.first_input
    return ours is not None and theirs is not None and torch.equal(ours, theirs)
