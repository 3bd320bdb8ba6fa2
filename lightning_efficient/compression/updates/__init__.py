"""Local steps, and an exchange of the weight changes that reach a threshold."""

from lightning_efficient.compression.updates.handle import UpdateHandle, compress_updates

__all__ = ["UpdateHandle", "compress_updates"]
