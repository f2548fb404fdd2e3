"""Work out which of a model's tensors a payload holds, and which it leaves out."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from flwr_nmi.backend.frameworks.function_model import facts_of
from flwr_nmi.backend.payloads.adapters import adapter_payloads
from flwr_nmi.backend.payloads.weights import plain_name, tensors_of
from flwr_nmi.records.statuses import Status, UnscorableError
from flwr_nmi.runtime.text import plural, show_name

_REMEDY = "pass load_fn(model, weights) if the app sends its own format"


class PayloadLayouts:
    """The orders and subsets in which apps send a model's tensors.

    With `allow_extras`, a payload that covers the model may go on with other tensors,
    such as SCAFFOLD's control variates.
    """

    def __init__(self, model: nn.Module, allow_extras: bool) -> None:
        self._model = model
        self._allow_extras = allow_extras
        self._shapes = {name: tuple(value.shape) for name, value in tensors_of(model).items()}
        self._by_plain_name = {plain_name(name): name for name in self._shapes}
        self._trainable = [name for name, p in model.named_parameters() if p.requires_grad]
        self._adapters = adapter_payloads(model)
        for names in self._adapters:
            self._by_plain_name = names | self._by_plain_name

    def name(self, payload: Mapping[str, Tensor] | Sequence[Tensor]) -> dict[str, Tensor]:
        """Give the payload's tensors the model's names, or raise `UnscorableError`."""
        if not payload:
            raise _incompatible("the payload holds no tensors")
        if isinstance(payload, Mapping):
            return self._name_dict({plain_name(key): value for key, value in payload.items()})
        return self._name_list(payload)

    def _name_dict(self, payload: dict[str, Tensor]) -> dict[str, Tensor]:
        names = self._by_plain_name
        known = {names[key]: value for key, value in payload.items() if key in names}
        complete = self._allow_extras and known and known.keys() >= set(self._trainable)
        if (len(known) == len(payload) or complete) and self._fits(known):
            return known
        relative = (
            {f"{part}.{key}": value for key, value in payload.items()} for part in self._parts
        )
        if fitting := [named for named in relative if self._fits(named)]:
            return _only(fitting)
        self._check_shapes(known)
        unknown = next(key for key in payload if key not in self._by_plain_name)
        cause = f'the model has no tensor "{show_name(unknown)}"'
        if unknown.endswith(".running_mean"):
            cause += ": the client has a BatchNorm where the model has a GroupNorm, or the like"
        raise _incompatible(cause)

    def _name_list(self, payload: Sequence[Tensor]) -> dict[str, Tensor]:
        def fitting(layouts: list[list[str]], extras: bool = False) -> list[dict[str, Tensor]]:
            sizes = range(1 if extras else len(payload), len(payload) + 1)
            named = (dict(zip(n, payload, strict=False)) for n in layouts if len(n) in sizes)
            return [candidate for candidate in named if self._fits(candidate)]

        if whole := fitting(self._whole_model):
            return whole[0]
        if self._allow_extras and (whole := fitting(self._whole_model, extras=True)):
            return whole[0]
        if [(math.prod(shape),) for shape in self._shapes.values()] == [t.shape for t in payload]:
            pairs = zip(self._shapes.items(), payload, strict=True)  # Android sends no shapes
            return {name: flat.reshape(shape) for (name, shape), flat in pairs}
        if partial := fitting(self._part_of_model):
            return _only(partial)
        for names in self._whole_model:
            if len(names) == len(payload):
                self._check_shapes(dict(zip(names, payload, strict=True)))
        raise _incompatible(
            f"a list of {plural(len(payload), 'array')}, starting with shape "
            f"{tuple(payload[0].shape)}, fits neither the model's {len(self._shapes)} tensors "
            "nor a part of them"
        )

    def _check_shapes(self, named: Mapping[str, Tensor]) -> None:
        for name, value in named.items():
            if tuple(value.shape) != self._shapes[name]:
                raise _incompatible(
                    f'"{name}" has shape {tuple(value.shape)}, but the model has '
                    f"{self._shapes[name]}"
                )

    def _fits(self, named: Mapping[str, Tensor]) -> bool:
        return all(self._shapes.get(name) == tuple(value.shape) for name, value in named.items())

    @cached_property
    def _parts(self) -> list[str]:
        return [name for name, _ in self._model.named_modules() if name]

    @cached_property
    def _whole_model(self) -> list[list[str]]:
        """The lists of names in which apps send a whole model."""
        names = list(self._shapes)
        norms = {n for n, module in self._model.named_modules() if isinstance(module, _BatchNorm)}
        return [
            names,
            [name for name in names if not name.endswith("num_batches_tracked")],
            [name for name, _ in self._model.named_parameters()],
            self._trainable,
            *(list(names.values()) for names in self._adapters),
            list(facts_of(self._model).other_list_order),
            [name for name in names if name.rpartition(".")[0] not in norms],
            [name for name in names if "bn" not in name],  # FedBN, as its authors filter it
        ]

    @cached_property
    def _part_of_model(self) -> list[list[str]]:
        """The lists of names for each module alone (a head), and for all before it (a body)."""
        layouts = []
        for names in (list(self._shapes), [name for name, _ in self._model.named_parameters()]):
            for part in self._parts:
                if inside := [name for name in names if name.startswith(f"{part}.")]:
                    layouts += [inside, names[: names.index(inside[0])]]
        return layouts


def _only(candidates: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    if other := next((c for c in candidates if c.keys() != candidates[0].keys()), None):
        raise _incompatible(
            f'the payload fits the model at both "{next(iter(candidates[0]))}" and '
            f'"{next(iter(other))}"'
        )
    return candidates[0]


def _incompatible(cause: str) -> UnscorableError:
    return UnscorableError(Status.INCOMPATIBLE, f"{cause}; {_REMEDY}")
