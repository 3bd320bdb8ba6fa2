"""Running one batch in parts, for the loss and the gradient of the whole."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_efficient import _private
from lightning_efficient._context import context_of
from lightning_efficient._gradients import accelerator_of, gradient_values
from lightning_efficient._memory import free_memory, is_out_of_memory
from lightning_efficient.accumulation.divisors import leaves_of, loss_in
from lightning_efficient.accumulation.handover import loss_with_gradients
from lightning_efficient.accumulation.merging import merged, weighted_mean
from lightning_efficient.accumulation.rollback import Rollback
from lightning_efficient.accumulation.shares import Shares
from lightning_efficient.accumulation.splitting import Part, Split, count_samples, split_batch
from lightning_efficient.accumulation.weights import Weight

_LOG = logging.getLogger(__name__)

_NO_SMALLER = (
    "A single sample does not fit in memory, so `micro_batch_size='auto'` can split no further. "
    "Add `ActivationCheckpointing()`, or shorten the samples. A window of several batches also "
    "holds a second set of gradients: let the loader yield the whole batch instead."
)
_NO_WAY_BACK = (
    "The batch ran out of memory and cannot be started over: `training_step` had initialized a "
    "lazy module, or changed a large tensor in place without warning. Run one forward pass before "
    "`fit`, make that change out of place, or give `micro_batch_size` a number."
)


class Ran(NamedTuple):
    """A part's output without its graph, what its loss was divided by, and its samples."""

    output: Any
    divisor: float
    samples: int


class Whole(NamedTuple):
    """What a step would have returned for the whole batch, the batch's weight, and its parts."""

    output: Any
    weight: float
    parts: list[Ran]


class BatchSplitter:
    """Takes each part through its forward and backward pass, apart from ``.grad`` and its hooks.

    No gradient reaches DDP meanwhile, so ranks may run different numbers of parts.

    Args:
        parameters: Lists those that may receive gradients.
    """

    is_automatic = False

    def __init__(
        self,
        module: nn.Module,
        parameters: Callable[[], Sequence[Tensor]],
        size: int | None,
        split: Split | None,
        weight: Weight,
    ) -> None:
        self._module, self._context, self._parameters = module, context_of(module), parameters
        self._size, self._split, self._shares = size, split, Shares(weight)
        self._has_warned = self._has_warned_of_collectives = False
        self._abandoned: set[Tensor] = set()  # these lost a gradient when an attempt failed
        self.last_size = 0
        """The limit on the latest batch's parts or, without one, its samples."""

    @property
    def size(self) -> int | None:
        """The most samples in a part. None is no limit."""
        return self._size

    def count(self, batch: Any) -> int:
        """The samples in a batch."""
        return count_samples(batch, self._split)

    def parts(self, batch: Any, size: int) -> list[Any]:
        """What the step is given when parts hold at most ``size`` samples."""
        return [part.batch for part in split_batch(batch, size, self._split)]

    def run(self, step: Callable[[int, Any], Any], batch: Any, length: int) -> Whole:
        """Call ``step(index, part)`` for each part of a batch, in a window of ``length`` batches.

        The loss of the result still needs its backward pass, which is what fills ``.grad``.
        """
        parts = self._begin(batch, self._size)
        if len(parts) > 1:
            return self._run_apart(step, parts, length)
        (part,) = parts  # as without splitting, so that DDP overlaps its reduction with backward
        output, divisor = self._shares.run(partial(step, 0, part.batch), part, 0)
        weight = self._shares.totals([divisor], part.samples, part.samples).weight
        return Whole(output, weight, [Ran(output, divisor, part.samples)])

    def _begin(self, batch: Any, size: int | None) -> list[Part]:
        parts = split_batch(batch, size, self._split)
        self.last_size = size or parts[0].samples
        self._shares.begin(batch, parts)
        if len(parts) > 1 and not self._has_warned:
            self._warn_of_batch_norm()
        return parts

    def _run_apart(self, step: Callable[[int, Any], Any], parts: list[Part], length: int) -> Whole:
        total = _Sum(self._parameters(), self._context.loss_scale(), len(parts) * length)
        with total.apart(self._abandoned):
            ran = [self._run_part(step, index, part, total) for index, part in enumerate(parts)]
        kept = [each for each in ran if each.output is not None]
        self._context.dropped_batch |= len(kept) < len(ran)
        if not kept:
            return Whole(None, 0.0, ran)
        outputs, divisors, samples = zip(*kept, strict=True)
        totals = self._shares.totals(divisors, sum(samples), sum(part.samples for part in parts))
        value = weighted_mean(list(map(loss_in, outputs)), divisors)
        value = value * (sum(divisors) / totals.divisor) if totals.divisor else value
        loss, output = total.as_loss(value, totals.divisor), merged(outputs, divisors)
        output = {**output, "loss": loss} if isinstance(output, Mapping) else loss
        return Whole(output, totals.weight, ran)

    def _run_part(self, step: Callable[[int, Any], Any], index: int, part: Part, to: "_Sum") -> Ran:
        collectives = _private.collectives_so_far(self._context.group)
        output, divisor = self._shares.run(partial(step, index, part.batch), part, index)
        if collectives != _private.collectives_so_far(self._context.group):
            self._object_to_collectives()
        if output is None:
            return Ran(None, 0.0, part.samples)
        if (loss := loss_in(output)) is None or loss.numel() != 1:
            raise TypeError(
                "`training_step` must return a tensor of one element, a mapping with it under "
                f"'loss', or None, got {output!r}."
            )
        to.add(loss, divisor)
        output = dict(output) if isinstance(output, Mapping) else output
        return Ran(apply_to_collection(output, Tensor, Tensor.detach), divisor, part.samples)

    def _object_to_collectives(self) -> None:
        message = (
            "`training_step` communicates with other ranks, as `all_gather` and SyncBatchNorm do. "
            "That mixes samples, and hangs as soon as ranks run different numbers of parts. Move "
            "it to `on_train_batch_end` or `self.log(sync_dist=True)`, or give `micro_batch_size` "
            "a number and all ranks batches of one size."
        )
        if self.is_automatic:
            raise ValueError(message)
        if not self._has_warned_of_collectives:
            self._has_warned_of_collectives = True
            warnings.warn(message, stacklevel=2)

    def _warn_of_batch_norm(self) -> None:
        for name, module in self._module.named_modules():
            if _private.is_batch_norm(module) and (module.training or module.running_mean is None):
                self._has_warned = True
                warnings.warn(
                    f"`{name}` is a {type(module).__name__}, which normalises each part of a split "
                    "batch alone, so the gradient is not that of the whole batch. To make it so, "
                    "keep that layer in eval mode, or use GroupNorm or LayerNorm.",
                    stacklevel=2,
                )
                return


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

    def limit(self, size: int | None) -> None:
        """Go on from a size that was found earlier, or elsewhere."""
        self._size = size

    def run(self, step: Callable[[int, Any], Any], batch: Any, length: int) -> Whole:
        """As for a fixed size, but a batch that fits runs apart too: its backward pass may fail."""
        self._rollback.record(self._module, batch)
        try:
            while True:
                limits = self._size, self._context.planned_part_size
                parts = self._begin(batch, min(filter(None, limits), default=None))
                try:
                    return self._run_apart(step, parts, length)
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    size = min(self.last_size, max(part.samples for part in parts))
                    if size <= 1:
                        raise torch.OutOfMemoryError(_NO_SMALLER) from error
                    if not self._rollback.restore():
                        raise torch.OutOfMemoryError(_NO_WAY_BACK) from error
                self._size = math.ceil(size / 2)
                _LOG.warning("Out of memory with %d samples at once. Trying %d.", size, self._size)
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


class _Sum:
    """The sum of divisor x gradient over a batch's parts, times the loss scale, over a guess.

    The guess keeps each backward pass at the size of the window's true mean, which fp16 needs.
    """

    def __init__(self, parameters: Sequence[Tensor], scale: float, expected_parts: int) -> None:
        self._parameters, self._scale, self._expected_parts = parameters, scale, expected_parts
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
                each: torch.zeros_like(each) if each.grad is None else each.grad
                for each in self._parameters
                if each.grad is not None or each in self._zeros
            }
        except BaseException:
            abandoned.update(each for each in self._parameters if each.grad is not None)
            raise
        finally:
            for parameter, gradient in zip(self._parameters, earlier, strict=True):
                parameter.grad = gradient

    def add(self, loss: Tensor, divisor: float) -> None:
        """Run a part's backward pass."""
        if not divisor:  # its loss may be NaN
            self._zeros.update(leaves_of(loss))
            return
        if (guess := divisor * self._expected_parts) > 2 * self._guess:
            _private.multiply_all(gradient_values(self._parameters), self._guess / guess)
            self._guess = guess
        with (
            _private.without_gradient_hooks(self._parameters),  # they will see the whole
            torch.autocast(accelerator_of(self._parameters).type, enabled=False),
        ):
            torch.autograd.backward(loss * (self._scale * divisor / self._guess))

    def as_loss(self, value: Tensor, divisor: float) -> Tensor:
        """A loss of this value, whose gradient is the sum over ``divisor``."""
        factor = self._guess / (self._scale * divisor) if divisor else 0.0
        return loss_with_gradients(value, self._gradients, factor)
