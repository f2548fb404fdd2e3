"""List the ways in which a model's `forward` may take a batch."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, permutations
from typing import Any

from torch import Tensor, nn

from flwr_nmi.backend.public_data.batches import LABEL_KEYS, Batch, Path, at, show_path
from flwr_nmi.backend.public_data.padding import (
    find_lengths,
    find_padding,
    is_binary,
    means_lengths,
    means_mask,
    means_padding,
)
from flwr_nmi.runtime.text import words_in

_MOST_ORDERS = 6
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class BoundCall:
    """One way to call a model.

    `arguments` maps parts of a batch to parameters. The first few go by position, as `positional`
    says.
    """

    arguments: Mapping[Path, str]
    positional: int

    def __call__(self, model: nn.Module, batch: Batch) -> Any:
        values = [(name, at(batch, path)) for path, name in self.arguments.items()]
        leading = (value for _, value in values[: self.positional])
        return model(*leading, **dict(values[self.positional :]))

    def __str__(self) -> str:
        shown = (
            ("" if index < self.positional else f"{name}=") + show_path("batch", path)
            for index, (path, name) in enumerate(self.arguments.items())
        )
        return f"model({', '.join(shown)})"


class Signature:
    """A model's parameters. There are none to see if it takes `*args`, or is TorchScript."""

    def __init__(self, model: nn.Module) -> None:
        inner: Any = model.get_base_model() if hasattr(model, "peft_config") else model  # type: ignore[operator]
        try:
            parameters = list(inspect.signature(inner.forward).parameters.values())
        except ValueError:
            parameters = []
        self.names = [p.name for p in parameters if p.kind in _NAMED]
        self.required = [p.name for p in parameters if p.kind in _NAMED and p.default is p.empty]
        self.takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.mask = min(filter(means_mask, self.names), key=_mask_rank, default=None)
        self.lengths = next(filter(means_lengths, self.names), None)
        # A wrapper may order its parameters otherwise than the model inside it.
        in_order = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._leading = in_order if inner is model else in_order[:1]

    @property
    def decodes_labels(self) -> bool:
        """Whether the model makes a decoder's input from the labels."""
        return {"decoder_input_ids", "labels"} <= set(self.names)

    def bind(self, arguments: Mapping[Path, str]) -> BoundCall:
        """Return the call. Unnamed arguments, and those that lead the signature, go by position."""
        place = {name: index for index, name in enumerate(["", *self.names])}
        ordered = sorted(arguments.items(), key=lambda item: place.get(item[1], len(place)))
        names = [name for _, name in ordered]
        leading = (n for n in range(len(names), -1, -1) if names[:n] == self._leading[:n])
        return BoundCall(dict(ordered), names.count("") or next(leading))


def possible_calls(signature: Signature, batch: Batch, path: Path = ()) -> Iterator[BoundCall]:
    """Yield calls that spread the batch over the parameters, from those that pass the most."""
    part = at(batch, path)
    if isinstance(part, Mapping):
        yield from map(signature.bind, _by_key(signature, part, path))
    elif isinstance(part, tuple | list) and part and not isinstance(part[0], str | bytes):
        if isinstance(part[0], Mapping | tuple | list):
            yield from possible_calls(signature, batch, (*path, 0))
        yield from map(signature.bind, _by_position(signature, part, path))
    yield signature.bind({path: next(iter(signature.names), "")})


def _by_position(signature: Signature, parts: Any, root: Path) -> Iterator[dict[Path, str]]:
    paths = [(*root, index) for index in range(len(parts))]
    known: dict[Path, str] = {}
    if signature.mask and (mask := _find_mask(parts)) is not None:
        known[(*root, mask)] = signature.mask
    if signature.decodes_labels and len(parts) > 1 and paths[-1] not in known:
        known[paths[-1]] = "labels"
    others = [path for path in paths if path not in known]
    free = [name for name in signature.names if name not in known.values()]
    free = free if signature.names else [""] * len(others)
    for count in range(min(len(others), len(free)), 0, -1):
        yield dict(zip(others[:count], free, strict=False)) | known


def _by_key(
    signature: Signature, parts: Mapping[Any, Any], root: Path
) -> Iterator[dict[Path, str]]:
    tensors = [key for key, value in parts.items() if isinstance(value, Tensor)]
    labels = [key for key in tensors if key in LABEL_KEYS and key not in signature.required]
    known = {key: key for key in parts if key in signature.names and key not in labels}
    if signature.mask and signature.mask not in known:
        mask = _find_mask({key: parts[key] for key in tensors if key not in labels})
        # A parameter for padding is true where a plain mask is false, so it takes no plain one.
        is_inverted = means_padding(signature.mask) and not means_padding(mask)
        if mask is not None and mask not in known and not is_inverted:
            known[mask] = signature.mask
    if signature.lengths and signature.lengths not in known:
        lengths = find_lengths({key: parts[key] for key in tensors}, {})
        if lengths:
            known.setdefault(lengths[0], signature.lengths)
    if signature.decodes_labels and labels and "decoder_input_ids" not in known:
        known[labels.pop()] = "labels"
    others = [key for key in tensors if key not in known and key not in labels]
    for found in _for_the_rest(signature, parts, known, others, labels):
        yield {(*root, key): name for key, name in (known | found).items()}


def _for_the_rest(
    signature: Signature,
    parts: Mapping[Any, Any],
    known: Mapping[Any, str],
    others: list[Any],
    labels: list[Any],
) -> Iterator[dict[Any, str]]:
    """Yield parameters for the keys that the signature does not name.

    A column of one value a sample may be just an id, so those come last.
    """
    wide = [key for key in others if parts[key].ndim > 1]
    if not signature.names:
        features = sorted(wide or others, key=means_mask)
        yield {key: key for key in features}
        yield from (dict.fromkeys(features[:n], "") for n in range(len(features), 0, -1))
        return
    free = [name for name in signature.names if name not in known.values()]
    needed = [name for name in free if name in signature.required or name == signature.names[0]]
    optional = [name for name in free if name not in needed and name not in LABEL_KEYS]
    offered = [*sorted(wide, key=means_mask)]
    offered += [key for key in (*others, *labels) if key not in wide]
    orders = sorted(
        islice(permutations(offered, len(needed)), _MOST_ORDERS),
        key=lambda keys: -sum(map(_are_alike, keys, needed)),
    )
    for keys in orders:
        found = dict(zip(keys, needed, strict=True))
        spare = [key for key in wide if key not in found]
        if spare and len(spare) == len(optional):
            yield found | dict(zip(spare, optional, strict=True))
            continue  # the model has a parameter for each, so none is left out
        if spare and signature.takes_any_keyword:
            yield found | {key: key for key in spare}
        yield found


def _find_mask(parts: Any) -> Any:
    """Return the key or index of the part that masks the first."""
    padding = find_padding(parts, {})
    if padding and padding.kind == "mask":
        return padding.path[0]
    named = filter(means_mask, parts) if isinstance(parts, Mapping) else ()
    return next((key for key in named if is_binary(parts[key])), None)


def _mask_rank(name: str) -> int:
    if name == "attention_mask":
        return 0
    return 1 if means_padding(name) else 2


def _are_alike(key: Any, name: str) -> bool:
    return bool(words_in(key) & words_in(name))
