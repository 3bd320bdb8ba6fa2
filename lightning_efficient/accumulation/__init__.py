"""Gradient accumulation that equals the true big batch."""

from typing import TYPE_CHECKING

from lightning_efficient._lazy import lazy_names
from lightning_efficient.accumulation.loop import accumulate

if TYPE_CHECKING:
    from lightning_efficient.trainer.accumulation import GradientAccumulator
else:
    __getattr__ = lazy_names(__name__, GradientAccumulator="trainer.accumulation")

__all__ = ["GradientAccumulator", "accumulate"]
