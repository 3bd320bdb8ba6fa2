"""Exact, composable memory and network savers for PyTorch and Lightning."""

from typing import TYPE_CHECKING

from lightning_efficient._lazy import lazy_names
from lightning_efficient.accumulation import accumulate
from lightning_efficient.activations import checkpoint_modules
from lightning_efficient.compression import (
    AdaptiveThreshold,
    CompressionState,
    FixedThreshold,
    TargetDensityThreshold,
    ThresholdRule,
    compress_gradients,
    threshold_hook,
)
from lightning_efficient.precision import LossScaleError, LossScaler, LossScaleStatistics

if TYPE_CHECKING:
    from lightning_efficient.accumulation import GradientAccumulator
    from lightning_efficient.activations import ActivationCheckpointing
    from lightning_efficient.compression import GradientCompression
    from lightning_efficient.precision import LossScalingPrecision
else:
    __getattr__ = lazy_names(
        __name__,
        ActivationCheckpointing="activations",
        GradientAccumulator="accumulation",
        GradientCompression="compression",
        LossScalingPrecision="precision",
    )

__all__ = [
    "ActivationCheckpointing",
    "AdaptiveThreshold",
    "CompressionState",
    "FixedThreshold",
    "GradientAccumulator",
    "GradientCompression",
    "LossScaleError",
    "LossScaleStatistics",
    "LossScaler",
    "LossScalingPrecision",
    "TargetDensityThreshold",
    "ThresholdRule",
    "accumulate",
    "checkpoint_modules",
    "compress_gradients",
    "threshold_hook",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
