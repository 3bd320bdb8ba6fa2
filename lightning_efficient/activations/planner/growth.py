"""Scaling a trace to a batch of another size, or to logits that are whole."""

import functools
import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lightning_efficient.activations.planner.batches import TOTAL, BatchExtent, SplittableBatch
from lightning_efficient.activations.planner.trace import (
    Allocation,
    BlockCall,
    Operation,
    Replay,
    Trace,
)

_STEM = 4  # how many times as wide as its first block's input a network's images are taken to be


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
        enlarged: The factor by which the step itself has enlarged its batch since.
        widest_image: Any wider square is a table of pairs, which grows by that factor twice.
    """

    linear: float
    by_size: Mapping[int, float] = field(default_factory=dict)
    stretch: float = 1.0
    of_whole: "BatchGrowth | None" = None
    enlarged: float = 1.0
    widest_image: int = 0

    @property
    def distance(self) -> float:
        """Zero for batches of the same shape."""
        own = abs(math.log(self.linear)) + math.log(max([self.stretch, *self.by_size.values()]))
        return (
            own
            + abs(math.log(self.enlarged))
            + (0 if self.of_whole is None else self.of_whole.distance)
        )

    def of_shape(self, shape: tuple[int, ...]) -> float:
        """A table of pairs, such as attention's scores, grows with the length once more."""
        is_table = len(shape) > 1 and shape[-1] == shape[-2] > self.widest_image
        return self._with_batch(shape) * self.enlarged ** (1 + is_table)

    def _with_batch(self, shape: tuple[int, ...]) -> float:
        if len(shape) < 2 or min(shape[-2:]) == 1:
            return self.linear
        rows, columns = (self.by_size.get(size) for size in shape[-2:])
        if rows and columns:
            return self.linear * max(min(rows, columns), 1)
        # A length may be derived from the batch's, as that of an image's patches is.
        return self.linear * (self.stretch if shape[-1] == shape[-2] else 1)


class Enlargement(NamedTuple):
    """The input that the first block really got, from a part of this extent."""

    shape: tuple[int, ...]
    extent: BatchExtent

    def applied(self, source: TracedBatch, growth: BatchGrowth) -> BatchGrowth:
        """The growth from a trace, with what the batch's own does not explain."""
        to_part = growth_between(source.extent, self.extent)
        if to_part is None or not source.trace.calls:
            return growth
        traced = source.trace.calls[0].input_shape
        factor = math.prod(self.shape) / (max(math.prod(traced), 1) * to_part.linear)
        sides = [was for was, now in zip(traced[1:], self.shape[1:], strict=False) if was != now]
        widest = _STEM * max(sides) if len(sides) > 1 else 0
        of_whole = growth.of_whole and replace(
            growth.of_whole, enlarged=factor, widest_image=widest
        )
        return replace(growth, enlarged=factor, widest_image=widest, of_whole=of_whole)


def nearest_trace(
    traces: Iterable[TracedBatch], batch: SplittableBatch, size: int | None, in_chunks: bool
) -> tuple[TracedBatch, BatchGrowth] | None:
    """The first of those that best stand for the batch in parts of this size, and its growth."""
    comparable, is_inside = [], batch.is_cut_inside(size)
    for each in traces:
        if in_chunks and not each.trace.products:  # nothing tells where its logits came from
            continue
        if (growth := growth_between(each.extent, batch.in_parts(size).extent)) is not None:
            if has_parts := bool(each.trace.part_graphs):
                of_whole = growth_between(each.whole, batch.in_parts(None).extent)
                growth = replace(growth, of_whole=of_whole)
            rank = has_parts != is_inside, growth.distance, bool(each.trace.products)
            comparable.append((rank, each, growth))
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


def grown(trace: Trace, growth: BatchGrowth, in_chunks: bool) -> Trace:
    """The same operators, on tensors of the other batch's sizes."""
    if growth.distance == 0 and in_chunks == bool(trace.products):
        return trace
    linear, launch = growth.linear * growth.enlarged, trace.speeds.seconds_per_operator

    @functools.cache
    def allocation(old: Allocation) -> Allocation:
        own = (old.is_of_whole and growth.of_whole) or growth
        factor = 1 if old.is_fixed else own.of_shape(old.shape)
        if (chunk := old.chunk) is not None and not in_chunks:
            factor *= chunk.to_whole
        elif chunk is not None and not old.is_fixed:
            factor = min(factor * chunk.to_whole, chunk.to_full)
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
            input_shape=(math.ceil(math.prod(old.input_shape) * linear),),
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
        seconds_for_chunks=trace.seconds_for_chunks * linear * in_chunks,
    )
