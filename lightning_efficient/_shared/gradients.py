"""The gradients of many parameters, dense and sparse, as plain tensors."""

from collections.abc import Iterable
from itertools import filterfalse
from operator import attrgetter

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_efficient._compat.fsdp import local


def optimized_parameters(optimizer: Optimizer) -> list[Tensor]:
    """The parameters of all the optimizer's groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_torchs_own(optimizer: Optimizer) -> bool:
    """Whether ``step`` is that of one of torch's optimizers, with nothing added by a subclass."""
    return type(optimizer).step.__module__.startswith("torch.optim.")


def gradient_values(parameters: Iterable[Tensor]) -> list[Tensor]:
    """A real, dense view of each gradient that exists, or of this rank's shard of it."""
    values = []
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if type(gradient) is not Tensor:
            gradient = local(gradient)
        if gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            gradient = parameter.grad.values()
        if gradient.is_complex():
            gradient = torch.view_as_real(gradient)
        values.append(gradient.detach() if gradient.requires_grad else gradient)
    return values


def accelerator_of(parameters: Iterable[Tensor]) -> torch.device:
    """The first device among the parameters' that is not the CPU, or else the CPU."""
    first = next(filterfalse(attrgetter("is_cpu"), parameters), None)  # no Python for each
    return torch.device("cpu") if first is None else first.device
