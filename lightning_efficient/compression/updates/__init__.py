"""Local steps, and an exchange of the weight changes that reach a threshold."""

from lightning_efficient.compression.updates.function import compress_updates
from lightning_efficient.compression.updates.handle import UpdateHandle

__all__ = ["UpdateHandle", "compress_updates"]
