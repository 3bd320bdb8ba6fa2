"""How much each part of a batch counts, so that their losses add up to that of the whole."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from lightning_efficient.accumulation.divisors import (
    IGNORED_LABEL,
    Counting,
    Division,
    DivisionWatcher,
    divisions_in_graph,
    is_sum,
    loss_in,
    may_hide_divisions,
    means_in_losses,
    number,
)
from lightning_efficient.accumulation.splitting import Part
from lightning_efficient.accumulation.weights import Weigher, Weight, as_weight

# Reading every divisor of a loss waits for the device, so only so many parts are checked.
_CHECKED_PARTS = 32


class Totals(NamedTuple):
    """The divisor of a whole batch's loss, and the batch's weight in its window."""

    divisor: float
    weight: float


class _Seen(NamedTuple):
    """A part's divisor, its samples, and all the divisors in its loss."""

    divisor: float
    samples: int
    others: list[float]


class Shares:
    """Finds what each part's loss was divided by. The whole's loss is their sum, divided anew."""

    def __init__(self, weight: Weight) -> None:
        self._weight, self._weigher = weight, Weigher(weight)
        self._unchecked = _CHECKED_PARTS
        self._given: list[float] = []  # by the weight function: the batch's, then each part's
        self._earlier: _Seen | None = None
        self._watches_calls = True  # which is slow, so only while the graph may hide a divisor
        self.counting: Counting | None = None
        """That of the cross-entropy from which the latest divisor came, if it did."""

    def begin(self, batch: Any, parts: Sequence[Part]) -> None:
        """Start a batch, before a step can change it."""
        self._earlier, self.counting, self._is_split = None, None, len(parts) > 1
        if callable(self._weight):
            own = [as_weight(self._weight(part.batch)) for part in parts]
            self._given = [as_weight(self._weight(batch)) if self._is_split else own[0], *own]

    def run(self, step: Callable[[], Any], part: Part, index: int) -> tuple[Any, float]:
        """The step's output, and what its loss was divided by."""
        if callable(self._weight):
            return step(), self._given[1 + index]
        if self._weight == "tokens":
            return self._weigher.run(step, part.batch)
        watcher = DivisionWatcher()
        with watcher if self._watches_calls and self._is_split else nullcontext():
            output, _ = self._weigher.run(step, part.batch, part.samples)
        if (loss := loss_in(output)) is None or not self._is_split:
            return output, float(part.samples or self._weight is None)
        # Whatever the batch weighs in its window, a cross-entropy averages its own count of labels.
        divisions = divisions_in_graph(loss)
        self._watches_calls = may_hide_divisions(loss) and not any(d.counting for d in divisions)
        if self._watches_calls:
            divisions += watcher.divisions()
        entropies = [each for each in divisions if each.counting]
        self.counting = entropies[0].counting if len(entropies) == 1 else None
        divisor = number(entropies[0].divisor) if self.counting else part.samples
        if self._unchecked and divisor:
            self._unchecked -= 1
            self._check(loss, part, divisor, divisions + means_in_losses(loss))
        return output, divisor

    def totals(self, divisors: Sequence[float], kept: int, samples: int) -> Totals:
        """Those of a batch in which parts with ``kept`` of its ``samples`` gave a loss."""
        divisor = sum(divisors)
        if callable(self._weight):  # which need not add up: a loss that is a sum has a divisor of 1
            whole, *own = self._given
            weight = whole * (divisor / sum(own)) if divisor else 0.0
            return Totals(weight, weight)
        if self._weight is None:
            return Totals(divisor, kept / samples if samples else 1.0)
        return Totals(divisor, divisor if self._weight == "tokens" else kept)

    def _check(self, loss: Tensor, part: Part, divisor: float, divisions: list[Division]) -> None:
        """Warn once if the loss visibly is no mean over what ``divisor`` counts."""
        now = _Seen(divisor, part.samples, [number(each.divisor) for each in divisions])
        before, self._earlier = self._earlier or now, now
        advice = "Tell GradientAccumulator what the loss is divided by, as in `weight={}`.".format
        if is_sum(loss):
            fault, fix = "is a sum", advice("lambda batch: 1")
        elif not divisions and _has_ignored_labels(part.batch):
            fault = "does not show how many of its padded labels it averages"
            fix = advice("lambda batch: (batch['labels'][:, 1:] != -100).sum()")
        elif _grows_alike(divisions, before, now):
            return
        elif any(each.counting for each in divisions):
            fault = "adds up means over different numbers of items"
            fix = "To make it exact, average all its terms over the same labels."
        else:
            fault = "averages over something other than the samples"
            fix = advice('"tokens"') + " It may also be a function of the batch."
        self._unchecked = 0
        warnings.warn(
            f"The loss {fault}, so the parts of a split batch do not add up to the gradient of the "
            f"whole. {fix}",
            stacklevel=2,
        )


def _grows_alike(divisions: Sequence[Division], before: _Seen, now: _Seen) -> bool:
    """Whether each divisor in the loss grows with the one that is used, or is a constant."""
    if len(before.others) != len(now.others):
        return True
    for division, old, new in zip(divisions, before.others, now.others, strict=True):
        # A mean over samples looks like a constant too, as long as the parts are of one size.
        may_be_constant = not division.is_mean or before.samples != now.samples
        is_in_step = math.isclose(new * before.divisor, old * now.divisor, rel_tol=0.01)
        if not (is_in_step or (new == old and may_be_constant)):
            return False
    return True


def _has_ignored_labels(batch: Any) -> bool:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return isinstance(labels, Tensor) and bool((labels == IGNORED_LABEL).any())
