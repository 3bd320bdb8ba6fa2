"""The checked arguments of ``GradientAccumulator`` and ``accumulate``."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from lightning_efficient._shared.arguments import check_choice, check_flag, check_integer
from lightning_efficient.accumulation.sharded_reduction import ReduceScatter
from lightning_efficient.accumulation.splitting.cutting import Split
from lightning_efficient.accumulation.weights.weigher import Weight


@dataclass
class Settings:
    """``GradientAccumulator`` describes each."""

    weight: Weight
    normalize: bool
    reduce_scatter: ReduceScatter
    micro_batch_size: int | Literal["auto"] | None = None
    split: Split | None = None
    exact: bool = True

    def __post_init__(self) -> None:
        weight, size = self.weight, self.micro_batch_size
        if not (weight is None or callable(weight) or weight in ("auto", "samples", "tokens")):
            raise (ValueError if isinstance(weight, str) else TypeError)(
                "`weight` must be 'auto', None, 'samples', 'tokens' or a function of the batch, "
                f"got {weight!r}."
            )
        if not check_flag("normalize", self.normalize) and weight == "auto":
            self.weight = None  # the losses are simply added
        check_flag("exact", self.exact)
        check_choice("reduce_scatter", self.reduce_scatter, ("micro_batch", "window"))
        if isinstance(size, str) and size != "auto":
            raise ValueError(f"`micro_batch_size` must be an integer or 'auto', got {size!r}.")
        if size is not None and size != "auto":
            self.micro_batch_size = check_integer("micro_batch_size", size, 1)
        if self.split is not None and not callable(self.split):
            raise TypeError(
                f"`split` must be a function of a batch and a size, got {self.split!r}."
            )
        if self.split is not None and size is None:
            raise ValueError("`split` is used only with a `micro_batch_size`. Give one.")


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
