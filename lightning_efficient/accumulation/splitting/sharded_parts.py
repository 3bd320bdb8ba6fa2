"""The parts of a sharded model's batch, each of which is a pass of the window itself."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_efficient._shared.context import StepContext
from lightning_efficient.accumulation.passes import CountedStep, Pass, ShardedPasses
from lightning_efficient.accumulation.splitting.cutting import Part
from lightning_efficient.accumulation.splitting.shares import Shares, Totals
from lightning_efficient.accumulation.stand_ins import with_value
from lightning_efficient.accumulation.weights.scalars import Scalar
from lightning_efficient.accumulation.weights.weigher import Count, Weight


class ShareEstimate:
    """Shares a batch's weight among its parts by their divisors, from the first of those alone.

    That is needed where the weight is not the divisors' sum: for None and for "samples".

    Attributes:
        has_failed: Some part's divisor was not the one foreseen.
    """

    def __init__(self) -> None:
        self._shifts = [False, True]  # the one that last fitted comes first

    def begin(self, parts: Sequence[Part], weight: Weight) -> None:
        """Start a batch, before a step can change it."""
        self._samples = [part.samples for part in parts]
        self.is_needed = weight in (None, "samples")
        self._weight = float(sum(self._samples)) if weight else 1.0
        found = (_labels_in(part.batch) for part in parts if self.is_needed)
        self._labels = [labels.clone() for labels in found if isinstance(labels, Tensor)]
        self._divisors: list[float] = []
        self._seen: dict[int, float] = {}
        self.has_failed = False

    def share_of(self, index: int, count: Count, shares: Shares) -> Count:
        """What a part counts for, if its loss had this divisor."""
        if not self.is_needed or len(self._samples) == 1 or index >= len(self._samples):
            return count
        if shares.are_sums:
            return Count(self._weight)
        self._seen[index] = divisor = float(count.value)
        if divisor and not self._divisors:
            self._divisors = self._foresee(index, divisor, shares)
        if not self._divisors:
            return Count(0.0)
        self.has_failed |= not self._fits(self._divisors)
        return Count(self._weight * divisor / sum(self._divisors))

    def _foresee(self, index: int, divisor: float, shares: Shares) -> list[float]:
        if self._labels and (counting := shares.labels) is not None:
            for shifted in self._shifts:
                total = counting._replace(shifted=shifted).total
                if self._fits(divisors := [float(total(labels)) for labels in self._labels]):
                    self._shifts = [shifted, not shifted]
                    return divisors
        own = self._samples[index]
        return [divisor * samples / own if own else divisor for samples in self._samples]

    def _fits(self, divisors: Sequence[float]) -> bool:
        return all(math.isclose(divisors[at], x, rel_tol=1e-4) for at, x in self._seen.items())


class ShardedParts:
    """FSDP2 may mix the ranks' gradients after any part, so its factor must be final by then."""

    def __init__(
        self,
        context: StepContext,
        passes: ShardedPasses,
        shares: Shares,
        estimate: ShareEstimate,
        between_parts: Callable[[], None],
    ) -> None:
        self._context, self._passes = context, passes
        self._shares, self._estimate, self._between_parts = shares, estimate, between_parts
        self._weights: list[float] = []  # of the parts, in the window's unit

    def run(self, steps: Sequence[CountedStep], length: int) -> None:
        """Run all passes but the last part's backward."""
        for index, step in enumerate(steps):
            self._between_parts()
            shared = partial(self._with_share, step, index)
            self._last = self._passes.forward(shared, length * len(steps))[1]
            self._weights.append(float(self._last.weight))
            if index < len(steps) - 1:
                self._backward(self._last)
                del self._last  # the next forward pass needs the memory
        if self._estimate.is_needed and self._passes.agree_on_number(self._estimate.has_failed):
            raise ValueError(
                "Under FSDP2, `micro_batch_size` must know each part's share of its batch before "
                "the later parts run, but the loss averages a number of items that the batch does "
                "not show. Use `weight='auto'`, which needs no such share."
            )
        self._passes.window.shelter()  # Lightning clears the gradients after the step

    def hand_over(self, value: Tensor | None, totals: Totals, length: int) -> tuple[Pass, Scalar]:
        """The last part's pass, from a loss that shows this value, and the batch's weight."""
        assert self._last.loss is not None
        loss = with_value(self._last.loss, torch.zeros(()) if value is None else value)
        if self._passes.caller is None:  # or else one function runs all the parts' passes
            loss.register_hook(
                partial(_check_factor, self._context, self._passes, self._last.weight)
            )
        weight = totals.weight.value  # a function's, whose parts need not add up to the whole
        if not self._shares.are_given:
            weight = max(self._weights) if self._shares.are_sums else sum(self._weights)
        return self._last._replace(loss=loss, follows_parts=True), weight

    def _with_share(self, step: CountedStep, index: int) -> tuple[Any, Count]:
        output, count = step()
        is_kept = output is not None
        return output, self._estimate.share_of(index, count, self._shares) if is_kept else count

    def _backward(self, coming: Pass) -> None:
        if not coming.has_loss or (loss := coming.loss) is None:
            return
        # A part without weight may be NaN, which the scaler would blame for an overflow.
        loss = loss if coming.weight else with_value(loss, torch.zeros(()))
        scale: Callable[[Tensor], Tensor] = getattr(self._context.scaler, "scale", Tensor.clone)
        torch.clear_autocast_cache()  # autocast is still open, and would keep its cast weights
        self._passes.window.bring_back()
        with (
            self._passes.backward(coming, loss, is_last=False),
            torch.autocast(loss.device.type, enabled=False),
        ):
            if (caller := self._passes.caller) is None:
                scale(loss).backward()
            else:
                caller.backward(loss)


def _check_factor(
    context: StepContext, passes: ShardedPasses, weight: Scalar, gradient: Tensor
) -> None:
    expected = context.loss_scale() * float(passes.window.factor(weight))
    if not math.isclose(float(gradient), expected, rel_tol=1e-3):
        raise RuntimeError(
            "A hook or a plugin multiplies the loss before its backward pass, but under FSDP2 "
            "that reaches only the last part of a split batch. Multiply the loss in "
            "`training_step` instead, or remove `micro_batch_size`."
        )


def _labels_in(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch.get("labels")
    is_pair = isinstance(batch, list | tuple) and len(batch) == 2
    return getattr(batch, "labels", batch[1] if is_pair else None)
