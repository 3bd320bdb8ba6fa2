"""Rules that move the threshold from one step to the next."""

from typing import Protocol, runtime_checkable

from lightning_efficient._shared.arguments import check_number

DEFAULT_DENSITY = 0.018
HALF_IN_20_STEPS: float = 0.5 ** (1 / 20)


@runtime_checkable
class ThresholdRule(Protocol):
    """Any object with this method is a rule.

    Three attributes are optional. ``initial_threshold`` replaces calibration from the first
    gradients. ``density_band``, a pair ``(lowest, highest)``, says what to calibrate to, and lets a
    threshold that is orders of magnitude off be calibrated again. ``initial_density`` is as in
    ``TargetDensityThreshold``.

    A rule is asked once a step and may keep state. That is saved through its ``state_dict`` and
    ``load_state_dict`` methods, or else as those of its attributes that have changed.
    """

    def next_threshold(self, threshold: float, density: float) -> float:
        """Return the next step's threshold, given this step's and the fraction that it sent."""


class FixedThreshold(ThresholdRule):
    """Send every entry whose magnitude has reached ``threshold``."""

    def __init__(self, threshold: float) -> None:
        self.threshold = check_number("threshold", threshold, "of at least 0", lambda x: x >= 0)

    @property
    def initial_threshold(self) -> float:
        """The threshold itself, so that nothing is calibrated."""
        return self.threshold

    def next_threshold(self, threshold: float, density: float) -> float:
        """The same threshold."""
        return self.threshold

    def __repr__(self) -> str:
        return f"FixedThreshold({self.threshold})"


class AdaptiveThreshold(ThresholdRule):
    """Keep the density within a band, ends included.

    Args:
        initial_threshold: The first step's threshold. None calibrates it from the gradients.
        min_density: Below this, the threshold is multiplied by ``decay_rate``.
        max_density: Above this, the threshold is divided by ``decay_rate``.
        decay_rate: In [0.5, 1). The default moves the threshold by a factor of 2 in 20 steps.
    """

    def __init__(
        self,
        initial_threshold: float | None = None,
        *,
        min_density: float = 1e-4,
        max_density: float = 1e-2,
        decay_rate: float = HALF_IN_20_STEPS,
    ) -> None:
        if initial_threshold is not None:
            initial_threshold = check_number(
                "initial_threshold", initial_threshold, "above 0, or None", lambda x: x > 0
            )
        self.initial_threshold = initial_threshold
        self.max_density = _check_density("max_density", max_density)
        self.min_density = check_number(
            "min_density",
            min_density,
            f"above 0 and at most `max_density` ({max_density})",
            lambda x: 0 < x <= max_density,
        )
        self.decay_rate = check_number(
            "decay_rate", decay_rate, "in [0.5, 1)", lambda x: 0.5 <= x < 1
        )

    @property
    def density_band(self) -> tuple[float, float]:
        """The lowest and the highest density to aim for."""
        return self.min_density, self.max_density

    def next_threshold(self, threshold: float, density: float) -> float:
        """Move the threshold by one factor if ``density`` is outside the band."""
        if density < self.min_density:
            return threshold * self.decay_rate
        if density > self.max_density:
            return threshold / self.decay_rate
        return threshold

    def __repr__(self) -> str:
        return (
            f"AdaptiveThreshold({self.initial_threshold}, min_density={self.min_density}, "
            f"max_density={self.max_density}, decay_rate={self.decay_rate})"
        )


class TargetDensityThreshold(AdaptiveThreshold):
    """Steer toward one density: an adaptive threshold whose band is a single point.

    Args:
        density: The fraction of entries to send on each step.
        initial_threshold: The first step's threshold. None calibrates it from the gradients.
        decay_rate: In [0.5, 1). The default moves the threshold by a factor of 2 in 20 steps.
        initial_density: Aim for this at first, while gradients change fastest. The gap to
            ``density`` shrinks by a factor of e every 100 steps.
    """

    def __init__(
        self,
        density: float = DEFAULT_DENSITY,
        *,
        initial_threshold: float | None = None,
        decay_rate: float = HALF_IN_20_STEPS,
        initial_density: float | None = None,
    ) -> None:
        self.density = _check_density("density", density)
        if initial_density is not None:
            initial_density = _check_density("initial_density", initial_density)
        self.initial_density = initial_density
        super().__init__(
            initial_threshold, min_density=density, max_density=density, decay_rate=decay_rate
        )

    def __repr__(self) -> str:
        return (
            f"TargetDensityThreshold({self.density}, initial_threshold={self.initial_threshold}, "
            f"decay_rate={self.decay_rate}, initial_density={self.initial_density})"
        )


def default_rule() -> TargetDensityThreshold:
    """What ``threshold=None`` stands for."""
    return TargetDensityThreshold(initial_density=0.04)


def _check_density(name: str, value: float) -> float:
    return check_number(name, value, "in (0, 1], as in 0.01 for 1%", lambda x: 0 < x <= 1)
