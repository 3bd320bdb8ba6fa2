"""Threshold-sparsified gradient exchange with error feedback, for DDP."""

from typing import TYPE_CHECKING

from lightning_efficient._lazy import lazy_names
from lightning_efficient.compression.hook import compress_gradients, threshold_hook
from lightning_efficient.compression.rules import (
    AdaptiveThreshold,
    FixedThreshold,
    TargetDensityThreshold,
    ThresholdRule,
)
from lightning_efficient.compression.state import CompressionState

if TYPE_CHECKING:
    from lightning_efficient.trainer.compression import GradientCompression
else:
    __getattr__ = lazy_names(__name__, GradientCompression="trainer.compression")

__all__ = [
    "AdaptiveThreshold",
    "CompressionState",
    "FixedThreshold",
    "GradientCompression",
    "TargetDensityThreshold",
    "ThresholdRule",
    "compress_gradients",
    "threshold_hook",
]
