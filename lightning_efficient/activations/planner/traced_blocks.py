"""Recomputed blocks that tell a tracker what they hold."""

import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_efficient._shared.trees import leaves
from lightning_efficient.activations.planner.operators import allocated_size
from lightning_efficient.activations.planner.trace import NEVER, Allocation, BlockCall, Replay
from lightning_efficient.activations.planner.tracker import Tracker
from lightning_efficient.activations.recompute import Recomputation
from lightning_efficient.activations.wrap import shape_of_input


class MeasuredRecomputation(Recomputation):
    """Counts the states of the CPU's generator, which are tensors that no operator makes."""

    def __init__(self, tracker: Tracker, *args: Any) -> None:
        super().__init__(*args)
        self._tracker = tracker

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = super().run(args, kwargs)
        size = self._snapshot.generator_bytes if self._is_repeatable else 0
        self._tracker.reserve(size)
        weakref.finalize(self, self._tracker.reserve, -size)
        return output


@dataclass(eq=False)
class _Saved:
    """Autograd holds this for as long as it would hold the saved tensor."""

    index: int
    allocation: Allocation | None


class TracedRecomputation(Recomputation):
    """Traces a block as if it kept nothing, and notes what it would keep under each choice."""

    def __init__(self, tracker: Tracker, name: str, *args: Any) -> None:
        super().__init__(name, *args)
        self._tracker = tracker
        self._traced = call = BlockCall(name, tracker.trace.ticks)
        self._holders: Counter[Allocation] = Counter()
        tracker.trace.calls.append(call)
        weakref.finalize(self, lambda: setattr(call, "released", tracker.trace.ticks))

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._traced.input_shape = shape_of_input(args, kwargs)
        with self._tracker.observing(None, paused=True):
            output = super().run(args, kwargs)
            if not self._is_repeatable:
                self._tracker.is_typical = False
                return output
            tensors = (leaf for leaf in leaves(output) if isinstance(leaf, Tensor))
            self._traced.outputs = list(filter(None, map(self._tracker.find, tensors)))
            self._traced.copied_bytes = self._snapshot.generator_bytes
            for held in self._snapshot.tensors:
                if held.copied:
                    size = allocated_size(held.value.nbytes, held.value.device.type)
                    self._traced.copied_bytes += size
                elif (allocation := self._tracker.find(held.value)) is not None:
                    self._traced.inputs.append(allocation)
                    self._tracker.move(held, allocation)
        return output

    def _run_first(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._tracker.observing(self._traced, paused=False):
            return super()._run_first(args, kwargs)

    def _pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(super()._pack(tensor), self._tracker.find(tensor))
        call, trace, holders = self._traced, self._tracker.trace, self._holders
        call.last_save = trace.ticks

        def release(allocation: Allocation) -> None:
            holders[allocation] -= 1
            if not holders[allocation]:
                call.saved[allocation] = trace.ticks

        if saved.allocation is not None:
            call.saved[saved.allocation] = NEVER
            holders[saved.allocation] += 1
            weakref.finalize(saved, release, saved.allocation)
        return saved

    def _unpack(self, saved: _Saved) -> Tensor:
        with self._tracker.observing(None, paused=True):
            tensor = super()._unpack(saved.index)
        allocation, call = saved.allocation, self._traced
        if allocation and allocation.start >= call.start and not self._tracker.find(tensor):
            call.replays[-1].copies[allocation] = self._tracker.watch(tensor)
        return tensor

    def _run_again(self) -> None:
        self._traced.replays.append(Replay(self._tracker.trace.ticks))
        self._tracker.trace.ticks += 1
        super()._run_again()
