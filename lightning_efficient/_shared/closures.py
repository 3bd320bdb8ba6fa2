"""Refusing an optimizer that uses its closure for more than the gradient at the current weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_efficient._compat import torch_ops
from lightning_efficient._shared.gradients import gradient_values, optimized_parameters
from lightning_efficient._shared.optimizers import may_misuse_closure

_LARGEST_COPY = 2**28  # bytes of weights


def single_use(
    optimizer: Optimizer,
    closure: Callable[[], Any],
    consequence: str,
    *,
    first_step: bool,
    only_counts: bool = False,
    refuse: Callable[[ValueError], None] | None = None,
) -> Callable[[], Any]:
    """The closure, made to raise on a second call, or once the weights or gradients have gone.

    SAM and LBFGS use a closure so, but so may any optimizer, and only its behaviour tells.

    Args:
        consequence: The end of the error's message: what goes wrong, and the fix.
        first_step: Also compare values, which shows writes through ``.data`` and zeroing in place.
            The copy that this takes lets a refusal leave the weights as they were.
        only_counts: Allow the one call at any weights, and with any gradients.
        refuse: Is given the error in place of a ``raise``. The call then goes ahead.
    """
    if not may_misuse_closure(optimizer):
        return closure
    return _SingleUse(optimizer, closure, consequence, first_step, only_counts, refuse)


class _SingleUse:
    def __init__(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any],
        consequence: str,
        first_step: bool,
        only_counts: bool,
        refuse: Callable[[ValueError], None] | None,
    ) -> None:
        self._name = type(optimizer).__name__
        self._closure, self._consequence, self._refuse = closure, consequence, refuse
        self._was_called, self._only_counts = False, only_counts
        self._weights = optimized_parameters(optimizer)
        self._versions = list(map(torch_ops.version, self._weights))
        self._with_gradients = [weight for weight in self._weights if weight.grad is not None]
        self._held_values = first_step and _any_value(self._with_gradients)
        self._copies = []
        if first_step and sum(weight.nbytes for weight in self._weights) <= _LARGEST_COPY:
            self._copies = [(each, each.detach().to("cpu", copy=True)) for each in self._weights]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if misuse := self._misuse():
            error = ValueError(f"{self._name}.step() {misuse}, {self._consequence}")
            if self._refuse is None:
                with torch.no_grad():
                    for weight, copy in self._copies:
                        weight.copy_(copy)
                raise error
            self._refuse(error)
        self._was_called = True
        return self._closure(*args, **kwargs)

    def _misuse(self) -> str | None:
        if self._was_called:
            return "calls its closure more than once"
        if self._only_counts:
            return None
        if self._versions != list(map(torch_ops.version, self._weights)) or not all(
            weight.cpu().allclose(copy, 0, 0, equal_nan=True) for weight, copy in self._copies
        ):
            return "changes the weights before it calls its closure"
        if any(weight.grad is None for weight in self._with_gradients) or (
            self._held_values and not _any_value(self._with_gradients)
        ):
            return "clears the gradients before it calls its closure"
        return None


def _any_value(weights: list[Tensor]) -> bool:
    return any(map(torch.any, gradient_values(weights)))
