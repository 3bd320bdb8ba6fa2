"""Importing a module as soon as Lightning has been imported, and no sooner."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from lightning_efficient._compat.patches import Patches

# The CLI modules are for a script that imports this package while Lightning's import is under way.
_LIGHTNING = "lightning", "pytorch_lightning", "lightning.pytorch.cli", "pytorch_lightning.cli"


def import_with_lightning(module: str) -> None:
    """Import ``module`` as soon as Lightning is imported, be that before or after now.

    LightningCLI finds a class by its name alone only if it is loaded.
    """
    if not _import_if_ready(module):
        sys.meta_path.insert(0, _AfterLightning(module))


def _import_if_ready(module: str) -> bool:
    packages = [sys.modules[name] for name in _LIGHTNING[:2] if sys.modules.get(name)]
    # A package that still lacks its Trainer is in the middle of its own import.
    is_ready = bool(packages) and all(hasattr(each, "Trainer") for each in packages)
    if is_ready and module not in sys.modules:  # where it is, it may be what imports Lightning
        with suppress(Exception):  # must not fail Lightning's import; a class's first use raises it
            importlib.import_module(module)
    return is_ready


class _AfterLightning:
    """An import hook. It lets the other finders find Lightning, and waits for their loader."""

    def __init__(self, module: str) -> None:
        self._module, self._is_asking_others = module, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _LIGHTNING or self._module in sys.modules or self._is_asking_others:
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
                _import_if_ready(self._module)

        if spec and hasattr(spec.loader, "exec_module") and hasattr(spec.loader, "__dict__"):
            patches.wrap(spec.loader, "exec_module", exec_module)
        return spec
