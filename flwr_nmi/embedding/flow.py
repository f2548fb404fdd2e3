"""Follow a model's parameters through one forward pass, operator by operator."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn

from flwr_nmi.draws import PrivateGenerator
from flwr_nmi.eager import is_in_compiled_code
from flwr_nmi.embedding.batches import tensors_in

aten = torch.ops.aten

_SQUASHING = {aten.sigmoid, aten.sigmoid_, aten.hardsigmoid, aten.hardsigmoid_, aten._softmax}
_WEIGHTING = {aten.mul, aten.mul_, aten.bmm, aten.mm}
_ORIGIN_ATTRIBUTE = "_flwr_nmi_origin"


@dataclass(frozen=True)
class Origin:
    """The parameters that a tensor depends on, as bit sets with one bit a parameter.

    `uses` has all of them. `carries` leaves out those that only weight the values, as a gate or an
    attention map does. It `is_squashed` if it came out of a sigmoid or a softmax.
    """

    uses: int = 0
    carries: int = 0
    is_squashed: bool = False


class Dataflow(PrivateGenerator):
    """While it is entered, every tensor that is made gets an `Origin`.

    `used` gathers the parameters by name, in the order of their first use.
    """

    def __init__(self, model: nn.Module, seed: int) -> None:
        super().__init__(seed, noiseless=True)
        self._bits = {id(p): 1 << index for index, p in enumerate(model.parameters())}
        self._names = {id(p): name for name, p in model.named_parameters()}
        self.used: dict[str, Tensor] = {}
        self.is_compiled = False

    def bits(self, parameters: Iterable[Tensor]) -> int:
        return reduce(or_, (self._bits.get(id(p), 0) for p in parameters), 0)

    def origin(self, tensor: Tensor) -> Origin:
        if bit := self._bits.get(id(tensor)):
            return Origin(bit, bit)
        origin: Origin = getattr(tensor, _ORIGIN_ATTRIBUTE, Origin())
        return origin

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        inputs = tensors_in((args, kwargs)).values()
        self.used |= {self._names[id(t)]: t for t in inputs if id(t) in self._names}
        self.is_compiled = self.is_compiled or is_in_compiled_code()
        given = [self.origin(tensor) for tensor in inputs]
        origin = _combine(func.overloadpacket, [origin for origin in given if origin.uses])
        for tensor in tensors_in(result).values():
            setattr(tensor, _ORIGIN_ATTRIBUTE, origin)
            if func._schema.is_mutable and tensor._base is not None:  # as in out[:, i] = x
                setattr(
                    tensor._base,
                    _ORIGIN_ATTRIBUTE,
                    _combine(None, [origin, self.origin(tensor._base)]),
                )
        return result


def _combine(operator: Any, given: list[Origin]) -> Origin:
    values = [origin for origin in given if not origin.is_squashed]
    carried = values if operator in _WEIGHTING and values else given
    return Origin(
        uses=reduce(or_, (origin.uses for origin in given), 0),
        carries=reduce(or_, (origin.carries for origin in carried), 0),
        is_squashed=operator in _SQUASHING or (bool(given) and not values),
    )
