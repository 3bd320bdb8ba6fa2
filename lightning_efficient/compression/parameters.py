"""A model's parameters: which DDP may reduce, their values, and hooks on their gradients."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from lightning_efficient._compat.fsdp import is_dtensor, local
from lightning_efficient._shared.sharding import named_parameters

_Parameter = TypeVar("_Parameter", bound=Tensor)


def as_real(tensor: Tensor) -> Tensor:
    """Complex numbers are compressed as pairs of reals."""
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def parameters_by_name(module: nn.Module) -> dict[str, Tensor]:
    """torch.compile adds a level to the names, and a checkpoint must not depend on it."""
    return {name.replace("_orig_mod.", ""): p for name, p in named_parameters(module).items()}


def reducible(
    parameters: Mapping[str, _Parameter], ddp: DistributedDataParallel | None
) -> dict[str, _Parameter]:
    """Leave out what DDP ignores, such as a rank's own experts: it may differ between ranks."""
    floats = {name: p for name, p in parameters.items() if as_real(p).is_floating_point()}
    if ddp is None:
        return floats
    reduced = {
        id(parameter)
        for path, module in ddp.module.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if f"{path}.{name}" not in ddp.parameters_to_ignore
    }
    return {name: parameter for name, parameter in floats.items() if id(parameter) in reduced}


def note_use(parameters: Mapping[str, Tensor], used: dict[str, Tensor]) -> list[RemovableHandle]:
    """Enter each parameter in ``used`` when it gets a gradient."""
    # A C callable, so that a model of many small tensors runs no Python for each.
    return [
        parameter.register_post_accumulate_grad_hook(partial(used.__setitem__, name))
        for name, parameter in hookable(parameters)
    ]


def hookable(parameters: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Each while it takes hooks. DDP goes on reducing one that is frozen after DDP was built."""
    for name, parameter in parameters.items():
        if not parameter.is_inference():
            was_trained = parameter.requires_grad
            yield name, parameter.requires_grad_()
            parameter.requires_grad_(was_trained)


def own_values(parameter: Tensor) -> Tensor:
    """A real view of the parameter, or of this rank's shard of it."""
    return as_real(local(parameter))


@contextmanager
def holding(parameters: Iterable[Tensor], values: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Have parameters hold other real values for a while. Yields those that they held."""
    with ExitStack() as stack:
        earlier = []
        for parameter, real in zip(parameters, values, strict=True):
            shown = torch.view_as_complex(real) if parameter.is_complex() else real
            earlier.append(_swap(parameter, shown.to(parameter.dtype)))
            stack.callback(_swap, parameter, earlier[-1])
        yield earlier


def _swap(parameter: Tensor, values: Tensor) -> Tensor:
    if not is_dtensor(parameter):
        earlier, parameter.data = parameter.data, values
        return earlier
    shard = local(parameter).data  # FSDP2 gathers from this memory, so it cannot be exchanged
    earlier = shard.clone()
    shard.copy_(values)
    return earlier
