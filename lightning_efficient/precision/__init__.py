"""Mixed precision with a dynamic loss scale and exact accounting of skipped steps."""

from typing import TYPE_CHECKING

from lightning_efficient._lazy import lazy_names
from lightning_efficient.precision.accounting import LossScaleError, LossScaleStatistics
from lightning_efficient.precision.scaler import LossScaler

if TYPE_CHECKING:
    from lightning_efficient.trainer.precision import LossScalingPrecision
else:
    __getattr__ = lazy_names(__name__, LossScalingPrecision="trainer.precision")

__all__ = ["LossScaleError", "LossScaleStatistics", "LossScaler", "LossScalingPrecision"]
