"""Names that load on first use, so that importing the package does not import Lightning."""

import importlib
from collections.abc import Callable
from typing import Any


def lazy_names(module: str, **homes: str) -> Callable[[str], Any]:
    """A ``__getattr__`` for ``module`` that finds each name in its home, a module of this package.

    Assign it under ``if not TYPE_CHECKING``, or type checkers accept any misspelt name.
    """

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"lightning_efficient.{homes[name]}"), name)

    return load
