"""Rehearsing a sharded model on one rank, with copies of its own shards for the others'."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from lightning_efficient._compat import fsdp_recompute as fsdp
from lightning_efficient._compat import torch_ops
from lightning_efficient._compat.fsdp import all_units, local
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.isolation import IsolationMode, fill_by_repeating
from lightning_efficient._shared.tensors import is_plain


class TracksShards(Protocol):
    """Whatever counts the memory of a rehearsal."""

    def moving_weights(self) -> AbstractContextManager[None]:
        """A context in which FSDP2 gathers weights or reduces their gradients."""

    def note_resize(self, storage: UntypedStorage) -> None:
        """FSDP2 has freed a gathered weight, or made room for it again."""

    def note_reduced_gradient(self, parameter: Tensor, shard: Tensor) -> None:
        """A sharded parameter's gradient is complete."""


class LocalFSDP:
    """Runs FSDP2's own code without the other ranks.

    It covers all of the process's sharded modules: a step may call a model that it alone knows.
    """

    def __init__(self, isolation: IsolationMode, tracker: TracksShards | None = None) -> None:
        self._tracker, self._isolation, self._units = tracker, isolation, all_units()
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
                if self._groups and self._tracker is not None:
                    patches.replace(UntypedStorage, "resize_", _reporting_resize(self._tracker))
                yield
            finally:
                patches.restore()

    def backward(self, loss: Tensor, note: Callable[[Tensor, Tensor | None], None]) -> None:
        """Show ``note`` each sharded parameter, and the gradient of its gathered weight.

        FSDP2 reduces what it finds in the gathered weights' ``.grad``. No other is touched.
        """
        pairs = (pair for group in self._groups for pair in fsdp.weights_of(group))
        trained = {whole: own for own, whole in pairs if whole is not None and whole.requires_grad}
        with ExitStack() as hooks:
            for whole, parameter in trained.items():
                hooks.enter_context(whole.register_hook(functools.partial(note, parameter)))
            if trained:
                torch.autograd.backward(loss, inputs=list(trained))

    def _observed(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        moving = nullcontext() if self._tracker is None else self._tracker.moving_weights()
        with self._isolation.without_backups(), moving:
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
                if parameter.grad is not None and self._tracker is not None:
                    self._tracker.note_reduced_gradient(parameter, local(parameter.grad))
        finally:
            for parameter, gradient in zip(parameters, before, strict=True):
                parameter.grad = gradient


def _reporting_resize(tracker: TracksShards) -> Callable[..., Any]:
    resize: Any = UntypedStorage.resize_

    def resize_and_report(storage: UntypedStorage, size: int) -> Any:
        result = resize(storage, size)
        tracker.note_resize(storage)
        return result

    return resize_and_report
