"""Run the user's code without changing the random numbers that the app will draw.

The global generators are shared by every thread, and another thread's draws may be privacy noise.
So none is ever seeded. torch's draws are given a `PrivateGenerator`. NumPy and `random` allow no
such thing, so code that draws from them is found out at construction.
"""

import pickle
import random
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from flwr_nmi.runtime.eager import running_eagerly

aten = torch.ops.aten
_TRIALS = 3
_LEAST_WATCHED_SECONDS = 0.05

# A mode acts on one thread, but torch notes in a global flag that one is active.
_ONE_MODE_AT_A_TIME = threading.RLock()

# Operators that take no generator, each with its overload that does.
_WITH_GENERATOR = {
    aten.rand.default: aten.rand.generator,
    aten.randn.default: aten.randn.generator,
    aten.randint.default: aten.randint.generator,
    aten.randint.low: aten.randint.low_generator,
    aten.randperm.default: aten.randperm.generator,
}
# Older torch has no such overload for these, so a new tensor is filled in place.
_FILLED_WITH = {
    aten.rand_like: aten.uniform_,
    aten.randn_like: aten.normal_,
    aten.randint_like: aten.random_,
}
# The mean of an operator's draws, from its positional arguments.
_MEANS: dict[Any, Any] = {
    aten.randn: lambda *_: 0.0,
    aten.randn_like: lambda *_: 0.0,
    aten.normal: lambda mean, *_: mean,
    aten.normal_: lambda _, mean=0.0, std=1.0: mean,
    aten.rand: lambda *_: 0.5,
    aten.rand_like: lambda *_: 0.5,
    aten.uniform_: lambda _, low=0.0, high=1.0: (low + high) / 2,
    aten.exponential_: lambda _, rate=1.0: 1 / rate,
    aten.bernoulli: lambda *args: args[-1],
    aten.bernoulli_: lambda _, chance=0.5: chance,
    aten.poisson: lambda rate, *_: rate,
}


class PrivateGenerator(TorchDispatchMode):
    """While it is entered, torch draws on this thread come from a generator of its own.

    With `noiseless`, a draw that has a plain mean is replaced by it.
    """

    def __init__(self, seed: int, noiseless: bool = False) -> None:
        super().__init__()
        self._seed = int(seed)
        self._noiseless = noiseless
        self._generators: dict[torch.device, torch.Generator] = {}

    @property
    def was_used(self) -> bool:
        return bool(self._generators)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(_ONE_MODE_AT_A_TIME)
            stack.enter_context(running_eagerly())
            super().__enter__()
            self._held = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._held.close()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import torch's compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if torch.Tag.nondeterministic_seeded not in func.tags or _has_generator(args, kwargs):
            return func(*args, **kwargs)
        drawn = self._draw(func, args, kwargs)
        mean = _MEANS.get(func.overloadpacket) if self._noiseless else None
        if mean and drawn.is_floating_point():
            drawn.copy_(torch.as_tensor(mean(*args)))
        elif self._noiseless and func is aten.native_dropout.default:
            drawn[0].copy_(args[0])
        return drawn

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is aten.native_dropout.default and args[2] is not False:  # dropout on a GPU
            values = args[0]
            share_kept = 1 - args[1]
            kept = self._draw(aten.bernoulli_.float, (torch.empty_like(values), share_kept), {})
            return values * kept / (share_kept or 1), kept.bool()
        if fill := _FILLED_WITH.get(func.overloadpacket):
            kwargs.pop("generator", None)
            empty = torch.empty_like(args[0], **kwargs)
            return fill(empty, *args[1:], generator=self._generator(empty.device))
        func = _WITH_GENERATOR.get(func, func)
        if _takes_generator(func, len(args)):  # attention is marked random, but is not in eval
            tensors = (value for value in args if isinstance(value, torch.Tensor))
            device = next((tensor.device for tensor in tensors), kwargs.get("device") or "cpu")
            kwargs["generator"] = self._generator(torch.device(device))
        return func(*args, **kwargs)

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]


def _has_generator(args: Any, kwargs: dict[str, Any]) -> bool:
    return any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values()))


def _takes_generator(func: Any, given: int) -> bool:
    return any(argument.name == "generator" for argument in func._schema.arguments[given:])


class GlobalGenerators:
    """The states of the global generators of `random`, NumPy and torch's CPU, at one moment."""

    def __init__(self) -> None:
        self._states = _global_states()

    @property
    def have_moved(self) -> bool:
        return _global_states() != self._states

    def restore(self) -> None:
        """Put the generators back as they were at that moment.

        This is safe only at construction, and after code that is known to have drawn from them.
        """
        python, numpy, cpu = pickle.loads(self._states)
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(torch.from_numpy(cpu))


def _global_states() -> bytes:
    python = random.getstate()
    numpy = np.random.get_state(legacy=False)
    cpu = torch.get_rng_state().numpy()
    return pickle.dumps((python, numpy, cpu))


def moves_global_generators(run: Callable[[], object]) -> bool:
    """Return whether the global generators move whenever `run` runs, and only then.

    Where another thread draws too, this cannot tell and says no. The app's random numbers then
    depend on timing in any case.
    """
    for _ in range(_TRIALS):
        before = GlobalGenerators()
        started = time.perf_counter()
        run()
        if not before.have_moved:
            return False
        after = GlobalGenerators()
        time.sleep(max(time.perf_counter() - started, _LEAST_WATCHED_SECONDS))
        if after.have_moved:
            return False
    return True
