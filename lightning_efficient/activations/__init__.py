"""Activation checkpointing that changes nothing but memory, and plans itself to a budget."""

from typing import TYPE_CHECKING

from lightning_efficient._lazy import lazy_names
from lightning_efficient.activations.handle import checkpoint_modules

if TYPE_CHECKING:
    from lightning_efficient.trainer.activations import ActivationCheckpointing
else:
    __getattr__ = lazy_names(__name__, ActivationCheckpointing="trainer.activations")

__all__ = ["ActivationCheckpointing", "checkpoint_modules"]
