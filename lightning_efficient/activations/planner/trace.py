"""The record of one training step, from which its memory under any plan can be predicted.

Time is counted in ticks, one to an operator. A span includes its start and excludes its end.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from lightning_efficient._compat.fsdp import local
from lightning_efficient.activations.blocks import own_class
from lightning_efficient.activations.logits.chunks import Chunk
from lightning_efficient.activations.planner.operators import DeviceSpeeds, ScratchSpace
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
    is_of_whole: bool = False
    """Whether it grows with the whole batch, in a step whose modules alone run in parts."""
    chunk: Chunk | None = None
    """If it is some rows of the logits, or a copy that only chunks need."""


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
    input_shape: tuple[int, ...] = ()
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


class SkippedBlock(NamedTuple):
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

    speeds: DeviceSpeeds
    scratch: ScratchSpace
    ticks: int = 0
    allocations: list[Allocation] = field(default_factory=list)
    calls: list[BlockCall] = field(default_factory=list)
    backward_start: int = 0
    optimizer_steps: list[int] = field(default_factory=list)
    """Those that the step takes itself, in manual optimization."""
    gradients: dict[int, Gradient] = field(default_factory=dict)
    """By the id of the parameter. Their allocations end where ``.grad`` would take them over."""
    outputs: set[Allocation] = field(default_factory=set)
    """What the step returns beside its loss."""
    skipped_blocks: dict[str, SkippedBlock] = field(default_factory=dict)
    work: list[float] = field(default_factory=list)
    """The seconds of each kernel, beyond its launch."""
    communicated_bytes: int = 0
    """Of the weights that FSDP2 gathers, and the gradients that it reduces."""
    part_graphs: list[tuple[int, int]] = field(default_factory=list)
    """For each call of a module that runs in parts, the ticks in which a part builds its graph."""
    reads_gradients: bool = False
    """Whether its forward pass looks at a parameter's ``.grad``."""
    logits_shape: tuple[int, ...] = ()
    """Of the largest tensor that went into a log-softmax whole."""
    products: int = 0
    """How many of a head's were put off, to run in chunks."""
    seconds_for_chunks: float = 0.0
    """Of the work that whole logits would spare."""
    has_batch_norm: bool = False
    layers_outside_blocks: int = 0
    """Of those that have trained parameters."""

    @property
    def first_input(self) -> tuple[str, int] | None:
        """The block that runs first, and the most entries that its input has in any call."""
        if not self.calls:
            return None
        name = self.calls[0].name
        return name, max(math.prod(call.input_shape) for call in self.calls if call.name == name)


def timeline(spans: Iterable[Span], ticks: int) -> Tensor:
    """The bytes in use at each tick of a step, and at one more for the optimizer."""
    length = ticks + 1
    real = [span for span in spans if span[1] < span[2]]
    sizes, starts, ends = torch.tensor(real, dtype=torch.long, device="cpu").view(-1, 3).T
    steps = sizes.new_zeros(length + 1)
    steps.index_add_(0, starts.clamp(max=length), sizes)
    steps.index_add_(0, ends.clamp(max=length), -sizes)
    return torch.cumsum(steps[:length], dim=0)


def note_skipped_blocks(trace: Trace, blocks: Mapping[str, nn.Module]) -> None:
    """Replace the calls of blocks that did less than their siblings with a ``SkippedBlock``.

    Under stochastic depth, another step may run them all. It makes no difference whether the model
    left a block out or the block returned early.
    """
    calls: defaultdict[str, list[BlockCall]] = defaultdict(list)
    for call in trace.calls:
        calls[call.name].append(call)
    products = {
        name: max((sum(op.flops > 0 for op in call.operations) for call in calls[name]), default=0)
        for name in blocks
    }
    families: defaultdict[tuple[str, type], list[str]] = defaultdict(list)
    for name, block in blocks.items():
        families[name.rpartition(".")[0], own_class(block)].append(name)

    for family in families.values():
        shapes = {name: _shapes(blocks[name]) for name in family}
        siblings = {}
        for name in family:
            alike = [other for other in family if shapes[other] == shapes[name]]
            if not any(products[other] for other in alike):
                alike = family
            fullest = max(alike[::-1], key=products.__getitem__)  # the first may need no gradient
            if products[name] < products[fullest] and not any(c.communicates for c in calls[name]):
                siblings[name] = fullest
        ran = [name for name in family if calls[name] and name not in siblings]
        for name, sibling in siblings.items():
            place = family.index(name)
            start, backward = _place(trace, [calls[n][0] for n in ran], _count(family[:place], ran))
            is_last = place + 1 == len(family) or family[place + 1] not in siblings
            trace.skipped_blocks[name] = SkippedBlock(sibling, start, backward, is_last)
            for parameter in blocks[name].parameters():
                if parameter.requires_grad:
                    trace.gradients.setdefault(
                        id(parameter), Gradient(local(parameter).nbytes, backward)
                    )
    trace.calls = [call for call in trace.calls if call.name not in trace.skipped_blocks]


def _shapes(block: nn.Module) -> list[Hashable]:
    return [(parameter.shape, parameter.requires_grad) for parameter in block.parameters()]


def _count(names: list[str], among: list[str]) -> int:
    return sum(name in among for name in names)


def _place(trace: Trace, calls: list[BlockCall], earlier: int) -> tuple[int, int]:
    """The ticks of the two passes of a block that follows this many of the calls."""
    if earlier:
        before = calls[earlier - 1]
        start = before.operations[-1].tick + 1 if before.operations else before.start
        if before.replays:
            return start, before.replays[0].tick - 1
    else:
        start = calls[0].start
    ends = [call.released for call in calls[earlier:] if call.replays]
    return start, min(max(ends, default=trace.backward_start), trace.ticks - 1)
