"""Running a step to learn which tensors are alive when."""

import functools
from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch

from lightning_efficient.activations.planner.allocator import Scratch
from lightning_efficient.activations.planner.observer import Observer
from lightning_efficient.activations.planner.surroundings import Surroundings
from lightning_efficient.activations.planner.trace import (
    Trace,
    timeline,
)
from lightning_efficient.activations.planner.traced_calls import (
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

Probe: TypeAlias = Callable[[Observer], None]
"""Runs forward and backward inside the given mode, and leaves no mark."""


def measure_peak(
    probe: Probe,
    forwards: Mapping[str, CheckpointedForward],
    device: torch.device,
    scratch: Scratch,
    surroundings: Surroundings,
) -> int:
    """The most bytes that the step and its surroundings hold at once."""
    tracker, unseen = Tracker(device, scratch, measures=False), 0
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        _rehearse(probe, tracker, forwards, Recomputation)
        unseen = torch.cuda.max_memory_allocated(device) - before - max(tracker.usage, default=0)
    else:
        _rehearse(probe, tracker, forwards, functools.partial(MeasuredRecomputation, tracker))
    trace = tracker.trace
    around = timeline((span for _, span in surroundings.spans(trace)), trace.ticks)
    return int((around + around.new_tensor([*tracker.usage, 0])).max()) + max(unseen, 0)


def measure_call(function: Callable[[], object], device: torch.device) -> int:
    """The most bytes that a function's tensors hold at once."""
    with (tracker := Tracker(device, Scratch(device.type), measures=False)):
        function()
    return max(tracker.usage, default=0)


def trace_step(
    probe: Probe, forwards: Mapping[str, CheckpointedForward], device: torch.device
) -> Trace:
    """Record a step that recomputes every block, and so needs about the least memory possible."""
    for forward in forwards.values():
        forward.choose(RECOMPUTE)
    scratch = Scratch(device.type)
    for _ in range(2):  # a block keeps its activations in the call that first writes to a tensor
        tracker = Tracker(device, scratch, measures=True)
        traced = functools.partial(TracedRecomputation, tracker)
        _rehearse(probe, tracker, forwards, traced)
        if tracker.is_typical:
            break
    return tracker.trace


def _rehearse(
    probe: Probe,
    tracker: Tracker,
    forwards: Mapping[str, CheckpointedForward],
    recomputation: Callable[..., Recomputation],
) -> None:
    for name, forward in forwards.items():
        forward.rehearse_with(functools.partial(recomputation, name))
    try:
        probe(tracker)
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
