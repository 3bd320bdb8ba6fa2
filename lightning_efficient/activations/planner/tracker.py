"""Recording a trace: each operator, the life of each tensor, and what each block holds."""

import math
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from lightning_efficient._compat import torch_ops
from lightning_efficient._compat.fsdp import local
from lightning_efficient._compat.torch_ops import name_of
from lightning_efficient._shared.tensors import is_plain, tensors_in
from lightning_efficient._shared.write_history import HeldTensor
from lightning_efficient.activations.logits.chunks import Chunk
from lightning_efficient.activations.planner import operators
from lightning_efficient.activations.planner.operators import ScratchSpace, allocated_size
from lightning_efficient.activations.planner.trace import (
    Allocation,
    BlockCall,
    Gradient,
    Operation,
    Trace,
)

# How parts of a parameter's gradient become the whole.
_GRADIENT_JOINS = frozenset({"add", "_to_copy", "clone"})


class Tracker(torch_ops.DispatchMode):
    """Notes the birth and the death of every storage that an operator makes on one device."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device, scratch: ScratchSpace, *, measures: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = Trace(operators.speeds_of(device.type), scratch)
        self.usage: list[int] = []  # the bytes in use at each operator
        self.is_typical, self.sees_whole = True, False
        self._call: BlockCall | None = None
        self._chunk: Chunk | None = None
        self._is_paused = False
        self._scratch_of = scratch.measure if measures else scratch.known
        self._measures, self._device_type = measures, device.type
        self._joined_from: dict[Allocation, list[Allocation]] = {}
        self._weights: set[int] = set()  # the storages of the parameters seen so far
        self._live_bytes = 0
        self._live: dict[int, Allocation] = {}
        self._is_moving_weights = False
        self._seen: Counter[str] = Counter()
        self._moved: weakref.WeakValueDictionary[tuple[Allocation, int], UntypedStorage]
        self._moved = weakref.WeakValueDictionary()

    def note_gradient_read(self) -> None:
        """The forward pass has looked at a parameter's ``.grad``."""
        self.trace.reads_gradients = True

    def note_output(self, tensor: Tensor) -> None:
        """The step has returned this beside its loss."""
        self.trace.outputs.update(filter(None, [self.find(tensor)]))

    def start_backward(self) -> None:
        """The forward pass has ended."""
        self.trace.backward_start = self.trace.ticks

    def note_optimizer_step(self) -> None:
        """An optimizer would step now, which takes one tick."""
        self.trace.optimizer_steps.append(self.trace.ticks)
        self.usage.append(self._live_bytes)
        self.trace.ticks += 1

    def note_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        """A parameter's gradient is complete, and about to be freed."""
        is_here = is_plain(gradient) and gradient.device.type == self._device_type
        size = allocated_size(gradient.nbytes, self._device_type) if is_here else 0
        self.trace.gradients[id(parameter)] = Gradient(size, self.trace.ticks)
        self.note_whole_gradient(gradient)

    def note_whole_gradient(self, gradient: Tensor | None) -> None:
        """A gathered weight's gradient is complete, and stays until FSDP2 has reduced it."""
        if gradient is None:
            return
        parts = [self.find(gradient)]
        while parts:
            if (part := parts.pop()) is not None and math.prod(part.shape) == gradient.numel():
                part.is_fixed = True
                parts += self._joined_from.pop(part, [])

    def note_reduced_gradient(self, parameter: Tensor, shard: Tensor) -> None:
        """A sharded parameter's gradient is complete, and is freed once FSDP2 lets go of it."""
        trace, key = self.trace, id(parameter)
        size = local(parameter).untyped_storage().nbytes()  # both are padded alike

        def take_over() -> None:
            trace.gradients[key] = Gradient(size, trace.ticks)

        if key not in trace.gradients:
            take_over()
            weakref.finalize(shard.untyped_storage(), take_over)

    def note_resize(self, storage: UntypedStorage) -> None:
        """FSDP2 has freed a gathered weight, or made room for it again. No operator shows that."""
        if (old := self._live.get(id(storage))) is not None and old.is_of_fsdp:
            size = allocated_size(storage.nbytes(), self._device_type)
            new = replace(old, size=size, start=self.trace.ticks)
            old.end, self._live[id(storage)] = self.trace.ticks, new
            self._live_bytes += new.size - old.size
            self.trace.allocations.append(new)

    @contextmanager
    def moving_weights(self) -> Iterator[None]:
        """A context in which FSDP2 gathers weights or reduces their gradients."""
        before, self._is_moving_weights = self._is_moving_weights, True
        try:
            with self.observing(None, paused=self._is_paused):
                yield
        finally:
            self._is_moving_weights = before

    @contextmanager
    def in_part(self, with_graph: bool) -> Iterator[None]:
        """A context in which a module runs on a part of the batch that the step sees whole."""
        before, self.sees_whole, start = self.sees_whole, False, self.trace.ticks
        try:
            yield
        finally:
            self.sees_whole = before
        self.trace.part_graphs += [(start, self.trace.ticks)] if with_graph else []

    @contextmanager
    def in_chunk(self, chunk: Chunk) -> Iterator[None]:
        """A context in which some rows of the logits are computed, or their head is copied."""
        before, self._chunk = self._chunk, chunk
        self.trace.products += not chunk.to_whole
        try:
            yield
        finally:
            self._chunk = before

    def find(self, tensor: Tensor) -> Allocation | None:
        """The allocation that this tensor keeps alive. FSDP2 frees its own whoever holds them."""
        found = self._live.get(id(tensor.untyped_storage())) if is_plain(tensor) else None
        return None if found is None or found.is_of_fsdp else found

    def watch(self, tensor: Tensor) -> Allocation:
        """An allocation that ends with the tensor's storage, but is not part of the trace."""
        storage = tensor.untyped_storage()
        size = allocated_size(storage.nbytes(), self._device_type)
        allocation = Allocation(size, self.trace.ticks, shape=tuple(tensor.shape))
        weakref.finalize(storage, self._end, allocation)
        return allocation

    def reserve(self, size: int) -> None:
        self._live_bytes += size

    def move(self, held: HeldTensor, allocation: Allocation) -> None:
        """Give a block an untracked copy of its input, so that the original dies in its own time.

        Blocks that share an input, such as a mask, share the copy.
        """
        value, key = held.value, (allocation, held.version)
        if (storage := self._moved.get(key)) is None:
            whole = value.new_empty(0, dtype=torch.uint8).set_(value.untyped_storage())
            storage = self._moved[key] = whole.clone().untyped_storage()
        held.share(
            value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())
        )

    @contextmanager
    def observing(self, call: BlockCall | None, *, paused: bool) -> Iterator[None]:
        before = self._call, self._is_paused, self._seen
        self._call, self._is_paused, self._seen = call, paused, Counter()
        try:
            yield
        finally:
            self._call, self._is_paused, self._seen = before

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        scratch = self._scratch_of(func, args, kwargs)
        result = func(*args, **kwargs)
        self._record(func, args, kwargs, result, scratch)
        return result

    def _record(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any, scratch: int
    ) -> None:
        trace, tick, name = self.trace, self.trace.ticks, name_of(func)
        inputs = [tensor for tensor in tensors_in((args, *kwargs.values())) if is_plain(tensor)]
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        allocations = [
            self._allocate(tensor)
            for tensor in tensors_in(result)
            if is_plain(tensor) and tensor.device.type == self._device_type
            if (storage := id(tensor.untyped_storage())) not in given and storage not in self._live
        ]
        if self._is_moving_weights and name.startswith("c10d::"):
            size = max(tensor.nbytes for tensor in inputs)
            trace.communicated_bytes += size
            if self._device_type == "cpu" and name != "c10d::allreduce_":
                scratch = size  # gloo gathers into a buffer of its own, and scatters from a copy
        if scratch:
            fixed = self._is_moving_weights
            flags = fixed or self._chunk is not None, fixed, self.sees_whole
            trace.allocations.append(Allocation(scratch, tick, tick + 1, (), *flags))
        self.usage.append(self._live_bytes + scratch)
        trace.ticks += 1
        if not self._measures:
            return
        if not self._is_moving_weights:
            self._follow_weights(name, inputs, allocations)
        written = list(tensors_in(torch_ops.written_arguments(func, args, kwargs)))
        flops = operators.count_flops(func, args, kwargs, result)
        seconds = trace.speeds.seconds_per_operator
        if allocations or written:
            seconds = operators.estimate_seconds(name, flops, inputs, result, trace.speeds)
            trace.work.append(seconds - trace.speeds.seconds_per_operator)
        if (chunk := self._chunk) is not None:
            trace.seconds_for_chunks += seconds * chunk.is_extra
            for each in allocations:
                is_logits = len(each.shape) == 2 and each.shape[1] == chunk.classes
                each.is_fixed = not (is_logits and chunk.to_whole)
                each.chunk = chunk if is_logits or not chunk.to_whole else None
        # Its sixth argument is whether it trains.
        trace.has_batch_norm |= name.endswith("batch_norm") and args[5:6] == (True,)
        if (call := self._call) is not None:
            keepable = flops > 0 and bool(allocations) and not written
            key = name, self._seen[name]
            self._seen[name] += 1
            self._disqualify(call, written)
            call.operations.append(
                Operation(key, tick, seconds, flops, allocations, scratch, keepable)
            )
            call.communicates |= name.startswith("c10d::")
            call.has_compiled_operator |= not isinstance(func, torch_ops.Operator)
        elif name == "_log_softmax" and chunk is None:
            trace.logits_shape = max(trace.logits_shape, tuple(result.shape), key=math.prod)

    def _follow_weights(self, name: str, inputs: list[Tensor], made: list[Allocation]) -> None:
        """Tell what does not grow with the batch. Shapes cannot: they coincide too often."""
        self._weights.update(id(t.untyped_storage()) for t in inputs if isinstance(t, nn.Parameter))
        sources = [self.find(tensor) for tensor in inputs]
        is_of_weights = all(
            source.is_fixed if source else id(tensor.untyped_storage()) in self._weights
            for tensor, source in zip(inputs, sources, strict=True)
        )
        for allocation in made:
            entries = math.prod(allocation.shape)
            allocation.is_fixed = is_of_weights and any(t.numel() >= entries for t in inputs)
            if name in _GRADIENT_JOINS:
                self._joined_from[allocation] = [source for source in sources if source]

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
        allocation.is_of_whole = self.sees_whole
        self._live_bytes += allocation.size
        self.trace.allocations.append(allocation)
        if self._is_moving_weights:
            allocation.is_fixed = allocation.is_of_fsdp = True
        weakref.finalize(storage, self._free, id(storage))
        return allocation

    def _end(self, allocation: Allocation) -> None:
        allocation.end = min(allocation.end, self.trace.ticks)

    def _free(self, storage_id: int) -> None:
        self._end(allocation := self._live.pop(storage_id))
        self._live_bytes -= allocation.size
