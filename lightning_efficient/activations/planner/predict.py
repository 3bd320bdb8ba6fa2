"""Predicting the memory and the time of a traced step under any choice for each block."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from lightning_efficient._shared.context import Footprint
from lightning_efficient.activations.planner.trace import (
    NEVER,
    Allocation,
    BlockCall,
    Operation,
    Replay,
    SkippedBlock,
    Span,
    Trace,
    timeline,
)
from lightning_efficient.activations.wrap import KEEP, RECOMPUTE, Choice

Cleared: TypeAlias = Literal["before forward", "before backward", "never"]
"""When earlier gradients are freed: as in most loops, as in Lightning's, or as inside a window."""

GRADIENTS = "the parameters' gradients"
GATHERED = "gathered weights and FSDP2's buffers"
IN_BLOCKS = "the blocks' inputs and what they keep"
OF_WEIGHTS = "copies of weights, and gradients on their way"
_OUTPUTS = "what `training_step` returns beside its loss"

_SELECTIVE_CHOICES = 7
# A part reads the weights in both passes, and writes its gradients, and adds them to the others'.
_PASSES_OVER_WEIGHTS = 6


@dataclass(frozen=True)
class LoopMemory:
    """What a training loop holds around one forward and backward pass.

    That is the gradients in ``.grad``, the outputs of a batch's parts, and the pieces' temporaries.
    """

    cleared: Cleared = "before forward"
    footprints: Mapping[str, Footprint] = field(default_factory=dict)
    parts: int = 1

    def spans(self, trace: Trace) -> list[tuple[str, Span]]:
        """That memory on the step's timeline, each span with what it is."""
        backward, step = trace.backward_start, trace.ticks
        earlier_end = {"before forward": 0, "before backward": backward, "never": NEVER}
        spans = []
        for size, tick in trace.gradients.values():
            spans.append((GRADIENTS, (size, 0, min(tick, earlier_end[self.cleared]))))
            spans.append((GRADIENTS, (size, tick, NEVER)))
        if outputs := sum(allocation.size for allocation in trace.outputs):
            joined = self.parts * outputs if self.parts > 1 else 0
            spans.append((_OUTPUTS, ((self.parts - 1) * outputs, 0, NEVER)))
            spans.append((_OUTPUTS, (outputs + joined, step, NEVER)))
        for name, footprint in self.footprints.items():
            what = f"temporaries ({name})"
            spans.append((what, (footprint.at_start, 0, NEVER)))
            spans.append((what, (footprint.in_forward, 0, backward)))
            spans.append((what, (footprint.in_backward, backward, step)))
        if self.footprints:  # they take turns in the step
            name, largest = max(self.footprints.items(), key=lambda item: item[1].in_step)
            turns = [(step, NEVER), *((tick, tick + 1) for tick in trace.optimizer_steps)]
            spans += [(f"temporaries ({name})", (largest.in_step, *turn)) for turn in turns]
        return spans

    def temporaries(self) -> dict[str, int]:
        """The most that each piece adds at any time."""
        return {
            f"temporaries ({name})": each.at_start
            + max(each.in_forward, each.in_backward, each.in_step)
            for name, each in self.footprints.items()
        }


@dataclass
class Option:
    """What one choice means for a block, over all of its calls."""

    choice: Choice
    seconds: float = 0.0
    flops: int = 0
    holds: dict[Allocation, int] = field(default_factory=dict)
    """Tensors of the forward pass that the block keeps alive, and until when."""
    spans: list[Span] = field(default_factory=list)
    """Memory that exists only because the block recomputes."""

    def hold(self, allocation: Allocation, until: int) -> None:
        """Keep a tensor alive at least until this tick."""
        self.holds[allocation] = max(until, self.holds.get(allocation, 0))


class Predictor:
    """``options[name]`` lists a block's choices. The first recomputes everything."""

    def __init__(
        self, trace: Trace, names: Iterable[str], loop_memory: LoopMemory | None = None
    ) -> None:
        self.trace, self.loop_memory = trace, loop_memory or LoopMemory()
        calls: dict[str, list[BlockCall]] = {call.name: [] for call in trace.calls}
        for call in trace.calls:
            calls[call.name].append(call)
        calls |= {name: [] for name in names if name not in calls}
        self.options = {
            name: [self._option(own, choice) for choice in _choices(own)]
            for name, own in calls.items()
        }
        self._unwrapped = {name: self._option(own, KEEP) for name, own in calls.items()}
        self._around = self.loop_memory.spans(trace)
        self._unheld = self._timeline((a.size, a.start, a.end) for a in trace.allocations)
        if trace.skipped_blocks:
            self._stand_in(calls)
        self._unheld += self._timeline(span for _, span in self._around)

    def peak(self, chosen: Iterable[Option]) -> int:
        """The step's peak with one option for each block."""
        return int(self._usage(chosen).max())

    def unwrapped_peak(self) -> int:
        """The step's peak without checkpointing."""
        return self.peak(self._unwrapped.values())

    def held_by_other_calls(self) -> int:
        """What more a step holds without parts inside, where all its calls keep their graphs."""
        if len(self.trace.part_graphs) < 2:
            return 0
        usage = self._usage(self._unwrapped.values())
        held = [max(int(usage[end] - usage[start]), 0) for start, end in self.trace.part_graphs]
        return sum(held) - max(held)

    def gathered_peak(self) -> int:
        """The most that FSDP2 holds at once, whatever the blocks choose."""
        own = (each for each in self.trace.allocations if each.is_of_fsdp)
        return int(self._timeline((each.size, each.start, each.end) for each in own).max())

    def seconds_per_part(self, *, runs_twice: bool = False) -> float:
        """The time that one more part of this size adds to a batch, beyond its share of work."""
        trace, speeds = self.trace, self.trace.speeds
        idle = sum(max(speeds.least_work - work, 0) for work in trace.work)
        moved = _PASSES_OVER_WEIGHTS * sum(gradient.size for gradient in trace.gradients.values())
        traffic = moved / speeds.bytes_moved + trace.communicated_bytes / speeds.bytes_communicated
        again = sum(trace.work) / 4 if runs_twice else 0  # of two forward passes and a backward
        again += trace.seconds_for_chunks
        return trace.ticks * speeds.seconds_per_operator + idle + traffic + again

    def phase_peaks(self) -> tuple[Tensor, list[Tensor]]:
        """The peak of each phase with all blocks recomputed, and how each option changes it.

        A phase starts wherever a block starts to run or to recompute. Within it the other blocks
        hold a steady amount, so that the changes of several blocks add up.
        """
        starts = [call.start for call in self.trace.calls]
        starts += [replay.tick for call in self.trace.calls for replay in call.replays]
        starts += [self.trace.backward_start, self.trace.ticks]
        starts += [each.backward + i for each in self.trace.skipped_blocks.values() for i in (0, 1)]
        boundaries = torch.tensor(sorted(set(starts)), dtype=torch.long, device="cpu")
        ticks = torch.arange(len(self._unheld), device="cpu")
        phases = torch.bucketize(ticks, boundaries, right=True)

        def peaks(usage: Tensor) -> Tensor:
            return usage.new_zeros(len(boundaries) + 1).scatter_reduce_(0, phases, usage, "amax")

        recomputed = [options[0] for options in self.options.values()]
        holders: dict[Allocation, list[Option]] = defaultdict(list)
        for option in recomputed:
            for allocation in option.holds:
                holders[allocation].append(option)

        def added(option: Option, instead_of: Option) -> list[Span]:
            spans = list(option.spans)
            for allocation, until in option.holds.items():
                others = (o.holds[allocation] for o in holders[allocation] if o is not instead_of)
                spans.append((allocation.size, max([allocation.end, *others]), until))
            return spans

        usage = self._usage(recomputed)
        base, changes = peaks(usage), []
        for options in self.options.values():
            without = usage - self._timeline(added(options[0], options[0]))
            usages = (without + self._timeline(added(option, options[0])) for option in options)
            changes.append(torch.stack([peaks(variant) - base for variant in usages]))
        return base, changes

    def at_peak(self, chosen: Mapping[str, Option]) -> Counter[str]:
        """The bytes that are alive at the peak, by what they are."""
        tick = int(self._usage(chosen.values()).argmax())
        ends = _ends(chosen.values())
        inside = {a for call in self.trace.calls for op in call.operations for a in op.allocations}
        parts: Counter[str] = Counter()
        for allocation in self.trace.allocations:
            if allocation.start <= tick < ends.get(allocation, allocation.end):
                is_in_block = allocation in inside or allocation.end <= tick
                parts[self._describe(allocation, is_in_block)] += allocation.size
        for name, option in chosen.items():
            for size, start, end in option.spans:
                if start <= tick < end:
                    parts[f"the recomputation of {name}"] += size
        for what, (size, start, end) in self._around:
            if start <= tick < end:
                parts[what] += size
        return +parts

    def _stand_in(self, calls: Mapping[str, list[BlockCall]]) -> None:
        """Give each block that was skipped the options of its sibling, in its own place."""
        recomputed = self._usage(options[0] for options in self.options.values())

        def moved(option: Option, call: BlockCall, skipped: SkippedBlock) -> Option:
            # One more block means one more output, which the next block holds whatever it chooses.
            outputs = {each for each in call.outputs if each.start >= call.start}
            held = sum(a.size for a in outputs | {a for a in option.holds if a.start >= call.start})
            held += 0 if option.choice is KEEP else call.copied_bytes
            spans = [(held, skipped.start, skipped.backward + 1)]
            if skipped.is_last and call.replays and call.released != NEVER:
                during = recomputed[call.replays[0].tick - 1 : call.released]
                working = int(during.max() - during[0]) + call.copied_bytes
                working += sum(allocation.size for allocation in outputs)
                spans.append((max(working - held, 0), skipped.backward, skipped.backward + 1))
            return Option(option.choice, option.seconds, option.flops, spans=spans)

        for name, skipped in self.trace.skipped_blocks.items():
            call = calls[skipped.sibling][0]
            self.options[name] = [moved(o, call, skipped) for o in self.options[skipped.sibling]]
            self._unwrapped[name] = moved(self._unwrapped[skipped.sibling], call, skipped)
        # The search wants the blocks in the order of the forward pass.
        starts = {name: own[0].start for name, own in calls.items() if own}
        starts |= {name: skipped.start for name, skipped in self.trace.skipped_blocks.items()}
        self.options = dict(sorted(self.options.items(), key=lambda o: starts.get(o[0], NEVER)))

    def _describe(self, allocation: Allocation, is_in_block: bool) -> str:
        logits = self.trace.logits_shape
        if allocation.is_of_fsdp:
            return GATHERED
        if is_in_block:
            return IN_BLOCKS
        if allocation.is_fixed:
            return OF_WEIGHTS
        if allocation.chunk is not None:
            return "a chunk of the logits, and its gradients"
        if not allocation.shape:
            return "a kernel's scratch space"
        if logits and math.prod(allocation.shape) == math.prod(logits):
            return f"the logits of shape {logits} and their gradients"
        return f"tensors of shape {allocation.shape}"

    def _usage(self, chosen: Iterable[Option]) -> Tensor:
        chosen = list(chosen)
        spans = [
            (allocation.size, allocation.end, end) for allocation, end in _ends(chosen).items()
        ]
        spans += [span for option in chosen for span in option.spans]
        return self._unheld + self._timeline(spans)

    def _timeline(self, spans: Iterable[Span]) -> Tensor:
        return timeline(spans, self.trace.ticks)

    def _option(self, calls: list[BlockCall], choice: Choice) -> Option:
        option = Option(choice)
        for call in calls:
            if choice is None:
                for allocation, until in call.saved.items():
                    option.hold(allocation, until)
                    for replay in call.replays:
                        option.hold(allocation, _used_until(call, replay, allocation))
            else:
                self._add_recomputed_call(option, call, choice)
        return option

    def _add_recomputed_call(
        self, option: Option, call: BlockCall, keys: frozenset[object]
    ) -> None:
        speeds, replayed = self.trace.speeds, call.replayed
        option.seconds += speeds.seconds_per_block
        if keys:
            option.seconds += speeds.seconds_per_interception * (
                len(call.operations) + len(replayed)
            )
        option.spans.append((call.copied_bytes, call.start, call.released))
        for allocation in call.inputs:
            option.hold(allocation, call.released)

        kept = {a for op in replayed if op.key in keys for a in op.allocations}
        if not call.replays:
            for allocation in kept:
                option.hold(allocation, call.released)
        for replay in call.replays:
            rerun = [op for op in replayed if kept.isdisjoint(op.allocations)]
            option.seconds += sum(operation.seconds for operation in rerun)
            option.flops += sum(operation.flops for operation in rerun)
            option.spans.append((_replay_peak(call, replayed, kept), replay.tick, replay.tick + 1))
            for allocation in kept:
                option.hold(allocation, replay.tick)
            for allocation in call.saved:
                if allocation.start >= call.start:
                    until = _used_until(call, replay, allocation)
                    option.spans.append((allocation.size, replay.tick + 1, until))
            kept = set()  # the first recomputation uses the results up


def _choices(calls: list[BlockCall]) -> list[Choice]:
    """Keep nothing, then more and more of the results that save the most time a byte, then all."""
    # Ranks plan alone, so a block that talks to the others must make the same choice everywhere.
    if not calls or any(call.communicates for call in calls):
        return [RECOMPUTE]
    if any(call.has_compiled_operator for call in calls):
        return [RECOMPUTE, KEEP]
    keepable = [operation for operation in calls[0].replayed if operation.keepable]
    keepable.sort(key=lambda op: -op.seconds / max(sum(a.size for a in op.allocations), 1))
    steps = range(1, _SELECTIVE_CHOICES + 1)
    counts = {math.ceil(len(keepable) * step / _SELECTIVE_CHOICES) for step in steps} - {0}
    selective = [frozenset(op.key for op in keepable[:count]) for count in sorted(counts)]
    return [RECOMPUTE, *selective, KEEP]


def _ends(chosen: Iterable[Option]) -> dict[Allocation, int]:
    ends: dict[Allocation, int] = {}
    for option in chosen:
        for allocation, until in option.holds.items():
            ends[allocation] = max(until, ends.get(allocation, allocation.end))
    return ends


def _used_until(call: BlockCall, replay: Replay, allocation: Allocation) -> int:
    copy = replay.copies.get(allocation)
    return call.saved[allocation] if copy is None else copy.end


def _replay_peak(call: BlockCall, replayed: list[Operation], kept: set[Allocation]) -> int:
    """A recomputation repeats the allocations of the forward pass, but keeps what is saved."""
    live = peak = sum(allocation.size for allocation in kept)
    freed_at: Counter[int] = Counter()
    for operation in replayed:
        live -= freed_at[operation.tick]
        if kept.isdisjoint(operation.allocations):
            live += sum(allocation.size for allocation in operation.allocations)
            peak = max(peak, live + operation.scratch)
        for allocation in operation.allocations:
            if allocation not in call.saved:
                freed_at[allocation.end] += allocation.size
    return peak
