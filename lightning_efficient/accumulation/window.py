"""One window's gradients, whose divisor is known only at its end."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_efficient._compat import fsdp, torch_ops
from lightning_efficient._shared.context import context_of, unwrap
from lightning_efficient._shared.gradients import average_over_ranks, gradient_values
from lightning_efficient._shared.saved_state import Each, Expected, SomeOf
from lightning_efficient._shared.sharding import named_parameters
from lightning_efficient.accumulation.long_sums import LongSums
from lightning_efficient.accumulation.settings import Settings
from lightning_efficient.accumulation.sharded_reduction import ShardedReduction
from lightning_efficient.accumulation.weights.scalars import Scalar, is_zero, nonzero_or, where
from lightning_efficient.accumulation.weights.weigher import GIVEN, CommonUnit

_NO_UNIT = -1  # of a rank that has no weight yet


class Window:
    """Keeps one invariant: ``.grad`` is the sum of weight x gradient, over the divisor.

    The divisor is a guess at the total weight until ``close`` makes it exact. A good guess keeps
    every backward pass at the size of a true mean, which fp16 needs. Under FSDP2, the sum includes
    what that holds back, and all ranks of the group have the same divisor.

    Args:
        parameters: Lists those that receive the gradients.
        may_be_scaled: Whether a scaler that the model's context does not know may scale the loss.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Callable[[], Iterable[Tensor]],
        settings: Settings,
        *,
        may_be_scaled: bool = False,
    ) -> None:
        self._module, self._context = unwrap(model).module, context_of(model)
        self._parameters, self._normalize = parameters, settings.normalize
        self._may_be_scaled = may_be_scaled
        self.reduction = ShardedReduction(self._module, settings.reduce_scatter)
        self.clear()

    def clear(self) -> None:
        """Start a new window. The gradients are the caller's to free."""
        self._micro_batches, self._is_open = 0, False
        self.unit = CommonUnit()
        self._weight: Scalar = 0.0
        self._divisor: Scalar = 0.0
        self._total_weight: Scalar = 0.0
        self._ranks, self.highest_flag = 1, 0  # as `count_ranks` found them
        self._is_closed = self._is_guess_fixed = False
        self._losses: list[tuple[Scalar, Scalar]] = []  # each with its weight
        self._shared_by = 0  # this many ranks hold their mean, until the next micro-batch
        self._set_aside: dict[str, Tensor] | None = None
        self._sheltered: dict[Tensor, Tensor] | None = None
        self._sums = LongSums(self._unscaled_parameters)

    @property
    def micro_batches(self) -> int:
        """How many this rank has added."""
        return self._micro_batches

    @property
    def is_open(self) -> bool:
        """Whether a batch has come, if only to be left out. That is the same on all ranks."""
        return self._is_open

    @property
    def is_closed(self) -> bool:
        """Whether the divisor is exact."""
        return self._is_closed

    @property
    def total_weight(self) -> float:
        """The weight over all ranks, after ``count_ranks``."""
        return float(self._total_weight)

    @property
    def is_shared(self) -> bool:
        """Whether every rank holds the ranks' mean."""
        return self._shared_by > 0

    def add(self, loss: Tensor, weight: Scalar) -> None:
        """Count a micro-batch, before its backward pass."""
        self._micro_batches += 1
        self._weight = self._weight + weight
        self._is_open, self._shared_by = True, 0
        loss = loss.detach().reshape(()) if loss.ndim or loss.requires_grad else loss
        self._losses.append((loss, weight))

    def expect(self, total: Scalar) -> None:
        """Take a guess at the window's weight."""
        if self._is_guess_fixed:
            return
        # A new guess costs a pass over the gradients, so make one only if the old is far too low.
        # When only the device knows that, the pass always runs, which only fp16 is worth.
        is_scaled = self._may_be_scaled or self._context.scaler is not None
        is_too_low = total > 2 * self._divisor
        if is_scaled or is_zero(self._divisor) or not isinstance(is_too_low, Tensor):
            self._set_divisor(where(is_too_low, total, self._divisor))

    def fix_guess(self, total: float) -> None:
        """Take this guess, and no other."""
        self._is_guess_fixed = True
        self._set_divisor(total)

    def leave_out(self) -> None:
        """Note a micro-batch without a loss. The other ranks may have added theirs."""
        self._is_open, self._shared_by = True, 0

    def count_ranks(
        self, device: torch.device, coming: Scalar | None = None, flag: int = 0
    ) -> bool:
        """Sum the ranks' weights, and return whether any rank has a micro-batch.

        ``coming`` is the weight of a last one that has yet to be added. ``flag`` travels along,
        to spare its owner a collective, and ``highest_flag`` is then that of any rank.
        """
        weight = self._weight if coming is None else self._weight + coming
        number = self._micro_batches + (coming is not None)
        self._ranks, self._total_weight = self._context.world_size, weight
        self.highest_flag = flag
        if self._ranks == 1:
            return number > 0
        own = [weight := float(weight), number, self._unit_code(), flag]
        weights, numbers, units, flags = self._context.peers(device).gather(own)
        self._total_weight, self.highest_flag = sum(weights), int(max(flags))
        if weight and len(set(units) - {_NO_UNIT}) > 1:  # then ranks count by their micro-batches
            weighted = (each for each, its in zip(numbers, weights, strict=True) if its)
            self._total_weight = sum(weighted) * weight / number
        return sum(numbers) > 0

    def close(self) -> None:
        """Make the divisor exact: after ``count_ranks``, and before the pass that DDP reduces."""
        self._is_closed = True
        self._sums.bring_back()
        self._set_divisor(self._total_weight / self._ranks)  # as DDP divides

    def factor(self, weight: Scalar) -> Scalar:
        """What ``weighing`` multiplies a loss by."""
        return weight / self._divisor if self._normalize and not is_zero(weight) else 1

    def weighing(
        self, loss: Tensor, weight: Scalar, divided_by: int = 1
    ) -> AbstractContextManager[object]:
        """Weigh the backward pass inside. Hooks do it, and so others see the loss as it was."""
        factor = divided_by * self.factor(weight)
        if not self._is_closed:
            self._sums.before_pass(self._micro_batches)
        with ExitStack() as hooks:
            if is_zero(weight) or not (self._normalize or weight == 1):
                # Applied to fp32 gradients: the loss may be NaN, or the weight beyond fp16's range.
                # Backward still runs, because DDP waits for it.
                for parameter in self._leaves():
                    if parameter.requires_grad:
                        hooks.enter_context(parameter.register_hook(partial(_times, weight)))
            if isinstance(factor, Tensor) or factor != 1:
                hooks.enter_context(loss.register_hook(partial(_times, factor)))
            return hooks.pop_all()

    def mean_loss(self, device: torch.device) -> Tensor:
        """The closed window's loss over all ranks, which must all ask. Zero if it has no weight."""
        share = self._loss_sum() / nonzero_or(self._total_weight, 1)
        total = torch.as_tensor(share, device=device)
        if self._context.world_size == 1:
            return total
        # In float64, because a rank without a loss cannot know the others' dtype.
        return self._context.peers(device).sum(total.double()).to(total.dtype)

    def set_aside(self) -> None:
        """Keep an open window's gradients, in true units, safe from ``zero_grad``."""
        if self._set_aside is not None:
            return
        if self._context.sharding is None:
            self._set_aside = self._copy_gradients() if self._micro_batches else None
        elif self._is_open:  # on all ranks alike, since they must join their shards
            self.bring_back()
            self._sums.bring_back()
            self.reduction.complete()
            self._set_aside = self._copy_gradients()

    def shelter(self) -> None:
        """As ``set_aside``, but by moving them, for as long as the loss scale stays the same."""
        self.bring_back()
        every = [*self._parameters(), *self._leaves()]
        self._sheltered = {each: each.grad for each in every if each.grad is not None}
        for parameter in self._sheltered:
            parameter.grad = None

    def move_to_host(self) -> None:
        """Free the device of what was set aside, which a later save may still want."""
        if self._set_aside is not None:
            self._set_aside = {name: each.cpu() for name, each in self._set_aside.items()}

    def bring_back(self) -> None:
        """Replace all gradients with those that were set aside or loaded, if there are any."""
        if self._set_aside is not None:
            self._write_gradients(self._set_aside)
            self._set_aside = None
            if self._context.sharding is not None:  # shards alone cannot stand for all ranks
                self._shared_by = 0
        elif self._sheltered is not None:
            for parameter, gradient in self._sheltered.items():
                parameter.grad = gradient
            self._sheltered = None

    def share(self, device: torch.device) -> None:
        """Give every rank the ranks' mean, which leaves the window's result as it was.

        One rank's share then stands for all, and a resumed run matches this one exactly.
        """
        if self.is_shared or not self._is_open or self._context.group is None:
            return  # averaging a second time would round
        was_aside, ranks = self._set_aside is not None, self._context.world_size
        is_sharded = self._context.sharding is not None
        self.bring_back()
        self._sums.bring_back()
        weight, loss_sum = float(self._weight), float(self._loss_sum())
        units = set(self._context.peers(device).gather([self._unit_code()])[0]) - {_NO_UNIT}
        if len(units) > 1:  # as in `count_ranks`, each micro-batch then counts as 1
            units, mean = {GIVEN}, weight / self._micro_batches if weight else 1
            weight, loss_sum, self._divisor = weight / mean, loss_sum / mean, self._divisor / mean
        own = [weight, float(self._divisor), loss_sum, self._micro_batches]
        weights, divisors, loss_sums, counts = self._context.peers(device).gather(own)
        self._micro_batches = int(max(counts))
        self._set_divisor(max(divisors))
        self._set_totals(sum(weights) / ranks, sum(loss_sums) / ranks, ranks)
        unit = int(units.pop()) if units else None
        self.unit = CommonUnit(unit, self._weight, self._micro_batches)
        if not is_sharded:
            average_over_ranks(list(self._module.parameters()), self._context, device)
        if was_aside or is_sharded:
            self.set_aside()

    def state_dict(self) -> dict[str, Any]:
        """The open window: this rank's part of it or, after ``share``, the whole."""
        gradients = self._copy_gradients() if self._set_aside is None else self._set_aside
        return {
            "world_size": self._shared_by or 1,
            "micro_batches": self._micro_batches,
            "weight": float(self._weight),
            "divisor": float(self._divisor),
            "loss_sum": float(self._loss_sum()),
            "unit": self.unit.unit,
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
        gradients = Each(Tensor) if model is None else SomeOf(shapes)
        return {**counts, **sums, "unit": int | None, "gradients": gradients}

    def load_state_dict(self, state: Mapping[str, Any], world_size: int) -> None:
        """Continue a saved window, whose ranks' share is spread over however many there are now."""
        share = state["world_size"] / world_size
        self._micro_batches, self._divisor = state["micro_batches"], state["divisor"] * share
        self._set_totals(state["weight"] * share, state["loss_sum"] * share, world_size)
        self._set_aside, self._is_open = dict(state["gradients"]), True
        self.unit = CommonUnit(state["unit"], state["weight"], self._micro_batches)

    def _set_divisor(self, divisor: Scalar) -> None:
        """Rescale the gradients so far. Zero, for no weight yet, changes nothing."""
        previous = self._divisor
        is_first_on_device = isinstance(divisor, Tensor) and is_zero(previous)
        self._divisor = nonzero_or(divisor, 1.0 if is_first_on_device else previous)
        if self._normalize and not is_zero(previous) and not is_zero(previous - self._divisor):
            gradients = gradient_values(self._parameters())
            if self._context.sharding is not None:
                gradients += fsdp.held_gradients(self._module)
            torch_ops.multiply_all(gradients, factor := previous / self._divisor)
            self._sums.multiply(factor)

    def _unscaled_parameters(self) -> Iterable[Tensor]:
        """None under a loss scale, which may leave ``.grad`` between two passes."""
        return self._parameters() if self._context.loss_scale() == 1 else ()

    def _leaves(self) -> Iterable[Tensor]:
        """The tensors to which autograd gives the gradients."""
        is_sharded = self._context.sharding is not None
        return fsdp.sharded_by_gathered(self._module) if is_sharded else self._parameters()

    def _copy_gradients(self) -> dict[str, Tensor]:
        """Those of a sharded model come whole, on the host."""
        self._sums.bring_back()
        scale, sharding = self._context.gradient_scale(), self._context.sharding
        copies = {}
        for name, parameter in named_parameters(self._module).items():
            if parameter.grad is not None:
                copy = fsdp.local(parameter.grad).detach() / scale
                copies[name] = copy if sharding is None else sharding.whole(copy, parameter)
        return copies

    @torch.no_grad()
    def _write_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        scale, sharding = self._context.gradient_scale(), self._context.sharding
        for name, parameter in named_parameters(self._module).items():
            if (gradient := gradients.get(name)) is None:
                parameter.grad = None
            elif sharding is not None:
                parameter.grad = torch.empty_like(parameter)
                shard = sharding.shard_of(gradient.to_dense(), parameter)
                fsdp.local(parameter.grad).copy_(shard).mul_(scale)
            elif gradient.is_sparse:
                parameter.grad = gradient.to(parameter) * scale
            else:  # in the parameter's memory order, as DDP and fused optimizers expect
                parameter.grad = torch.empty_like(parameter).copy_(gradient).mul_(scale)

    def _loss_sum(self) -> Scalar:
        """A loss without weight may be NaN."""
        return sum((where(x != 0, loss, _zero_like(loss)) * x for loss, x in self._losses), 0.0)

    def _unit_code(self) -> int:
        return _NO_UNIT if self.unit.unit is None else self.unit.unit

    def _set_totals(self, weight: float, loss_sum: float, ranks: int) -> None:
        self._weight, self._shared_by = weight, ranks
        self._losses = [(loss_sum / weight, weight)] if weight else []


def _zero_like(value: Scalar) -> Scalar:
    return torch.zeros_like(value) if isinstance(value, Tensor) else 0.0


def _times(factor: Scalar, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    if isinstance(factor, Tensor):
        return gradient * factor.to(gradient)
    return gradient * factor if factor else torch.zeros_like(gradient)
