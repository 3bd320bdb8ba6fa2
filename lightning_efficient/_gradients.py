"""The gradients of many parameters, dense and sparse, as plain tensors."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer


def optimized_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradient_values(parameters: Iterable[Tensor]) -> list[Tensor]:
    """A real, dense view of each gradient that exists. Writing to it changes the gradient."""
    values = []
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            gradient = parameter.grad.values()
        if gradient.is_complex():
            gradient = torch.view_as_real(gradient)
        values.append(gradient.detach() if gradient.requires_grad else gradient)
    return values
