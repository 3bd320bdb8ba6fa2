"""Exact, composable memory and network savers for PyTorch and Lightning."""

import sys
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

# Once Lightning is loaded there is no reason to wait, and LightningCLI can then find these classes
# by their names alone.
if TYPE_CHECKING or "lightning.pytorch" in sys.modules or "pytorch_lightning" in sys.modules:
    from lightning_efficient.trainer import (
        ActivationCheckpointing,
        GradientAccumulator,
        GradientCompression,
        LossScalingPrecision,
    )
else:
    __getattr__ = lazy_names(
        __name__,
        ActivationCheckpointing="trainer",
        GradientAccumulator="trainer",
        GradientCompression="trainer",
        LossScalingPrecision="trainer",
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
