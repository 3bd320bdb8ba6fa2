"""Exact, composable memory and network savers for PyTorch Lightning."""
