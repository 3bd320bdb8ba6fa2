"""An import path of ``GradientCompression`` that programs and pickles hold."""

from lightning_efficient._lazy import lazy_names

__getattr__ = lazy_names(__name__, GradientCompression="trainer.compression")
