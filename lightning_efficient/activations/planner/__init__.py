"""Choosing what to recompute: rehearse a step, trace it, predict its memory, and search."""
