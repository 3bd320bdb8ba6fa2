"""Stand-in losses, whose backward pass hands over gradients that are already known.

DDP, a scaler and every hook treat such a loss like any other, and so need to know of no parts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient._compat import torch_wrappers
from lightning_efficient.accumulation.weights.scalars import Scalar


def loss_with_gradients(value: Tensor, gradients: dict[Tensor, Tensor], factor: Scalar) -> Tensor:
    """A loss whose gradients are these times ``factor``. They move to ``.grad``, uncopied."""
    is_spent = False

    def hand_over(incoming: Tensor) -> list[Tensor | None]:
        nonlocal is_spent
        if is_spent or torch.is_grad_enabled():
            raise RuntimeError(
                "The loss of a split batch has no graph left, so it allows one plain backward "
                "pass, without `create_graph`. Remove `micro_batch_size`, or move that term into "
                "the loss that the step returns."
            )
        scale, handed = incoming.reshape(()) * factor, list(gradients.values())
        gradients.clear()  # autograd copies a gradient that anything else still holds
        is_spent = True
        return [gradient.mul_(scale.to(gradient.device)) for gradient in handed]

    return _apply(value, hand_over, list(gradients))


def loss_without_gradients(ddp: DistributedDataParallel, device: torch.device) -> Tensor:
    """A loss of zero, whose backward pass adds nothing but takes this rank through a reduction."""
    sparse = sparse_parameters(ddp)
    reduced = [each for each in torch_wrappers.reduced_parameters(ddp) if each.requires_grad]
    may_skip = ddp.find_unused_parameters
    if may_skip:  # one starts the reduction, and what no rank has used keeps its gradient of None
        reduced = [each for each in reduced if each is reduced[0] or each in sparse]

    def zero(parameter: Tensor) -> Tensor:
        if parameter in sparse:
            return zero_gradient(parameter, sparse=True)
        return parameter.new_zeros(()).expand_as(parameter)  # which takes no memory

    def hand_over(_: Tensor) -> list[Tensor | None]:
        return [
            zero(each) if each.grad is not None or each in sparse or not may_skip else None
            for each in reduced
        ]

    return _apply(_zero(device), hand_over, reduced)


def loss_through(outputs: Sequence[Tensor], device: torch.device) -> Tensor:
    """A loss of zero, whose backward pass goes through all that computed these."""
    zeros: list[Tensor | None] = [each.new_zeros(()).expand_as(each) for each in outputs]
    return _apply(_zero(device), lambda _: zeros, outputs)


def with_value(loss: Tensor, value: Tensor) -> Tensor:
    """A loss with the gradient of the one and the value of the other."""
    return _apply(value.to(loss).reshape(loss.shape), lambda incoming: [incoming], [loss])


def sparse_parameters(module: nn.Module) -> set[Tensor]:
    """Those whose gradients are sparse, by DDP's own rule."""
    tables = (each for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    return {each.weight for each in tables if each.sparse}


def zero_gradient(parameter: Tensor, *, sparse: bool) -> Tensor:
    """Zeros in the layout of a parameter's gradient."""
    if not sparse:
        return torch.zeros_like(parameter)
    rows = parameter.new_zeros((1, 0), dtype=torch.int64)
    values = parameter.new_zeros((0, *parameter.shape[1:]))
    return torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=True)


def _zero(device: torch.device) -> Tensor:
    """Inside a step, the default dtype may be bfloat16, in which a loss's factor would round."""
    return torch.zeros((), dtype=torch.float32, device=device)


_HandOver = Callable[[Tensor], list[Tensor | None]]


def _apply(value: Tensor, hand_over: _HandOver, parameters: Sequence[Tensor]) -> Tensor:
    loss: Tensor = _Known.apply(value, hand_over, *parameters)  # type: ignore[no-untyped-call]
    return loss


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, hand_over: _HandOver, *parameters: Tensor) -> Tensor:
        ctx.hand_over = hand_over
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.hand_over(*incoming)
