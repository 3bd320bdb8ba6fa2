"""What the pieces that train one model share, and how they find it behind the model's wrappers."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient import _private


class Scaler(Protocol):
    """A ``LossScaler`` or a ``GradScaler``."""

    def get_scale(self) -> float:
        """The factor on the loss in the next backward pass."""


class StepContext:
    """The data-parallel group, the loss scale in force, and where an overflow began.

    Attributes:
        group: The ranks that average their gradients, or None on a single device.
        overflow_sources: The parameters that went non-finite in the latest backward pass, if a
            communication hook has since spread that to the others.
        dropped_batch: A forward pass since the last step had no backward pass, often because its
            loss was not finite. No gradient then shows what it did to the buffers.
    """

    def __init__(self) -> None:
        self.group: dist.ProcessGroup | None = None
        self.overflow_sources: Sequence[str] = ()
        self.dropped_batch = False
        self._scaler: weakref.ref[Scaler] | None = None

    @property
    def world_size(self) -> int:
        """The number of ranks in the group."""
        return 1 if self.group is None else self.group.size()

    @property
    def scaler(self) -> Scaler | None:
        """Whatever scales the loss. Held weakly, because it may refer to the model."""
        return None if self._scaler is None else self._scaler()

    @scaler.setter
    def scaler(self, scaler: Scaler | None) -> None:
        self._scaler = None if scaler is None else weakref.ref(scaler)

    def loss_scale(self) -> float:
        """The factor by which a backward pass multiplies gradients now."""
        return 1.0 if (scaler := self.scaler) is None else float(scaler.get_scale())

    def gradient_scale(self) -> float:
        """The factor on ``.grad`` inside a window. A ``GradScaler`` never unscales there."""
        scale = getattr(self.scaler, "gradient_scale", None)
        return self.loss_scale() if scale is None else float(scale)

    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
        """Sum in place over the group."""
        if self.world_size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor


class Unwrapped(NamedTuple):
    """The user's own module, and the DDP wrapper that reduces its gradients, if there is one."""

    module: nn.Module
    ddp: DistributedDataParallel | None


def unwrap(model: nn.Module) -> Unwrapped:
    """Look inside Fabric's, DDP's and the compiler's wrappers, and around a LightningModule."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, got {model!r}.")
    ddp = None
    model = _private.model_of_trainer(model)
    while True:
        if isinstance(model, DistributedDataParallel):
            ddp, model = model, model.module
        elif (inner := _private.wrapped_module(model)) is not None:
            model = inner
        else:
            return Unwrapped(model, ddp)


# Beside the models rather than in them, so that copying or pickling a model is unaffected.
_CONTEXTS: weakref.WeakKeyDictionary[nn.Module, StepContext] = weakref.WeakKeyDictionary()


def context_of(model: nn.Module) -> StepContext:
    """The context of ``model``, which is the same through any of its wrappers."""
    module, ddp = unwrap(model)
    context = _CONTEXTS.setdefault(module, StepContext())
    context.group = None if ddp is None else ddp.process_group
    return context
