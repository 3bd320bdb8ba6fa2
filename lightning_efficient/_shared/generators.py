"""Reading and setting state that lives in C: random generators, NumPy arrays and autocast."""

import ctypes
import functools
import operator
import pickle
import random
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_MERSENNE_BYTES = 4 * (624 + 1)  # the key and the position in it
_LAST_NUMPY_STATE: dict[bytes | None, Any] = {}


def _pickle_alike(first: Any, second: Any) -> bool:
    """``==`` cannot compare states that hold arrays."""
    return first is second or pickle.dumps(first) == pickle.dumps(second)


class Accessor(NamedTuple):
    """The functions that read and set one object's state."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    is_unused: Callable[[Any, Any], bool] = _pickle_alike
    """Whether a call with these states before and after cannot have depended on the object."""


def is_array(value: object) -> bool:
    """Whether this is a NumPy array in memory, rather than a subclass such as a memory map."""
    return type(value) is np.ndarray


def accessor_of(value: Any) -> Accessor | None:
    """The accessor of a random generator or a NumPy array. None for anything else."""
    if isinstance(value, torch.Generator):
        return Accessor(value.get_state, value.set_state, Tensor.equal)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Accessor(value.getstate, value.setstate)
    if is_array(value) and value.flags.writeable:  # which a call can read without changing it
        return Accessor(value.copy, functools.partial(np.copyto, value), lambda *_: False)
    if isinstance(value, np.random.RandomState):
        return Accessor(functools.partial(value.get_state, legacy=False), value.set_state)
    if isinstance(value, np.random.Generator):
        value = value.bit_generator
    if isinstance(value, np.random.BitGenerator):
        return Accessor(lambda: value.state, functools.partial(setattr, value, "state"))
    return None


@functools.cache
def global_generators(devices: frozenset[torch.device]) -> list[Accessor]:
    """The default generators of Python, NumPy, the CPU and these devices."""
    python = Accessor(random.getstate, random.setstate, operator.eq)
    numpy = Accessor(_get_numpy_state, _set_numpy_state)
    return [python, numpy, *map(generator_of, devices | {torch.device("cpu")})]


@functools.cache
def generator_of(device: torch.device) -> Accessor:
    """torch's default generator for a device."""
    if device.type in ("cpu", "meta"):
        default = torch.default_generator
        return Accessor(default.get_state, default.set_state, Tensor.equal)
    module = torch.get_device_module(device)
    get = functools.partial(module.get_rng_state, device)
    return Accessor(get, lambda state: module.set_rng_state(state, device), Tensor.equal)


def _get_numpy_state() -> Any:
    """NumPy copies its Mersenne Twister slowly, so the last copy serves until its bits change."""
    generator, bits = np.random.get_bit_generator(), None  # type: ignore[attr-defined]
    if type(generator) is np.random.MT19937:
        bits = ctypes.string_at(generator.ctypes.state_address, _MERSENNE_BYTES)
    if (state := _LAST_NUMPY_STATE.get(bits)) is None:
        _LAST_NUMPY_STATE.clear()
        state = np.random.get_state(legacy=False)
        # Normal numbers come in pairs, and drawing the spare one changes no bits.
        if bits is not None and not state["has_gauss"]:
            _LAST_NUMPY_STATE[bits] = state
    return state


def _set_numpy_state(state: Any) -> None:
    _LAST_NUMPY_STATE.clear()
    np.random.set_state(state)


class Autocast:
    """Autocast and the default device and dtype at one moment, which backward runs without."""

    def __init__(self, devices: frozenset[torch.device]) -> None:
        self._settings = {kind: _autocast_settings(kind) for kind in _autocast_types(devices)}
        # The default device is a function mode, and asking for it is slow.
        has_mode = torch.overrides.has_torch_function((None,))
        self._default_device = torch.get_default_device() if has_mode else None
        self._default_dtype = torch.get_default_dtype()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call ``function`` with those settings."""
        changed = [kind for kind, was in self._settings.items() if was != _autocast_settings(kind)]
        dtype = torch.get_default_dtype()
        if not (changed or self._default_device or dtype != self._default_dtype):
            return function(*args)
        with ExitStack() as stack:
            if dtype != self._default_dtype:
                stack.callback(torch.set_default_dtype, dtype)
                torch.set_default_dtype(self._default_dtype)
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
