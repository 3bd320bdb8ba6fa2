"""Adding up the gradients of a batch's parts where nothing else sees them, not even DDP."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from lightning_efficient._compat import torch_ops
from lightning_efficient._shared.context import context_of
from lightning_efficient._shared.gradients import accelerator_of, gradient_values
from lightning_efficient._shared.graph import leaves_of
from lightning_efficient._shared.isolation import hidden_from_wrappers
from lightning_efficient.accumulation.long_sums import LongSums
from lightning_efficient.accumulation.losses import loss_in
from lightning_efficient.accumulation.passes import CountedStep, Pass, Passes
from lightning_efficient.accumulation.splitting.shares import Totals
from lightning_efficient.accumulation.stand_ins import (
    loss_with_gradients,
    sparse_parameters,
    zero_gradient,
)
from lightning_efficient.accumulation.weights.scalars import Scalar


class SummedParts:
    """The sum of divisor x gradient over a batch's parts, times the loss scale, over a guess.

    The guess keeps each backward pass at the size of the window's true mean, which fp16 needs.

    Args:
        abandoned: After an error, this gains the parameters that had got a gradient.
        has_communicated: Whether the step has, on a batch that it saw whole.
    """

    def __init__(
        self,
        module: nn.Module,
        parameters: Sequence[Tensor],
        passes: Passes,
        abandoned: set[Tensor],
        has_communicated: Callable[[], bool],
    ) -> None:
        self._has_communicated = has_communicated
        self._module, self._parameters = module, list(parameters)
        self._earlier: dict[Tensor, Tensor | None] = {}  # what was in `.grad`
        self._passes, self._abandoned = passes, abandoned
        self._scale: Scalar = context_of(module).loss_scale()
        self._sums, self._has_graph = LongSums(self._parameters.copy), False
        self._guess = self._joint_divisor = 0.0
        self._gradients: dict[Tensor, Tensor] = {}
        self._zeros: set[Tensor] = set()  # these get a gradient, if only one of zero

    @property
    def reached(self) -> Collection[Tensor]:
        """The parameters that have a gradient, after ``run``."""
        return self._gradients.keys()

    def run(self, steps: Sequence[CountedStep], length: int) -> None:
        """Lend ``.grad`` to the parts, and run both passes of each."""
        self._borrow(self._parameters)
        try:
            for step in steps:
                self._add(step, len(steps) * length)
            self._sums.bring_back()
            self._gradients = {x: x.grad for x in self._parameters if x.grad is not None}
        except BaseException:
            self._abandoned.update(each for each in self._parameters if each.grad is not None)
            raise
        finally:
            for parameter, gradient in self._earlier.items():
                parameter.grad = gradient

    def hand_over(self, value: Tensor | None, totals: Totals, length: int) -> tuple[Pass, Scalar]:
        """A pass from a loss of this value, which moves the sum to ``.grad``, and its weight."""
        divisor = self._joint_divisor or totals.divisor
        loss = None if value is None else self._as_loss(value, divisor)
        _, coming = self._passes.forward(lambda: (loss, totals.weight), length)
        return coming, coming.weight

    def _borrow(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters:
            self._earlier[parameter], parameter.grad = parameter.grad, None

    def _add(self, step: CountedStep, expected_parts: int) -> None:
        output, count = step()
        divisor = 1.0 if isinstance(count.value, Tensor) else count.value  # of a lone part
        guess, is_joint = divisor * expected_parts, self._has_communicated()
        if is_joint:  # gradients may cross between ranks, and must then have one scale
            divisor = self._joint_divisor = float(count.value)
            peers = context_of(self._module).peers(self._passes.device)
            guess = max(peers.gather([divisor])[0]) * expected_parts or 1.0
        if (loss := loss_in(output)) is None:
            return
        self._has_graph |= loss.requires_grad
        if (caller := self._passes.caller) is not None:
            self._borrow(new := caller.include(loss))
            self._parameters += new
        if not ((divisor or is_joint) and loss.requires_grad):  # the loss may then be NaN
            self._zeros.update(leaves_of(loss))
            return
        if guess > 2 * self._guess:
            torch_ops.multiply_all(gradient_values(self._parameters), self._guess / guess)
            self._sums.multiply(self._guess / guess)
            self._guess = guess
        self._sums.before_pass()
        torch.clear_autocast_cache()  # autocast is still open, and would keep its cast weights
        with (
            torch_ops.without_gradient_hooks(self._parameters),  # they will see the whole
            torch.autocast(accelerator_of(self._parameters).type, enabled=False),
        ):
            self._backward(loss, divisor / self._guess)

    def _backward(self, loss: Tensor, factor: float) -> None:
        caller, scaler = self._passes.caller, context_of(self._module).scaler
        # Only the caller's own pass shows a GradScaler's scale. A LossScaler tells its scale, and
        # would take the borrowed gradients for the window's.
        if caller is not None and not hasattr(scaler, "gradient_scale"):
            self._scale = caller.backward(loss * factor)
            return
        with nullcontext() if caller is None else hidden_from_wrappers(self._module):
            torch.autograd.backward(loss * (self._scale * factor))

    def _as_loss(self, value: Tensor, divisor: float) -> Tensor:
        if zeros := self._zeros.intersection(self._parameters).difference(self._gradients):
            sparse = sparse_parameters(self._module)
            self._gradients |= {each: zero_gradient(each, sparse=each in sparse) for each in zeros}
        value = value.detach().requires_grad_(self._has_graph)
        factor = self._guess / (self._scale * divisor) if divisor else 0.0
        return loss_with_gradients(value, self._gradients, factor)
