"""The plugin and the callbacks. This is the only package that knows a Trainer."""

# First, because it must see the state of logging before another module here imports Lightning.
from lightning_efficient._compat import lightning_imports as lightning_imports

# isort: split
from lightning_efficient.trainer.accumulation import GradientAccumulator
from lightning_efficient.trainer.activations import ActivationCheckpointing
from lightning_efficient.trainer.auto import auto_callbacks
from lightning_efficient.trainer.gradients import GradientCompression
from lightning_efficient.trainer.precision import LossScalingPrecision
from lightning_efficient.trainer.reporting import summary
from lightning_efficient.trainer.updates import UpdateCompression

__all__ = [
    "ActivationCheckpointing",
    "GradientAccumulator",
    "GradientCompression",
    "LossScalingPrecision",
    "UpdateCompression",
    "auto_callbacks",
    "summary",
]
