"""One call of a module: its tensors, and putting the outputs of its parts together."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from lightning_efficient._shared.generators import is_array
from lightning_efficient._shared.tensors import is_plain
from lightning_efficient._shared.trees import ATOMS, contents_of, leaves, mapped, refill
from lightning_efficient.accumulation.splitting.cutting import Rows, take

Axes: TypeAlias = tuple[int | None, ...]
"""For each column, the dimension along which its rows lie. None is one that all parts share."""


class _Slot(NamedTuple):
    place: int


class Flat(NamedTuple):
    """A structure without its columns, which other values can then fill."""

    template: Any
    atoms: list[Any]

    def filled(self, columns: Sequence[Any]) -> Any:
        """A new structure of the same kind."""
        return mapped(self.template, lambda slot: columns[slot.place], _is_slot)


def flattened(value: Any, samples: int | None = None) -> tuple[Flat, list[Any]]:
    """Take out the tensors, and the plain sequences that have ``samples`` members."""
    columns: list[Any] = []

    def is_column(item: Any) -> bool:
        if (type(item) is list or (is_array(item) and item.ndim)) and len(item) == samples:
            return not any(isinstance(x, Tensor) and x.requires_grad for x in leaves(item))
        return isinstance(item, Tensor)

    def slot_for(column: Any) -> _Slot:
        columns.append(column)
        return _Slot(len(columns) - 1)

    template = mapped(value, slot_for, is_column)
    return Flat(template, [each for each in leaves(template) if type(each) in ATOMS]), columns


def shape_of(column: Any) -> Sequence[int]:
    """The dimensions along which a column could be cut."""
    if not isinstance(column, Tensor):
        return [len(column)]
    is_dense = column.layout is torch.strided and not column.is_nested
    return column.shape[:2] if is_dense else [column.size(0)][: column.ndim]


def form_of(columns: Sequence[Any]) -> Hashable:
    """What two calls must share to be cut alike: the kinds of columns, and which sizes agree."""
    sizes = {1: 0}
    return tuple(
        (
            (column.ndim, column.dtype, column.requires_grad)
            if isinstance(column, Tensor)
            else None,
            *(sizes.setdefault(size, len(sizes)) for size in shape_of(column)),
        )
        for column in columns
    )


def rows_in(columns: Sequence[Any], axes: Axes) -> int:
    """The length of those that are cut."""
    return next(
        shape_of(x)[axis] for x, axis in zip(columns, axes, strict=True) if axis is not None
    )


def rows_of(columns: Sequence[Any], axes: Axes, rows: Rows) -> list[Any]:
    """The columns of one part."""
    pairs = zip(columns, axes, strict=True)
    return [column if axis is None else take(column, rows, axis) for column, axis in pairs]


class Returned(NamedTuple):
    """What a call returned.

    Attributes:
        argument: If that is one of its own arguments, which it may have filled in, the position.
        changes_arguments: Whether it has changed any other.
    """

    flat: Flat
    tensors: list[Tensor]
    argument: int | None
    changes_arguments: bool


def call_with(forward: Callable[..., Any], arguments: Flat, columns: Sequence[Any]) -> Returned:
    """Call a module's ``forward`` with these columns in its arguments."""
    args, kwargs = arguments.filled(columns)
    given = *args, *kwargs.values()
    before = [list(leaves(each)) for each in given]
    output = forward(*args, **kwargs)
    argument = next((at for at, x in enumerate(given) if x is output and contents_of(x)), None)
    changes = any(
        list(map(id, leaves(each))) != list(map(id, earlier))
        for each, earlier in zip(given, before, strict=True)
        if each is not output
    )
    return Returned(*flattened(output), argument, changes)


def concatenated(parts: list[Returned], axes: Axes) -> list[Tensor] | None:
    """The whole call's tensors, or None if the parts do not fit together. They are used up."""
    first = parts[0]
    if any(x.flat.atoms != first.flat.atoms or len(x.tensors) != len(axes) for x in parts):
        return None
    joined = []
    for axis in axes:
        pieces = [part.tensors.pop(0) for part in parts]
        if not all(map(is_plain, pieces)):  # logits that are put off, for one, must stay so
            return None
        if axis is None:
            if not all(each.equal(pieces[0]) for each in pieces[1:]):
                return None
            joined.append(pieces[0])
        elif len({(*x.shape[:axis], *x.shape[axis + 1 :]) for x in pieces}) == 1:
            joined.append(torch.cat(pieces, axis))
        else:
            return None
    return joined


def as_output(first: Returned, tensors: Sequence[Tensor], given: Sequence[Any]) -> Any:
    """The whole call's output, from its tensors, its first part's, and its own arguments."""
    output = first.flat.filled(tensors)
    if first.argument is None:
        return output
    refill(given[first.argument], contents_of(output) or {})
    return given[first.argument]


def _is_slot(item: Any) -> bool:
    return type(item) is _Slot
