"""Bases and checks that hold for a ``lightning.pytorch`` and a ``pytorch_lightning`` Trainer.

Each namespace tests for its own classes with ``isinstance``, so the bases inherit from both.
Annotations name only the classes of ``lightning.pytorch``.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn, TypeAlias, TypeGuard, TypeVar

import lightning.pytorch as pl
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning_utilities.core import overrides
from lightning_utilities.core.rank_zero import rank_zero_info as rank_zero_info
from lightning_utilities.core.rank_zero import rank_zero_warn as rank_zero_warn

from lightning_efficient._compat.lightning_imports import STANDALONE

T = TypeVar("T")

Charts: TypeAlias = Mapping[str, Mapping[str, Sequence[str]]]
"""A piece's part of TensorBoard's Custom Scalars tab: section, title, tags."""

_StandaloneCallback: Any = STANDALONE.Callback if STANDALONE else object
_StandalonePrecision: Any = STANDALONE.plugins.Precision if STANDALONE else object


class Piece:
    """What the callbacks and the plugin show to ``reporting``."""

    _charts: ClassVar[Charts] = {}
    _enable_summary = True
    _is_optional = False  # as those of `auto_callbacks` are, which yield to the user's own

    def _figures(self, trainer: pl.Trainer) -> dict[str, float]:
        """This piece's part of the summary. It must not communicate."""
        return {}


class Callback(Piece, pl.Callback, _StandaloneCallback):  # type: ignore[misc]
    """A callback for a Trainer of either namespace, which refuses to sit idle under Fabric."""

    _plain_function: ClassVar[str]  # the call that does the same without a Trainer

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        """Tear down, which Lightning does not do after an exception."""
        if trainer.received_sigterm:
            self._share_state(trainer)
        self.teardown(trainer, pl_module, "fit")

    def _share_state(self, trainer: pl.Trainer) -> None:
        """All ranks have stopped between batches. Make ready for a save after ``teardown``."""

    def on_after_setup(self, **_: Any) -> NoReturn:
        """Refuse Fabric, which alone calls this hook, from ``Fabric.setup``."""
        _refuse_fabric(self, self._plain_function)

    def on_after_optimizer_step(self, **_: Any) -> NoReturn:
        """Refuse Fabric after ``setup_module``, or in a release without ``on_after_setup``."""
        _refuse_fabric(self, self._plain_function)


class Precision(Piece, pl.plugins.Precision, _StandalonePrecision):  # type: ignore[misc]
    """A precision plugin for a Trainer of either namespace."""

    def convert_output(self, data: Any) -> NoReturn:
        """Refuse Fabric, which alone calls this, after each forward pass."""
        _refuse_fabric(self, "LossScaler(model)")

    def _clip_gradients(self, model: Any, *args: Any, **kwargs: Any) -> None:
        # Each namespace's method silently clips nothing for a module of the other.
        base = pl.plugins.Precision
        if STANDALONE and isinstance(model, STANDALONE.LightningModule):
            base = _StandalonePrecision
        base._clip_gradients(self, model, *args, **kwargs)


def is_instance(value: object, *classes: type[T]) -> TypeGuard[T]:
    """``isinstance`` for classes of ``lightning.pytorch`` and their standalone copies."""
    return any(isinstance(value, _with_copy(each)) for each in classes)


def is_overridden(hook: str, instance: object) -> bool:
    """Whether a LightningModule or a callback of either namespace defines ``hook`` itself."""
    parents = (*_with_copy(pl.LightningModule), *_with_copy(pl.Callback))
    parent = next((each for each in parents if isinstance(instance, each)), pl.Callback)
    return overrides.is_overridden(hook, instance, parent)


def sigterm_exception(trainer: pl.Trainer) -> BaseException:
    """The one that this Trainer's own loops raise."""
    exception: BaseException = _with_copy(SIGTERMException)[not isinstance(trainer, pl.Trainer)]()
    return exception


def _with_copy(original: type) -> tuple[type, ...]:
    # A class whose module is not loaded has no instances.
    module = sys.modules.get(original.__module__.replace("lightning.pytorch", "pytorch_lightning"))
    return original, getattr(module, original.__name__, original)


def _refuse_fabric(piece: object, call: str) -> NoReturn:
    raise TypeError(
        f"{type(piece).__name__} needs a Trainer, and does not work with Fabric. Remove it from "
        f"`Fabric(...)`, and use `lightning_efficient.{call}` instead."
    )
