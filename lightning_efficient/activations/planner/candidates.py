"""Choosing, by prediction alone, a size of the parts, a way for the logits, and blocks' options."""

import math
from collections import deque
from dataclasses import replace
from typing import NamedTuple

from lightning_efficient.activations.planner.batches import SplittableBatch
from lightning_efficient.activations.planner.budget import MemoryAccounting
from lightning_efficient.activations.planner.growth import (
    BatchGrowth,
    Enlargement,
    TracedBatch,
    grown,
    nearest_trace,
)
from lightning_efficient.activations.planner.plan import Plan
from lightning_efficient.activations.planner.predict import Option, Predictor
from lightning_efficient.activations.planner.search import Search

_KEPT_TRACES = 8


class Way(NamedTuple):
    """What a trace cannot vary: the size of the parts, and whether the logits come in chunks."""

    size: int | None
    in_chunks: bool


class Candidate(NamedTuple):
    """A way, an option for each block, and a plan that holds their budget and no choices yet."""

    blank: Plan
    way: Way
    source: TracedBatch
    predictor: Predictor
    chosen: dict[str, Option]
    peak: int


class Candidates:
    """The latest traces, and what they predict.

    Attributes:
        ceiling: A limit beside the budget, which running out of memory has shown.
        reads_gradients: Whether any forward pass has looked at a ``.grad``. None before the first.
    """

    def __init__(self, blocks: list[str], accounting: MemoryAccounting) -> None:
        self._blocks, self._accounting = blocks, accounting
        self.traces: deque[TracedBatch] = deque(maxlen=_KEPT_TRACES)
        self._in_chunks: list[TracedBatch] = []  # the latest such, which alone can stand for both
        self.ceiling = math.inf
        self.reads_gradients: bool | None = None

    def add(self, traced: TracedBatch) -> None:
        """Keep a trace."""
        self.traces.append(traced)
        self._in_chunks = [traced] if traced.trace.products else self._in_chunks
        self.reads_gradients = self.reads_gradients or traced.trace.reads_gradients

    def clear(self) -> None:
        """Forget all traces."""
        self.traces.clear()
        self._in_chunks = []

    def fits(self, blank: Plan, peak: int) -> bool:
        """Whether a peak is within this plan's budget, and the ceiling."""
        return peak <= self._limit(blank)

    def best(
        self,
        batch: SplittableBatch,
        ways: list[Way],
        enlarged: tuple[Plan, Enlargement] | None = None,
    ) -> Candidate | None:
        """The one that fits in the least time, or else the leanest. The largest size comes first.

        ``enlarged`` has the plan that a step has outgrown, whose budget stays.
        """
        traces = [*reversed(self.traces), *self._in_chunks]
        if not ways or (blank := self._blank(traces, batch, ways[0].size)) is None:
            return None
        blank = blank if enlarged is None else enlarged[0]
        best: tuple[tuple[float, float], Candidate] | None = None
        settled: set[bool] = set()
        for way in ways:
            if way.in_chunks in settled or not (found := nearest_trace(traces, batch, *way)):
                continue
            (source, growth), parts = found, batch.in_parts(way.size).number
            growth = growth if enlarged is None else enlarged[1].applied(source, growth)
            predictor = self.predictor(source, growth, parts, way.in_chunks)
            overhead = parts * predictor.seconds_per_part(runs_twice=batch.is_cut_inside(way.size))
            if best is not None and best[0] <= (0, overhead):
                settled.add(way.in_chunks)  # more parts can only cost more
                continue
            spare = math.ceil(source.unforeseen * max(growth.linear * growth.enlarged, 1))
            spare += (
                predictor.held_by_other_calls() if parts == 1 else batch.rehearsals_copy(way.size)
            )
            if not way.in_chunks:  # no chunk shows for how long the step holds on to its logits
                whole = (each.size for each in predictor.trace.allocations if each.chunk)
                spare += source.trace.products * max(whole, default=0)
            chosen = self.options(predictor, blank, spare)
            peak = predictor.peak(chosen.values())
            seconds = overhead + parts * sum(option.seconds for option in chosen.values())
            rank = 0 if self.fits(blank, peak + spare) else peak + spare, seconds
            if best is None or rank < best[0]:
                best = rank, Candidate(blank, way, source, predictor, chosen, peak)
        return None if best is None else best[1]

    def predictor(
        self, source: TracedBatch, growth: BatchGrowth, parts: int, in_chunks: bool
    ) -> Predictor:
        """For a batch in so many parts."""
        loop_memory = self._accounting.loop_memory(parts)
        if self.reads_gradients and loop_memory.cleared == "before forward":
            loop_memory = replace(loop_memory, cleared="before backward")
        return Predictor(grown(source.trace, growth, in_chunks), self._blocks, loop_memory)

    def options(self, predictor: Predictor, blank: Plan, spare: int) -> dict[str, Option]:
        """The cheapest that leave so much of the budget, or else the leanest."""
        if blank.budget is None:
            return {name: options[0] for name, options in predictor.options.items()}
        search = Search(predictor)
        cheapest = search.cheapest(int(self._limit(blank)) - spare)
        return search.leanest() if cheapest is None else cheapest

    def _blank(
        self, traces: list[TracedBatch], batch: SplittableBatch, size: int | None
    ) -> Plan | None:
        if (whole := nearest_trace(traces, batch, size, False)) is None:
            return None
        parts = batch.in_parts(size).number
        if batch.is_open_to_choice:  # a share is then of the peak without splitting either
            whole, parts = nearest_trace(traces, batch, None, False) or whole, 1
        plain = self.predictor(*whole, parts, False)
        unwrapped = plain.unwrapped_peak() + (parts == 1) * plain.held_by_other_calls()
        return self._accounting.blank_plan(unwrapped, batch.arguments)

    def _limit(self, blank: Plan) -> float:
        return min(math.inf if blank.budget is None else blank.budget, self.ceiling)
