"""Foreseeing what the later parts of a batch will divide their losses by."""

import math
from collections.abc import Sequence
from contextlib import suppress

from torch import Tensor

from lightning_efficient.accumulation.divisors import Counting
from lightning_efficient.accumulation.splitting import Part
from lightning_efficient.accumulation.tokens import find_labels


class Forecast:
    """Shares a batch's weight among its parts by their divisors, from the first of those alone.

    Attributes:
        weight_given: The sum of the parts' weights so far.
        has_failed: Some part's divisor was not the one foreseen.
    """

    def __init__(self) -> None:
        self._shifts = [False, True]  # the one that last fitted comes first

    def begin(self, parts: Sequence[Part], weight: float) -> None:
        """Start a batch, before a step can change it."""
        self._weight, self._samples = weight, [part.samples for part in parts]
        self._labels: list[Tensor] = []
        with suppress(ValueError):
            self._labels = [find_labels(part.batch)[0].clone() for part in parts if len(parts) > 1]
        self._divisors: list[float] = []
        self._seen: dict[int, float] = {}
        self.weight_given, self.has_failed = 0.0, False

    def weight_of(self, index: int, divisor: float, counting: Counting | None) -> float:
        """A part's weight. ``counting`` is that of its loss's one cross-entropy, if it has one."""
        self._seen[index] = divisor
        if divisor and not self._divisors:
            self._divisors = self._foresee(index, divisor, counting)
        if not self._divisors:
            return 0.0
        self.has_failed |= not self._fits(self._divisors)
        weight = self._weight * divisor / sum(self._divisors)
        self.weight_given += weight
        return weight

    def _foresee(self, index: int, divisor: float, counting: Counting | None) -> list[float]:
        for shifted in self._shifts if self._labels else ():
            if counting is not None:
                divisors = list(map(counting._replace(shifted=shifted).total, self._labels))
                if self._fits(divisors):
                    self._shifts = [shifted, not shifted]
                    return divisors
        own = self._samples[index]
        return [divisor * samples / own if own else divisor for samples in self._samples]

    def _fits(self, divisors: Sequence[float]) -> bool:
        return all(math.isclose(divisors[at], x, rel_tol=1e-4) for at, x in self._seen.items())
