"""Undoing what a failed attempt at a batch did to the model, the batch and the random state."""

from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from lightning_efficient._compat import torch_ops
from lightning_efficient._shared.generators import (
    Accessor,
    accessor_of,
    global_generators,
    is_array,
)
from lightning_efficient._shared.trees import (
    ATOMS,
    Contents,
    contents_of,
    is_shared_by_threads,
    set_contents,
)

# Up to this many elements, a copy is cheaper than finding out whether one is needed.
_SMALL = 2**14
# A model's attributes beyond these sizes are data sets and logs. Copies would dwarf the step.
_LONGEST_LIST, _LARGEST_TRIAL_BYTES = 256, 2**26


class Rollback:
    """Call ``record`` before a batch, ``restore`` after each failure, and ``release`` at the end.

    Memory is short, so after the first batch a large tensor is copied only if one in its place has
    been seen to change. Trainable weights are taken to stay as they are.
    """

    def __init__(self) -> None:
        self._written: set[Any] = set()
        self._is_first = True
        self._forget()

    def record(self, module: nn.Module, batch: Any) -> None:
        """Note the present state."""
        self._forget()
        seen: set[int] = set()
        self._walk(batch, "batch", seen, is_batch=True)
        self._walk(module, "module", seen, is_batch=False)
        self._accessors += global_generators(frozenset(self._devices))
        self._states: list[Any] = [accessor.get() for accessor in self._accessors]

    @torch.no_grad()
    def restore(self) -> bool:
        """Go back to the recorded state, or return False if part of it is lost."""
        if self._has_lazy_tensors or any(
            copy is None and torch_ops.version(tensor) != version
            for _, tensor, version, copy in self._tensors
        ):
            return False
        for structure, contents in self._structures:
            now = contents_of(structure) or {}
            if now.keys() != contents.keys() or not all(map(is_, now.values(), contents.values())):
                set_contents(structure, contents)
        for table in self._empty:
            table.clear()
        for log, length in self._long_lists:
            del log[length:]
        for _, tensor, _, copy in self._tensors:
            if copy is not None and _differs(tensor, copy):
                if tensor.shape != copy.shape:  # as when an observer of quantization first runs
                    tensor.resize_(copy.shape)
                tensor.data.copy_(copy)
        for accessor, state in zip(self._accessors, self._states, strict=True):
            accessor.set(state)
        return True

    def release(self) -> None:
        """Learn which tensors the step changes, and free the copies."""
        for place, tensor, version, copy in self._tensors:
            # A write through `.data` shows only in the values.
            is_on_trial = self._is_first and copy is not None
            if torch_ops.version(tensor) != version or (is_on_trial and _differs(tensor, copy)):
                self._written.add(place)
        self._is_first = False
        self._forget()

    def _forget(self) -> None:
        self._structures: list[tuple[Any, Contents]] = []
        self._empty: list[dict[Any, Any]] = []
        self._long_lists: list[tuple[list[Any], int]] = []
        self._tensors: list[tuple[Any, Tensor, int, Any]] = []  # place, itself, version, copy
        self._accessors: list[Accessor] = []
        self._states = []
        self._devices: set[torch.device] = set()
        self._has_lazy_tensors = False

    def _walk(self, value: Any, place: Any, seen: set[int], *, is_batch: bool) -> None:
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, Tensor):
            self._hold(value, place)
        elif isinstance(value, list) and len(value) > _LONGEST_LIST and not is_batch:
            self._long_lists.append((value, len(value)))
        elif (contents := contents_of(value)) is None:
            is_large = is_array(value) and value.nbytes > _LARGEST_TRIAL_BYTES
            if (is_batch or not is_large) and (accessor := accessor_of(value)):
                self._accessors.append(accessor)
        elif not is_shared_by_threads(contents):
            self._structures.append((value, contents))
            for key, part in contents.items():
                if isinstance(part, dict) and not part:  # most of a module's are tables of hooks
                    self._empty.append(part)
                elif type(part) not in ATOMS:
                    self._walk(part, (place, key), seen, is_batch=is_batch)

    def _hold(self, tensor: Tensor, place: Any) -> None:
        self._devices.add(tensor.device)
        if nn.parameter.is_lazy(tensor):
            self._has_lazy_tensors = True
            return
        is_weight, copy = isinstance(tensor, nn.Parameter), None
        if (is_weight and tensor.requires_grad) or tensor.is_inference():
            return
        if type(tensor) in (Tensor, nn.Parameter) and _has_values(tensor):
            is_small = tensor.numel() <= _SMALL
            if place in self._written or (is_small and not is_weight):
                copy = tensor.detach().clone()
            elif self._is_first and (is_small or not is_weight):
                fits = tensor.nbytes <= _LARGEST_TRIAL_BYTES
                copy = tensor.detach().to("cpu", copy=True) if fits else None
        self._tensors.append((place, tensor, torch_ops.version(tensor), copy))


def _has_values(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)


def _differs(tensor: Tensor, copy: Tensor) -> bool:
    now = tensor.detach().to(copy.device)
    return now.shape != copy.shape or not bool(((now == copy) | (now.isnan() & copy.isnan())).all())
