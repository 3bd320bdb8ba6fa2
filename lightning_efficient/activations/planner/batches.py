"""A batch's size, the ways to split it, and scaling a trace to a batch of another size."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from lightning_efficient._shared.context import SplitsBatches
from lightning_efficient._shared.generators import is_array
from lightning_efficient._shared.tensors import is_plain
from lightning_efficient._shared.trees import contents_of, leaves
from lightning_efficient.activations.planner.trace import (
    Allocation,
    BlockCall,
    Operation,
    Replay,
    Trace,
)
from lightning_efficient.activations.planner.tracker import Tracker

TOTAL = "total"

BatchExtent: TypeAlias = Counter[tuple[Hashable, int | str]]
"""For each field of a batch, its size along each dimension and in all. ``<=`` compares two."""

_NEXT_SIZE = 0.85  # closer sizes than this differ too little to be worth a prediction each


def extent_of(batch: Any) -> BatchExtent:
    """Measure the tensors, arrays, strings and lists in a batch."""
    extent: BatchExtent = Counter()
    _add(extent, dict(enumerate(batch)) if isinstance(batch, list) else batch, (), ())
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
        if is_list := isinstance(value, list):
            _add_shape(extent, (len(value),), (*field, "length"))
        for key, part in contents.items():
            _add(extent, part, field if is_list else (*field, key), (*path, id(value)))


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
        whole = SplitBatch(1, arguments, extent_of(arguments[0] if arguments else ()))
        self._parts: dict[int | None, SplitBatch] = {None: whole}

    @property
    def is_open_to_choice(self) -> bool:
        """Whether the plan may set the size of the parts."""
        return self._splitter is not None and self._splitter.is_automatic

    @property
    def obstacle(self) -> str | None:
        """Why it must run whole, if parts would not be exact."""
        return None if self._splitter is None else self._splitter.obstacle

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
            extents = list(map(extent_of, parts))
            largest = parts[extents.index(max(extents, key=_entries))]
            given = self.arguments if self._splitter.cuts_inside else (largest,)
            covering: BatchExtent = functools.reduce(operator.or_, extents, Counter())
            self._parts[size] = SplitBatch(len(parts), given, covering)
        return self._parts[size]


def _entries(extent: BatchExtent) -> int:
    return sum(size for (_, dimension), size in extent.items() if dimension == TOTAL)


@dataclass
class TracedBatch:
    """A trace, the part and the batch that it is of, and how its plan then measured."""

    extent: BatchExtent
    whole: BatchExtent
    trace: Trace
    measured_peak: int | None = None
    unforeseen: int = 0


@dataclass(frozen=True)
class BatchGrowth:
    """How one batch compares with another.

    Attributes:
        linear: The ratio of their entries, with which most tensors grow.
        by_size: The ratio along each dimension, by the size that it had.
        stretch: The product of those above one, for all dimensions but the samples'.
        of_whole: How the whole batches compare, if the trace's step saw one.
    """

    linear: float
    by_size: Mapping[int, float] = field(default_factory=dict)
    stretch: float = 1.0
    of_whole: "BatchGrowth | None" = None

    @property
    def distance(self) -> float:
        """Zero for batches of the same shape."""
        own = abs(math.log(self.linear)) + math.log(max([self.stretch, *self.by_size.values()]))
        return own + (0 if self.of_whole is None else self.of_whole.distance)

    def of_shape(self, shape: tuple[int, ...]) -> float:
        """A table of pairs, such as attention's scores, grows with the length once more."""
        if len(shape) < 2 or min(shape[-2:]) == 1:
            return self.linear
        rows, columns = (self.by_size.get(size) for size in shape[-2:])
        if rows and columns:
            return self.linear * max(min(rows, columns), 1)
        # A length may be derived from the batch's, as that of an image's patches is.
        return self.linear * (self.stretch if shape[-1] == shape[-2] else 1)


def nearest_trace(
    traces: Iterable[TracedBatch], batch: SplittableBatch, size: int | None
) -> tuple[TracedBatch, BatchGrowth] | None:
    """The first of those that best stand for the batch in parts of this size, and its growth."""
    comparable, is_inside = [], batch.is_cut_inside(size)
    for each in traces:
        if (growth := growth_between(each.extent, batch.in_parts(size).extent)) is not None:
            if has_parts := bool(each.trace.part_graphs):
                of_whole = growth_between(each.whole, batch.in_parts(None).extent)
                growth = replace(growth, of_whole=of_whole)
            comparable.append(((has_parts != is_inside, growth.distance), each, growth))
    return min(comparable, key=operator.itemgetter(0))[1:] if comparable else None


def growth_between(before: BatchExtent, after: BatchExtent) -> BatchGrowth | None:
    """None if the batches cannot be compared, because one has a field that the other lacks."""
    if (+before).keys() != (+after).keys():
        return None
    by_size: dict[int, float] = {}
    of_samples: dict[int, float] = {}  # it yields to a length that happens to be the same
    totals, stretches = {}, dict.fromkeys((name for name, _ in +before), 1.0)
    for (name, dimension), size in (+before).items():
        ratio = after[name, dimension] / size
        if dimension == TOTAL:
            totals[name] = ratio
        else:
            ratios = by_size if dimension else of_samples
            ratios[size] = max(ratio, ratios.get(size, 0))
            stretches[name] *= max(ratio, 1) if dimension else 1
    # A scalar, or a label for each sample, says nothing of memory beside the samples themselves.
    samples = {1, *(before[name, 0] for name in totals if before[name, 1] > 1)}
    telling = [ratio for name, ratio in totals.items() if before[name, TOTAL] not in samples]
    linear = max(telling or totals.values(), default=1.0)
    return BatchGrowth(linear, of_samples | by_size, max(stretches.values(), default=1.0))


def grown(trace: Trace, growth: BatchGrowth) -> Trace:
    """The same operators, on tensors of the other batch's sizes."""
    if growth.distance == 0:
        return trace
    linear, launch = growth.linear, trace.speeds.seconds_per_operator

    @functools.cache
    def allocation(old: Allocation) -> Allocation:
        own = (old.is_of_whole and growth.of_whole) or growth
        factor = 1 if old.is_fixed else own.of_shape(old.shape)
        return replace(old, size=math.ceil(old.size * factor))

    def operation(old: Operation) -> Operation:
        return replace(
            old,
            seconds=launch + (old.seconds - launch) * linear,
            flops=math.ceil(old.flops * linear),
            allocations=list(map(allocation, old.allocations)),
            scratch=math.ceil(old.scratch * linear),
        )

    def call(old: BlockCall) -> BlockCall:
        return replace(
            old,
            operations=list(map(operation, old.operations)),
            saved={allocation(each): until for each, until in old.saved.items()},
            inputs=list(map(allocation, old.inputs)),
            outputs=list(map(allocation, old.outputs)),
            copied_bytes=math.ceil(old.copied_bytes * max(linear, 1)),
            replays=[
                Replay(replay.tick, {allocation(a): copy for a, copy in replay.copies.items()})
                for replay in old.replays
            ],
        )

    return replace(
        trace,
        allocations=list(map(allocation, trace.allocations)),
        calls=list(map(call, trace.calls)),
        outputs=set(map(allocation, trace.outputs)),
        work=[seconds * linear for seconds in trace.work],
    )
