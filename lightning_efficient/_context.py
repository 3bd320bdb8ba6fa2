"""What the pieces that train one model share, and how they find it behind the model's wrappers."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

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

    The group is that of the wrapper through which a piece was given the model. All else is shared
    by the contexts of one module.

    Attributes:
        overflow_sources: The parameters that went non-finite in the latest backward pass, if a
            communication hook has since spread that to the others.
        dropped_batch: A forward pass since the last step had no backward pass, often because its
            loss was not finite. No gradient then shows what it did to the buffers.
    """

    __slots__ = ("__dict__", "_model")  # keeps the model out of the shared attributes

    overflow_sources: Sequence[str] = ()
    dropped_batch: bool = False
    _group_without_ddp: dist.ProcessGroup | None = None
    _scaler: weakref.ref[Scaler] | None = None

    def __init__(self, model: nn.Module, shared: dict[str, Any]) -> None:
        self._model, self.__dict__ = model, shared

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The ranks that average their gradients, or None on a single device."""
        ddp = unwrap(self._model).ddp
        return self._group_without_ddp if ddp is None else ddp.process_group

    @group.setter
    def group(self, group: dist.ProcessGroup | None) -> None:
        """Name the ranks where no DDP wrapper shows them, as under a custom strategy."""
        self._group_without_ddp = group

    @property
    def world_size(self) -> int:
        """The number of ranks in the group."""
        return 1 if (group := self.group) is None else group.size()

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
_SHARED: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()


def context_of(model: nn.Module) -> StepContext:
    """The context of ``model``, which may be inside any of its wrappers."""
    return StepContext(model, _SHARED.setdefault(unwrap(model).module, {}))
