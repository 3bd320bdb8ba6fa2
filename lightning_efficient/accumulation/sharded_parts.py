"""Running one batch of a sharded model in parts."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_efficient._shared.context import context_of
from lightning_efficient._shared.memory import is_out_of_memory
from lightning_efficient.accumulation.forecast import Forecast
from lightning_efficient.accumulation.graph import loss_in
from lightning_efficient.accumulation.handover import with_value
from lightning_efficient.accumulation.interactions import Interactions
from lightning_efficient.accumulation.lockstep import Lockstep, Pass
from lightning_efficient.accumulation.parts import (
    PartStep,
    Ran,
    Splitter,
    Whole,
    detached,
    joined,
    with_loss,
)
from lightning_efficient.accumulation.shares import Shares
from lightning_efficient.accumulation.splitting import Part, Split, copied, split_batch
from lightning_efficient.accumulation.weights import Count, Weight
from lightning_efficient.accumulation.window import Window

_NO_RETRY = (
    "Under FSDP2, `micro_batch_size='auto'` cannot start a batch over when it runs out of memory, "
    "because the other ranks wait for this one. Give a number, or add "
    "`ActivationCheckpointing(memory_budget=...)`, which chooses the size beforehand."
)


class ShardedSplitter(Splitter):
    """Each part is a backward pass of the window itself, and all ranks run the same number.

    FSDP2 may mix the ranks' gradients after any part, so its factor must be final by then.
    """

    def __init__(
        self,
        module: nn.Module,
        window: Window,
        lockstep: Lockstep,
        earlier: Splitter,
        weight: Weight,
    ) -> None:
        super().__init__(earlier.size, earlier.split)
        self.is_automatic = earlier.is_automatic
        self._context, self._window, self._lockstep = context_of(module), window, lockstep
        self._weight, self._shares = weight, Shares(weight)
        # For these, a part's share of the batch's weight depends on the parts after it.
        self._forecast = Forecast() if weight in (None, "samples") else None
        self._interactions = Interactions(module, parts_may_differ=False)
        self._has_chosen = False

    def run(self, batch: Any, length: int, step: PartStep) -> Whole:
        """Run all but the last part's backward pass, which the loss of the result stands for."""
        parts, count = self._begin(batch)
        pads = [copied(parts[-1].batch) for _ in range(count - len(parts))]
        ran: list[Ran] = []
        weights: list[float] = []  # of the parts, in the window's unit
        for index in range(count):
            if index < len(parts):
                run_part = partial(self._run_part, step, index, parts[index], ran)
            else:
                run_part = partial(_without_weight, step, index, pads.pop())
            try:
                output, last = self._lockstep.forward(run_part, length * count)
                weights.append(last.weight)
                if index < count - 1:
                    self._backward(last)
                    del output, last  # the next forward pass needs the memory
            except RuntimeError as error:
                if self.is_automatic and is_out_of_memory(error):
                    raise torch.OutOfMemoryError(_NO_RETRY) from error
                raise
        if count == 1:
            return Whole(output, Count(last.weight), ran, last)
        self._check_forecast()
        self._window.shelter()  # Lightning clears the gradients after the step
        return self._join(ran, weights, last)

    def _begin(self, batch: Any) -> tuple[list[Part], int]:
        """This rank's parts, and the number that each rank runs."""
        planned = self._context.planned_part_size if self.is_automatic else None
        size = min(filter(None, (self.size, planned)), default=None)
        if size is None and not self._has_chosen:
            warnings.warn(_NO_RETRY, stacklevel=2)
        self._has_chosen = True
        parts = split_batch(batch, size, self.split)
        self.last_size = size or parts[0].samples
        count = self._lockstep.most(len(parts))
        parts = _refined(parts, count, self.split)
        self.last_largest = max(part.samples for part in parts)
        self._shares.begin(batch, parts)
        self._is_split = len(parts) > 1
        if self._forecast is not None:
            samples = sum(part.samples for part in parts)
            self._forecast.begin(parts, 1.0 if self._weight is None else samples)
        if self._is_split:
            self._interactions.check_modules()
        return parts, count

    def _run_part(
        self, step: PartStep, index: int, part: Part, ran: list[Ran]
    ) -> tuple[Any, Count]:
        output, count = self._shares.run(partial(step, index, part.batch), part, index)
        if (loss := loss_in(output)) is None:
            ran.append(Ran(None, 0.0, part.samples))
            return output, count
        if self._is_split:
            self._interactions.check_loss(loss, part.samples)
        ran.append(Ran(detached(output), divisor := float(count.value), part.samples))
        if self._forecast is None or not self._is_split:
            return output, count
        if self._shares.are_sums:
            return output, Count(self._forecast.weight)
        return output, Count(self._forecast.weight_of(index, divisor, self._shares.labels))

    def _backward(self, agreed: Pass) -> None:
        if not agreed.has_loss:
            return
        # A part without weight may be NaN, which the scaler would blame for an overflow.
        loss = agreed.loss if agreed.weight else with_value(agreed.loss, torch.zeros(()))
        scale: Callable[[Tensor], Tensor] = getattr(self._context.scaler, "scale", Tensor.clone)
        torch.clear_autocast_cache()  # autocast is still open, and would keep its cast weights
        with (
            self._lockstep.backward(agreed, loss, is_last=False),
            torch.autocast(loss.device.type, enabled=False),
        ):
            scale(loss).backward()

    def _check_forecast(self) -> None:
        if self._forecast is not None and self._lockstep.most(self._forecast.has_failed):
            raise ValueError(
                "Under FSDP2, `micro_batch_size` must know each part's share of its batch before "
                "the later parts run, but the loss averages a number of items that the batch does "
                "not show. Use `weight='auto'`, which needs no such share."
            )

    def _join(self, ran: list[Ran], weights: list[float], last: Pass) -> Whole:
        self._context.dropped_batch |= any(each.output is None for each in ran)
        whole, _ = joined(ran, self._shares)
        if (value := loss_in(whole.output)) is None:
            return whole._replace(last_pass=self._handed_on(last, torch.zeros(())))
        weight = whole.weight
        if not callable(self._weight):  # whose parts need not add up to the whole
            weight = Count(max(weights) if self._shares.are_sums else sum(weights))
        last = self._handed_on(last, value)
        return Whole(with_loss(whole.output, last.loss), weight, whole.parts, last)

    def _handed_on(self, last: Pass, value: Tensor) -> Pass:
        """The last part's pass, from a loss that shows the value of the whole."""
        loss = with_value(last.loss, value)
        loss.register_hook(partial(self._check_factor, last.weight))
        return last._replace(loss=loss)

    def _check_factor(self, weight: float, gradient: Tensor) -> None:
        expected = self._context.loss_scale() * float(self._window.factor(weight))
        if not math.isclose(float(gradient), expected, rel_tol=1e-3):
            raise RuntimeError(
                "A hook or a plugin multiplies the loss before its backward pass, but under FSDP2 "
                "that reaches only the last part of a split batch. Multiply the loss in "
                "`training_step` instead, or remove `micro_batch_size`."
            )


def _without_weight(step: PartStep, index: int, batch: Any) -> tuple[Any, Count]:
    return step(index, batch), Count(0.0)


def _refined(parts: Sequence[Part], count: int, split: Split | None) -> list[Part]:
    """Halve the largest parts until there are ``count``, so that no sample need run twice."""
    parts = list(parts)
    while len(parts) < count:
        index = max(range(len(parts)), key=lambda each: parts[each].samples)
        halves = split_batch(parts[index].batch, math.ceil(parts[index].samples / 2) or 1, split)
        if not 1 < len(halves) <= 1 + count - len(parts):
            break
        parts[index : index + 1] = halves
    return parts
