"""How much each part of a batch counts, so that their losses add up to that of the whole."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_efficient.accumulation.divisors import divisions_in_graph, is_sum, loss_in, number
from lightning_efficient.accumulation.splitting import Part
from lightning_efficient.accumulation.weights import Weigher, Weight, as_weight

# Reading every divisor of a loss waits for the device, so only so many parts are checked.
_CHECKED_PARTS = 32


class Totals(NamedTuple):
    """The divisor of a whole batch's loss, and the batch's weight in its window."""

    divisor: float
    weight: float


class Shares:
    """Finds what each part's loss was divided by. The whole's loss is their sum, divided anew."""

    def __init__(self, weight: Weight) -> None:
        self._weight, self._weigher = weight, Weigher(weight)
        self._unchecked = _CHECKED_PARTS
        self._given: list[float] = []  # by the weight function: the batch's, then each part's
        self._earlier: tuple[float, list[float]] | None = None  # a part's divisor, and all others

    def begin(self, batch: Any, parts: Sequence[Part]) -> None:
        """Start a batch, before a step can change it."""
        self._earlier, self._is_split = None, len(parts) > 1
        if callable(self._weight):
            own = [as_weight(self._weight(part.batch)) for part in parts]
            self._given = [as_weight(self._weight(batch)) if self._is_split else own[0], *own]

    def run(self, step: Callable[[], Any], part: Part, index: int) -> tuple[Any, float]:
        """The step's output, and what its loss was divided by."""
        if callable(self._weight):
            return step(), self._given[1 + index]
        if self._weight == "tokens":
            return self._weigher.run(step, part.batch)
        output, _ = self._weigher.run(step, part.batch, part.samples)
        if (loss := loss_in(output)) is None or not self._is_split:
            return output, float(part.samples or self._weight is None)
        # Whatever the batch weighs in its window, a cross-entropy averages its own count of labels.
        divisions = divisions_in_graph(loss)
        entropies = [each for each in divisions if each.counting]
        divisor = number(entropies[0].divisor) if len(entropies) == 1 else part.samples
        if self._unchecked and divisor:
            self._unchecked -= 1
            self._check(loss, divisor, [number(each.divisor) for each in divisions])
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

    def _check(self, loss: Tensor, divisor: float, others: list[float]) -> None:
        """Each divisor in the loss must be a constant, or grow with the one that is used."""
        (before, others_before), self._earlier = (
            self._earlier or (divisor, others),
            (divisor, others),
        )
        if is_sum(loss):
            fault, fix = "is a sum", "lambda batch: 1"
        elif len(others) == len(others_before) and not all(
            now == then or math.isclose(now * before, then * divisor, rel_tol=0.01)
            for now, then in zip(others, others_before, strict=True)
        ):
            fault, fix = "averages over something other than the samples", '"tokens"'
        else:
            return
        self._unchecked = 0
        warnings.warn(
            f"The loss {fault}, so the parts of a split batch do not add up to the gradient of the "
            f"whole. Tell GradientAccumulator what the loss is divided by, as in `weight={fix}`.",
            stacklevel=2,
        )
