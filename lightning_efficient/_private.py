"""Every private name of torch or Lightning that the package uses, each with its reason.

``tests/test_private.py`` fails when one of them moves.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import nn
from torch._ops import OpOverload
from torch.utils import _python_dispatch

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

DispatchMode: TypeAlias = _python_dispatch.TorchDispatchMode
"""The documented way to see every operator, backward's included, has no public import path."""

Operator: TypeAlias = OpOverload
"""What a dispatch mode receives; the class has no public name."""


def logger_step(trainer: "Trainer") -> int:
    """The x-axis of ``self.log``. ``global_step`` leaves it when there are several optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def ends_window(trainer: "Trainer") -> bool:
    """Whether Lightning steps the optimizer on this batch; a copy of its rule could drift."""
    return not trainer.fit_loop._should_accumulate()


def ends_epoch(trainer: "Trainer") -> bool:
    """``trainer.is_last_batch`` alone misses an epoch that ``limit_train_batches`` cuts short."""
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def step_arguments(trainer: "Trainer", batch: Any, batch_idx: int) -> list[Any]:
    """What ``training_step`` receives: whether it gets ``batch_idx`` depends on its signature."""
    return list(trainer.fit_loop.epoch_loop._build_kwargs(OrderedDict(), batch, batch_idx).values())


def version(tensor: torch.Tensor) -> int:
    """Counts in-place changes. Autograd skips this check for tensors that it does not hold."""
    return 0 if tensor.is_inference() else tensor._version


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The table itself: ``setattr`` refuses to put a plain tensor in a parameter's place."""
    return module._parameters


MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {
    "training",
    "_buffers",
    "_forward_hooks",
    "_forward_pre_hooks",
}
"""The attributes of every module that hold nothing that a forward pass needs rewound."""


def written_arguments(
    operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """The arguments that an operator changes in place, which only its schema tells."""
    schema = getattr(operator, "_schema", None)  # higher-order operators have none
    if schema is None or not schema.is_mutable:
        return []
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def run_cpu_kernel(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Skip the dispatch modes for this operator, so that they see the ones that it calls."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return operator.redispatch(keys, *args, **kwargs)


def saved_tensor_hooks() -> tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]:
    """The innermost pack and unpack hooks. Hooks do not chain, so an observer must call them."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(False)
    pack, unpack = hooks
    return pack, unpack


def in_function_transform() -> bool:
    """Whether ``torch.func`` is at work: it refuses the hooks that recomputation rests on."""
    return torch._C._are_functorch_transforms_active()


def finished_work() -> object:
    """What a collective operator returns once it is done, to stand in for one that never ran."""
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result([])
    c10d: Any = torch._C._distributed_c10d
    return c10d._create_work_from_future(future).boxed()
