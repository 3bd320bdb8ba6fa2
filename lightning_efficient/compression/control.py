"""The threshold in force: calibrated from gradients, then moved by a rule."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_efficient.compression.rules import DEFAULT_DENSITY, ThresholdRule

# A rule moves a few percent a step, so it needs hundreds of steps to follow a jump by orders of
# magnitude. A density this far from its band, for this many steps, is calibrated again instead.
_FAR = 8
_FLOOD_PATIENCE = 3
_DROUGHT_PATIENCE = 20

# While empty residuals fill up, the right threshold rises faster than a rule could follow.
_FILLING_STEPS = 20
_EARLY_STEPS = 100
_SMALLEST = torch.finfo(torch.float32).tiny


class ThresholdControl:
    """Equal on all ranks, because it only hears densities that they all know."""

    def __init__(self, rule: ThresholdRule, allowance: float = 1.0) -> None:
        """``allowance`` lets the density be that many times what the rule asks for."""
        self.rule = rule
        self._allowance = allowance
        initial_threshold = getattr(rule, "initial_threshold", None)
        self.threshold: float | None = initial_threshold and float(initial_threshold)
        self._band: tuple[float, float] | None = getattr(rule, "density_band", None)
        self._calibrates_at_first = initial_threshold is None and self._band is not None
        self._rules_density = math.sqrt(math.prod(self._band)) if self._band else DEFAULT_DENSITY
        self._steps = self._flooded_steps = self._dry_steps = 0

    @property
    def wanted_density(self) -> float:
        return _multiply_odds(self._rules_density, self._boost)

    @property
    def _boost(self) -> float:
        initial_density = getattr(self.rule, "initial_density", None) or self._rules_density
        excess = initial_density / self._rules_density - 1
        return self._allowance * (1 + excess * math.exp(-self._steps / _EARLY_STEPS))

    @property
    def needs_calibration(self) -> bool:
        if self.threshold is None:
            return True
        if self._steps < _FILLING_STEPS:
            return self._calibrates_at_first
        return self._flooded_steps >= _FLOOD_PATIENCE or self._dry_steps >= _DROUGHT_PATIENCE

    def update(self, threshold: float, density: float) -> None:
        """Hear what a clean step sent. An infinite threshold found nothing to calibrate on."""
        if math.isinf(threshold):
            return
        density = _multiply_odds(density, 1 / self._boost)
        following = float(self.rule.next_threshold(threshold, density))
        if not 0 <= following < math.inf:
            raise ValueError(
                f"{type(self.rule).__name__}.next_threshold({threshold}, {density}) returned "
                f"{following}. A threshold must be finite and at least 0."
            )
        if self.needs_calibration:
            self._flooded_steps = self._dry_steps = 0
        # A multiplicative rule could never leave an underflowed zero.
        self.threshold = following and max(following, _SMALLEST)
        self._steps += 1
        if self._band:
            lowest, highest = self._band
            flood = min(highest * _FAR, (1 + highest) / 2)
            self._flooded_steps = self._flooded_steps + 1 if density > flood else 0
            self._dry_steps = self._dry_steps + 1 if density < lowest / _FAR else 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "threshold": self.threshold,
            "steps": self._steps,
            "flooded_steps": self._flooded_steps,
            "dry_steps": self._dry_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.threshold = state["threshold"]
        self._steps = state["steps"]
        self._flooded_steps = state["flooded_steps"]
        self._dry_steps = state["dry_steps"]


def _multiply_odds(density: float, factor: float) -> float:
    """About ``density * factor`` while that is small, and full only if ``density`` is."""
    return density if factor == 1 else density * factor / (1 + density * (factor - 1))


def threshold_for_count(histogram: Tensor, count: float) -> Tensor:
    """The highest threshold that ``count`` entries reach, or all that are not zero; else 0.

    ``histogram`` counts scores by the upper 16 bits of their float32 form, which sort as they do.
    """
    reaching = histogram[1:].flip(0).cumsum(0).flip(0)
    wanted = reaching[0].clamp(max=math.ceil(count)).clamp(min=1)
    upper_bits = (reaching >= wanted).sum().to(torch.int32)
    return (upper_bits << 16).view(torch.float32)
