"""Constructor checks that name the argument, the value and what is allowed."""

import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import TypeVar

T = TypeVar("T")


def check_integer(name: str, value: object, minimum: int) -> int:
    """Return ``value`` as a plain int, which a ``weights_only`` load accepts."""
    message = f"`{name}` must be an integer of at least {minimum}, got {value!r}."
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(message)
    if int(value) < minimum:
        raise ValueError(message)
    return int(value)


def check_number(name: str, value: object, allowed: str, holds: Callable[[float], bool]) -> float:
    """Return ``value`` as a plain finite float for which ``holds`` is true."""
    message = f"`{name}` must be a finite number {allowed}, got {value!r}."
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(message)
    if not (math.isfinite(value) and holds(float(value))):
        raise ValueError(message)
    return float(value)


def check_flag(name: str, value: object) -> bool:
    """Refuse truthy stand-ins: the string "false" would otherwise mean True."""
    if not isinstance(value, bool):
        raise TypeError(f"`{name}` must be True or False, got {value!r}.")
    return value


def check_choice(name: str, value: T, choices: Collection[T]) -> T:
    """Return ``value`` if it is one of the ``choices``."""
    if value not in tuple(choices):
        allowed = ", ".join(map(repr, choices))
        raise ValueError(f"`{name}` must be one of {allowed}, got {value!r}.")
    return value
