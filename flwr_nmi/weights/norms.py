"""BatchNorm's running statistics, which many payloads leave out."""

from collections.abc import Collection, Mapping

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from flwr_nmi.records import Status, UnscorableError
from flwr_nmi.weights.tensors import plain_name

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
        norms = ((n, m) for n, m in model.named_modules() if isinstance(m, _BatchNorm))
        self._names = [name for name, norm in norms if norm.running_mean is not None]

    def lack_statistics(self, received: Collection[str]) -> bool:
        return bool(self._names) and not any(f"{n}.running_mean" in received for n in self._names)

    def check_none_was_swapped(self, payload: object) -> None:
        """A GroupNorm's weights fit a BatchNorm, so only a payload's origin can tell them apart.

        Opacus marks its keys and cannot train BatchNorm. A `state_dict()` that is still whole
        notes each module's version, which is 1 for a GroupNorm and 2 for a BatchNorm.
        """
        if not self._names or not isinstance(payload, Mapping):
            return
        keys = {plain_name(str(key)): str(key) for key in payload}
        notes = {plain_name(name): note for name, note in getattr(payload, "_metadata", {}).items()}
        for name in map(plain_name, self._names):
            if f"{name}.weight" in keys and f"{name}.running_mean" not in keys:
                is_private = keys[f"{name}.weight"].startswith(_OPACUS_PREFIX)
                if is_private or notes.get(name, {}).get("version") == 1:
                    raise UnscorableError(
                        Status.INCOMPATIBLE,
                        f'"{name}" is a BatchNorm, but the client seems to have swapped it for a '
                        f"GroupNorm, as Opacus does; {SWAP_REMEDY}",
                    )
