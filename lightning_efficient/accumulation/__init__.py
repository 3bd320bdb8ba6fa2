"""Gradient accumulation that equals the true big batch."""
