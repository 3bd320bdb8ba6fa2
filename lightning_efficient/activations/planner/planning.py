"""Finding each batch a plan: one that is at hand, a rehearsed one, or one that is estimated."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
from torch import nn

from lightning_efficient._shared.memory import unless_out_of_memory
from lightning_efficient._shared.rehearsal import NeedsIterator
from lightning_efficient.activations.logits.deferred import GradientPassedBy
from lightning_efficient.activations.logits.head import Head
from lightning_efficient.activations.planner.advice import explain_excess
from lightning_efficient.activations.planner.batches import BatchExtent, SplittableBatch
from lightning_efficient.activations.planner.budget import MemoryAccounting
from lightning_efficient.activations.planner.candidates import Candidate, Candidates, Way
from lightning_efficient.activations.planner.failures import unless_it_always_fails
from lightning_efficient.activations.planner.growth import Enlargement, TracedBatch
from lightning_efficient.activations.planner.operators import ScratchSpace
from lightning_efficient.activations.planner.plan import Plan
from lightning_efficient.activations.planner.predict import GATHERED, GRADIENTS, Predictor
from lightning_efficient.activations.planner.rehearse import Rehearsal, measure_peak, trace_step
from lightning_efficient.activations.planner.search import Search
from lightning_efficient.activations.planner.trace import note_skipped_blocks
from lightning_efficient.activations.planner.tracker import Tracker
from lightning_efficient.activations.verify import check_arrived
from lightning_efficient.activations.wrap import RECOMPUTE, CheckpointedForward

Rehearse: TypeAlias = Callable[[Tracker, tuple[Any, ...]], None]
"""Like a ``Rehearsal``, for any arguments of the step."""

_MEASUREMENTS = 3
_TRACED_WAYS = 3
_AFTER_OUT_OF_MEMORY = 0.85
_FREE_REHEARSALS = 8  # and then as many as the square root of the number of batches
_KEPT_PLANS = 256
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


class Planner:
    """The plans of one model, and the rehearsals that they come from.

    Attributes:
        times_planned: How often the step has been rehearsed for a new plan.
    """

    def __init__(
        self,
        blocks: Mapping[str, nn.Module],
        forwards: Mapping[str, CheckpointedForward],
        head: Head,
        accounting: MemoryAccounting,
        device: torch.device,
        is_sharded: bool,
    ) -> None:
        self._blocks, self._forwards, self._accounting = blocks, forwards, accounting
        self._head, self._device, self._is_sharded = head, device, is_sharded
        self.candidates = Candidates(list(forwards), accounting)
        self._plans: deque[tuple[BatchExtent, BatchExtent, Plan]] = deque(maxlen=_KEPT_PLANS)
        self._trained: Hashable = None
        self._needs: Hashable = None
        self.times_planned = self._batches = self._rehearsals = 0
        self._largest_part = math.inf  # what running out of memory has shown
        self._smallest_part = 1
        self._has_warned = False

    def note_conditions(self, trained: Hashable, needs: Hashable) -> None:
        """Forget what no longer holds once other parameters train, or others need more memory."""
        if trained != self._trained:
            self.forget()
        elif needs != self._needs:
            self._plans.clear()
        self._trained, self._needs = trained, needs

    def forget(self) -> None:
        """The same for all that is known of the step."""
        self.candidates.clear()
        self._plans.clear()

    def plan_with_room(self, rehearse: Rehearse, batch: SplittableBatch) -> Plan | None:
        """A plan under which it does not matter how the step splits, which is slow to find out."""
        has_warned, self._has_warned = self._has_warned, True  # of a split that may prove wrong
        try:
            if (plan := self.plan_for(rehearse, batch)) is not None and plan.has_room:
                return plan
        except Exception:  # the step may fail on parts. Any other error comes again.
            pass
        finally:
            self._has_warned = has_warned
        self._plans.clear()
        return None

    def plan_for(self, rehearse: Rehearse, batch: SplittableBatch) -> Plan | None:
        """None if the step skips this batch, which tells nothing."""
        self._batches += 1
        may_rehearse = self._rehearsals < _FREE_REHEARSALS + math.sqrt(self._batches)
        whole = batch.in_parts(None).extent
        for covered, covered_part, known in reversed(self._plans if batch.arguments else []):
            is_good = whole <= covered and not (known.is_estimated and may_rehearse)
            if is_good and (
                covered_part is covered  # which spares a cut
                or batch.in_parts(known.micro_batch_size).extent <= covered_part
            ):
                return known
        plan = None if may_rehearse else self._estimate(batch)
        try:
            plan = plan or self._rehearse(rehearse, batch)
        except NeedsIterator as kind:
            if self._accounting.is_optional:
                raise ValueError(f"The step draws from an iterator (of type `{kind}`).") from None
            plan = self._give_up(_NEEDS_ITERATOR.format(kind), batch.sizes()[0])
        except Exception as error:
            # The other ranks are already waiting for this one's weights.
            is_lenient = self._is_sharded and not self._accounting.is_optional
            if not is_lenient or self._batches == 1 or isinstance(error, Warning):
                raise
            plan = self._after_failure(repr(error), batch)
        if plan is not None:
            part = batch.in_parts(plan.micro_batch_size)
            self._plans.append((whole, whole if part.number == 1 else part.extent, plan))
        if self._accounting.is_optional:  # a short batch runs as it is, also after a long one
            self._plans = deque(sorted(self._plans, key=lambda x: x[2].has_room), _KEPT_PLANS)
        return plan

    def enlarged(
        self, plan: Plan, batch: SplittableBatch, shape: tuple[int, ...], *, may_shrink: bool
    ) -> Plan:
        """For a step that gives its first block an input of this shape, larger than planned."""
        size = plan.micro_batch_size
        seen = replace(plan, choices={}), Enlargement(shape, batch.in_parts(size).extent)
        best = self.candidates.best(batch, self._ways([size]), seen)
        if may_shrink and best is not None and not self.candidates.fits(plan, best.peak):
            smaller = [each for each in self._sizes(batch) if (each or 0) <= (size or 0)]
            best = self.candidates.best(batch, self._ways(smaller), seen) or best
        return plan if best is None else self._estimated(best, batch)

    def verify(self, plan: Plan, rehearse: Rehearse, batch: SplittableBatch) -> None:
        """Rehearse a plan with the checks of a real step, and raise what they find."""
        plan.apply(self._forwards)
        tracker = Tracker(self._device, ScratchSpace(self._device.type), measures=False)
        way = Way(plan.micro_batch_size, plan.chunks_logits)
        unless_out_of_memory(self._run, rehearse, batch, way, tracker)
        check_arrived(wait=True)

    def _run(self, rehearse: Rehearse, batch: SplittableBatch, way: Way, tracker: Tracker) -> None:
        self._rehearsals += 1
        self._head.is_on = way.in_chunks
        with batch.rehearsing(way.size, tracker), self._head.watched_by(tracker.in_chunk):
            rehearse(tracker, batch.in_parts(way.size).arguments)

    def _estimate(self, batch: SplittableBatch) -> Plan | None:
        best = self.candidates.best(batch, self._ways(self._sizes(batch)))
        return None if best is None else self._estimated(best, batch)

    def _estimated(self, candidate: Candidate, batch: SplittableBatch) -> Plan:
        plan = replace(self._filled(candidate, batch), is_estimated=True)
        if plan.measured_peak is None:  # the source only served to choose a size
            measured = (each.measured_peak for each in reversed(self.candidates.traces))
            plan = replace(plan, measured_peak=next(filter(None, measured), None))
        self._check(plan, candidate, candidate.peak, batch)
        return plan

    def _rehearse(self, rehearse: Rehearse, batch: SplittableBatch) -> Plan | None:
        """Trace the ways that look best, until the best has been traced. Then measure."""
        sizes, traced, fits = self._sizes(batch), list[Way](), self.candidates.fits

        def rehearsal_of(way: Way) -> Rehearsal:
            return partial(self._run, rehearse, batch, way)

        while True:
            ways = self._ways(sizes)
            best = self.candidates.best(batch, ways) if traced or len(ways) > 1 else None
            if best and best.way not in traced and len(traced) >= _TRACED_WAYS:
                settled = self.candidates.best(batch, [way for way in ways if way in traced])
                best = settled if settled and fits(settled.blank, settled.peak) else best
            if best and not (traced or self._head.is_found or fits(best.blank, best.peak)):
                best = (
                    None if self._head.classes else best
                )  # this batch may be the first for a head
            # The first way is the leanest, so that planning needs no more memory than the plan.
            way = best.way if best else Way(sizes[-1], bool(self._head.classes))
            size = way.size
            if best is None and way in traced and len(sizes) > 1:
                sizes = sizes[:1]  # its parts have other fields, and so tell nothing of the batch
                continue
            if best is None or way not in traced:
                trace = partial(self._trace, rehearsal_of(way), batch, size)
                may_fail = size == 1 < len(sizes)  # not every step can take a single sample
                outcome = unless_it_always_fails(trace) if may_fail else trace()
                if may_fail and outcome in (None, "skipped"):
                    self._smallest_part = 2
                    sizes.pop()
                    continue
                if outcome == "skipped":
                    return None
                if outcome == "traced":
                    traced.append(Way(size, bool(self.candidates.traces[-1].trace.products)))
                    if traced[-1] != way:
                        traced.append(way)
                if outcome in ("traced", "in vain"):
                    continue
            elif (measured := self._measure(rehearsal_of(way), best)) is not None:
                candidate, peak = measured
                was_misjudged = fits(best.blank, best.peak) and not fits(best.blank, peak)
                if size == sizes[-1] or not was_misjudged:
                    return self._accept(candidate, peak, batch)
                sizes = sizes[sizes.index(size) + 1 :]
                continue
            if size is None or size == sizes[-1]:
                return self._give_up(_OUT_OF_MEMORY, size)
            self._largest_part = max(size // 2, 1)
            sizes = self._sizes(batch)

    def _trace(
        self, rehearsal: Rehearsal, batch: SplittableBatch, size: int | None
    ) -> Literal["traced", "skipped", "out of memory", "in vain"]:
        """A trace is in vain if it put off products that had to be built after all."""
        before = len(self._head.classes)
        try:
            with self._head.on_trial():
                trace = unless_out_of_memory(trace_step, rehearsal, self._forwards, self._device)
        except GradientPassedBy:
            self._head.give_up("the step asks for their gradient")
        if len(self._head.classes) < before:
            return "in vain"
        if trace is None or not trace.gradients:
            return "out of memory" if trace is None else "skipped"
        joint = {call.name for call in trace.calls if call.communicates}
        if joint and self._accounting.is_optional:  # so that all ranks choose alike, at no cost
            for name in joint:
                self._forwards[name].exclude()
            return "in vain"
        note_skipped_blocks(trace, self._blocks)
        part, whole = batch.in_parts(size).extent, batch.in_parts(None).extent
        self.candidates.add(TracedBatch(part, whole, trace))
        return "traced"

    def _sizes(self, batch: SplittableBatch) -> list[int | None]:
        sizes = batch.sizes()
        if len(sizes) == 1 or not self._accounting.has_budget:
            return sizes[:1]
        sizes = [size for size in sizes if (size or 0) >= self._smallest_part]
        return [size for size in sizes if (size or 0) <= self._largest_part] or sizes[-1:]

    def _ways(self, sizes: list[int | None]) -> list[Way]:
        """Whole logits come first, and so win a tie."""
        choices = [False, True] if self._head.is_found else [False]
        return [Way(size, in_chunks) for size in sizes for in_chunks in choices]

    def _measure(self, rehearsal: Rehearsal, candidate: Candidate) -> tuple[Candidate, int] | None:
        """Tighten a candidate until it fits or is the leanest. None if that runs out of memory."""
        predictor, misses, spare = candidate.predictor, 0, 0
        while True:
            self._apply(candidate)
            where = self._forwards, self._device, predictor.trace.scratch, predictor.loop_memory
            peak = unless_out_of_memory(measure_peak, rehearsal, *where)
            if peak is None:
                ceiling = int(_AFTER_OUT_OF_MEMORY * candidate.peak)
                self.candidates.ceiling = min(self.candidates.ceiling, ceiling)
            else:
                candidate.source.measured_peak = peak
                candidate.source.unforeseen = max(peak - candidate.peak, 0)
                if predictor.trace.skipped_blocks:  # so it was not the worst case
                    peak = max(peak, candidate.peak)
                if self.candidates.fits(candidate.blank, peak):
                    return candidate, peak
                misses += 1
                # After enough misses, ask for the impossible: that gives the leanest plan.
                spare = peak - candidate.peak if misses < _MEASUREMENTS else peak
            chosen = self.candidates.options(predictor, candidate.blank, spare)
            if (lower := predictor.peak(chosen.values())) >= candidate.peak:
                return None if peak is None else (candidate, peak)
            candidate = candidate._replace(chosen=chosen, peak=lower)

    def _accept(self, candidate: Candidate, peak: int, batch: SplittableBatch) -> Plan:
        plan = self._filled(candidate, batch)
        self._check(plan, candidate, peak, batch)
        if self._accounting.note_rehearsed(plan.unwrapped_peak or 0):
            self._plans.clear()
        self.times_planned += 1
        return plan

    def _apply(self, candidate: Candidate) -> None:
        Plan({name: each.choice for name, each in candidate.chosen.items()}).apply(self._forwards)

    def _filled(self, candidate: Candidate, batch: SplittableBatch) -> Plan:
        self._apply(candidate)
        predictor, parts = candidate.predictor, batch.in_parts(candidate.way.size).number
        gradients = sum(gradient.size for gradient in predictor.trace.gradients.values())
        gathered = {GATHERED: predictor.gathered_peak()} if self._is_sharded else {}
        return replace(
            candidate.blank,
            choices={name: forward.choice for name, forward in self._forwards.items()},
            predicted_peak=candidate.peak,
            measured_peak=candidate.source.measured_peak,
            recomputed_flops=parts * sum(option.flops for option in candidate.chosen.values()),
            micro_batch_size=candidate.way.size,
            parts=parts,
            chunks_logits=candidate.way.in_chunks,
            first_input=predictor.trace.first_input,
            inside_step={GRADIENTS: gradients, **gathered, **predictor.loop_memory.temporaries()},
        )

    def _check(self, plan: Plan, candidate: Candidate, peak: int, batch: SplittableBatch) -> None:
        """Refuse to start on a size that cannot be met. Any other excess is worth one warning."""
        if plan.budget is None or peak <= plan.budget:
            return
        message = explain_excess(plan, peak, candidate, batch, self._head.obstacle)
        if not self.times_planned and (limit := self._accounting.hard_limit(plan)) is not None:
            certain = self._accounting.certain_loop_memory(
                batch.in_parts(candidate.way.size).number
            )
            predictor = Predictor(candidate.predictor.trace, self._forwards, certain)
            if predictor.peak(Search(predictor).leanest().values()) + peak - candidate.peak > limit:
                raise ValueError(message)
        self._warn_once(f"{message} Training goes on with the leanest plan.")

    def _give_up(self, cause: str, size: int | None) -> Plan:
        self._warn_once(cause)
        self.times_planned += 1
        return self._leanest(size)

    def _leanest(self, size: int | None) -> Plan:
        choices = dict.fromkeys(self._forwards, RECOMPUTE)
        return Plan(choices, micro_batch_size=size, chunks_logits=self._head.is_found)

    def _after_failure(self, error: str, batch: SplittableBatch) -> Plan:
        """A fault of the step itself shows again at once, in the real one."""
        self._warn_once(f"A rehearsal failed with {error}, so this batch's plan is an estimate.")
        return self._estimate(batch) or self._leanest(self._sizes(batch)[-1])

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, stacklevel=1)
