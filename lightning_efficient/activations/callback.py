"""The import path that pickles and configs of the first release hold."""

from lightning_efficient._lazy import lazy_names

__getattr__ = lazy_names(__name__, ActivationCheckpointing="trainer.activations")
