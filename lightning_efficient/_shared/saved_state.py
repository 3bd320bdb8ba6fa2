"""Checks that a saved state is whole, and of a version that this release can read."""

import math
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import UnionType
from typing import Any, TypeAlias, get_args

import torch

Expected: TypeAlias = (
    "type | UnionType | torch.Size | set[Any] | Mapping[str, Expected] "
    "| OrNone | Each | SomeOf | Finite"
)
"""A type or a union of types; a tensor's shape; a set of allowed values; or required entries.

An ``int`` or a ``float`` is a count or a size, and so must be finite and at least 0.
"""

_LOSSES = ("last_loss", "loss_sum")
"""The only saved numbers that may rightly be negative, infinite or NaN."""


@dataclass(frozen=True)
class OrNone:
    """None, or what is expected."""

    expected: Expected


@dataclass(frozen=True)
class Each:
    """A ``dict`` or a ``list`` of any length, whose values are all alike."""

    expected: Expected
    within: type = dict


@dataclass(frozen=True)
class SomeOf:
    """A dict that holds any of these entries, and no others."""

    entries: Mapping[str, Expected]


@dataclass(frozen=True)
class Finite:
    """A tensor of this shape without infinities or NaNs."""

    shape: torch.Size


def check_format(owner: str, state: Mapping[str, Any], newest: int) -> int:
    """Return the state's format version, or refuse one that ``owner`` would misread."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"This state was not written by {owner}: it has no format version.")
    if version > newest:
        raise ValueError(
            f"The {owner} state has format version {version}, but this release reads versions up "
            f"to {newest}. Upgrade lightning_efficient to open it."
        )
    return version


def check_entries(owner: str, state: Mapping[str, Any], expected: Mapping[str, Expected]) -> None:
    """Refuse a state with a missing or impossible entry, by name. Call it before loading any."""
    if faults := list(_faults(state, expected, "state")):
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ValueError(
            f"The saved {owner} state cannot be loaded: {'; '.join(faults[:3])}{more}. It is "
            "damaged, or was saved for another model. Load an intact checkpoint of this model, or "
            "only its weights."
        )


def _faults(value: Any, expected: Expected, path: str, is_loss: bool = False) -> Iterator[str]:
    if isinstance(expected, OrNone):
        if value is not None:
            yield from _faults(value, expected.expected, path, is_loss)
    elif isinstance(expected, Finite):
        yield from (faults := list(_faults(value, expected.shape, path)))
        if not (faults or value.isfinite().all()):
            yield f"{path} should be finite, but is not"
    elif wanted := _unmet(value, expected):
        is_tensor = isinstance(value, torch.Tensor)
        found = f"a tensor of shape {tuple(value.shape)}" if is_tensor else reprlib.repr(value)
        yield f"{path} should be {wanted}, but is {found}"
    elif isinstance(expected, Each):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _faults(item, expected.expected, f"{path}[{key!r}]")
    elif isinstance(expected, SomeOf):
        for key, item in value.items():
            if key in expected.entries:
                yield from _faults(item, expected.entries[key], f"{path}[{key!r}]")
            else:
                yield f"{path}[{key!r}] is unexpected"
    elif isinstance(expected, Mapping):
        for key, inner in expected.items():
            if key in value:
                yield from _faults(value[key], inner, f"{path}[{key!r}]", key in _LOSSES)
            else:
                yield f"{path}[{key!r}] is missing"
    elif _is_a(value, float) and not (is_loss or expected is object or 0 <= value < math.inf):
        yield f"{path} should be finite and at least 0, but is {value}"


def _unmet(value: Any, expected: Expected) -> str | None:
    """Describe what is expected if ``value``, leaving aside its contents, is something else."""
    if isinstance(expected, torch.Size):
        fits = isinstance(value, torch.Tensor) and value.shape == expected
        return None if fits else f"a tensor of shape {tuple(expected)}"
    if isinstance(expected, set):
        fits = any(type(value) is type(choice) and value == choice for choice in expected)
        return None if fits else f"one of {', '.join(sorted(map(repr, expected)))}"
    if isinstance(expected, type | UnionType):
        kinds = get_args(expected) or (expected,)
    else:
        kinds = (expected.within if isinstance(expected, Each) else dict,)
    fits = any(_is_a(value, kind) for kind in kinds)
    return None if fits else " or ".join(kind.__name__ for kind in kinds)


def _is_a(value: Any, kind: type) -> bool:
    if isinstance(value, bool):  # which Python counts as an int
        return kind in (bool, object)
    stand_ins: dict[type, Any] = {float: int | float, dict: Mapping, list: list | tuple}
    return isinstance(value, stand_ins.get(kind, kind))
