"""Names that load on first use, so that importing the package does not import Lightning."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from lightning_efficient._patches import Patches

_TRAINER = "lightning_efficient.trainer"
# The CLI modules are for a script that imports this package while Lightning's import is under way.
_LIGHTNING = "lightning", "pytorch_lightning", "lightning.pytorch.cli", "pytorch_lightning.cli"


def lazy_names(module: str, **homes: str) -> Callable[[str], Any]:
    """A ``__getattr__`` for ``module`` that finds each name in its home, a module of this package.

    Assign it under ``if not TYPE_CHECKING``, or type checkers accept any misspelt name.
    """

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"lightning_efficient.{homes[name]}"), name)

    return load


def load_trainer_with_lightning() -> None:
    """Load the Trainer's classes as soon as Lightning is imported, be that before or after now.

    LightningCLI finds a class by its name alone only if it is loaded.
    """
    if not _load_trainer():
        sys.meta_path.insert(0, _AfterLightning())


def _load_trainer() -> bool:
    packages = [sys.modules[name] for name in _LIGHTNING[:2] if sys.modules.get(name)]
    # A package that still lacks its Trainer is in the middle of its own import.
    is_ready = bool(packages) and all(hasattr(each, "Trainer") for each in packages)
    if is_ready and _TRAINER not in sys.modules:  # where it is, it may be what imports Lightning
        with suppress(Exception):  # must not fail Lightning's import; a class's first use raises it
            importlib.import_module(_TRAINER)
    return is_ready


class _AfterLightning:
    """An import hook. It lets the other finders find Lightning, and waits for their loader."""

    _is_asking_others = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _LIGHTNING or _TRAINER in sys.modules or self._is_asking_others:
            return None
        self._is_asking_others = True
        try:
            spec, patches = importlib.util.find_spec(name), Patches()
        finally:
            self._is_asking_others = False

        def exec_module(original: Callable[[ModuleType], None], module: ModuleType) -> None:
            original(module)
            if module.__name__ == name:  # an archive's loader serves all of its modules
                patches.restore()
                _load_trainer()

        if spec and hasattr(spec.loader, "exec_module") and hasattr(spec.loader, "__dict__"):
            patches.wrap(spec.loader, "exec_module", exec_module)
        return spec
