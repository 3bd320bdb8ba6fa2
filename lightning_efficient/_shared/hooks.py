"""A hook on a user's model that neither keeps its owner alive nor gets into a copy."""

import weakref
from collections.abc import Callable
from typing import Any

import torch


class WeakHook:
    """Calls a method without keeping its owner alive. In a copy of the model it does nothing."""

    def __init__(self, method: Callable[[], None] | None = None) -> None:
        self._method = None if method is None else weakref.WeakMethod(method)

    def __call__(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._method and (method := self._method()):
            method()

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakHook, ()
