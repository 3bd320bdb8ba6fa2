"""Exact, composable memory and network savers for PyTorch Lightning."""

from lightning_efficient.accumulation import GradientAccumulator
from lightning_efficient.activations import ActivationCheckpointing, checkpoint_modules
from lightning_efficient.compression import (
    AdaptiveThreshold,
    CompressionState,
    FixedThreshold,
    GradientCompression,
    TargetDensityThreshold,
    ThresholdRule,
    threshold_hook,
)
from lightning_efficient.precision import LossScaleError, LossScaleStatistics, LossScalingPrecision

__all__ = [
    "ActivationCheckpointing",
    "AdaptiveThreshold",
    "CompressionState",
    "FixedThreshold",
    "GradientAccumulator",
    "GradientCompression",
    "LossScaleError",
    "LossScaleStatistics",
    "LossScalingPrecision",
    "TargetDensityThreshold",
    "ThresholdRule",
    "checkpoint_modules",
    "threshold_hook",
]
