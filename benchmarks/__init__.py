"""Side-by-side benchmarks. Run one with ``python -m benchmarks.NAME``."""
