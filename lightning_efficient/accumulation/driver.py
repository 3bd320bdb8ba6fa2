"""The one way in which a micro-batch enters a window: ``forward``, then ``backward``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_efficient._shared.context import StepContext
from lightning_efficient.accumulation.passes import Pass, Passes, ShardedPasses
from lightning_efficient.accumulation.splitting.cutting import CannotSplit
from lightning_efficient.accumulation.splitting.results import BatchResult
from lightning_efficient.accumulation.splitting.splitter import REFUSED, Splitter
from lightning_efficient.accumulation.weights.scalars import Scalar
from lightning_efficient.accumulation.weights.weigher import Weigher


class WindowDriver:
    """Weighs each micro-batch, and closes the window before its last backward pass.

    Its caller runs the backward passes themselves, since a Trainer keeps those to itself.

    Attributes:
        loss: The latest loss of this rank's own, detached.
        is_left_out: Whether the latest micro-batch gave none.
        is_empty: Whether that ended a window in which no rank had a loss.
        is_in_backward: Whether ``.grad`` holds a part of a micro-batch that is not counted yet.
    """

    def __init__(
        self, context: StepContext, passes: Passes, weigher: Weigher, splitter: Splitter | None
    ) -> None:
        self.passes, self._window, self._context = passes, passes.window, context
        self._weigher, self._splitter = weigher, splitter
        self._coming: Pass | None = None
        self._weight: Scalar = 0.0  # of the whole micro-batch, which may be more than that pass
        self.loss = torch.zeros(())
        self.is_left_out = self.is_empty = self.is_in_backward = self._is_last = False

    def forward(
        self,
        step: Callable[[Any], Any],
        batch: Any,
        length: int,
        *,
        is_last: bool,
    ) -> BatchResult:
        """Run ``step`` on a micro-batch, one of ``length`` in the window.

        Returns:
            The step's output, and a pass whose loss is None if no backward pass is to follow.
        """
        self._coming, self._is_last = None, is_last
        if self._splitter is None:
            counted = partial(self._weigher.run, partial(step, batch), batch)
            output, coming = self.passes.forward(counted, length)
            result = BatchResult(output, coming.weight, coming, output is None, {})
        else:
            self.is_in_backward = isinstance(self.passes, ShardedPasses)  # parts go to the window
            try:
                result = self._splitter.run(step, batch, length, self.passes)
            except CannotSplit:
                # The others wait for this rank at the window's end. A Trainer's may meet it sooner.
                if (is_last or self.passes.caller) and not self.is_in_backward:
                    self._window.count_ranks(self.passes.device, flag=REFUSED)
                raise
        coming, self._weight = result.last_pass, result.weight
        self.is_left_out, self.is_empty = result.output is None or self.passes.is_filling, False
        self._context.dropped_batch |= result.has_gaps
        if self.is_left_out:
            coming = coming._replace(loss=self.passes.stand_in(coming, is_last=is_last))
            self._window.leave_out()
        elif coming.loss is not None:
            self.loss = coming.loss.detach()
        if is_last:
            weight = None if self.is_left_out else self._weight
            flag = 0 if self._splitter is None else self._splitter.finding
            self.is_empty = not self._window.count_ranks(self.passes.device, weight, flag)
            if self._splitter is not None:
                self._splitter.hear(self._window.highest_flag)
        if self.is_empty or coming.loss is None:
            coming, self.is_in_backward = coming._replace(loss=None), False
        self._coming = coming._replace(loss=None)  # which would keep the graph's memory
        return result._replace(last_pass=coming)

    @contextmanager
    def backward(self, loss: Tensor, divided_by: int = 1) -> Iterator[None]:
        """Surrounds the backward pass from ``loss``, which its caller may have divided."""
        assert self._coming is not None
        self._window.bring_back()
        self.is_in_backward = True
        if not self.is_left_out:
            self._window.add(self.loss, self._weight)
        if self._is_last:
            self._window.close()
            if self._splitter is not None:
                self._splitter.before_reduction(self.passes)
        with self.passes.backward(self._coming, loss, is_last=self._is_last, divided_by=divided_by):
            yield
        self.is_in_backward = False

    def close(self) -> None:
        """Make the divisor exact, in case the last micro-batch had no backward pass."""
        if not self._window.is_closed:
            self._window.bring_back()
            self._window.close()
