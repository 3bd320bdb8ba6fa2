"""One window's gradients, whose divisor is known only at its end."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_efficient import _private
from lightning_efficient._context import StepContext
from lightning_efficient._format import Each, Expected, SomeOf
from lightning_efficient._gradients import gradient_values


class Window:
    """Keeps one invariant: ``.grad`` is the sum of weight x gradient, over the divisor.

    The divisor is a guess at the total weight until ``close`` makes it exact. A good guess keeps
    every backward pass at the size of a true mean, which fp16 needs.

    Args:
        parameters: Lists those that receive the gradients.
        normalize: False leaves the sum undivided.
    """

    def __init__(self, parameters: Callable[[], Iterable[Tensor]], normalize: bool) -> None:
        self._parameters, self._normalize = parameters, normalize
        self._micro_batches = 0
        self._weight = self._divisor = 0.0
        self._total_weight: float | None = None
        self._losses: list[tuple[Tensor, float]] = []  # each with its weight
        self._is_shared = False
        self._set_aside: dict[str, Tensor] | None = None

    @property
    def micro_batches(self) -> int:
        """How many this rank has added."""
        return self._micro_batches

    @property
    def total_weight(self) -> float | None:
        """The weight over all ranks, or None until ``close``."""
        return self._total_weight

    @property
    def is_shared(self) -> bool:
        """Whether every rank holds the ranks' mean."""
        return self._is_shared

    def add(self, loss: Tensor, weight: float, length: int | None) -> None:
        """Count a micro-batch, before its backward pass.

        ``length`` is how many are expected in all, or None for the last, which ``close`` follows.
        """
        self._micro_batches += 1
        self._weight += weight
        self._is_shared = False
        loss = loss.detach().reshape(())
        self._losses.append((loss if weight else torch.zeros_like(loss), weight))  # 0 x NaN is NaN
        # A new guess costs a pass over the gradients, so make one only if the old is far too low.
        if length and weight * length > 2 * self._divisor:
            self._set_divisor(weight * length)

    def close(self, context: StepContext, device: torch.device | None) -> None:
        """Make the divisor exact, before the last backward pass, which DDP then reduces.

        Ranks sum their weights on ``device``. None says that they all weigh the same.
        """
        self._total_weight = self._weight * context.world_size
        if device is not None and context.world_size > 1:
            own = torch.full((), self._weight, dtype=torch.float64, device=device)
            self._total_weight = float(context.sum_over_ranks(own))
        self._set_divisor(self._total_weight / context.world_size)  # DDP divides by the ranks

    @contextmanager
    def weighing(self, loss: Tensor, weight: float, divided_by: int = 1) -> Iterator[None]:
        """Weigh the backward pass inside. Hooks do it, and so others see the loss as it was."""
        with ExitStack() as hooks:
            if weight == 0 or (weight != 1 and not self._normalize):
                # Applied to fp32 gradients: the loss may be NaN, or the weight beyond fp16's range.
                # Backward still runs, because DDP waits for it.
                for parameter in self._parameters():
                    if parameter.requires_grad:
                        hooks.enter_context(parameter.register_hook(partial(_times, weight)))
            factor = divided_by * (weight / self._divisor if weight and self._normalize else 1)
            if factor != 1:
                hooks.enter_context(loss.register_hook(partial(_times, factor)))
            yield

    def mean_loss(self, context: StepContext, device: torch.device) -> Tensor:
        """The closed window's loss over all ranks, which must all ask. Zero if it has no weight."""
        shares = [loss * (weight / (self._total_weight or 1)) for loss, weight in self._losses]
        total = sum((share.to(device) for share in shares), torch.zeros((), device=device))
        if context.world_size == 1:
            return total
        return context.sum_over_ranks(total.double()).to(total.dtype)  # one dtype on all ranks

    def set_aside(self, model: nn.Module, context: StepContext) -> None:
        """Keep an open window's gradients, in true units, safe from ``zero_grad``."""
        if self._micro_batches and self._set_aside is None:
            self._set_aside = _copy_gradients(model, context.gradient_scale())

    @torch.no_grad()
    def bring_back(self, model: nn.Module, context: StepContext) -> None:
        """Replace all gradients with those that were set aside or loaded, if there are any."""
        if self._set_aside is None:
            return
        scale = context.gradient_scale()
        for name, parameter in model.named_parameters():
            if (gradient := self._set_aside.get(name)) is None:
                parameter.grad = None
            elif gradient.is_sparse:
                parameter.grad = gradient.to(parameter) * scale
            else:  # in the parameter's memory order, as DDP and fused optimizers expect
                parameter.grad = torch.empty_like(parameter).copy_(gradient).mul_(scale)
        self._set_aside = None

    def share(self, model: nn.Module, context: StepContext, device: torch.device) -> None:
        """Give every rank the ranks' mean, which leaves the window's result as it was.

        One rank's share then stands for all, and a resumed run matches this one exactly.
        """
        if self._is_shared or not self._micro_batches or context.group is None:
            return  # averaging a second time would round
        was_aside, ranks = self._set_aside is not None, context.world_size
        self.bring_back(model, context)
        table = torch.zeros(ranks, 3, dtype=torch.float64, device=device)
        table[context.group.rank()] = table.new_tensor([self._weight, self._divisor, self._sum()])
        weights, divisors, loss_sums = context.sum_over_ranks(table).T.tolist()
        self._set_divisor(max(divisors))
        self._set_totals(sum(weights) / ranks, sum(loss_sums) / ranks)
        _average_gradients(list(model.parameters()), context, device)
        if was_aside:
            self.set_aside(model, context)

    def state_dict(self, model: nn.Module, context: StepContext) -> dict[str, Any]:
        """The open window: this rank's part of it or, after ``share``, the whole."""
        gradients = self._set_aside
        if gradients is None:
            gradients = _copy_gradients(model, context.gradient_scale())
        return {
            "world_size": context.world_size if self._is_shared else 1,
            "micro_batches": self._micro_batches,
            "weight": float(self._weight),
            "divisor": float(self._divisor),
            "loss_sum": self._sum(),
            "gradients": {name: gradient.cpu() for name, gradient in gradients.items()},
        }

    @staticmethod
    def entries(model: nn.Module | None) -> dict[str, Expected]:
        """What a saved window must hold, for this model or for any."""
        shapes: dict[str, Expected] = {
            name: Tensor if nn.parameter.is_lazy(parameter) else parameter.shape
            for name, parameter in (() if model is None else model.named_parameters())
        }
        counts = dict.fromkeys(["world_size", "micro_batches"], int)
        sums = dict.fromkeys(["weight", "divisor", "loss_sum"], float)
        return {**counts, **sums, "gradients": Each(Tensor) if model is None else SomeOf(shapes)}

    def load_state_dict(self, state: Mapping[str, Any], world_size: int) -> None:
        """Continue a saved window, whose ranks' share is spread over however many there are now."""
        share = state["world_size"] / world_size
        self._micro_batches, self._divisor = state["micro_batches"], state["divisor"] * share
        self._set_totals(state["weight"] * share, state["loss_sum"] * share)
        self._set_aside = dict(state["gradients"])

    def _set_divisor(self, divisor: float) -> None:
        """Zero, for no weight yet, changes nothing."""
        previous, self._divisor = self._divisor, divisor or self._divisor
        if self._normalize and previous not in (0, self._divisor):
            _private.multiply_all(gradient_values(self._parameters()), previous / self._divisor)

    def _sum(self) -> float:
        return float(sum(float(loss) * weight for loss, weight in self._losses))

    def _set_totals(self, weight: float, loss_sum: float) -> None:
        mean = torch.tensor(loss_sum / (weight or 1), dtype=torch.float64, device="cpu")
        self._weight, self._is_shared = weight, True
        self._losses = [(mean, weight)] if weight else []


def _times(factor: float, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    return gradient * factor if factor else torch.zeros_like(gradient)


def _copy_gradients(model: nn.Module, scale: float) -> dict[str, Tensor]:
    return {
        name: parameter.grad.detach() / scale
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }


@torch.no_grad()
def _average_gradients(
    parameters: list[nn.Parameter], context: StepContext, device: torch.device
) -> None:
    """With dense collectives alone, because NCCL has no others."""
    own = [[p.grad is not None, p.grad is not None and p.grad.is_sparse] for p in parameters]
    layouts = context.sum_over_ranks(torch.tensor(own, dtype=torch.int32, device=device)).tolist()
    for parameter, (holders, sparse_holders) in zip(parameters, layouts, strict=True):
        if not holders:
            continue
        gradient = parameter.grad
        dense = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
        mean = context.sum_over_ranks((dense / context.world_size).to(device).contiguous())
        dense.copy_(mean)
        if sparse_holders == holders:
            # The rows that any rank holds, since a sparse optimizer also steps a row of zeros.
            used = torch.zeros(len(parameter), dtype=torch.int32, device=device)
            if gradient is not None:
                used[gradient.coalesce().indices()[0].to(device)] = 1
            rows = context.sum_over_ranks(used).nonzero().T.to(dense.device)
            dense = torch.sparse_coo_tensor(
                rows, dense[rows[0]], dense.shape, check_invariants=True
            )
        parameter.grad = dense
