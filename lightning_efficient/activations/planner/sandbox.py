"""Running a step that leaves no mark on the model, the batch, the random state or other ranks."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient._compat import torch_ops, torch_wrappers
from lightning_efficient._compat.fsdp import is_dtensor
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.rewind import Snapshot, run_to_the_end
from lightning_efficient._shared.sharding import named_parameters
from lightning_efficient._shared.tensors import is_plain
from lightning_efficient._shared.trees import leaves
from lightning_efficient.activations.iterators import withheld
from lightning_efficient.activations.planner.guard import Guard
from lightning_efficient.activations.planner.observer import Observer
from lightning_efficient.activations.planner.rehearsed_shards import RehearsedShards


def probe_step(
    model: nn.Module,
    step: Callable[..., Any],
    mode: Observer,
    batch: Sequence[Any] = (),
    others: Sequence[Any] = (),
) -> None:
    """Compute ``step(*batch)`` and its gradients inside ``mode``, as if it had never happened.

    The step returns its loss, or a mapping with it, which lives through the backward pass as it
    does in Lightning. ``others`` are further objects that the step may change.
    """
    trainable = [each for each in named_parameters(model).values() if each.requires_grad]
    shards = RehearsedShards(mode, guard := Guard())
    with (
        torch.enable_grad(),
        shards.standing_in(),
        Snapshot([model, *others], batch, replace=withheld).rewound() as own_batch,
        _weights_restored(model),
        _alone(model),
        # Compiled code hides its tensors, and would be compiled again for each trial.
        torch.compiler.set_stance("force_eager"),
        guard.undoing_writes(),
        mode,
    ):
        with _watching_gradients(mode, trainable):
            output = step(*own_batch)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not (isinstance(loss, Tensor) and loss.requires_grad and trainable):
            return
        for leaf in leaves(output):
            if isinstance(leaf, Tensor) and leaf is not loss:
                mode.note_output(leaf)
        mode.start_backward()
        if any(map(is_dtensor, trainable)):
            shards.backward(loss)
            return
        with ExitStack() as hooks:
            for parameter in trainable:
                drop = functools.partial(_drop_gradient, mode, parameter)
                hooks.enter_context(parameter.register_hook(drop))
            # Unlike `backward`, this neither touches `.grad` nor wakes DDP's reducer.
            torch.autograd.grad(loss, trainable, allow_unused=True)


@contextmanager
def _watching_gradients(mode: Observer, parameters: Sequence[Tensor]) -> Iterator[None]:
    attribute: Any = inspect.getattr_static(nn.Parameter, "grad")

    def read(parameter: Tensor) -> Any:
        mode.note_gradient_read()
        return attribute.__get__(parameter)

    patches = Patches()
    for kind in {nn.Parameter, *map(type, filter(is_dtensor, parameters))}:
        patches.replace(kind, "grad", property(read, attribute.__set__, attribute.__delete__))
    try:
        yield
    finally:
        patches.restore()


def _drop_gradient(mode: Observer, parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
    """Free each at once, or a rehearsal would hold a second set beside those in ``.grad``."""
    if gradient is None:
        return None
    mode.note_gradient(parameter, gradient)
    with torch_ops.without_dispatch_modes():
        return gradient.new_zeros(()).expand_as(gradient) if is_plain(gradient) else gradient


@contextmanager
def _weights_restored(model: nn.Module) -> Iterator[None]:
    """Undo assignments to ``.data`` and ``.grad``, which no operator shows."""
    before = [(parameter, parameter.data, parameter.grad) for parameter in model.parameters()]

    def restore() -> None:
        torch.clear_autocast_cache()
        for parameter, data, gradient in before:
            if is_plain(data) and not parameter.is_set_to(data):
                parameter.data = data
            if parameter.grad is not gradient:
                parameter.grad = gradient

    torch.clear_autocast_cache()
    try:
        yield
    finally:
        run_to_the_end(restore)


@contextmanager
def _alone(model: nn.Module) -> Iterator[None]:
    """Keep DDP, Fabric and Lightning's loggers from noticing the step."""
    patches = Patches()
    try:
        # On the class, because the step may call a wrapper that it alone knows.
        patches.replace(DistributedDataParallel, "forward", _forward_without_reducer)
        for wrappers in torch_wrappers.fabric_wrappers():
            patches.replace(wrappers, torch_wrappers.IN_FABRIC_BACKWARD, True)
        for module in filter(torch_wrappers.is_lightning_module, model.modules()):
            patches.replace(module, "log", lambda *args, **kwargs: None)
        yield
    finally:
        patches.restore()


def _forward_without_reducer(ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    if ddp.device_ids and (args or kwargs):
        (args,), (kwargs,) = ddp.to_kwargs(args, kwargs, ddp.device_ids[0])
    return ddp.module(*args, **kwargs)
