"""A batch as the step will see it: whole, or in parts of some size."""

import functools
import math
import operator
from collections import Counter
from typing import Any, NamedTuple

from torch import nn

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._shared.context import Splitter
from lightning_efficient.activations.planner.extent import TOTAL, Extent, extent_of

_NEXT_SIZE = 0.85  # closer sizes than this differ too little to be worth a prediction each


class Parts(NamedTuple):
    """One way to split a batch.

    Attributes:
        number: How many parts there are.
        arguments: What the step is given for the largest.
        extent: Covers each of them.
    """

    number: int
    arguments: tuple[Any, ...]
    extent: Extent


class Batch:
    """The arguments of a step, which are none if the step refers to its batch by itself."""

    def __init__(
        self, arguments: tuple[Any, ...], splitter: Splitter | None, model: nn.Module
    ) -> None:
        self._model = model
        self.arguments, self._splitter = arguments, splitter if arguments else None
        whole = Parts(1, arguments, extent_of(arguments[0] if arguments else ()))
        self._parts: dict[int | None, Parts] = {None: whole}

    @property
    def is_open_to_choice(self) -> bool:
        """Whether the plan may set the size of the parts."""
        return self._splitter is not None and self._splitter.is_automatic

    @functools.cached_property
    def mixes_samples(self) -> bool:
        """Whether splitting changes the gradient, as it does with batch norm."""
        return any(
            torch_wrappers.is_batch_norm(each) and each.training for each in self._model.modules()
        )

    def sizes(self) -> list[int | None]:
        """The sizes of parts that may be used, from the largest. None is no splitting."""
        if self._splitter is None:
            return [None]
        if not self._splitter.is_automatic:
            return [self._splitter.size]
        if not self._splitter.can_cut(self.arguments[0]):
            return [None]
        samples = max(self._splitter.count(self.arguments[0]), 1)
        sizes = [min(self._splitter.size or samples, samples)]
        while sizes[-1] > 1:
            number = math.ceil(samples / math.floor(sizes[-1] * _NEXT_SIZE))
            sizes.append(math.ceil(samples / number))  # as even as that many parts can be
        return [*sizes]

    def in_parts(self, size: int | None) -> Parts:
        """The batch in parts of at most ``size`` samples."""
        if size not in self._parts:
            assert self._splitter is not None
            assert size is not None
            if not self._splitter.can_cut(self.arguments[0]):
                return self._parts[None]
            parts = self._splitter.parts(self.arguments[0], size)
            extents = list(map(extent_of, parts))
            largest = parts[extents.index(max(extents, key=_entries))]
            covering: Extent = functools.reduce(operator.or_, extents, Counter())
            self._parts[size] = Parts(len(parts), (largest,), covering)
        return self._parts[size]


def _entries(extent: Extent) -> int:
    return sum(size for (_, dimension), size in extent.items() if dimension == TOTAL)
