"""Running one batch in parts, for the loss and the gradient of the whole."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_efficient._shared.context import context_of
from lightning_efficient._shared.memory import free_memory, is_out_of_memory
from lightning_efficient.accumulation.gradient_sum import GradientSum
from lightning_efficient.accumulation.graph import loss_in
from lightning_efficient.accumulation.interactions import Interactions
from lightning_efficient.accumulation.lockstep import Pass
from lightning_efficient.accumulation.merging import merged, weighted_mean
from lightning_efficient.accumulation.rollback import Rollback
from lightning_efficient.accumulation.shares import Shares
from lightning_efficient.accumulation.splitting import (
    Part,
    Split,
    count_samples,
    holds_iterator,
    split_batch,
)
from lightning_efficient.accumulation.weights import Count, Weight

PartStep: TypeAlias = Callable[[int, Any], Any]
"""The step, given a part's index and the part. Index 0 comes again if the batch starts over."""

_LOG = logging.getLogger(__name__)

_NO_SMALLER = (
    "A single sample does not fit in memory, so `micro_batch_size='auto'` can split no further. "
    "Add `ActivationCheckpointing()`, or shorten the samples. A window of several batches also "
    "holds a second set of gradients: let the loader yield the whole batch instead."
)
_NO_WAY_BACK = (
    "The batch ran out of memory and cannot be started over: it holds an iterator, or "
    "`training_step` had initialized a lazy module or changed a large tensor in place without "
    "warning. Use a list, run one forward pass before `fit`, make that change out of place, or "
    "give `micro_batch_size` a number."
)


class Ran(NamedTuple):
    """A part's output without its graph, what its loss was divided by, and its samples."""

    output: Any
    divisor: float
    samples: int


class Whole(NamedTuple):
    """What a step would have returned for the whole batch, the batch's weight, and its parts.

    Under FSDP2, ``last_pass`` is the backward pass that has yet to run.
    """

    output: Any
    weight: Count
    parts: list[Ran]
    last_pass: Pass | None = None


def detached(output: Any) -> Any:
    """A step's output, without the graph that would keep its part's memory."""
    output = dict(output) if isinstance(output, Mapping) else output
    return apply_to_collection(output, Tensor, Tensor.detach, allow_frozen=True)


def joined(ran: list[Ran], shares: Shares) -> tuple[Whole, float]:
    """The whole batch's result, whose loss has no graph, and that loss's divisor."""
    if not (kept := [each for each in ran if each.output is not None]):
        return Whole(None, Count(0.0), ran), 0.0
    outputs, divisors, samples = zip(*kept, strict=True)
    totals = shares.totals(divisors, sum(samples), sum(each.samples for each in ran))
    value = weighted_mean(list(map(loss_in, outputs)), divisors)
    value = value * (sum(divisors) / totals.divisor) if totals.divisor else value
    if shares.are_sums:  # but what is returned or logged beside the loss is a mean over samples
        ran, divisors = [each._replace(divisor=each.samples) for each in ran], samples
    return Whole(with_loss(merged(outputs, divisors), value), totals.weight, ran), totals.divisor


def with_loss(output: Any, loss: Tensor) -> Any:
    """A step's output with another loss."""
    return {**output, "loss": loss} if isinstance(output, Mapping) else loss


class Splitter(ABC):
    """Cuts batches into parts.

    Attributes:
        size: The most samples in a part. None is no limit.
        last_size: The limit on the latest batch's parts or, without one, its samples.
        last_largest: The samples in the largest of those parts.
    """

    is_automatic = False

    def __init__(self, size: int | None, split: Split | None) -> None:
        self.size, self.split = size, split
        self.last_size = self.last_largest = 0

    @abstractmethod
    def run(self, batch: Any, length: int, step: PartStep) -> Whole:
        """Call ``step`` for each part of a batch, in a window of ``length`` batches."""

    def limit(self, size: int | None) -> None:
        """Let an automatic size go on from one that was found earlier, or elsewhere."""
        if self.is_automatic:
            self.size = size

    def count(self, batch: Any) -> int:
        """The samples in a batch."""
        return count_samples(batch, self.split)

    def parts(self, batch: Any, size: int) -> list[Any]:
        """What the step is given when parts hold at most ``size`` samples."""
        return [part.batch for part in split_batch(batch, size, self.split)]


class BatchSplitter(Splitter):
    """Takes each part through its forward and backward pass, apart from ``.grad`` and its hooks.

    No gradient reaches DDP meanwhile, so ranks may run different numbers of parts.

    Args:
        parameters: Lists those that may receive gradients.
    """

    def __init__(
        self,
        module: nn.Module,
        parameters: Callable[[], Sequence[Tensor]],
        size: int | None,
        split: Split | None,
        weight: Weight,
    ) -> None:
        super().__init__(size, split)
        self._module, self._context, self._parameters = module, context_of(module), parameters
        self._shares = Shares(weight)
        self._interactions = Interactions(module, parts_may_differ=self.is_automatic)
        self._abandoned: set[Tensor] = set()  # these lost a gradient when an attempt failed
        self._is_split = False

    def run(self, batch: Any, length: int, step: PartStep) -> Whole:
        """The loss of the result still needs its backward pass, which is what fills ``.grad``."""
        parts = self._begin(batch, self.size)
        if len(parts) > 1:
            return self._run_apart(step, parts, length)
        (part,) = parts  # as without splitting, so that DDP overlaps its reduction with backward
        output, count = self._shares.run(partial(step, 0, part.batch), part, 0)
        return Whole(output, count, [Ran(output, 1.0, part.samples)])

    def _begin(self, batch: Any, size: int | None) -> list[Part]:
        parts = split_batch(batch, size, self.split)
        self.last_size = size or parts[0].samples
        self.last_largest = max(part.samples for part in parts)
        self._shares.begin(batch, parts)
        self._is_split = len(parts) > 1
        if self._is_split:
            self._interactions.check_modules()
        return parts

    def _run_apart(self, step: PartStep, parts: list[Part], length: int) -> Whole:
        total = GradientSum(self._module, self._parameters(), len(parts) * length)
        with total.apart(self._abandoned):
            ran = [self._run_part(step, index, part, total) for index, part in enumerate(parts)]
        self._context.dropped_batch |= any(each.output is None for each in ran)
        whole, divisor = joined(ran, self._shares)
        if (value := loss_in(whole.output)) is None:
            return whole
        return whole._replace(output=with_loss(whole.output, total.as_loss(value, divisor)))

    def _run_part(self, step: PartStep, index: int, part: Part, to: GradientSum) -> Ran:
        with self._interactions.watching_ranks():
            output, count = self._shares.run(partial(step, index, part.batch), part, index)
        divisor = 1.0 if isinstance(count.value, Tensor) else count.value  # of a lone part
        if output is None:
            return Ran(None, 0.0, part.samples)
        if (loss := loss_in(output)) is None or loss.numel() != 1:
            raise TypeError(
                "`training_step` must return a tensor of one element, a mapping with it under "
                f"'loss', or None, got {output!r}."
            )
        if self._is_split:
            self._interactions.check_loss(loss, part.samples)
        to.add(loss, divisor)
        return Ran(detached(output), divisor, part.samples)


class AutomaticSplitter(BatchSplitter):
    """Starts a batch over in parts of half the size whenever it runs out of memory.

    That concerns no other rank, since nothing is sent until all parts have run.
    """

    is_automatic = True

    def __init__(
        self,
        module: nn.Module,
        parameters: Callable[[], Sequence[Tensor]],
        split: Split | None,
        weight: Weight,
    ) -> None:
        super().__init__(module, parameters, None, split, weight)
        self._rollback = Rollback()

    def run(self, batch: Any, length: int, step: PartStep) -> Whole:
        """As for a fixed size, but a batch that fits runs apart too: its backward pass may fail."""
        self._rollback.record(self._module, batch)
        try:
            while True:
                limits = self.size, self._context.planned_part_size
                parts = self._begin(batch, min(filter(None, limits), default=None))
                try:
                    return self._run_apart(step, parts, length)
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    size = min(self.last_size, self.last_largest)
                    if size <= 1:
                        raise torch.OutOfMemoryError(_NO_SMALLER) from error
                    if holds_iterator(batch) or not self._rollback.restore():
                        raise torch.OutOfMemoryError(_NO_WAY_BACK) from error
                self.size = math.ceil(size / 2)
                _LOG.warning("Out of memory with %d samples at once. Trying %d.", size, self.size)
                torch.clear_autocast_cache()
                free_memory()
        finally:
            self._rollback.release()

    def cover_abandoned(self) -> None:
        """Call this before a backward pass that DDP reduces with ``find_unused_parameters``.

        DDP has noted the parameters that a failed attempt reached, and needs a gradient for each.
        """
        while self._abandoned:
            if (parameter := self._abandoned.pop()).grad is None:
                parameter.grad = torch.zeros_like(parameter)
