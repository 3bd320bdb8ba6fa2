"""Short, runnable examples. Run one with ``python -m examples.NAME``."""
