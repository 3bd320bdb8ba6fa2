"""Reading and setting state that lives in C: random generators, NumPy arrays and autocast."""

import ctypes
import functools
import pickle
import random
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_efficient import _private

_CPU = torch.device("cpu")
_MERSENNE_BYTES = 4 * (624 + 1)  # the key and the position in it


class Accessor(NamedTuple):
    """The functions that read and set one object's state."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    changes_on_use: bool = True
    """Whether a call that left the state as it was cannot have depended on it."""


def is_array(value: object) -> bool:
    """Whether this is a NumPy array in memory. NumPy need not be installed."""
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


def accessor_of(value: Any) -> Accessor | None:
    """The accessor of a random generator or a NumPy array. None for anything else."""
    if isinstance(value, torch.Generator):
        return Accessor(value.get_state, value.set_state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Accessor(value.getstate, value.setstate)
    if numpy := sys.modules.get("numpy"):
        if is_array(value) and value.flags.writeable:
            return Accessor(value.copy, functools.partial(numpy.copyto, value), False)
        if isinstance(value, numpy.random.RandomState):
            return Accessor(functools.partial(value.get_state, legacy=False), value.set_state)
        if isinstance(value, numpy.random.Generator):
            value = value.bit_generator
        if isinstance(value, numpy.random.BitGenerator):
            return Accessor(lambda: value.state, functools.partial(setattr, value, "state"))
    return None


def global_generators(devices: frozenset[torch.device]) -> list[Accessor]:
    """The default generators of Python, NumPy, the CPU and these devices."""
    return _global_generators(devices, sys.modules.get("numpy.random"))


@functools.cache
def _global_generators(devices: frozenset[torch.device], numpy_random: Any) -> list[Accessor]:
    accessors = [_PYTHON, *map(generator_of, devices | {_CPU})]
    return accessors if numpy_random is None else [*accessors, _numpy_generator(numpy_random)]


@functools.cache
def generator_of(device: torch.device) -> Accessor:
    """torch's default generator for a device."""
    if device.type in ("cpu", "meta"):
        return Accessor(torch.default_generator.get_state, torch.default_generator.set_state)
    module = torch.get_device_module(device)
    return Accessor(
        functools.partial(module.get_rng_state, device),
        lambda state: module.set_rng_state(state, device),
    )


def _remembering(
    accessor: Accessor, bits: Callable[[], bytes | None], has_spare: Callable[[Any], bool]
) -> Accessor:
    """Copying a Mersenne Twister is slow, so the last copy serves until its ``bits`` change."""
    last: dict[bytes | None, Any] = {}

    def get() -> Any:
        if (state := last.get(key := bits())) is None:
            last.clear()
            state = accessor.get()
            # Normal numbers come in pairs, and drawing the spare one changes no bits.
            if key is not None and not has_spare(state):
                last[key] = state
        return state

    def set_state(state: Any) -> None:
        last.clear()
        accessor.set(state)

    return Accessor(get, set_state)


_PYTHON = _remembering(
    Accessor(random.getstate, random.setstate),
    _private.python_generator_bits,
    lambda state: state[-1] is not None,
)


@functools.cache
def _numpy_generator(module: Any) -> Accessor:
    def bits() -> bytes | None:
        generator = module.get_bit_generator() if hasattr(module, "get_bit_generator") else None
        if generator is None or type(generator) is not module.MT19937:
            return None
        return ctypes.string_at(generator.ctypes.state_address, _MERSENNE_BYTES)

    accessor = Accessor(functools.partial(module.get_state, legacy=False), module.set_state)
    return _remembering(accessor, bits, lambda state: state["has_gauss"])


def is_same_state(first: Any, second: Any) -> bool:
    """Compare two states, in which there may be tensors and arrays."""
    if isinstance(first, Tensor):
        return first.equal(second)
    return first is second or pickle.dumps(first) == pickle.dumps(second)


class Autocast:
    """The autocast settings and the default device at one moment, which backward runs without."""

    def __init__(self, devices: frozenset[torch.device]) -> None:
        self._settings = {kind: _autocast_settings(kind) for kind in _autocast_types(devices)}
        # The default device is a function mode, and asking for it is slow.
        has_mode = torch.overrides.has_torch_function((None,))
        self._default_device = torch.get_default_device() if has_mode else None

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call ``function`` with those settings."""
        changed = [kind for kind, was in self._settings.items() if was != _autocast_settings(kind)]
        if not (changed or self._default_device):
            return function(*args)
        with ExitStack() as stack:
            for kind in changed:
                stack.enter_context(torch.autocast(kind, *self._settings[kind]))
            if self._default_device and self._default_device != torch.get_default_device():
                stack.enter_context(self._default_device)
            return function(*args)


@functools.cache
def _autocast_types(devices: frozenset[torch.device]) -> list[str]:
    return list(filter(torch.amp.is_autocast_available, {"cpu", *(each.type for each in devices)}))


def _autocast_settings(kind: str) -> tuple[torch.dtype, bool, bool]:
    return (
        torch.get_autocast_dtype(kind),
        torch.is_autocast_enabled(kind),
        torch.is_autocast_cache_enabled(),
    )
