"""Moving gradients between scaled and true units, and judging them on the way."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_efficient import _private
from lightning_efficient._gradients import gradient_values, optimized_parameters
from lightning_efficient.precision.accounting import Verdict


class ScaledGradients:
    """Knows the factor that the optimizers' gradients carry, whatever the scale does next."""

    def __init__(self, device: torch.device, watched: bool) -> None:
        """``watched``: the user's code sees the gradients after backward, and may change them."""
        self.watched = watched
        self.scale = 1.0
        self._device = device
        self._found: dict[Optimizer, Tensor] = {}
        self._losses: list[Tensor] = []
        self._losses_judged = False

    def before_backward(self, optimizers: Sequence[Optimizer], scale: float, loss: Tensor) -> None:
        """Bring earlier gradients to the ``scale`` of those about to be added to them."""
        if scale != self.scale:
            for parameters in _once_each(optimizers):
                _private.multiply_all(gradient_values(parameters), scale / self.scale)
        self.scale = scale
        self._found.clear()
        if self._losses_judged:
            self._losses, self._losses_judged = [], False
        self._losses.append(loss)

    def unscale(self, optimizers: Sequence[Optimizer]) -> None:
        """Restore true units, noting on the device which optimizers hold a non-finite value."""
        for optimizer, parameters in zip(optimizers, _once_each(optimizers), strict=True):
            found = self._check(parameters, 1 / self.scale)
            if len(parameters) == len(optimized_parameters(optimizer)):
                self._found[optimizer] = found
        self.scale = 1.0

    def judge(
        self, optimizer: Optimizer, model: nn.Module, mean_over_ranks: Callable[[Tensor], Tensor]
    ) -> Verdict:
        """Decide the step with one collective and one host synchronisation. Unscale first."""
        parameters = optimized_parameters(optimizer)
        has_gradients = any(parameter.grad is not None for parameter in parameters)
        found = self._found.pop(optimizer, None)
        if found is None or not has_gradients:
            found = self._check(parameters, 1.0)
        elif self.watched:  # which may have hidden an overflow, or caused one
            found = torch.maximum(found, self._check(parameters, 1.0))
        losses = torch.stack(self._losses or [found.new_zeros(())]).to(self._device)
        self._losses_judged = True
        figures = torch.stack([found, (~losses.isfinite()).any().float(), losses[-1]])
        overflowed, bad_loss, last_loss = mean_over_ranks(figures).tolist()
        return Verdict(
            has_gradients or overflowed > 0,
            overflowed > 0,
            bad_loss == 0,
            last_loss if self._losses else None,
            _non_finite_names(parameters, model) if overflowed else (),
        )

    def _check(self, parameters: Sequence[Tensor], inverse_scale: float) -> Tensor:
        groups = defaultdict(list)
        for values in gradient_values(parameters):
            groups[values.device, values.dtype].append(values)
        found = torch.zeros((), dtype=torch.float32, device=self._device)
        for (device, _), tensors in groups.items():
            found = found.to(device)
            _private.unscale_and_check(tensors, inverse_scale, found)
        return found.to(self._device)


def _once_each(optimizers: Sequence[Optimizer]) -> list[list[Tensor]]:
    """Each optimizer's parameters, less those that an earlier optimizer has too."""
    groups = [optimized_parameters(optimizer) for optimizer in optimizers]
    seen: set[int] = set()
    for later, earlier in zip(groups[1:], groups, strict=False):
        seen.update(map(id, earlier))
        later[:] = [parameter for parameter in later if id(parameter) not in seen]
    return groups


def _non_finite_names(parameters: Sequence[Tensor], model: nn.Module) -> list[str]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    checked = [parameter for parameter in parameters if parameter.grad is not None]
    flags = [values.isfinite().all() for values in gradient_values(checked)]
    finite = torch.stack([flag.to(flags[0].device) for flag in flags]).tolist() if flags else []
    return [
        names.get(id(parameter), "(outside the module)")
        for parameter, is_finite in zip(checked, finite, strict=True)
        if not is_finite
    ]
