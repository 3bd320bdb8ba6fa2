"""Finding each batch a plan: one that is at hand, a rehearsed one, or one that is estimated."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import nn

from lightning_efficient._shared.memory import unless_out_of_memory
from lightning_efficient._shared.rehearsal import NeedsIterator
from lightning_efficient.activations.planner.batches import (
    BatchExtent,
    BatchGrowth,
    SplittableBatch,
    TracedBatch,
    grown,
    nearest_trace,
)
from lightning_efficient.activations.planner.budget import MemoryAccounting
from lightning_efficient.activations.planner.failures import unless_it_always_fails
from lightning_efficient.activations.planner.plan import Plan, explain_excess
from lightning_efficient.activations.planner.predict import GATHERED, GRADIENTS, Option, Predictor
from lightning_efficient.activations.planner.rehearse import (
    Rehearsal,
    measure_peak,
    trace_step,
)
from lightning_efficient.activations.planner.search import Search
from lightning_efficient.activations.planner.trace import note_skipped_blocks
from lightning_efficient.activations.planner.tracker import Tracker
from lightning_efficient.activations.wrap import RECOMPUTE, CheckpointedForward

Rehearse: TypeAlias = Callable[[Tracker, tuple[Any, ...]], None]
"""Like a ``Rehearsal``, for any arguments of the step."""

_MEASUREMENTS = 3
_TRACED_SIZES = 3
_AFTER_OUT_OF_MEMORY = 0.85
_FREE_REHEARSALS = 8  # and then as many as the square root of the number of batches
_KEPT_TRACES, _KEPT_PLANS = 8, 256
# A rehearsal needs a little more than the step itself, which may therefore still fit.
_OUT_OF_MEMORY = (
    "A rehearsal ran out of memory even with the leanest plan, so every block is recomputed. If "
    "the step itself does not fit, use a smaller batch, or "
    "`GradientAccumulator(micro_batch_size='auto')`."
)
_NEEDS_ITERATOR = (
    "The step draws from an iterator (of type `{}`), which a rehearsal would use up, so every "
    "block is recomputed. To have the step planned, put its items in the batch, as a list."
)


class _Candidate(NamedTuple):
    """A size of the parts and an option for each block, by prediction alone."""

    size: int | None
    source: TracedBatch
    predictor: Predictor
    chosen: dict[str, Option]
    peak: int

    def apply(self, forwards: Mapping[str, CheckpointedForward]) -> None:
        Plan({name: option.choice for name, option in self.chosen.items()}).apply(forwards)


class Planner:
    """The plans of one model, and the rehearsals that they come from.

    Attributes:
        times_planned: How often the step has been rehearsed for a new plan.
        reads_gradients: Whether its forward pass was ever seen to look at a ``.grad``. None
            until one has been traced.
    """

    def __init__(
        self,
        blocks: Mapping[str, nn.Module],
        forwards: Mapping[str, CheckpointedForward],
        accounting: MemoryAccounting,
        device: torch.device,
        is_sharded: bool,
    ) -> None:
        self._blocks, self._forwards, self._accounting = blocks, forwards, accounting
        self._device, self._is_sharded = device, is_sharded
        self._traces: deque[TracedBatch] = deque(maxlen=_KEPT_TRACES)
        self._plans: deque[tuple[BatchExtent, BatchExtent, Plan]] = deque(maxlen=_KEPT_PLANS)
        self._trained: Hashable = None
        self._needs: Hashable = None
        self.times_planned = self._batches = self._rehearsals = 0
        self._ceiling = self._largest_part = math.inf  # what running out of memory has shown
        self._smallest_part = 1
        self._has_warned = False
        self.reads_gradients: bool | None = None

    def note_conditions(self, trained: Hashable, needs: Hashable) -> None:
        """Forget what no longer holds once other parameters train, or others need more memory."""
        if trained != self._trained:
            self._traces.clear()
        if (trained, needs) != (self._trained, self._needs):
            self._plans.clear()
        self._trained, self._needs = trained, needs

    def plan_for(self, rehearse: Rehearse, batch: SplittableBatch) -> Plan | None:
        """None if the step skips this batch, which tells nothing."""
        self._batches += 1
        may_rehearse = self._rehearsals < _FREE_REHEARSALS + math.sqrt(self._batches)
        whole = batch.in_parts(None).extent
        for covered, covered_part, known in reversed(self._plans if batch.arguments else []):
            is_good = whole <= covered and not (known.is_estimated and may_rehearse)
            if is_good and batch.in_parts(known.micro_batch_size).extent <= covered_part:
                return known
        plan = None if may_rehearse else self._estimate(batch)
        try:
            plan = plan or self._rehearse(rehearse, batch)
        except NeedsIterator as kind:
            plan = self._give_up(_NEEDS_ITERATOR.format(kind), batch.sizes()[0])
        except Exception as error:
            # The other ranks are already waiting for this one's weights.
            if not self._is_sharded or self._batches == 1 or isinstance(error, Warning):
                raise
            plan = self._after_failure(repr(error), batch)
        if plan is not None:
            self._plans.append((whole, batch.in_parts(plan.micro_batch_size).extent, plan))
        return plan

    def _estimate(self, batch: SplittableBatch) -> Plan | None:
        if (best := self._best_candidate(batch, self._sizes(batch))) is None:
            return None
        blank, candidate = best
        plan = replace(self._filled(blank, candidate, batch), is_estimated=True)
        if plan.measured_peak is None:  # the source only served to choose a size
            measured = (each.measured_peak for each in reversed(self._traces))
            plan = replace(plan, measured_peak=next(filter(None, measured), None))
        self._check(plan, candidate, candidate.peak, batch)
        return plan

    def _rehearse(self, rehearse: Rehearse, batch: SplittableBatch) -> Plan | None:
        """Trace parts of the sizes that look best, until the best has been traced. Then measure."""
        sizes, traced = self._sizes(batch), list[int | None]()

        def rehearsal_of(size: int | None) -> Rehearsal:
            def rehearsal(tracker: Tracker) -> None:
                self._rehearsals += 1
                with batch.rehearsing(size, tracker):
                    rehearse(tracker, batch.in_parts(size).arguments)

            return rehearsal

        while True:
            best = self._best_candidate(batch, sizes) if traced or len(sizes) > 1 else None
            if best and best[1].size not in traced and len(traced) >= _TRACED_SIZES:
                settled = self._best_candidate(batch, [size for size in sizes if size in traced])
                if settled and self._fits(settled[0], settled[1].peak):
                    best = settled
            # The first part is the smallest, so that planning needs no more memory than the plan.
            size = best[1].size if best else sizes[-1]
            if best is None or size not in traced:
                trace = partial(self._trace, rehearsal_of(size), batch, size)
                may_fail = size == 1 < len(sizes)  # not every step can take a single sample
                outcome = unless_it_always_fails(trace) if may_fail else trace()
                if may_fail and outcome in (None, "skipped"):
                    self._smallest_part = 2
                    sizes.pop()
                    continue
                if outcome == "skipped":
                    return None
                if outcome == "traced":
                    traced.append(size)
                    continue
            elif (measured := self._measure(rehearsal_of(size), *best)) is not None:
                blank, (candidate, peak) = best[0], measured
                was_misjudged = self._fits(blank, best[1].peak) and not self._fits(blank, peak)
                if size == sizes[-1] or not was_misjudged:
                    return self._accept(blank, candidate, peak, batch)
                sizes = sizes[sizes.index(size) + 1 :]
                continue
            if size is None or size == sizes[-1]:
                return self._give_up(_OUT_OF_MEMORY, size)
            self._largest_part = max(size // 2, 1)
            sizes = self._sizes(batch)

    def _trace(
        self, rehearsal: Rehearsal, batch: SplittableBatch, size: int | None
    ) -> Literal["traced", "skipped", "out of memory"]:
        trace = unless_out_of_memory(trace_step, rehearsal, self._forwards, self._device)
        if trace is None or not trace.gradients:
            return "out of memory" if trace is None else "skipped"
        note_skipped_blocks(trace, self._blocks)
        self.reads_gradients = self.reads_gradients or trace.reads_gradients
        self._traces.append(
            TracedBatch(batch.in_parts(size).extent, batch.in_parts(None).extent, trace)
        )
        return "traced"

    def _sizes(self, batch: SplittableBatch) -> list[int | None]:
        sizes = batch.sizes()
        if len(sizes) == 1 or not self._accounting.has_budget:
            return sizes[:1]
        sizes = [size for size in sizes if (size or 0) >= self._smallest_part]
        return [size for size in sizes if (size or 0) <= self._largest_part] or sizes[-1:]

    def _best_candidate(
        self, batch: SplittableBatch, sizes: list[int | None]
    ) -> tuple[Plan, _Candidate] | None:
        """The budget, and the size and the options that fit it in the least time."""
        nearest = partial(nearest_trace, list(reversed(self._traces)), batch)
        if not sizes or (whole := nearest(sizes[0])) is None:
            return None
        (source, growth), parts = whole, batch.in_parts(sizes[0]).number
        if batch.is_open_to_choice:  # a share is then of the peak without splitting either
            source, growth = nearest(None) or whole
            parts = 1
        plain = self._predictor(source, growth, parts)
        unwrapped = plain.unwrapped_peak() + (parts == 1) * plain.held_by_other_calls()
        blank = self._accounting.blank_plan(unwrapped, batch.arguments)
        best: tuple[tuple[float, float], _Candidate] | None = None
        for size in sizes:
            if (found := nearest(size)) is None:
                continue
            (source, growth), parts = found, batch.in_parts(size).number
            predictor = self._predictor(source, growth, parts)
            unforeseen = math.ceil(source.unforeseen * max(growth.linear, 1))
            unforeseen += (
                predictor.held_by_other_calls() if parts == 1 else batch.rehearsals_copy(size)
            )
            chosen = self._choose(predictor, blank, spare=unforeseen)
            candidate = _Candidate(size, source, predictor, chosen, predictor.peak(chosen.values()))
            overhead = parts * predictor.seconds_per_part(runs_twice=batch.is_cut_inside(size))
            if best is not None and best[0] <= (0, overhead):
                break  # more parts can only cost more
            seconds = overhead + parts * sum(option.seconds for option in chosen.values())
            fits = self._fits(blank, candidate.peak + unforeseen)
            if best is None or (0 if fits else candidate.peak, seconds) < best[0]:
                best = (0 if fits else candidate.peak, seconds), candidate
            if fits and seconds == overhead:
                break
        return None if best is None else (blank, best[1])

    def _predictor(self, source: TracedBatch, growth: BatchGrowth, parts: int) -> Predictor:
        loop_memory = self._accounting.loop_memory(parts)
        if self.reads_gradients and loop_memory.cleared == "before forward":
            loop_memory = replace(loop_memory, cleared="before backward")
        return Predictor(grown(source.trace, growth), self._forwards, loop_memory)

    def _limit(self, blank: Plan) -> float:
        return min(math.inf if blank.budget is None else blank.budget, self._ceiling)

    def _fits(self, blank: Plan, peak: int) -> bool:
        return peak <= self._limit(blank)

    def _choose(self, predictor: Predictor, blank: Plan, spare: int) -> dict[str, Option]:
        if blank.budget is None:
            return {name: options[0] for name, options in predictor.options.items()}
        search = Search(predictor)
        cheapest = search.cheapest(int(self._limit(blank)) - spare)
        return search.leanest() if cheapest is None else cheapest

    def _measure(
        self, rehearsal: Rehearsal, blank: Plan, candidate: _Candidate
    ) -> tuple[_Candidate, int] | None:
        """Tighten a candidate until it fits or is the leanest. None if that runs out of memory."""
        predictor, misses, spare = candidate.predictor, 0, 0
        while True:
            candidate.apply(self._forwards)
            where = self._forwards, self._device, predictor.trace.scratch, predictor.loop_memory
            peak = unless_out_of_memory(measure_peak, rehearsal, *where)
            if peak is None:
                self._ceiling = min(self._ceiling, int(_AFTER_OUT_OF_MEMORY * candidate.peak))
            else:
                candidate.source.measured_peak = peak
                candidate.source.unforeseen = max(peak - candidate.peak, 0)
                if predictor.trace.skipped_blocks:  # so it was not the worst case
                    peak = max(peak, candidate.peak)
                if self._fits(blank, peak):
                    return candidate, peak
                misses += 1
                # After enough misses, ask for the impossible: that gives the leanest plan.
                spare = peak - candidate.peak if misses < _MEASUREMENTS else peak
            chosen = self._choose(predictor, blank, spare)
            if (lower := predictor.peak(chosen.values())) >= candidate.peak:
                return None if peak is None else (candidate, peak)
            candidate = candidate._replace(chosen=chosen, peak=lower)

    def _accept(
        self, blank: Plan, candidate: _Candidate, peak: int, batch: SplittableBatch
    ) -> Plan:
        plan = self._filled(blank, candidate, batch)
        self._check(plan, candidate, peak, batch)
        if self._accounting.note_rehearsed(blank.unwrapped_peak or 0):
            self._plans.clear()
        self.times_planned += 1
        return plan

    def _filled(self, blank: Plan, candidate: _Candidate, batch: SplittableBatch) -> Plan:
        candidate.apply(self._forwards)
        predictor, parts = candidate.predictor, batch.in_parts(candidate.size).number
        gradients = sum(gradient.size for gradient in predictor.trace.gradients.values())
        gathered = {GATHERED: predictor.gathered_peak()} if self._is_sharded else {}
        return replace(
            blank,
            choices={name: forward.choice for name, forward in self._forwards.items()},
            predicted_peak=candidate.peak,
            measured_peak=candidate.source.measured_peak,
            recomputed_flops=parts * sum(option.flops for option in candidate.chosen.values()),
            micro_batch_size=candidate.size,
            inside_step={GRADIENTS: gradients, **gathered, **predictor.loop_memory.temporaries()},
        )

    def _check(self, plan: Plan, candidate: _Candidate, peak: int, batch: SplittableBatch) -> None:
        """Refuse to start on a size that cannot be met. Any other excess is worth one warning."""
        if plan.budget is None or peak <= plan.budget:
            return
        message = explain_excess(
            plan, peak, candidate.predictor.at_peak(candidate.chosen), batch.obstacle
        )
        if not self.times_planned and (limit := self._accounting.hard_limit(plan)) is not None:
            certain = self._accounting.certain_loop_memory(batch.in_parts(candidate.size).number)
            predictor = Predictor(candidate.predictor.trace, self._forwards, certain)
            if predictor.peak(Search(predictor).leanest().values()) + peak - candidate.peak > limit:
                raise ValueError(message)
        self._warn_once(f"{message} Training goes on with the leanest plan.")

    def _give_up(self, cause: str, size: int | None) -> Plan:
        self._warn_once(cause)
        self.times_planned += 1
        return Plan(dict.fromkeys(self._forwards, RECOMPUTE), micro_batch_size=size)

    def _after_failure(self, error: str, batch: SplittableBatch) -> Plan:
        """A fault of the step itself shows again at once, in the real one."""
        self._warn_once(f"A rehearsal failed with {error}, so this batch's plan is an estimate.")
        leanest = Plan(
            dict.fromkeys(self._forwards, RECOMPUTE), micro_batch_size=self._sizes(batch)[-1]
        )
        return self._estimate(batch) or leanest

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, stacklevel=1)
