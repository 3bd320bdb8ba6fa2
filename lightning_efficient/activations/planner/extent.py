"""How large a batch is, to tell whether an earlier plan covers it."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from lightning_efficient._shared.generators import is_array
from lightning_efficient._shared.trees import contents_of

TOTAL = "total"

Extent: TypeAlias = Counter[tuple[Hashable, int | str]]
"""For each field of a batch, its size along each dimension and in all. ``<=`` compares two."""


def extent_of(batch: Any) -> Extent:
    """Measure the tensors, arrays, strings and lists in a batch."""
    extent: Extent = Counter()
    _add(extent, dict(enumerate(batch)) if isinstance(batch, list) else batch, (), ())
    return extent


def _add(extent: Extent, value: Any, field: tuple[Hashable, ...], path: tuple[int, ...]) -> None:
    if isinstance(value, Tensor):
        _add_shape(extent, (value.numel(),) if value.is_nested else value.shape, field)
    elif is_array(value):
        _add_shape(extent, value.shape, field)
    elif isinstance(value, str):
        _add_shape(extent, (len(value),), field)
    elif id(value) not in path and (contents := contents_of(value)):
        # The items of a list are samples, so they count as one field: two lists of images of
        # various sizes would otherwise hardly ever cover one another.
        if is_list := isinstance(value, list):
            _add_shape(extent, (len(value),), (*field, "length"))
        for key, part in contents.items():
            _add(extent, part, field if is_list else (*field, key), (*path, id(value)))


def _add_shape(extent: Extent, shape: Sequence[int], field: tuple[Hashable, ...]) -> None:
    extent[field, TOTAL] += math.prod(shape)
    for dimension, size in enumerate(shape):
        extent[field, dimension] = max(size, extent[field, dimension])
