"""Running a step to learn which tensors are alive when."""

import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, UntypedStorage

from lightning_efficient import _private
from lightning_efficient.activations import operators
from lightning_efficient.activations.recompute import Recomputation
from lightning_efficient.activations.state import HeldTensor, is_plain
from lightning_efficient.activations.structures import tensors_in
from lightning_efficient.activations.trace import (
    NEVER,
    Allocation,
    BlockCall,
    Operation,
    Replay,
    Trace,
)
from lightning_efficient.activations.wrap import RECOMPUTE, CheckpointedForward

_BUILT_IN = frozenset({"aten", "prim", "profiler", "c10d", "_c10d_functional"})

Probe: TypeAlias = Callable[[_private.DispatchMode], Sequence[Tensor | None]]
"""Runs forward and backward inside the given mode, leaves no mark, and returns the gradients."""


def measure_peak(
    probe: Probe, forwards: Mapping[str, CheckpointedForward], device: torch.device
) -> int:
    """The most bytes that the step holds at once, beyond what was there before it."""
    tracker = _Tracker(device)
    with _recomputing_with(forwards, lambda _: functools.partial(_MeasuredRecomputation, tracker)):
        if device.type != "cuda":
            probe(tracker)
            return tracker.peak
        # The allocator also sees the workspaces of cuDNN and of attention.
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        probe(tracker)
        return max(tracker.peak, torch.cuda.max_memory_allocated(device) - before)


def trace_step(
    probe: Probe, forwards: Mapping[str, CheckpointedForward], device: torch.device
) -> Trace:
    """Record a step that recomputes every block, and so needs about the least memory possible."""
    tracker = _Tracker(device)
    for forward in forwards.values():
        forward.choose(RECOMPUTE)
    with _recomputing_with(
        forwards, lambda name: functools.partial(_TracedRecomputation, tracker, name)
    ):
        gradients = probe(tracker)
    tracker.trace.gradients.update(filter(None, map(tracker.find, tensors_in(gradients))))
    return tracker.trace


@contextmanager
def _recomputing_with(
    forwards: Mapping[str, CheckpointedForward],
    factory_for: Callable[[str], Callable[..., Recomputation]],
) -> Iterator[None]:
    for name, forward in forwards.items():
        forward.recomputation = factory_for(name)
    try:
        yield
    finally:
        for forward in forwards.values():
            forward.recomputation = Recomputation


class _Tracker(_private.DispatchMode):
    """Notes the birth and the death of every storage that an operator makes on one device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = Trace(operators.speeds_of(device.type))
        self.peak = 0
        self.call: BlockCall | None = None
        self.is_paused = False
        # Each checkpoint holds the CPU generator's state, in a tensor that no operator makes.
        self.random_state_bytes = torch.get_rng_state().nbytes if device.type == "cpu" else 0
        self._device_type = device.type
        self._live_bytes = 0
        self._live: dict[int, Allocation] = {}
        self._seen: Counter[str] = Counter()
        self._moved: weakref.WeakValueDictionary[tuple[Allocation, int], UntypedStorage]
        self._moved = weakref.WeakValueDictionary()

    def find(self, tensor: Tensor) -> Allocation | None:
        return self._live.get(id(tensor.untyped_storage())) if is_plain(tensor) else None

    def watch(self, tensor: Tensor) -> Allocation:
        """An allocation that ends with the tensor's storage, but is not part of the trace."""
        storage = tensor.untyped_storage()
        allocation = Allocation(storage.nbytes(), self.trace.ticks, shape=tuple(tensor.shape))
        weakref.finalize(storage, lambda: setattr(allocation, "end", self.trace.ticks))
        return allocation

    def reserve(self, size: int) -> None:
        self._live_bytes += size

    def move(self, held: HeldTensor, allocation: Allocation) -> None:
        """Give a block an untracked copy of its input, so that the original dies in its own time.

        Blocks that share an input, such as a mask, share the copy.
        """
        value, key = held.value, (allocation, held.version)
        if (storage := self._moved.get(key)) is None:
            storage = self._moved[key] = value.untyped_storage().clone()
        held.share(
            value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())
        )

    @contextmanager
    def observing(self, call: BlockCall | None, *, paused: bool) -> Iterator[None]:
        before = self.call, self.is_paused, self._seen
        self.call, self.is_paused, self._seen = call, paused, Counter()
        try:
            yield
        finally:
            self.call, self.is_paused, self._seen = before

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        name, arguments = operators.name_of(func), (*args, *kwargs.values())
        if self._device_type == "cpu" and _is_custom_cpu_operator(func, arguments):
            with _Tracker(torch.device("cpu")) as inner:
                result = _private.run_cpu_kernel(func, args, kwargs)
            scratch = inner.peak - inner._live_bytes
        else:
            result = func(*args, **kwargs)
            scratch = operators.estimate_scratch(name, arguments, result)
        written = list(tensors_in(_private.written_arguments(func, args, kwargs)))
        self._record(name, arguments, written, result, scratch)
        return result

    def _record(
        self, name: str, args: Sequence[Any], written: list[Tensor], result: Any, scratch: int
    ) -> None:
        trace, tick = self.trace, self.trace.ticks
        given = {id(tensor.untyped_storage()) for tensor in tensors_in(args) if is_plain(tensor)}
        allocations = [
            self._allocate(tensor)
            for tensor in tensors_in(result)
            if is_plain(tensor) and tensor.device.type == self._device_type
            if id(tensor.untyped_storage()) not in given and self.find(tensor) is None
        ]
        if scratch:
            trace.allocations.append(Allocation(scratch, tick, tick + 1))
        self.peak = max(self.peak, self._live_bytes + scratch)
        moved = bool(allocations or written)
        seconds = operators.estimate_seconds(name, args, result, moved, trace.speeds)
        trace.seconds += seconds
        trace.ticks += 1
        if self.call is not None:
            flops = operators.count_flops(name, args, result)
            keepable = flops > 0 and bool(allocations)
            key = name, self._seen[name]
            self._seen[name] += 1
            self._disqualify(self.call, written)
            self.call.operations.append(
                Operation(key, tick, seconds, flops, allocations, scratch, keepable)
            )
            self.call.communicates |= name.startswith("c10d::")
        elif name == "_log_softmax":
            trace.logits_shape = max(trace.logits_shape, tuple(result.shape), key=math.prod)

    def _disqualify(self, call: BlockCall, written: list[Tensor]) -> None:
        """A result that is overwritten cannot stand in for its operator."""
        for allocation in filter(None, map(self.find, written)):
            if allocation.start >= call.start:
                for operation in reversed(call.operations):
                    if operation.tick == allocation.start:
                        operation.keepable = False
                        break

    def _allocate(self, tensor: Tensor) -> Allocation:
        storage = tensor.untyped_storage()
        allocation = self._live[id(storage)] = self.watch(tensor)
        self._live_bytes += allocation.size
        self.trace.allocations.append(allocation)
        weakref.finalize(storage, self._free, id(storage))
        return allocation

    def _free(self, storage_id: int) -> None:
        self._live_bytes -= self._live.pop(storage_id).size


def _is_custom_cpu_operator(func: Any, args: Sequence[Any]) -> bool:
    """Such an operator, torch's fused loss for one, is built from others and has temporaries."""
    if not isinstance(func, _private.Operator) or func.namespace in _BUILT_IN:
        return False
    tensors = list(tensors_in(args))
    return bool(tensors) and all(is_plain(tensor) and tensor.is_cpu for tensor in tensors)


class _MeasuredRecomputation(Recomputation):
    def __init__(self, tracker: _Tracker, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        tracker.reserve(tracker.random_state_bytes)
        weakref.finalize(self, tracker.reserve, -tracker.random_state_bytes)


class _Saved:
    """Autograd holds this for as long as it would hold the saved tensor."""

    def __init__(self, packed: Any, allocation: Allocation | None) -> None:
        self.packed = packed
        self.allocation = allocation


class _TracedRecomputation(Recomputation):
    """Traces a block as if it kept nothing, and notes what it would keep under each choice."""

    def __init__(self, tracker: _Tracker, name: str, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._tracker = tracker
        self._call = call = BlockCall(name, tracker.trace.ticks)
        call.copied_bytes = tracker.random_state_bytes
        tracker.trace.calls.append(call)
        weakref.finalize(self, lambda: setattr(call, "released", tracker.trace.ticks))

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._tracker.observing(None, paused=True):
            output = super().run(args, kwargs)
            for held in self.held:
                if held.copied:
                    self._call.copied_bytes += held.value.nbytes
                elif (allocation := self._tracker.find(held.value)) is not None:
                    self._call.inputs.append(allocation)
                    self._tracker.move(held, allocation)
        return output

    def run_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with (
            self._tracker.observing(self._call, paused=False),
            _watch_saves(self._tracker, self._call),
        ):
            return super().run_forward(args, kwargs)

    def run_again(self) -> None:
        self._call.replays.append(Replay(self._tracker.trace.ticks))
        self._tracker.trace.ticks += 1
        with self._tracker.observing(None, paused=True):
            super().run_again()


def _watch_saves(tracker: _Tracker, call: BlockCall) -> torch.autograd.graph.saved_tensors_hooks:
    checkpoint_pack, checkpoint_unpack = _private.saved_tensor_hooks()
    holders: Counter[Allocation] = Counter()

    def release(allocation: Allocation) -> None:
        holders[allocation] -= 1
        if not holders[allocation]:
            call.saved[allocation] = tracker.trace.ticks

    def pack(tensor: Tensor) -> _Saved:
        call.last_save = tracker.trace.ticks
        saved = _Saved(checkpoint_pack(tensor), tracker.find(tensor))
        if saved.allocation is not None:
            call.saved[saved.allocation] = NEVER
            holders[saved.allocation] += 1
            weakref.finalize(saved, release, saved.allocation)
        return saved

    def unpack(saved: _Saved) -> Tensor:
        with tracker.observing(None, paused=True):
            tensor = checkpoint_unpack(saved.packed)
        if saved.allocation is not None and saved.allocation.start >= call.start:
            call.replays[-1].copies[saved.allocation] = tracker.watch(tensor)
        return tensor

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
