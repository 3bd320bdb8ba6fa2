"""Estimating the trace of one batch from that of another, which spares a rehearsal."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from lightning_efficient.activations.planner.extent import TOTAL, Extent
from lightning_efficient.activations.planner.trace import (
    Allocation,
    BlockCall,
    Operation,
    Replay,
    Trace,
)


@dataclass(frozen=True)
class Growth:
    """How one batch compares with another.

    Attributes:
        linear: The ratio of their entries, with which most tensors grow.
        by_size: The ratio along each dimension, by the size that it had.
        stretch: The product of those above one, for all dimensions but the samples'.
    """

    linear: float
    by_size: Mapping[int, float] = field(default_factory=dict)
    stretch: float = 1.0

    @property
    def distance(self) -> float:
        """Zero for batches of the same shape."""
        return abs(math.log(self.linear)) + math.log(max([self.stretch, *self.by_size.values()]))

    def of_shape(self, shape: tuple[int, ...]) -> float:
        """A table of pairs, such as attention's scores, grows with the length once more."""
        if len(shape) < 2 or min(shape[-2:]) == 1:
            return self.linear
        rows, columns = (self.by_size.get(size) for size in shape[-2:])
        if rows and columns:
            return self.linear * max(min(rows, columns), 1)
        # A length may be derived from the batch's, as that of an image's patches is.
        return self.linear * (self.stretch if shape[-1] == shape[-2] else 1)


def growth_between(before: Extent, after: Extent) -> Growth | None:
    """None if the batches cannot be compared, because one has a field that the other lacks."""
    if (+before).keys() != (+after).keys():
        return None
    by_size: dict[int, float] = {}
    totals, stretches = {}, dict.fromkeys((name for name, _ in +before), 1.0)
    for (name, dimension), size in (+before).items():
        ratio = after[name, dimension] / size
        if dimension == TOTAL:
            totals[name] = ratio
        else:
            by_size[size] = max(ratio, by_size.get(size, 0))
            stretches[name] *= max(ratio, 1) if dimension else 1
    # A scalar, or a label for each sample, says nothing of memory beside the samples themselves.
    samples = {1, *(before[name, 0] for name in totals if before[name, 1] > 1)}
    telling = [ratio for name, ratio in totals.items() if before[name, TOTAL] not in samples]
    linear = max(telling or totals.values(), default=1.0)
    return Growth(linear, by_size, max(stretches.values(), default=1.0))


def grown(trace: Trace, growth: Growth) -> Trace:
    """The same operators, on tensors of the other batch's sizes."""
    if growth.distance == 0:
        return trace
    linear, launch = growth.linear, trace.speeds.seconds_per_operator

    @functools.cache
    def allocation(old: Allocation) -> Allocation:
        factor = 1 if old.is_fixed else growth.of_shape(old.shape)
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
