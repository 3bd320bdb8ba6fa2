"""Mixed precision with a dynamic loss scale and exact accounting of skipped steps."""

from lightning_efficient.precision.accounting import LossScaleError, LossScaleStatistics
from lightning_efficient.precision.plugin import LossScalingPrecision

__all__ = ["LossScaleError", "LossScaleStatistics", "LossScalingPrecision"]
