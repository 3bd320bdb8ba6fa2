"""Composable memory and network savers for PyTorch and Lightning."""

from typing import TYPE_CHECKING

from lightning_efficient._lazy import lazy_names, load_trainer_with_lightning
from lightning_efficient.accumulation import accumulate
from lightning_efficient.activations import checkpoint_modules
from lightning_efficient.compression import (
    AdaptiveThreshold,
    CompressionState,
    FixedThreshold,
    TargetDensityThreshold,
    ThresholdRule,
    compress_gradients,
    compress_updates,
    threshold_hook,
)
from lightning_efficient.precision import LossScaleError, LossScaler, LossScaleStatistics

if TYPE_CHECKING:
    from lightning_efficient.trainer import (
        ActivationCheckpointing,
        GradientAccumulator,
        GradientCompression,
        LossScalingPrecision,
        UpdateCompression,
        summary,
    )
else:
    __getattr__ = lazy_names(
        __name__,
        ActivationCheckpointing="trainer",
        GradientAccumulator="trainer",
        GradientCompression="trainer",
        LossScalingPrecision="trainer",
        UpdateCompression="trainer",
        summary="trainer",
    )
load_trainer_with_lightning()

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
    "UpdateCompression",
    "accumulate",
    "checkpoint_modules",
    "compress_gradients",
    "compress_updates",
    "summary",
    "threshold_hook",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
