"""How many micro-batches a window has in each epoch."""

import math
from collections.abc import Mapping

from lightning_efficient._shared.arguments import check_integer


def check_schedule(accumulation_steps: int | Mapping[int, int]) -> dict[int, int]:
    """Return ``{first epoch: steps}``, which starts at epoch 0."""
    if not isinstance(accumulation_steps, Mapping):
        return {0: check_integer("accumulation_steps", accumulation_steps, 1)}
    if not accumulation_steps:
        raise ValueError("`accumulation_steps` must map at least one epoch to its steps, got {}.")
    return {0: 1} | {
        check_integer("accumulation_steps' epoch", epoch, 0): check_integer(
            f"accumulation_steps[{epoch}]", steps, 1
        )
        for epoch, steps in accumulation_steps.items()
    }


def steps_in_epoch(schedule: Mapping[int, int], epoch: int) -> int:
    """The window's length in this epoch."""
    return schedule[max(first for first in schedule if first <= epoch)]


def count_windows(schedule: Mapping[int, int], batches: int, epochs: int) -> int:
    """The optimizer steps of a run, each epoch's short last window included."""
    return sum(math.ceil(batches / steps_in_epoch(schedule, epoch)) for epoch in range(epochs))
