"""Adding up the gradients of a batch's parts, where nothing else sees them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lightning_efficient._compat import torch_ops
from lightning_efficient._shared.context import context_of
from lightning_efficient._shared.gradients import accelerator_of, gradient_values
from lightning_efficient.accumulation.graph import leaves_of
from lightning_efficient.accumulation.handover import (
    loss_with_gradients,
    sparse_parameters,
    zero_gradient,
)


class GradientSum:
    """The sum of divisor x gradient over a batch's parts, times the loss scale, over a guess.

    The guess keeps each backward pass at the size of the window's true mean, which fp16 needs.
    """

    def __init__(
        self, module: nn.Module, parameters: Sequence[Tensor], expected_parts: int
    ) -> None:
        self._module, self._parameters, self._expected_parts = module, parameters, expected_parts
        self._scale, self._has_graph = context_of(module).loss_scale(), False
        self._guess = 0.0
        self._gradients: dict[Tensor, Tensor] = {}
        self._zeros: set[Tensor] = set()  # these get a gradient, if only one of zero

    @contextmanager
    def apart(self, abandoned: set[Tensor]) -> Iterator[None]:
        """Lend ``.grad`` to the parts. After an error, list those that had got a gradient."""
        earlier = [parameter.grad for parameter in self._parameters]
        for parameter in self._parameters:
            parameter.grad = None
        try:
            yield
            self._gradients = {
                each: each.grad for each in self._parameters if each.grad is not None
            }
        except BaseException:
            abandoned.update(each for each in self._parameters if each.grad is not None)
            raise
        finally:
            for parameter, gradient in zip(self._parameters, earlier, strict=True):
                parameter.grad = gradient

    def add(self, loss: Tensor, divisor: float) -> None:
        """Run a part's backward pass."""
        self._has_graph |= loss.requires_grad
        if not (divisor and loss.requires_grad):  # with a divisor of 0, the loss may be NaN
            self._zeros.update(leaves_of(loss))
            return
        if (guess := divisor * self._expected_parts) > 2 * self._guess:
            torch_ops.multiply_all(gradient_values(self._parameters), self._guess / guess)
            self._guess = guess
        torch.clear_autocast_cache()  # autocast is still open, and would keep its cast weights
        with (
            torch_ops.without_gradient_hooks(self._parameters),  # they will see the whole
            torch.autocast(accelerator_of(self._parameters).type, enabled=False),
        ):
            torch.autograd.backward(loss * (self._scale * divisor / self._guess))

    def as_loss(self, value: Tensor, divisor: float) -> Tensor:
        """A loss of this value, whose gradient is the sum over ``divisor``."""
        if zeros := self._zeros.intersection(self._parameters).difference(self._gradients):
            sparse = sparse_parameters(self._module)
            self._gradients |= {each: zero_gradient(each, sparse=each in sparse) for each in zeros}
        value = value.detach().requires_grad_(self._has_graph)
        factor = self._guess / (self._scale * divisor) if divisor else 0.0
        return loss_with_gradients(value, self._gradients, factor)
