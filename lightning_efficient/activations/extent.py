"""How large a batch is, to tell whether an earlier plan covers it."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

from torch import Tensor

from lightning_efficient.activations.structures import is_record

Extent: TypeAlias = Counter[Hashable]
"""For each field of a batch, its size along each dimension and in all. ``<=`` compares two."""

_DEEPEST = 8


def extent_of(batch: Any) -> Extent:
    extent: Extent = Counter()
    _add(extent, dict(enumerate(batch)) if isinstance(batch, list) else batch, (), _DEEPEST)
    return extent


def _add(extent: Extent, value: Any, field: tuple[Hashable, ...], depth: int) -> None:
    if not depth:  # records may refer to each other
        return
    if isinstance(value, Tensor):
        _add_shape(extent, () if value.is_nested else value.shape, value.numel(), field)
    elif isinstance(value, str):
        _add_shape(extent, (len(value),), len(value), field)
    elif isinstance(value, list):
        # The items of a list are samples, so they count as one field: two lists of images of
        # various sizes would otherwise hardly ever cover one another.
        _add_shape(extent, (len(value),), len(value), (*field, "length"))
        for item in value:
            _add(extent, item, field, depth - 1)
    elif isinstance(value, tuple):
        _add(extent, dict(enumerate(value)), field, depth)
    elif isinstance(value, Mapping) or is_record(value):
        for key, item in (value if isinstance(value, Mapping) else vars(value)).items():
            _add(extent, item, (*field, key), depth - 1)


def _add_shape(
    extent: Extent, shape: tuple[int, ...], total: int, field: tuple[Hashable, ...]
) -> None:
    extent[field, "total"] += total
    for dimension, size in enumerate(shape):
        extent[field, dimension] = max(size, extent[field, dimension])
