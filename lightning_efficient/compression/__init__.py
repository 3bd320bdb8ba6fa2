"""Threshold-sparsified exchange of gradients or of weight updates, with error feedback."""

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
from lightning_efficient.compression.updates import UpdateHandle, compress_updates

if TYPE_CHECKING:
    from lightning_efficient.trainer.compression import GradientCompression
    from lightning_efficient.trainer.updates import UpdateCompression
else:
    __getattr__ = lazy_names(
        __name__, GradientCompression="trainer.compression", UpdateCompression="trainer.updates"
    )

__all__ = [
    "AdaptiveThreshold",
    "CompressionState",
    "FixedThreshold",
    "GradientCompression",
    "TargetDensityThreshold",
    "ThresholdRule",
    "UpdateCompression",
    "UpdateHandle",
    "compress_gradients",
    "compress_updates",
    "threshold_hook",
]
