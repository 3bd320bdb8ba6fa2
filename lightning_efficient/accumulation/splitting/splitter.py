"""The loop over a batch's parts, which starts over with smaller ones when memory runs out."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from lightning_efficient._shared.context import context_of
from lightning_efficient._shared.memory import free_memory, is_out_of_memory
from lightning_efficient._shared.rewind import Snapshot
from lightning_efficient._shared.write_history import WriteHistory
from lightning_efficient.accumulation.graph import checked_loss
from lightning_efficient.accumulation.passes import DDPPasses, Passes, ShardedPasses
from lightning_efficient.accumulation.splitting.cutting import (
    Part,
    Split,
    copied,
    count_samples,
    holds_iterator,
    split_batch,
)
from lightning_efficient.accumulation.splitting.interactions import Interactions
from lightning_efficient.accumulation.splitting.results import (
    BatchResult,
    PartResult,
    detached,
    joined,
    with_loss,
)
from lightning_efficient.accumulation.splitting.sharded_parts import ShardedParts, ShareEstimate
from lightning_efficient.accumulation.splitting.shares import Shares
from lightning_efficient.accumulation.splitting.summed_parts import SummedParts
from lightning_efficient.accumulation.weights.weigher import Count, Weight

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
_NO_RETRY = (
    "Under FSDP2, `micro_batch_size='auto'` cannot start a batch over when it runs out of memory, "
    "because the other ranks wait for this one. Give a number, or add "
    "`ActivationCheckpointing(memory_budget=...)`, which chooses the size beforehand."
)


class Splitter:
    """Runs each batch in parts, up to the one backward pass that stands for the whole.

    Args:
        parameters: Lists those that may receive gradients.

    Attributes:
        size: The most samples in a part. None is no limit.
        last_size: The limit on the latest batch's parts or, without one, its samples.
        last_largest: The samples in the largest of those parts.
    """

    def __init__(
        self,
        module: nn.Module,
        parameters: Callable[[], Sequence[Tensor]],
        size: int | Literal["auto"],
        split: Split | None,
        weight: Weight,
    ) -> None:
        self._module, self._context, self._parameters = module, context_of(module), parameters
        self.is_automatic, self._split, self._weight = size == "auto", split, weight
        self.size = None if size == "auto" else size
        self.last_size = self.last_largest = 0
        self._shares, self._estimate = Shares(weight), ShareEstimate()
        self._interactions = Interactions(module, parts_may_differ=self.is_automatic)
        self._writes = WriteHistory(for_retries=True)
        self._abandoned: set[Tensor] = set()  # these lost a gradient when an attempt failed

    def limit(self, size: int | None) -> None:
        """Let an automatic size go on from one that was found earlier, or elsewhere."""
        if self.is_automatic:
            self.size = size

    def can_cut(self, batch: Any) -> bool:
        """False for a batch that can only run whole."""
        return self._split is not None or not holds_iterator(batch)

    def count(self, batch: Any) -> int:
        """The samples in a batch."""
        return count_samples(batch, self._split)

    def parts(self, batch: Any, size: int) -> list[Any]:
        """What the step is given when parts hold at most ``size`` samples."""
        return [part.batch for part in split_batch(batch, size, self._split)]

    def run(self, step: PartStep, batch: Any, length: int, passes: Passes) -> BatchResult:
        """Call ``step`` for each part of a batch, in a window of ``length`` batches."""
        attempt = partial(self._attempt, step, batch, length, passes)
        if not self.is_automatic:
            return attempt()
        if not isinstance(passes, ShardedPasses):  # then nothing is sent until all parts have run
            return self._retrying(partial(attempt, may_fail=True), batch)
        if not self.last_size and self._current_size() is None:
            warnings.warn(_NO_RETRY, stacklevel=2)
        try:
            return attempt()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise torch.OutOfMemoryError(_NO_RETRY) from error
            raise

    def before_reduction(self, passes: Passes) -> None:
        """DDP has noted the parameters that a failed attempt reached, and needs their gradients."""
        ddp = passes.reducer if isinstance(passes, DDPPasses) else None
        while self._abandoned and ddp is not None and ddp.find_unused_parameters:
            if (parameter := self._abandoned.pop()).grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def _current_size(self) -> int | None:
        planned = self._context.planned_part_size if self.is_automatic else None
        return min(filter(None, (self.size, planned)), default=None)

    def _retrying(self, attempt: Callable[[], BatchResult], batch: Any) -> BatchResult:
        snapshot = Snapshot([self._module], [batch], self._writes)
        try:
            while True:
                try:
                    return attempt()
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    size = min(self.last_size, self.last_largest)
                    if size <= 1:
                        raise torch.OutOfMemoryError(_NO_SMALLER) from error
                    if holds_iterator(batch) or not snapshot.restore():
                        raise torch.OutOfMemoryError(_NO_WAY_BACK) from error
                self.size = math.ceil(size / 2)
                _LOG.warning("Out of memory with %d samples at once. Trying %d.", size, self.size)
                torch.clear_autocast_cache()
                free_memory()
        finally:
            snapshot.note_writes()

    def _attempt(
        self, step: PartStep, batch: Any, length: int, passes: Passes, *, may_fail: bool = False
    ) -> BatchResult:
        parts = split_batch(batch, size := self._current_size(), self._split)
        self.last_size = size or parts[0].samples
        parts = _refined(parts, number := passes.agree_on_number(len(parts)), self._split)
        self.last_largest = max(part.samples for part in parts)
        self._shares.begin(batch, parts)
        if number == 1 and not may_fail:  # as without splitting, so DDP overlaps its reduction
            counted = partial(self._shares.run, partial(step, 0, parts[0].batch), parts[0], 0)
            output, coming = passes.forward(counted, length)
            return BatchResult(output, coming.weight, coming, [PartResult(output, 1.0, 0)])
        if is_split := len(parts) > 1:
            self._interactions.check_modules()

        results: list[PartResult] = []
        steps = [
            partial(self._run_part, step, at, x, is_split, results) for at, x in enumerate(parts)
        ]
        # A rank with too few samples repeats its last part, without weight.
        fillers = [(at, copied(parts[-1].batch)) for at in range(len(parts), number)]
        steps += [partial(_without_weight, step, *filler) for filler in fillers]
        gradients: SummedParts | ShardedParts
        if isinstance(passes, ShardedPasses):
            self._estimate.begin(parts, self._weight)
            gradients = ShardedParts(self._context, passes, self._shares, self._estimate)
        else:
            steps = [partial(self._interactions.watching_ranks, each) for each in steps]
            gradients = SummedParts(self._module, self._parameters(), passes, self._abandoned)
        gradients.run(steps, length)
        output, value, totals, results = joined(results, self._shares)
        coming, weight = gradients.hand_over(value, totals, length)
        output = None if value is None else with_loss(output, coming.loss)
        return BatchResult(output, weight, coming, results)

    def _run_part(
        self, step: PartStep, index: int, part: Part, is_split: bool, results: list[PartResult]
    ) -> tuple[Any, Count]:
        output, count = self._shares.run(partial(step, index, part.batch), part, index)
        if output is None:
            results.append(PartResult(None, 0.0, part.samples))
            return None, Count(0.0)
        loss = checked_loss(output)
        if is_split:
            self._interactions.check_loss(loss, part.samples)
        divisor = 1.0 if isinstance(count.value, Tensor) else count.value  # of a lone part
        results.append(PartResult(detached(output), divisor, part.samples))
        return output, count


def _without_weight(step: PartStep, index: int, batch: Any) -> tuple[Any, Count]:
    return step(index, batch), Count(0.0)


def _refined(parts: list[Part], number: int, split: Split | None) -> list[Part]:
    """Halve the largest parts until there are so many, so that no sample need run twice."""
    while len(parts) < number:
        index = max(range(len(parts)), key=lambda each: parts[each].samples)
        halves = split_batch(parts[index].batch, math.ceil(parts[index].samples / 2) or 1, split)
        if not 1 < len(halves) <= 1 + number - len(parts):
            break
        parts[index : index + 1] = halves
    return parts
