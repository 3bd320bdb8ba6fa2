"""How much each part of a batch counts, so that their losses add up to that of the whole."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_efficient.accumulation.splitting.cutting import Part
from lightning_efficient.accumulation.weights.terms import IGNORED_LABEL, LabelCounting
from lightning_efficient.accumulation.weights.weigher import (
    SAMPLES,
    SUMS,
    CommonUnit,
    Count,
    Weigher,
    Weight,
    as_weight,
)

# Reading every divisor of a loss waits for the device, so only so many parts are checked.
_CHECKED_PARTS = 32


class Totals(NamedTuple):
    """The divisor of a whole batch's loss, and what the batch counts in its window."""

    divisor: float
    weight: Count


class Shares:
    """Finds what each part's loss was divided by. The whole's loss is their sum, divided anew."""

    def __init__(self, weight: Weight) -> None:
        self._weight, self._weigher = weight, Weigher(weight)
        # Whatever a batch weighs in its window, its parts count by their losses' own divisors.
        self._of_parts = self._weigher if weight in ("auto", "tokens") else Weigher("auto")
        self._unchecked = _CHECKED_PARTS
        self._given: list[float] = []  # by the weight function: the batch's, then each part's
        self._unit, self._is_split, self._count = CommonUnit(), False, Count(0.0)

    @property
    def labels(self) -> LabelCounting | None:
        """How the cross-entropy counted from which the latest divisor came, if it did."""
        return next((term.labels for term in self._of_parts.terms), None)

    @property
    def are_sums(self) -> bool:
        """Whether the parts' losses are not divided at all."""
        return self._unit.unit == SUMS

    @property
    def are_given(self) -> bool:
        """Whether the user's function tells the divisors."""
        return callable(self._weight)

    def begin(self, batch: Any, parts: Sequence[Part]) -> None:
        """Start a batch, before a step can change it."""
        self._unit, self._is_split = CommonUnit(), len(parts) > 1
        if callable(self._weight):
            own = [as_weight(self._weight(part.batch)) for part in parts]
            self._given = [as_weight(self._weight(batch)) if self._is_split else own[0], *own]

    def run(self, step: Callable[[], Any], part: Part, index: int) -> tuple[Any, Count]:
        """The step's output, and what its loss was divided by: a float, if the batch is split."""
        if callable(self._weight):
            return step(), Count(self._given[1 + index])
        if not self._is_split:
            output, self._count = self._weigher.run(step, part.batch, part.samples)
            return output, self._count
        output, count = self._of_parts.run(step, part.batch, part.samples)
        if self._unchecked and output is not None:
            self._unchecked -= 1
            self._check(part, count)
        divisor = self._unit.convert(count._replace(value=float(count.value)))
        return output, Count(divisor, self._unit.unit or 0)

    def totals(self, divisors: Sequence[float], kept: int, samples: int) -> Totals:
        """Those of a batch in which parts with ``kept`` of its ``samples`` gave a loss."""
        divisor = 1.0 if self.are_sums else sum(divisors)
        if callable(self._weight):  # which need not add up: a loss that is a sum has a divisor of 1
            whole, *own = self._given
            weight = whole * (divisor / sum(own)) if divisor else 0.0
            return Totals(weight, Count(weight))
        if not self._is_split:
            return Totals(divisor, self._count)
        if self._weight in (None, "samples"):
            return Totals(divisor, Count(kept if self._weight else kept / samples))
        return Totals(divisor, Count(divisor, self._unit.unit or 0))

    def _check(self, part: Part, count: Count) -> None:
        self._of_parts.check_proportions()
        labels = part.batch.get("labels") if isinstance(part.batch, Mapping) else None
        if count.unit == SAMPLES and isinstance(labels, Tensor) and (labels == IGNORED_LABEL).any():
            self._unchecked = 0
            warnings.warn(
                "The loss does not show how many of its padded labels it averages, so the parts of "
                "a split batch do not add up to the gradient of the whole. Tell "
                "GradientAccumulator what the loss is divided by, as in "
                "`weight=lambda batch: (batch['labels'][:, 1:] != -100).sum()`.",
                stacklevel=2,
            )
