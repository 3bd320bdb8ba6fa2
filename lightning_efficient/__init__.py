"""Composable memory and network savers for PyTorch and Lightning."""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_efficient._compat.import_hook import import_with_lightning
from lightning_efficient._shared.errors import LossScaleError
from lightning_efficient.accumulation.function import accumulate
from lightning_efficient.activations.function import checkpoint_modules
from lightning_efficient.compression.gradients.hook import compress_gradients, threshold_hook
from lightning_efficient.compression.gradients.state import CompressionState
from lightning_efficient.compression.rules import (
    AdaptiveThreshold,
    FixedThreshold,
    TargetDensityThreshold,
    ThresholdRule,
)
from lightning_efficient.compression.updates.function import compress_updates
from lightning_efficient.precision.accounting import LossScaleStatistics
from lightning_efficient.precision.scaler import LossScaler

_TRAINER = f"{__name__}.trainer"

if TYPE_CHECKING:
    from lightning_efficient.trainer import (
        ActivationCheckpointing,
        GradientAccumulator,
        GradientCompression,
        LossScalingPrecision,
        UpdateCompression,
        auto_callbacks,
        summary,
    )
else:

    def __getattr__(name: str) -> Any:
        """The Trainer's classes load on first use, so that plain loops need no Lightning."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_TRAINER), name)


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
    "auto_callbacks",
    "checkpoint_modules",
    "compress_gradients",
    "compress_updates",
    "summary",
    "threshold_hook",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


import_with_lightning(_TRAINER)
