"""A batch's size, and the ways to split it."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from lightning_efficient._shared.context import SplitsBatches
from lightning_efficient._shared.generators import is_array
from lightning_efficient._shared.tensors import is_plain
from lightning_efficient._shared.trees import contents_of, leaves
from lightning_efficient.activations.planner.tracker import Tracker

TOTAL = "total"

BatchExtent: TypeAlias = Counter[tuple[Hashable, int | str]]
"""For each field of a batch, its size along each dimension and in all. ``<=`` compares two."""

_NEXT_SIZE = 0.85  # closer sizes than this differ too little to be worth a prediction each


def extent_of(batch: Any, *, lists_samples: bool = False) -> BatchExtent:
    """Measure what a batch holds. If it is a sequence, that is of fields unless said otherwise."""
    extent: BatchExtent = Counter()
    has_fields = _is_sequence(batch) and not lists_samples
    _add(extent, dict(enumerate(batch)) if has_fields else batch, (), ())
    return extent


def _add(
    extent: BatchExtent, value: Any, field: tuple[Hashable, ...], path: tuple[int, ...]
) -> None:
    if isinstance(value, Tensor):
        _add_shape(extent, (value.numel(),) if value.is_nested else value.shape, field)
    elif is_array(value):
        _add_shape(extent, value.shape, field)
    elif isinstance(value, str):
        _add_shape(extent, (len(value),), field)
    elif id(value) not in path and (contents := contents_of(value)):
        # The items of a list are samples, so they count as one field: two lists of images of
        # various sizes would otherwise hardly ever cover one another.
        if is_list := _is_sequence(value):
            _add_shape(extent, (len(value),), (*field, "length"))
        for key, part in contents.items():
            _add(extent, part, field if is_list else (*field, key), (*path, id(value)))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) or type(value) is tuple  # a named tuple has fields


def _add_shape(extent: BatchExtent, shape: Sequence[int], field: tuple[Hashable, ...]) -> None:
    extent[field, TOTAL] += math.prod(shape)
    for dimension, size in enumerate(shape):
        extent[field, dimension] = max(size, extent[field, dimension])


class SplitBatch(NamedTuple):
    """One way to split a batch.

    Attributes:
        number: How many parts there are.
        arguments: What the step is given for the largest.
        extent: Covers each of them.
    """

    number: int
    arguments: tuple[Any, ...]
    extent: BatchExtent


class SplittableBatch:
    """The arguments of a step, which are none if the step refers to its batch by itself."""

    def __init__(self, arguments: tuple[Any, ...], splitter: SplitsBatches | None) -> None:
        self.arguments, self._splitter = arguments, splitter if arguments else None

    @functools.cached_property
    def _lists_samples(self) -> bool:
        """Whether the batch is a sequence of which a part has fewer items."""
        if (splitter := self._splitter) is None or not _is_sequence(batch := self.arguments[0]):
            return False
        with suppress(TypeError, ValueError):  # `split` may return anything
            return splitter.count(batch) == len(batch) and len(splitter.parts(batch, 1)[0]) == 1
        return False

    @functools.cached_property
    def _parts(self) -> dict[int | None, SplitBatch]:
        batch = self.arguments[0] if self.arguments else ()
        extent = extent_of(batch, lists_samples=self._lists_samples)
        return {None: SplitBatch(1, self.arguments, extent)}

    @property
    def is_open_to_choice(self) -> bool:
        """Whether the plan may set the size of the parts."""
        return self._splitter is not None and self._splitter.is_automatic

    @property
    def obstacle(self) -> str | None:
        """Why it must run whole, if parts would not be exact."""
        return None if self._splitter is None else self._splitter.obstacle

    @property
    def samples(self) -> int | None:
        """How many it has, if that shows."""
        if self._splitter is not None and self._splitter.can_cut(self.arguments[0]):
            return self._splitter.count(self.arguments[0])
        extent = self.in_parts(None).extent
        return max((size for (_, axis), size in extent.items() if axis == 0), default=None)

    def is_cut_inside(self, size: int | None) -> bool:
        """Whether the step then sees the whole batch, and only its modules run in parts."""
        is_split = self.in_parts(size).number > 1
        return is_split and self._splitter is not None and self._splitter.cuts_inside

    def rehearsals_copy(self, size: int | None) -> int:
        """Its bytes, if it is of the whole batch. That of a part is small beside its graph."""
        given = leaves(self.arguments) if self.is_cut_inside(size) else ()
        return sum(each.nbytes for each in given if isinstance(each, Tensor) and is_plain(each))

    def rehearsing(self, size: int | None, tracker: Tracker) -> AbstractContextManager[None]:
        """Surrounds a rehearsal of the step on what ``in_parts`` gives it."""
        if size is None or self._splitter is None or not self.is_cut_inside(size):
            return nullcontext()
        tracker.sees_whole = True
        return self._splitter.rehearsing_inside(self.arguments[0], size, tracker.in_part)

    def sizes(self) -> list[int | None]:
        """The sizes of parts that may be used, from the largest. None is no splitting."""
        if self._splitter is None:
            return [None]
        if not self._splitter.is_automatic:
            return [self._splitter.size]
        if not self._splitter.can_cut(self.arguments[0]):
            return [None]
        samples = max(self._splitter.count(self.arguments[0]), 1)
        if self.obstacle is not None:
            return [samples]
        sizes = [min(self._splitter.size or samples, samples)]
        while sizes[-1] > 1:
            number = math.ceil(samples / math.floor(sizes[-1] * _NEXT_SIZE))
            sizes.append(math.ceil(samples / number))  # as even as that many parts can be
        return [*sizes]

    def in_parts(self, size: int | None) -> SplitBatch:
        """The batch in parts of at most ``size`` samples."""
        if size not in self._parts:
            assert self._splitter is not None
            assert size is not None
            if not self._splitter.can_cut(self.arguments[0]):
                return self._parts[None]
            parts = self._splitter.parts(self.arguments[0], size)
            extents = [extent_of(each, lists_samples=self._lists_samples) for each in parts]
            largest = parts[extents.index(max(extents, key=_entries))]
            given = self.arguments if self._splitter.cuts_inside else (largest,)
            covering: BatchExtent = functools.reduce(operator.or_, extents, Counter())
            self._parts[size] = SplitBatch(len(parts), given, covering)
        return self._parts[size]


def _entries(extent: BatchExtent) -> int:
    return sum(size for (_, dimension), size in extent.items() if dimension == TOTAL)
