"""How much each part of a batch counts, so that their losses add up to that of the whole."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from lightning_efficient.accumulation.splitting.cutting import Part
from lightning_efficient.accumulation.weights.terms import LabelCounting
from lightning_efficient.accumulation.weights.weigher import (
    SAMPLES,
    SUMS,
    CommonUnit,
    Count,
    Weigher,
    Weight,
    as_weight,
    unit_of,
)

Rule: TypeAlias = Literal["divisors", "one divisor", "sums", "samples"]
"""How the parts' losses join: as a mean by their divisors; as a sum, because each was divided by
the whole's divisor, or by nothing; or as a mean by their samples, whatever they seem to divide by.
"""

_TURNED = {"one divisor": "mean", "sums": "mean", "samples": "sum"}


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
        self._given: list[float] = []  # by the weight function: the batch's, then each part's
        self._unit, self._is_split, self._count = CommonUnit(), False, Count(0.0)
        self._rule: Rule = "divisors"
        self._per_sample: list[list[float]] = []  # for each part, each term's divisor

    @property
    def labels(self) -> LabelCounting | None:
        """How the cross-entropy counted from which the latest divisor came, if it did."""
        return next((term.labels for term in self._of_parts.terms), None)

    @property
    def are_sums(self) -> bool:
        """Whether the parts' losses are simply added."""
        return self._rule in ("one divisor", "sums") or (
            self._rule == "divisors" and self._unit.unit == SUMS
        )

    @property
    def are_given(self) -> bool:
        """Whether the user's function tells the divisors."""
        return callable(self._weight)

    def begin(self, batch: Any, parts: Sequence[Part], rule: Rule = "divisors") -> None:
        """Start a batch, before a step can change it."""
        self._unit, self._is_split, self._per_sample = CommonUnit(), len(parts) > 1, []
        self._rule = rule if self._is_split else "divisors"
        self._samples = sum(part.samples for part in parts)
        if callable(self._weight):
            own = [as_weight(self._weight(part.batch)) for part in parts]
            self._given = [as_weight(self._weight(batch)) if self._is_split else own[0], *own]

    def run(self, step: Callable[[], Any], part: Part, index: int) -> tuple[Any, Count]:
        """The step's output, and what its loss was divided by: a float, if the batch is split."""
        if callable(self._weight):
            output, count = step(), Count(self._given[1 + index])
        elif not self._is_split:
            output, self._count = self._weigher.run(step, part.batch, part.samples)
            return output, self._count
        else:
            output, count = self._of_parts.run(
                step, part.batch, part.samples, _TURNED.get(self._rule)
            )
            count = count._replace(value=float(count.value))
            if output is not None and part.samples:
                others = (term.divided_by() for term in self._of_parts.terms[1:])
                divisors = [count.value, *(each for each in others if each is not None)]
                self._per_sample.append([float(each) / part.samples for each in divisors])
                if count.value and (whole := self._of_whole(count, part.samples)):
                    return output, Count(self._unit.convert(whole), self._unit.unit or 0)
        if count.value and self._rule in ("sums", "samples"):
            self._count = count
            count = Count(1.0, SUMS) if self.are_sums else Count(part.samples, SAMPLES)
        return output, Count(self._unit.convert(count), self._unit.unit or 0)

    def _of_whole(self, count: Count, samples: int) -> Count | None:
        """What the batch would count, if the parts add up because each is ``mean * len(part)``."""
        main = next(iter(self._of_parts.terms), None)
        if self._rule not in ("one divisor", "sums") or main is None or main.reduction != "mean":
            return None
        factors = list(main.factors)
        if samples not in factors:
            return None
        factors[factors.index(samples)] = self._samples
        return Count(count.value * self._samples / samples, unit_of(main.kernel, factors))

    def signs(self) -> set[Hashable]:
        """Which terms have divisors that are out of proportion to the parts' samples."""
        columns = enumerate(zip(*self._per_sample, strict=False))
        return {("uneven", index) for index, each in columns if max(each) > 1.0001 * min(each)}

    def totals(self, divisors: Sequence[float], kept: int, samples: int) -> Totals:
        """Those of a batch in which parts with ``kept`` of its ``samples`` gave a loss."""
        divisor = max(divisors) if self.are_sums else sum(divisors)
        if callable(self._weight):  # which need not add up: a loss that is a sum has a divisor of 1
            whole, *own = self._given
            if self._rule != "divisors":
                return Totals(divisor, Count(whole * kept / samples))
            weight = whole * (divisor / sum(own)) if divisor else 0.0
            return Totals(weight, Count(weight))
        if not self._is_split:
            return Totals(divisor, self._count)
        if self._weight in (None, "samples"):
            return Totals(divisor, Count(kept if self._weight else kept / samples))
        if self._rule == "samples" and self._count.unit == SUMS:  # as the whole would count
            return Totals(divisor, self._count)
        return Totals(divisor, Count(divisor, self._unit.unit or 0))
