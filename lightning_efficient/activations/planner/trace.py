"""The record of one training step, from which its memory under any plan can be predicted.

Time is counted in ticks, one to an operator. A span includes its start and excludes its end.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from lightning_efficient.activations.operators import Speeds
from lightning_efficient.activations.planner.allocator import Scratch
from lightning_efficient.activations.selective import OperatorKey

NEVER = sys.maxsize

Span: TypeAlias = tuple[int, int, int]
"""Bytes, and the ticks from which and until which they are in use."""


@dataclass(eq=False)
class Allocation:
    """A storage, and the span for which it lives if no block holds on to it."""

    size: int
    start: int
    end: int = NEVER
    shape: tuple[int, ...] = ()
    """Of the tensor that it was made for. A kernel's scratch space has none."""
    is_fixed: bool = False
    """Whether its size follows from a parameter's, as a cast's or a gradient's does."""
    is_of_fsdp: bool = False
    """Whether it is a gathered weight, or a buffer of one of FSDP2's collectives."""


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
    outputs: list[Allocation] = field(default_factory=list)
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


class Gradient(NamedTuple):
    """A parameter's gradient, and the tick at which it is complete."""

    size: int
    tick: int


class Absence(NamedTuple):
    """A block that the step skipped. It is planned for as if it had run like ``sibling``.

    Attributes:
        start: When it would have run.
        backward: When its backward pass would have run.
        is_last: Whether no other block would have run after it before that same tick.
    """

    sibling: str
    start: int
    backward: int
    is_last: bool


@dataclass
class Trace:
    """The allocations and the block calls of one step."""

    speeds: Speeds
    scratch: Scratch
    ticks: int = 0
    allocations: list[Allocation] = field(default_factory=list)
    calls: list[BlockCall] = field(default_factory=list)
    backward_start: int = 0
    gradients: dict[int, Gradient] = field(default_factory=dict)
    """By the id of the parameter. Their allocations end where ``.grad`` would take them over."""
    outputs: set[Allocation] = field(default_factory=set)
    """What the step returns beside its loss."""
    absences: dict[str, Absence] = field(default_factory=dict)
    work: list[float] = field(default_factory=list)
    """The seconds of each kernel, beyond its launch."""
    communicated_bytes: int = 0
    """Of the weights that FSDP2 gathers, and the gradients that it reduces."""
    reads_gradients: bool = False
    """Whether its forward pass looks at a parameter's ``.grad``."""
    logits_shape: tuple[int, ...] = ()
    """Of the largest tensor that went into a log-softmax."""


def timeline(spans: Iterable[Span], ticks: int) -> Tensor:
    """The bytes in use at each tick of a step, and at one more for the optimizer."""
    length = ticks + 1
    real = [span for span in spans if span[1] < span[2]]
    sizes, starts, ends = torch.tensor(real, dtype=torch.long, device="cpu").view(-1, 3).T
    steps = sizes.new_zeros(length + 1)
    steps.index_add_(0, starts.clamp(max=length), sizes)
    steps.index_add_(0, ends.clamp(max=length), -sizes)
    return torch.cumsum(steps[:length], dim=0)
