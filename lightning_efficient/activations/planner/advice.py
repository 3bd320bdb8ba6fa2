"""Saying why no plan fits, and only what would help this step."""

from collections import Counter
from collections.abc import Iterator

from lightning_efficient.activations.planner.batches import SplittableBatch
from lightning_efficient.activations.planner.candidates import Candidate
from lightning_efficient.activations.planner.capacity import BATCH
from lightning_efficient.activations.planner.plan import Plan, format_bytes
from lightning_efficient.activations.planner.predict import (
    GATHERED,
    GRADIENTS,
    IN_BLOCKS,
    OF_WEIGHTS,
)


def explain_excess(
    plan: Plan, peak: int, leanest: Candidate, batch: SplittableBatch, head_obstacle: str | None
) -> str:
    """The message for a plan that is over its budget, although it is the leanest."""
    name = "`memory_budget`" if plan.device_memory is None else "The automatic budget"
    allowed = f"{name} allows {format_bytes(plan.budget or 0)}"
    if plan.device_memory is not None:
        outside = "; ".join(f"{name}, {format_bytes(n)}" for name, n in plan.outside_step.items())
        allowed += f" of the device's {format_bytes(plan.device_memory)} ({outside})"
    parts = leanest.predictor.at_peak(leanest.chosen)
    listed = "; ".join(f"{what}, {format_bytes(size)}" for what, size in parts.most_common(3))
    remedies = " ".join(_remedies(plan, parts, leanest, batch, head_obstacle))
    share = peak / max(plan.unwrapped_peak or 0, 1)
    of_plain = "" if plan.is_estimated else f", {share:.0%} of the peak without checkpointing"
    return (
        f"{allowed}, but the smallest reachable peak for this batch is {format_bytes(peak)} "
        f"({peak} bytes{of_plain}). Its largest parts are: "
        f"{listed}. Raise the budget. {remedies}"
    ).rstrip()


def _remedies(
    plan: Plan,
    parts: Counter[str],
    leanest: Candidate,
    batch: SplittableBatch,
    head_obstacle: str | None,
) -> Iterator[str]:
    def total(*starts: str) -> int:
        return sum(size for what, size in parts.items() if what.startswith(starts))

    trace, large = leanest.predictor.trace, parts.total() / 4
    gradients = sum(each.size for each in trace.gradients.values())
    of_model = max(gradients, total(GRADIENTS, GATHERED, OF_WEIGHTS, "temporaries"))
    if of_model > (plan.budget or 0) + plan.outside_step.get(BATCH, 0):
        more = "shard it further" if total(GATHERED) else "shard it with FSDP2"
        yield f"No batch is small enough for this model: train fewer parameters, or {more}."
        return
    if total("the logits") >= large and head_obstacle is not None:
        yield f"Or let the logits run in chunks, which they cannot while {head_obstacle}."
    if total("the recomputation of", *[IN_BLOCKS] * (len(trace.calls) <= 2)) >= large:
        yield "Or name smaller blocks in `modules`."
    # One layer that is recomputed needs all its memory again at once, so it takes several.
    elif total("tensors of shape") >= large and trace.layers_outside_blocks > 2:
        yield "Or name the layers that make those tensors in `modules`."
    if (plan.micro_batch_size or batch.samples) == 1:
        yield "Or use smaller samples."
    elif batch.obstacle is not None:
        yield f"Or use a smaller batch. {batch.obstacle}"
    elif batch.is_open_to_choice or not batch.arguments or trace.has_batch_norm:
        yield "Or use a smaller batch."
    else:
        yield "Or add `GradientAccumulator(micro_batch_size='auto')`, to run smaller parts."
        yield "In manual optimization, `accumulate` takes that argument."
