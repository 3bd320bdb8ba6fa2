"""Threshold-sparsified gradient exchange with error feedback, for DDP."""

from lightning_efficient.compression.callback import GradientCompression
from lightning_efficient.compression.hook import threshold_hook
from lightning_efficient.compression.rules import (
    AdaptiveThreshold,
    FixedThreshold,
    TargetDensityThreshold,
    ThresholdRule,
)
from lightning_efficient.compression.state import CompressionState

__all__ = [
    "AdaptiveThreshold",
    "CompressionState",
    "FixedThreshold",
    "GradientCompression",
    "TargetDensityThreshold",
    "ThresholdRule",
    "threshold_hook",
]
