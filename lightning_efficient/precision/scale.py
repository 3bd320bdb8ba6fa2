"""The loss scale's rule: a pure function of its state and one flag."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from lightning_efficient._shared.arguments import check_flag, check_integer, check_number


class ScaleState(NamedTuple):
    """The scale, and the counts that decide its next change."""

    scale: float
    clean_steps: int  # since the last overflow or growth
    overflows: int  # since the last growth


@dataclass
class ScaleRule:
    """``GradScaler``'s rule, with hysteresis and bounds. ``LossScaler`` explains the settings."""

    init_scale: float
    growth_factor: float
    backoff_factor: float
    growth_interval: int
    hysteresis: int
    min_scale: float
    max_scale: float
    dynamic: bool

    def __post_init__(self) -> None:
        largest = torch.finfo(torch.float32).max
        self.dynamic = check_flag("dynamic", self.dynamic)
        self.growth_interval = check_integer("growth_interval", self.growth_interval, 1)
        self.hysteresis = check_integer("hysteresis", self.hysteresis, 1)
        self.growth_factor = check_number(
            "growth_factor", self.growth_factor, "above 1", lambda x: x > 1
        )
        self.backoff_factor = check_number(
            "backoff_factor", self.backoff_factor, "in (0, 1)", lambda x: 0 < x < 1
        )
        self.min_scale = check_number("min_scale", self.min_scale, "above 0", lambda x: x > 0)
        self.max_scale = check_number(
            "max_scale",
            self.max_scale,
            f"from `min_scale` ({self.min_scale}) to float32's largest",
            lambda x: self.min_scale <= x <= largest,
        )
        self.init_scale = self._check_scale("init_scale", self.init_scale)

    def start(self) -> ScaleState:
        """The state of a new run."""
        return ScaleState(self._bounded(self.init_scale), 0, 0)

    def resume(self, saved: ScaleState) -> ScaleState:
        """This run's settings win over a checkpoint's scale."""
        return saved._replace(scale=self._bounded(saved.scale)) if self.dynamic else self.start()

    def with_scale(self, state: ScaleState, scale: float) -> ScaleState:
        """The state with a scale of the user's choice."""
        return state._replace(scale=self._bounded(self._check_scale("new_scale", scale)))

    def advance(self, state: ScaleState, overflowed: bool) -> ScaleState:
        """The state after one more step."""
        if not self.dynamic:
            return state
        scale, clean_steps, overflows = state
        if overflowed:
            if overflows + 1 >= self.hysteresis:
                scale = self._bounded(scale * self.backoff_factor)
            return ScaleState(scale, 0, overflows + 1)
        if clean_steps + 1 >= self.growth_interval:
            return ScaleState(self._bounded(scale * self.growth_factor), 0, 0)
        return ScaleState(scale, clean_steps + 1, overflows)

    def _check_scale(self, name: str, scale: float) -> float:
        allowed = f"from `min_scale` ({self.min_scale}) to `max_scale` ({self.max_scale})"
        return check_number(name, scale, allowed, lambda x: self.min_scale <= x <= self.max_scale)

    def _bounded(self, scale: float) -> float:
        # Rounded to float32, in which the loss is multiplied and GradScaler keeps its scale.
        bounded = min(max(scale, self.min_scale), self.max_scale)
        return torch.tensor(bounded, dtype=torch.float32, device="cpu").item()
