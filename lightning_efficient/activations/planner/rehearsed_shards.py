"""Rehearsing a sharded model on one rank, which runs FSDP2's own code without the other ranks.

Ranks meet new batches, errors and a lack of memory at different times, so a rehearsal that
communicated would have to be agreed on before every batch, and could not be left half way.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_efficient._compat import fsdp_recompute as fsdp
from lightning_efficient._compat import torch_ops
from lightning_efficient._compat.fsdp import all_units, local
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.tensors import is_plain
from lightning_efficient.activations.planner.guard import Guard, fill_by_repeating
from lightning_efficient.activations.planner.observer import Observer


class RehearsedShards:
    """All of the process's sharded modules: a step may also call a model that it alone knows."""

    def __init__(self, mode: Observer, guard: Guard) -> None:
        self._mode, self._guard, self._units = mode, guard, all_units()
        self._groups = fsdp.groups_of(self._units)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Start from a step's beginning, with gathered weights and gradients that are discarded."""
        patches = Patches()
        with fsdp.set_aside(self._units):
            try:
                for group in self._groups:
                    patches.wrap(group, fsdp.START_GATHER, self._observed)
                    patches.wrap(group, fsdp.END_FORWARD, self._observed)
                    patches.wrap(group, fsdp.END_GATHER, functools.partial(self._gathered, group))
                    patches.wrap(group, fsdp.REDUCE, functools.partial(self._reduced, group))
                if self._groups:
                    patches.replace(torch.UntypedStorage, "resize_", self._reporting_resize())
                yield
            finally:
                patches.restore()

    def backward(self, loss: Tensor) -> None:
        """FSDP2 reduces what it finds in the gathered weights' ``.grad``. No other is touched."""
        gathered = (each for group in self._groups for _, each in fsdp.weights_of(group))
        trained = [each for each in gathered if each is not None and each.requires_grad]
        with ExitStack() as hooks:
            for each in trained:
                hooks.enter_context(each.register_hook(self._mode.note_whole_gradient))
            if trained:
                torch.autograd.backward(loss, inputs=trained)

    def _observed(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._guard.without_backups(), self._mode.moving_weights():
            return method(*args, **kwargs)

    def _gathered(self, group: Any, method: Callable[[], None]) -> None:
        """A short shard is padded with zeros, by which a step may well divide."""
        was_gathered = group.is_unsharded
        self._observed(method)
        if was_gathered or not group.is_unsharded:
            return
        with torch_ops.without_dispatch_modes():
            for parameter, whole in fsdp.weights_of(group):
                shard = local(parameter).detach()
                is_short = shard.nbytes < shard.untyped_storage().nbytes() or not shard.numel()
                if is_short and whole is not None and is_plain(whole):
                    fill_by_repeating(whole.data, shard if shard.numel() else shard.new_ones(1))

    def _reduced(self, group: Any, method: Callable[[], None]) -> None:
        """Free each shard of a gradient at once, and leave ``.grad`` and its hooks out of it."""
        parameters = [parameter for parameter, _ in fsdp.weights_of(group)]
        before = [parameter.grad for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.grad = None
            with torch_ops.without_gradient_hooks(parameters):
                self._observed(method)
            for parameter in parameters:
                if parameter.grad is not None:
                    self._mode.note_reduced_gradient(parameter, local(parameter.grad))
        finally:
            for parameter, gradient in zip(parameters, before, strict=True):
                parameter.grad = gradient

    def _reporting_resize(self) -> Callable[..., Any]:
        resize: Any = torch.UntypedStorage.resize_

        def resize_and_report(storage: torch.UntypedStorage, size: int) -> Any:
            result = resize(storage, size)
            self._mode.note_resize(storage)
            return result

        return resize_and_report
