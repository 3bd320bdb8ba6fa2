"""Counts of taken and skipped steps, their saved format, and the error after too many skips."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from heapq import nlargest
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from lightning_efficient._compat.torch_wrappers import clean_steps_of_grad_scaler
from lightning_efficient._shared.arguments import check_number
from lightning_efficient._shared.errors import LossScaleError as LossScaleError
from lightning_efficient._shared.saved_state import (
    Each,
    Expected,
    OrNone,
    check_entries,
    check_format,
)

_NAMED_PARAMETERS = 5

FORMAT_VERSION = 2

_ENTRIES: dict[str, Expected] = {
    "total_steps": int,
    "skipped_steps": int,
    "last_step_skipped": bool,
    "last_loss": float | None,
    "consecutive_skips": Each(int),
    "overflows": Each(int),
    "precision": {"16-mixed", "bf16-mixed", "bf16-true"},
    "scale": float,
    "clean_steps": int,
    "overflows_since_growth": int,
    "buffers": OrNone(Each(Tensor)),
}


class CheckResult(NamedTuple):
    """What all ranks found in one optimizer's gradients, as the host has read it."""

    has_gradients: bool
    overflowed: bool
    loss_was_finite: bool
    last_loss: float | None
    parameters: Sequence[str]  # those whose gradients are not finite


@dataclass(frozen=True)
class LossScaleStatistics:
    """A snapshot of the run. ``most_overflowed`` pairs parameter names with their counts."""

    loss_scale: float
    total_steps: int
    skipped_steps: int
    consecutive_skips: int
    last_step_skipped: bool
    last_loss: float | None
    most_overflowed: tuple[tuple[str, int], ...]

    @property
    def skip_rate(self) -> float:
        """Skipped steps over all steps."""
        return self.skipped_steps / max(self.total_steps, 1)

    def __str__(self) -> str:
        lines = [
            f"{self.total_steps} steps, {self.skipped_steps} skipped ({self.skip_rate:.1%}), "
            f"{self.consecutive_skips} in a row now; loss scale {self.loss_scale:g}"
        ]
        if self.most_overflowed:
            counts = ", ".join(f"{name} ({count})" for name, count in self.most_overflowed)
            lines.append(f"Overflowed most: {counts}")
        return "\n".join(lines)


class StepCounts(NamedTuple):
    """How many steps were taken and skipped. The fields' names are part of the saved format."""

    total_steps: int
    skipped_steps: int
    last_step_skipped: bool
    last_loss: float | None
    # By optimizer: a healthy generator must not hide a discriminator that never steps.
    consecutive_skips: dict[int, int]
    overflows: dict[str, int]  # by parameter

    def advance(self, optimizer: int, result: CheckResult) -> "StepCounts":
        """The counts after one more step of the optimizer with this index."""
        streak = self.consecutive_skips.get(optimizer, 0) + 1 if result.overflowed else 0
        overflows = {name: self.overflows.get(name, 0) + 1 for name in result.parameters}
        return StepCounts(
            self.total_steps + 1,
            self.skipped_steps + result.overflowed,
            result.overflowed,
            self.last_loss if result.last_loss is None else result.last_loss,
            self.consecutive_skips | ({optimizer: streak} if result.has_gradients else {}),
            self.overflows | overflows,
        )

    def statistics(self, loss_scale: float) -> LossScaleStatistics:
        """The counts as they stand."""
        return LossScaleStatistics(
            loss_scale,
            self.total_steps,
            self.skipped_steps,
            max(self.consecutive_skips.values(), default=0),
            self.last_step_skipped,
            self.last_loss,
            tuple(nlargest(_NAMED_PARAMETERS, self.overflows.items(), key=itemgetter(1))),
        )


NO_STEPS = StepCounts(0, 0, False, None, {}, {})


class StatisticsMixin(ABC):
    """The counts as attributes, for the scaler and the plugin. Ranks that step together agree."""

    @abstractmethod
    def statistics(self) -> LossScaleStatistics:
        """All the counts, and the parameters that overflowed most."""

    @property
    def loss_scale(self) -> float:
        """The factor on the loss in the next backward pass."""
        return self.statistics().loss_scale

    @property
    def total_steps(self) -> int:
        """Optimizer steps, skipped ones included."""
        return self.statistics().total_steps

    @property
    def skipped_steps(self) -> int:
        """Steps that were skipped because their gradients were not finite."""
        return self.statistics().skipped_steps

    @property
    def consecutive_skips(self) -> int:
        """The current run of skips; with several optimizers, the longest."""
        return self.statistics().consecutive_skips

    @property
    def last_step_skipped(self) -> bool:
        """Whether the latest step was skipped, so that its scheduler should wait."""
        return self.statistics().last_step_skipped

    @property
    def last_loss(self) -> float | None:
        """The unscaled loss of the latest step's last backward pass, averaged over ranks."""
        return self.statistics().last_loss


def read_state(
    owner: str, state: Mapping[str, Any], buffers: Mapping[str, Expected]
) -> Mapping[str, Any]:
    """Return the state in the current format, or refuse it. ``buffers`` are the model's."""
    if (clean_steps := clean_steps_of_grad_scaler(state)) is not None:
        new_run = {"precision": "16-mixed", "overflows_since_growth": 0, "buffers": None}
        state = {**state, **new_run, **NO_STEPS._asdict(), "clean_steps": clean_steps}
    elif check_format(owner, state, FORMAT_VERSION) == 1:
        state = {**state, "overflows_since_growth": 0}  # which version 1 did not save
    check_entries(owner, state, _ENTRIES)
    check_entries(owner, state, {"buffers": OrNone(buffers)})
    check_number("state['scale']", state["scale"], "above 0", lambda scale: scale > 0)
    return state


def explain_failure(
    result: CheckResult, skips: int, scale: float, floor: float, precision: str
) -> str:
    """Say what went wrong on the latest of ``skips`` skipped steps, and what to try."""
    fp16 = precision == "16-mixed"
    if not result.loss_was_finite:
        cause = "The loss was already non-finite, so the cause is the data or the forward pass"
        advice = ["check the batches for NaN or infinity", "lower the learning rate"]
    else:
        cause = "The loss was finite and only the gradients were not"
        advice = ["find the operator with `Trainer(detect_anomaly=True)` or torch's anomaly mode"]
        if fp16 and scale > floor:
            advice.insert(0, "lower `init_scale` or raise `max_consecutive_skips`")
        elif fp16:
            advice.insert(0, "lower the scale's floor (`min_scale`, or a static `init_scale`)")
    if precision == "bf16-true":
        advice.append("use 'bf16-mixed', whose weights and sensitive operators stay in fp32")
    else:
        advice.append("keep the sensitive layers in fp32 with `fp32_modules`")
    if fp16:
        advice.append("use 'bf16-mixed', which has fp32's range")

    names = ", ".join(result.parameters[:_NAMED_PARAMETERS]) or "parameters of another rank"
    if (unnamed := len(result.parameters) - _NAMED_PARAMETERS) > 0:
        names += f" and {unnamed} more"
    return (
        f"{skips} steps in a row were skipped, more than `max_consecutive_skips` allows; the loss "
        f"scale is {scale:g}. {cause}. Non-finite gradients: {names}. What to try: "
        f"{'; '.join(advice)}."
    )
