"""The record of one training step, from which its memory under any plan can be predicted.

Time is counted in ticks, one to an operator. A span includes its start and excludes its end.
"""

import sys
from dataclasses import dataclass, field

from lightning_efficient.activations.allocator import Scratch
from lightning_efficient.activations.operators import Speeds
from lightning_efficient.activations.selective import OperatorKey

NEVER = sys.maxsize


@dataclass(eq=False)
class Allocation:
    """A storage, and the span for which it lives if no block holds on to it."""

    size: int
    start: int
    end: int = NEVER
    shape: tuple[int, ...] = ()
    """Of the tensor that it was made for. A kernel's scratch space has none."""


@dataclass
class Operation:
    """One operator of a block's forward pass. A keepable one's result can stand in for it."""

    key: OperatorKey
    tick: int
    seconds: float
    flops: int
    allocations: list[Allocation]
    scratch: int
    keepable: bool


@dataclass
class Replay:
    """A recomputation, and the second copies of saved tensors that backward took from it."""

    tick: int
    copies: dict[Allocation, Allocation] = field(default_factory=dict)


@dataclass(eq=False)
class BlockCall:
    """One call of a block, from its forward pass to its last recomputation."""

    name: str
    start: int
    operations: list[Operation] = field(default_factory=list)
    last_save: int = 0
    """A recomputation stops here: backward needs nothing from later operators."""
    saved: dict[Allocation, int] = field(default_factory=dict)
    """What autograd saves within the block, and when it lets go."""
    inputs: list[Allocation] = field(default_factory=list)
    copied_bytes: int = 0
    released: int = NEVER
    """When a recomputing block lets go of its inputs and of the copies of its state."""
    replays: list[Replay] = field(default_factory=list)
    communicates: bool = False
    has_compiled_operator: bool = False
    """Whether it runs one such as FlexAttention, which is not compiled under a dispatch mode."""

    @property
    def replayed(self) -> list[Operation]:
        """The operators that a recomputation reaches."""
        return [operation for operation in self.operations if operation.tick < self.last_save]


@dataclass
class Trace:
    """The allocations and the block calls of one step."""

    speeds: Speeds
    scratch: Scratch
    ticks: int = 0
    allocations: list[Allocation] = field(default_factory=list)
    calls: list[BlockCall] = field(default_factory=list)
    gradients: set[Allocation] = field(default_factory=set)
    logits_shape: tuple[int, ...] = ()
    """Of the largest tensor that went into a log-softmax."""
