"""The plugin and the callbacks. This is the only package that knows a Trainer."""

# First, because it must see the state of logging before another module here imports Lightning.
from lightning_efficient.trainer import imports as imports
