"""Check what payloads hold of a model's BatchNorm statistics."""

from collections.abc import Collection, Mapping

from torch import nn

from flwr_nmi.backend.payloads.weights import ModelWeights, plain_name, tensors_of
from flwr_nmi.records.statuses import Status, UnscorableError

SWAP_REMEDY = "give DriftMonitor the model that the clients train, after ModuleValidator.fix"
NEVER_SENT = (
    "BatchNorm's running statistics are never sent, so every model is run with those of the "
    "model that DriftMonitor was given: it should hold trained ones. If clients swap BatchNorm "
    f"for GroupNorm, as Opacus does, {SWAP_REMEDY}"
)

_OPACUS_PREFIX = "_module."


class BatchNorms:
    """A model's BatchNorm layers that keep statistics."""

    def __init__(self, model: nn.Module) -> None:
        variances = (name for name in tensors_of(model) if name.endswith(".running_var"))
        self.names = [name.removesuffix(".running_var") for name in variances]

    def lack_statistics(self, received: Collection[str]) -> bool:
        return bool(self.names) and not any(f"{n}.running_mean" in received for n in self.names)

    def find_negative_variance(self, weights: ModelWeights) -> tuple[str, float] | None:
        """Return the first layer that has one, and its lowest variance."""
        lowest = ((n, float(weights.tensors[f"{n}.running_var"].min())) for n in self.names)
        return next(((name, value) for name, value in lowest if value < 0), None)

    def check_none_was_swapped(self, payload: object) -> None:
        """Refuse a payload from a model that has a GroupNorm in place of a BatchNorm.

        A GroupNorm's weights fit a BatchNorm, so only a payload's origin can tell them apart.
        Opacus marks its keys and cannot train BatchNorm. A `state_dict()` that is still whole notes
        each module's version, which is 1 for a GroupNorm and 2 for a BatchNorm.
        """
        if not self.names or not isinstance(payload, Mapping):
            return
        keys = {plain_name(str(key)): str(key) for key in payload}
        notes = {plain_name(name): note for name, note in getattr(payload, "_metadata", {}).items()}
        for name in map(plain_name, self.names):
            if f"{name}.weight" in keys and f"{name}.running_mean" not in keys:
                is_private = keys[f"{name}.weight"].startswith(_OPACUS_PREFIX)
                if is_private or notes.get(name, {}).get("version") == 1:
                    raise UnscorableError(
                        Status.INCOMPATIBLE,
                        f'"{name}" is a BatchNorm, but the client seems to have swapped it for a '
                        f"GroupNorm, as Opacus does; {SWAP_REMEDY}",
                    )
