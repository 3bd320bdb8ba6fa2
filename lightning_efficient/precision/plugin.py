"""The plugin's released module path, which pickles and imports may hold."""

from lightning_efficient._lazy import lazy_names

__getattr__ = lazy_names(__name__, LossScalingPrecision="trainer.precision")
