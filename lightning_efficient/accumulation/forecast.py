"""Foreseeing what the later parts of a batch will divide their losses by."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lightning_efficient.accumulation.splitting import Part
from lightning_efficient.accumulation.terms import LabelCounting


class Forecast:
    """Shares a batch's weight among its parts by their divisors, from the first of those alone.

    Attributes:
        weight: That of the batch.
        has_failed: Some part's divisor was not the one foreseen.
    """

    def __init__(self) -> None:
        self._shifts = [False, True]  # the one that last fitted comes first

    def begin(self, parts: Sequence[Part], weight: float) -> None:
        """Start a batch, before a step can change it."""
        self.weight, self._samples = weight, [part.samples for part in parts]
        found = (_labels_in(part.batch) for part in parts if len(parts) > 1)
        self._labels = [labels.clone() for labels in found if isinstance(labels, Tensor)]
        self._divisors: list[float] = []
        self._seen: dict[int, float] = {}
        self.has_failed = False

    def weight_of(self, index: int, divisor: float, counting: LabelCounting | None) -> float:
        """A part's weight. ``counting`` is that of its loss's one cross-entropy, if it has one."""
        self._seen[index] = divisor
        if divisor and not self._divisors:
            self._divisors = self._foresee(index, divisor, counting)
        if not self._divisors:
            return 0.0
        self.has_failed |= not self._fits(self._divisors)
        return self.weight * divisor / sum(self._divisors)

    def _foresee(self, index: int, divisor: float, counting: LabelCounting | None) -> list[float]:
        for shifted in self._shifts if self._labels else ():
            if counting is not None:
                divisors = [
                    float(counting._replace(shifted=shifted).total(x)) for x in self._labels
                ]
                if self._fits(divisors):
                    self._shifts = [shifted, not shifted]
                    return divisors
        own = self._samples[index]
        return [divisor * samples / own if own else divisor for samples in self._samples]

    def _fits(self, divisors: Sequence[float]) -> bool:
        return all(math.isclose(divisors[at], x, rel_tol=1e-4) for at, x in self._seen.items())


def _labels_in(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch.get("labels")
    is_pair = isinstance(batch, list | tuple) and len(batch) == 2
    return getattr(batch, "labels", batch[1] if is_pair else None)
