"""Counts of taken and skipped steps, and the explanation when too many are skipped."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from lightning_efficient._format import Each, Expected

_NAMED_PARAMETERS = 5


class LossScaleError(RuntimeError):
    """More steps in a row were skipped than ``max_consecutive_skips`` allows."""


class Verdict(NamedTuple):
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


class StepCounts:
    """How many steps were taken and skipped, and which parameters overflowed."""

    ENTRIES: ClassVar[dict[str, Expected]] = {
        "total_steps": int,
        "skipped_steps": int,
        "last_step_skipped": bool,
        "last_loss": float | None,
        # By optimizer: a healthy generator must not hide a discriminator that never steps.
        "consecutive_skips": Each(int),
        "overflows": Each(int),  # by parameter
    }

    def __init__(self) -> None:
        self._total_steps = 0
        self._skipped_steps = 0
        self._last_step_skipped = False
        self._last_loss: float | None = None
        self._streaks: dict[int, int] = {}
        self._overflows: Counter[str] = Counter()

    def record(self, optimizer: int, verdict: Verdict) -> None:
        """Count one step of the optimizer with this index."""
        self._total_steps += 1
        self._skipped_steps += verdict.overflowed
        self._last_step_skipped = verdict.overflowed
        self._overflows.update(verdict.parameters)
        if verdict.last_loss is not None:
            self._last_loss = verdict.last_loss
        if verdict.has_gradients:
            streak = self._streaks.get(optimizer, 0)
            self._streaks[optimizer] = streak + 1 if verdict.overflowed else 0

    def statistics(self, loss_scale: float) -> LossScaleStatistics:
        """The counts as they stand."""
        return LossScaleStatistics(
            loss_scale,
            self._total_steps,
            self._skipped_steps,
            max(self._streaks.values(), default=0),
            self._last_step_skipped,
            self._last_loss,
            tuple(self._overflows.most_common(_NAMED_PARAMETERS)),
        )

    def state_dict(self) -> dict[str, Any]:
        """The ``ENTRIES``."""
        return {
            "total_steps": self._total_steps,
            "skipped_steps": self._skipped_steps,
            "last_step_skipped": self._last_step_skipped,
            "last_loss": self._last_loss,
            "consecutive_skips": dict(self._streaks),
            "overflows": dict(self._overflows),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a state that the caller has checked against ``ENTRIES``."""
        self._total_steps = state["total_steps"]
        self._skipped_steps = state["skipped_steps"]
        self._last_step_skipped = state["last_step_skipped"]
        self._last_loss = state["last_loss"]
        self._streaks = dict(state["consecutive_skips"])
        self._overflows = Counter(state["overflows"])


class Counted(ABC):
    """The counts as attributes, for the scaler and the plugin. They are equal on every rank."""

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


def explain_failure(verdict: Verdict, skips: int, scale: float, floor: float, fp16: bool) -> str:
    """Say what went wrong on the latest of ``skips`` skipped steps, and what to try."""
    if not verdict.loss_was_finite:
        cause = "The loss was already non-finite, so the cause is the data or the forward pass"
        advice = ["check the batches for NaN or infinity", "lower the learning rate"]
    else:
        cause = "The loss was finite and only the gradients were not"
        advice = ["find the operator with `Trainer(detect_anomaly=True)` or torch's anomaly mode"]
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
