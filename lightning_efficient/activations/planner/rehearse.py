"""Running a step to trace or measure it, without a mark on the model or the batch."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from lightning_efficient._compat.fsdp import is_dtensor
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.isolation import IsolationMode
from lightning_efficient._shared.local_fsdp import LocalFSDP
from lightning_efficient._shared.rehearsal import NeedsIterator, rehearsing
from lightning_efficient._shared.sharding import named_parameters
from lightning_efficient._shared.trees import leaves
from lightning_efficient.activations.planner.manual import (
    ManualStep,
    drop_gradient,
    rehearse_manual,
)
from lightning_efficient.activations.planner.operators import ScratchSpace
from lightning_efficient.activations.planner.predict import LoopMemory
from lightning_efficient.activations.planner.trace import Trace, timeline
from lightning_efficient.activations.planner.traced_blocks import (
    MeasuredRecomputation,
    TracedRecomputation,
)
from lightning_efficient.activations.planner.tracker import Tracker
from lightning_efficient.activations.recompute import Recomputation
from lightning_efficient.activations.wrap import (
    RECOMPUTE,
    TURN_OFF_OWN_CHECKPOINTS,
    CheckpointedForward,
)

Rehearsal: TypeAlias = Callable[[Tracker], None]
"""Runs forward and backward inside the given tracker, and leaves no mark."""


def measure_peak(
    rehearsal: Rehearsal,
    forwards: Mapping[str, CheckpointedForward],
    device: torch.device,
    scratch: ScratchSpace,
    loop_memory: LoopMemory,
) -> int:
    """The most bytes that the step and the loop around it hold at once."""
    tracker, unseen = Tracker(device, scratch, measures=False), 0
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        _run_tracked(rehearsal, tracker, forwards, Recomputation)
        unseen = torch.cuda.max_memory_allocated(device) - before - max(tracker.usage, default=0)
    else:
        _run_tracked(
            rehearsal, tracker, forwards, functools.partial(MeasuredRecomputation, tracker)
        )
    trace = tracker.trace
    around = timeline((span for _, span in loop_memory.spans(trace)), trace.ticks)
    return int((around + around.new_tensor([*tracker.usage, 0])).max()) + max(unseen, 0)


def measure_call(function: Callable[[], object], device: torch.device) -> int:
    """The most bytes that a function's tensors hold at once."""
    with (tracker := Tracker(device, ScratchSpace(device.type), measures=False)):
        function()
    return max(tracker.usage, default=0)


def trace_step(
    rehearsal: Rehearsal, forwards: Mapping[str, CheckpointedForward], device: torch.device
) -> Trace:
    """Record a step that recomputes every block, and so needs about the least memory possible."""
    for forward in forwards.values():
        forward.choose(RECOMPUTE)
    scratch = ScratchSpace(device.type)
    for _ in range(2):  # a block keeps its activations in the call that first writes to a tensor
        tracker = Tracker(device, scratch, measures=True)
        traced = functools.partial(TracedRecomputation, tracker)
        _run_tracked(rehearsal, tracker, forwards, traced)
        if tracker.is_typical:
            break
    return tracker.trace


def _run_tracked(
    rehearsal: Rehearsal,
    tracker: Tracker,
    forwards: Mapping[str, CheckpointedForward],
    recomputation: Callable[..., Recomputation],
) -> None:
    for name, forward in forwards.items():
        forward.rehearse_with(functools.partial(recomputation, name))
    try:
        rehearsal(tracker)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
        names = [f"`{name}`" for name, forward in forwards.items() if forward.has_own_checkpoint]
        raise ValueError(
            "The step cannot be rehearsed, because the model's own reentrant checkpointing is on "
            f"for {', '.join(names) or 'a part outside the blocks'}. "
            f"{TURN_OFF_OWN_CHECKPOINTS}, or give it `use_reentrant=False`."
        ) from error
    finally:
        for forward in forwards.values():
            forward.rehearse_with(None)


def rehearse_step(
    model: nn.Module,
    step: Callable[..., Any],
    tracker: Tracker,
    batch: Sequence[Any] = (),
    others: Sequence[Any] = (),
    manual: ManualStep | None = None,
) -> None:
    """Compute ``step(*batch)`` and its gradients inside ``tracker``, as if it had never happened.

    The step returns its loss, or a mapping with it, which lives through the backward pass as it
    does in Lightning. ``others`` are further objects that the step may change. A ``manual``
    step computes its gradients itself.
    """
    trainable = [each for each in named_parameters(model).values() if each.requires_grad]
    shards = LocalFSDP(isolation := IsolationMode(), tracker)
    with (
        torch.enable_grad(),
        rehearsing([model, *others], batch, isolation, shards) as own_batch,
        tracker,
    ):
        if manual is not None:
            rehearse_manual(model, own_batch, manual, tracker, shards)
            return
        with _watching_gradients(tracker, trainable):
            output = step(*own_batch)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not (isinstance(loss, Tensor) and loss.requires_grad and trainable):
            return
        for leaf in leaves(output):
            if isinstance(leaf, Tensor) and leaf is not loss:
                tracker.note_output(leaf)
        tracker.start_backward()
        if any(map(is_dtensor, trainable)):
            shards.backward(loss, lambda _, gradient: tracker.note_whole_gradient(gradient))
            return
        with ExitStack() as hooks:
            for parameter in trainable:
                drop = functools.partial(drop_gradient, tracker, parameter)
                hooks.enter_context(parameter.register_hook(drop))
            # Unlike `backward`, this neither touches `.grad` nor wakes DDP's reducer.
            torch.autograd.grad(loss, trainable, allow_unused=True)


@contextmanager
def _watching_gradients(tracker: Tracker, parameters: Sequence[Tensor]) -> Iterator[None]:
    attribute: Any = inspect.getattr_static(nn.Parameter, "grad")

    def read(parameter: Tensor) -> Any:
        tracker.note_gradient_read()
        return attribute.__get__(parameter)

    patches = Patches()
    for kind in {nn.Parameter, *map(type, filter(is_dtensor, parameters))}:
        patches.replace(kind, "grad", property(read, attribute.__set__, attribute.__delete__))
    try:
        yield
    finally:
        patches.restore()


def referred_batches(step: Any) -> list[Any]:
    """The batches that a function refers to, which it may change as it would an argument."""
    if isinstance(step, functools.partial):
        return [*step.args, *step.keywords.values(), *referred_batches(step.func)]
    if not inspect.isfunction(step):
        return []
    try:
        names = inspect.getclosurevars(step)
    except ValueError:  # a variable that has no value yet
        return []
    values = *names.nonlocals.values(), *names.globals.values(), *(step.__defaults__ or ())
    batches = [
        each for each in values if any(isinstance(leaf, Tensor | Iterator) for leaf in leaves(each))
    ]
    # No stand-in can take an iterator's place in a tuple that the function itself refers to.
    for leaf in leaves([each for each in batches if isinstance(each, tuple)]):
        if isinstance(leaf, Iterator):
            raise NeedsIterator(type(leaf).__name__)
    return batches
