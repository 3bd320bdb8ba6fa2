"""Gradient accumulation that equals the true big batch."""

from lightning_efficient.accumulation.callback import GradientAccumulator

__all__ = ["GradientAccumulator"]
