"""Hooks on a user's model or optimizer that do not keep their owner alive."""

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


def weakly(method: Callable[..., Any], otherwise: Any = None) -> Callable[..., Any]:
    """For a hook on a model or an optimizer, which may outlive a run and must not keep it alive."""
    reference = weakref.WeakMethod(method)

    def call(*args: Any) -> Any:
        return otherwise if (alive := reference()) is None else alive(*args)

    return call
