"""Recording what a forward pass reads, so that it can run again as if for the first time."""

import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_efficient import _private
from lightning_efficient.activations.structures import (
    ATOMS,
    PLAIN_COLLECTIONS,
    PLAIN_DICTS,
    is_record,
)

_SMALL_NUMEL = 16_384


def is_small(tensor: Tensor) -> bool:
    """Whether a copy is cheaper than finding out if one is needed, which waits for the device."""
    return tensor.numel() <= _SMALL_NUMEL


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is a view of one storage, as sparse and wrapped tensors are not."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta)
    )


class HeldTensor:
    """A tensor's value at one moment. With ``copied``, it survives changes to the original."""

    # Without a `__dict__`, this is a leaf to `map_leaves`.
    __slots__ = ("copied", "description", "requires_grad", "value", "version")

    def __init__(self, tensor: Tensor, description: str, *, copied: bool) -> None:
        self.description = description
        self.requires_grad = tensor.requires_grad
        self.copied = copied
        # Detached, because a graph that held on to itself could never be freed.
        self.value = tensor.detach().clone() if copied else tensor.detach()
        self.version = _private.version(self.value)

    def share(self, tensor: Tensor) -> None:
        """Refer to ``tensor``, which has the same value, in place of a copy."""
        self.value, self.version, self.copied = tensor.detach(), _private.version(tensor), False

    def restore(self) -> Tensor:
        if _private.version(self.value) != self.version:
            raise RuntimeError(
                f"{self.description} was changed in place after the forward pass read it, so "
                "the block cannot be recomputed. Make that change out of place (`x = x + y` for "
                "`x += y`, `use_cache=False` for a static cache), or leave the block out of "
                "`modules`."
            )
        tensor = self.value.detach().requires_grad_(self.requires_grad)
        return tensor.clone() if self.copied else tensor


class Snapshot:
    """The buffers, attributes and random generators of some modules at one moment.

    ``copy_large=False`` is for callers who guard large tensors against changes in another way.
    """

    def __init__(self, modules: Iterable[nn.Module], *, copy_large: bool = True) -> None:
        self.listed: list[Tensor] = []
        """Tensors in sequences, whose values are not recorded: a metric may pile up thousands."""
        self._copy_large = copy_large
        self._held: dict[int, HeldTensor] = {}
        self._places: list[tuple[dict[Any, Any], Any, HeldTensor]] = []
        self._large: list[tuple[HeldTensor, Tensor]] = []
        self._contents: dict[int, tuple[Any, Any]] = {}
        self._parameters: list[tuple[Tensor, bool]] = []
        self._generators: list[tuple[Callable[[], Any], Callable[[Any], Any], Any]] = []
        self._record_generator(random.getstate, random.setstate)
        if numpy_random := sys.modules.get("numpy.random"):
            self._record_generator(numpy_random.get_state, numpy_random.set_state)
        for module in modules:
            self._record_module(module)

    @property
    def tensors(self) -> list[HeldTensor]:
        return list(self._held.values())

    @property
    def parameters(self) -> list[Tensor]:
        """The parameters that the snapshot refers to without keeping their values."""
        return [parameter for parameter, _ in self._parameters]

    def drop_unchanged(self) -> None:
        """Forget unused generators, and the copies of large tensors that have proved constant."""
        self._generators = [
            (get_state, set_state, state)
            for get_state, set_state, state in self._generators
            if not _is_same_state(get_state(), state)
        ]
        # Compared by value, because writes through `.data` leave no other trace.
        for held, original in self._large:
            if torch.equal(held.value, original):
                held.share(original)
        self._large.clear()

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Go back to the recorded moment, and afterwards discard whatever happened there."""
        contents = [(container, container.copy()) for container, _ in self._contents.values()]
        flags = [(parameter, parameter.requires_grad) for parameter, _ in self._parameters]
        generators = [(set_state, get_state()) for get_state, set_state, _ in self._generators]
        stand_ins = {held: held.restore() for held in self.tensors}
        try:
            for container, recorded in self._contents.values():
                _refill(container, recorded)
            for table, key, held in self._places:
                table[key] = stand_ins[held]
            _set_flags(self._parameters)
            for _, set_state, state in self._generators:
                set_state(state)
            yield
        finally:
            for container, present in contents:
                _refill(container, present)
            _set_flags(flags)
            for set_state, state in generators:
                set_state(state)

    def _record_module(self, module: nn.Module) -> None:
        owner = type(module).__name__
        self._record_dict(vars(module), owner, skip=_private.MODULE_BOOKKEEPING)
        table = _private.own_parameters(module)
        self._contents[id(table)] = table, table.copy()
        for name, parameter in table.items():
            if parameter is None:
                continue
            if _is_state_in_disguise(name, parameter):
                self._hold(table, name, owner)
            else:
                self._parameters.append((parameter, parameter.requires_grad))

    def _record_dict(
        self, table: dict[Any, Any], owner: str, skip: frozenset[str] = frozenset()
    ) -> None:
        if id(table) in self._contents:
            return
        self._contents[id(table)] = table, table.copy()
        for key, value in table.items():
            if key in skip or type(value) in ATOMS:
                continue
            if not isinstance(value, Tensor):
                self._record(value, owner)
            elif not (isinstance(value, nn.Parameter) and value.requires_grad):
                self._hold(table, key, owner)

    def _record(self, value: Any, owner: str) -> None:
        if type(value) in ATOMS or id(value) in self._contents:
            return
        if type(value) in PLAIN_DICTS:
            self._record_dict(value, owner)
        elif type(value) in PLAIN_COLLECTIONS or type(value) is tuple:
            if type(value) is not tuple:
                self._contents[id(value)] = value, value.copy()
            for item in value:
                self._record(item, owner)
        elif isinstance(value, Tensor):
            self.listed.append(value)
        elif isinstance(value, torch.Generator):
            self._record_generator(value.get_state, value.set_state)
        elif isinstance(value, random.Random):
            self._record_generator(value.getstate, value.setstate)
        elif is_record(value):
            self._record_dict(vars(value), owner)

    def _record_generator(
        self, get_state: Callable[[], Any], set_state: Callable[[Any], Any]
    ) -> None:
        self._generators.append((get_state, set_state, get_state()))

    def _hold(self, table: dict[Any, Any], key: Any, owner: str) -> None:
        tensor = table[key]
        if id(tensor) not in self._held:
            large = not is_small(tensor)
            copied = is_plain(tensor) and not tensor.requires_grad
            copied = copied and (self._copy_large or not large)
            held = self._held[id(tensor)] = HeldTensor(tensor, f"`{owner}.{key}`", copied=copied)
            if copied and large:
                self._large.append((held, tensor))
        self._places.append((table, key, self._held[id(tensor)]))
        self._contents[id(table)][1][key] = None  # the original might hold a graph


def _is_state_in_disguise(name: str, parameter: Tensor) -> bool:
    """Hand-written spectral norms and running means keep their vectors as frozen parameters."""
    frozen_vector = not parameter.requires_grad and parameter.ndim <= 1
    return frozen_vector and name != "weight" and "bias" not in name


def _is_same_state(first: Any, second: Any) -> bool:
    """NumPy's state is a tuple with an array in it, which `==` cannot compare."""
    if isinstance(first, Tensor):
        return first.equal(second)
    return pickle.dumps(first) == pickle.dumps(second)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict | set):
        container.update(contents)
    else:
        container.extend(contents)


def _set_flags(flags: list[tuple[Tensor, bool]]) -> None:
    for parameter, requires_grad in flags:
        if parameter.requires_grad != requires_grad:
            parameter.requires_grad_(requires_grad)
