"""Deciding what each block recomputes, and checking the decision against a real step."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from lightning_efficient.activations import search
from lightning_efficient.activations.budget import Budget, format_bytes
from lightning_efficient.activations.measure import Probe, measure_peak, trace_step
from lightning_efficient.activations.operators import kind_of
from lightning_efficient.activations.predict import Option, Predictor
from lightning_efficient.activations.wrap import KEEP, CheckpointedForward, Choice

_MEASUREMENTS = 3
_PREDICTIONS = 8


@dataclass(frozen=True)
class Plan:
    """What each block does, and what that comes to. Sizes are in bytes, and None if unmeasured.

    A peak counts what a step allocates: activations, temporaries and new gradients.
    """

    choices: Mapping[str, Choice]
    budget: int | None = None
    predicted_peak: int | None = None
    measured_peak: int | None = None
    unwrapped_peak: int | None = None
    """The predicted peak without checkpointing."""
    recomputed_flops: int | None = None

    @property
    def checkpointed_modules(self) -> list[str]:
        """The names of the blocks that recompute anything."""
        return [name for name, choice in self.choices.items() if choice is not KEEP]

    def apply(self, forwards: Mapping[str, CheckpointedForward]) -> None:
        """Make the blocks follow this plan."""
        for name, choice in self.choices.items():
            if forwards[name].choice != choice:
                forwards[name].choose(choice)

    def __str__(self) -> str:
        rows = [("Block", "Choice")]
        rows += [(name, _describe(choice)) for name, choice in self.choices.items()]
        sizes = [
            ("Peak without checkpointing", self.unwrapped_peak),
            ("Budget", self.budget),
            ("Predicted peak", self.predicted_peak),
            ("Measured peak", self.measured_peak),
        ]
        if self.unwrapped_peak:
            rows.append(("", ""))
            rows += [
                (label, f"{format_bytes(size):>10}  {size / self.unwrapped_peak:4.0%}")
                for label, size in sizes
                if size is not None
            ]
        width = max(len(label) for label, _ in rows)
        return "\n".join(f"{label:<{width}}  {text}".rstrip() for label, text in rows)


def make_plan(
    probe: Probe,
    forwards: Mapping[str, CheckpointedForward],
    budget: Budget | None,
    device: torch.device,
) -> Plan | None:
    """Find the cheapest plan that fits, and leave it in force. No budget recomputes everything.

    A step that skips its batch tells nothing: that returns None, with everything recomputed.
    """
    trace = trace_step(probe, forwards, device)
    if not trace.gradients:
        return None
    predictor = Predictor(trace, forwards)
    unwrapped = predictor.unwrapped_peak()
    limit = None if budget is None else budget.in_bytes(unwrapped)

    def measured(chosen: Mapping[str, Option]) -> tuple[Plan, int]:
        Plan({name: chosen[name].choice for name in forwards}).apply(forwards)
        peak = measure_peak(probe, forwards, device, trace.scratch)
        choices = {name: forward.choice for name, forward in forwards.items()}
        flops = sum(option.flops for option in chosen.values())
        return Plan(choices, limit, predictor.peak(chosen.values()), peak, unwrapped, flops), peak

    if limit is None:
        return measured({name: options[0] for name, options in predictor.options.items()})[0]

    planner, target = Planner(predictor), limit
    for _ in range(_MEASUREMENTS):
        if (chosen := planner.cheapest(target)) is None:
            break
        plan, peak = measured(chosen)
        if peak <= limit:
            return plan
        target = predictor.peak(chosen.values()) - (peak - limit)

    chosen = planner.leanest()
    plan, peak = measured(chosen)
    if peak > limit:
        raise ValueError(_explain(limit, peak, unwrapped, predictor.at_peak(chosen)))
    return plan


class Planner:
    """Searches a predictor's options. It runs nothing."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._base, self._changes = predictor.phase_peaks()

    def cheapest(self, limit: int) -> dict[str, Option] | None:
        """The options of least time whose predicted peak is within the limit, if any."""
        costs = [[o.seconds for o in options] for options in self._predictor.options.values()]
        free = self._options([-1] * len(costs))
        if self._predictor.peak(free.values()) <= limit:
            return free
        if not costs:
            return None
        # The search miscounts tensors that several blocks hold, so its answer is checked.
        target = limit
        for _ in range(_PREDICTIONS):
            if (picks := search.cheapest(self._base, self._changes, costs, target)) is None:
                break
            chosen = self._options(picks)
            if (excess := self._predictor.peak(chosen.values()) - limit) <= 0:
                return chosen
            searched = self._base + sum(c[i] for c, i in zip(self._changes, picks, strict=True))
            target = int(searched.max()) - excess
        return None

    def leanest(self) -> dict[str, Option]:
        """The options with the lowest predicted peak."""
        blocks = len(self._changes)
        candidates = [search.leanest(self._base, self._changes), [0] * blocks, [-1] * blocks]
        return min(map(self._options, candidates), key=lambda c: self._predictor.peak(c.values()))

    def _options(self, picks: list[int]) -> dict[str, Option]:
        blocks = self._predictor.options.items()
        return {name: options[pick] for (name, options), pick in zip(blocks, picks, strict=True)}


def _describe(choice: Choice) -> str:
    if choice is None:
        return "keep everything"
    if not choice:
        return "recompute everything"
    kinds = Counter(kind_of(name) for name, _ in sorted(choice))
    counted = [f"{count} {kind}{'s' * (count > 1)}" for kind, count in kinds.items()]
    return f"recompute all but {' and '.join(counted)}"


def _explain(limit: int, peak: int, unwrapped: int, parts: Counter[str]) -> str:
    largest = parts.most_common(3)
    listed = "; ".join(f"{what}, {format_bytes(size)}" for what, size in largest)
    advice = "Raise the budget, use a smaller batch, or choose other `modules`."
    if any("logits" in what and size >= peak / 4 for what, size in largest):
        advice += (
            " Recomputing blocks cannot shrink the logits: compute the loss with "
            "`torch.nn.functional.linear_cross_entropy(hidden, weight, target, "
            "options=torch.nn.LinearCrossEntropyOptions())`, which never holds them whole."
        )
    return (
        f"`memory_budget` allows {format_bytes(limit)}, but the smallest reachable peak for this "
        f"batch is {format_bytes(peak)} ({peak} bytes, {peak / max(unwrapped, 1):.0%} of the peak "
        f"without checkpointing). Its largest parts are: {listed}. {advice}"
    )
