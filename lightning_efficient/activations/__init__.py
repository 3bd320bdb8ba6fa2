"""Activation checkpointing that changes nothing but memory, and plans itself to a budget."""

from lightning_efficient.activations.callback import ActivationCheckpointing
from lightning_efficient.activations.wrap import checkpoint_modules

__all__ = ["ActivationCheckpointing", "checkpoint_modules"]
