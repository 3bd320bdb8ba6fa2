"""Importing both of Lightning's namespaces without changing what the user sees.

``lightning.pytorch`` and ``pytorch_lightning`` are copies of one code, which share the rank-zero
functions of ``lightning_utilities``. Importing either points those at its own logger and warning
class, so importing the second would bring back messages that the user has silenced.
"""

import importlib
import logging
import sys
import warnings
from pathlib import PurePath
from types import ModuleType

from lightning_utilities.core import rank_zero

from lightning_efficient._compat.patches import Patches

_NAMESPACE_OF_PACKAGE = {
    "lightning": "lightning.pytorch",
    "pytorch_lightning": "pytorch_lightning",
    "lightning_fabric": "pytorch_lightning",
}


class _SendersLogger(logging.Logger):
    """Hands each message to the logger of the namespace that sent it, or that last sent one.

    Which namespace the user trains with cannot be known at import: they may import it after us.
    """

    def __init__(self, initial: logging.Logger) -> None:
        super().__init__(initial.name)
        self._target = initial

    def isEnabledFor(self, level: int) -> bool:
        return True  # the target decides

    def handle(self, record: logging.LogRecord) -> None:
        for package, namespace in _NAMESPACE_OF_PACKAGE.items():
            folder = PurePath(sys.modules[package].__file__ or "").parent
            if PurePath(record.pathname).is_relative_to(folder):
                self._target = logging.getLogger(f"{namespace}.utilities.rank_zero")
        if self._target.isEnabledFor(record.levelno):
            record.name = self._target.name
            self._target.handle(record)


def _import_both() -> ModuleType | None:
    """Return ``pytorch_lightning``, or None if it is absent or too old to have ``Precision``."""
    loaded = [name for name in ("lightning.pytorch", "pytorch_lightning") if sys.modules.get(name)]
    if not loaded:
        importlib.import_module("lightning.pytorch")
    logger, formatter = rank_zero.log, warnings.formatwarning
    with warnings.catch_warnings():  # the second one's filters would come before the user's own
        unified = importlib.import_module("lightning.pytorch")
        try:
            standalone = importlib.import_module("pytorch_lightning")
        except ImportError:
            return None
    if len(loaded) < 2:
        # A filter on either namespace's class must match.
        both = [
            each.utilities.rank_zero.LightningDeprecationWarning for each in (unified, standalone)
        ]
        category = type(both[0].__name__, tuple(dict.fromkeys(both)), {})
        patches = Patches()  # for the life of the process, like the imports
        patches.replace(rank_zero, "log", _SendersLogger(logger))
        patches.replace(rank_zero, "rank_zero_deprecation_category", category)
        patches.replace(warnings, "formatwarning", formatter)
    return standalone if hasattr(standalone.plugins, "Precision") else None


STANDALONE = _import_both()
