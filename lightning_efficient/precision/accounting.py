"""Counts of taken and skipped steps, and the explanation when too many are skipped."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_NAMED_PARAMETERS = 5


class LossScaleError(RuntimeError):
    """More steps in a row were skipped than ``max_consecutive_skips`` allows."""


class Verdict(NamedTuple):
    """What all ranks found in one optimizer's gradients."""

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


class SkipAccount:
    def __init__(self) -> None:
        self.total_steps = 0
        self.skipped_steps = 0
        self.last_step_skipped = False
        self.last_loss: float | None = None
        # By optimizer: a healthy generator must not hide a discriminator that never steps.
        self._streaks: dict[int, int] = {}
        self._overflows: Counter[str] = Counter()

    @property
    def consecutive_skips(self) -> int:
        return max(self._streaks.values(), default=0)

    def record(self, optimizer: int, verdict: Verdict) -> None:
        self.total_steps += 1
        self.skipped_steps += verdict.overflowed
        self.last_step_skipped = verdict.overflowed
        self._overflows.update(verdict.parameters)
        if verdict.last_loss is not None:
            self.last_loss = verdict.last_loss
        if verdict.has_gradients:
            streak = self._streaks.get(optimizer, 0)
            self._streaks[optimizer] = streak + 1 if verdict.overflowed else 0

    def statistics(self, loss_scale: float) -> LossScaleStatistics:
        return LossScaleStatistics(
            loss_scale,
            self.total_steps,
            self.skipped_steps,
            self.consecutive_skips,
            self.last_step_skipped,
            self.last_loss,
            tuple(self._overflows.most_common(_NAMED_PARAMETERS)),
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "total_steps": self.total_steps,
            "skipped_steps": self.skipped_steps,
            "last_step_skipped": self.last_step_skipped,
            "last_loss": self.last_loss,
            "consecutive_skips": dict(self._streaks),
            "overflows": dict(self._overflows),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.total_steps = state["total_steps"]
        self.skipped_steps = state["skipped_steps"]
        self.last_step_skipped = state["last_step_skipped"]
        self.last_loss = state["last_loss"]
        self._streaks = dict(state["consecutive_skips"])
        self._overflows = Counter(state["overflows"])


def explain_failure(verdict: Verdict, skips: int, scale: float, floor: float, fp16: bool) -> str:
    """Say what went wrong on the latest of ``skips`` skipped steps, and what to try."""
    if not verdict.loss_was_finite:
        cause = "The loss was already non-finite, so the cause is the data or the forward pass"
        advice = ["check the batches for NaN or infinity", "lower the learning rate"]
    else:
        cause = "The loss was finite and only the gradients were not"
        advice = ["find the operator with `Trainer(detect_anomaly=True)`"]
        if fp16 and scale > floor:
            advice.insert(0, "lower `init_scale` or raise `max_consecutive_skips`")
        elif fp16:
            advice.insert(0, "lower the scale's floor (`min_scale`, or a static `init_scale`)")
    advice.append("keep the sensitive layers in fp32 with `fp32_modules`")
    if fp16:
        advice.append("use 'bf16-mixed', which has fp32's range")

    names = ", ".join(verdict.parameters[:_NAMED_PARAMETERS]) or "parameters of another rank"
    if (unnamed := len(verdict.parameters) - _NAMED_PARAMETERS) > 0:
        names += f" and {unnamed} more"
    return (
        f"{skips} steps in a row were skipped, more than `max_consecutive_skips` allows; the loss "
        f"scale is {scale:g}. {cause}. Non-finite gradients: {names}. What to try: "
        f"{'; '.join(advice)}."
    )
