"""An unfinished window, in a form that any number of ranks can continue."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_efficient import _private
from lightning_efficient._gradients import gradient_values
from lightning_efficient.accumulation.window import Window


@torch.no_grad()
def adopt_mean_window(window: Window, model: nn.Module, device: torch.device) -> None:
    """Give every rank the ranks' mean, which leaves the window's result as it was.

    One rank's share then stands for all, and a resumed run matches this one exactly.
    """
    parameters = dict(model.named_parameters())
    layouts = {name: p.grad.is_sparse for name, p in parameters.items() if p.grad is not None}
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (window.weight, window.divisor, window.loss_sum(), layouts))
    weights, divisors, loss_sums, all_layouts = zip(*everyone, strict=True)

    factor = window.set_divisor(max(divisors)) / len(everyone)
    _private.multiply_all(gradient_values(parameters.values()), factor)
    window.set_totals(sum(weights) / len(everyone), sum(loss_sums) / len(everyone))
    window.is_shared = True
    for name, sparse in sorted({item for each in all_layouts for item in each.items()}):
        parameter = parameters[name]
        if parameter.grad is None:
            zeros = torch.zeros_like(parameter)
            parameter.grad = zeros.to_sparse(1) if sparse else zeros
        total = parameter.grad.to(device)  # after `fit`, Lightning has moved the model to the CPU
        dist.all_reduce(total)
        parameter.grad.copy_(total)


def take_gradients(model: nn.Module, scale: float) -> dict[str, Tensor]:
    """Copies of the gradients, in true units."""
    return {
        name: parameter.grad.detach() / scale
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }


@torch.no_grad()
def put_gradients(model: nn.Module, gradients: dict[str, Tensor], scale: float) -> None:
    """Replace all gradients with those that ``take_gradients`` returned."""
    for name, parameter in model.named_parameters():
        if name not in gradients:
            parameter.grad = None
        elif gradients[name].is_sparse:
            parameter.grad = gradients[name].to(parameter) * scale
        else:  # in the parameter's memory order, as DDP and fused optimizers expect
            parameter.grad = torch.empty_like(parameter).copy_(gradients[name]).mul_(scale)
