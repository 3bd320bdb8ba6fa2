"""Cutting a batch into parts of a few samples."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from numbers import Number
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from lightning_efficient._shared.trees import Contents, contents_of, leaves, mapped, rebuilt

Split: TypeAlias = Callable[[Any, int], Iterable[Any]]
"""Cuts a batch into parts of at most so many samples."""

Rows: TypeAlias = range | list[int]


class Part(NamedTuple):
    """Some of a batch's samples, in the batch's own form."""

    batch: Any
    samples: int


class CannotSplit(ValueError):
    """The batch can only run whole."""


def count_samples(batch: Any, split: Split | None) -> int:
    """The samples in a batch."""
    if split is not None:
        return len(_call(split, batch, 1))
    return _length(next(iter(columns_of(batch).values())))


def samples_in(batch: Any) -> int | None:
    """The same for a batch that need not be cut, where only its tensors need agree. Or None."""
    with suppress(Exception):  # a batch may be anything
        return count_samples(batch, None)
    with suppress(Exception):
        columns = [column for _, column in _columns(batch, "batch", frozenset(), False)]
        (length,) = {_length(column) for column in columns if isinstance(column, Tensor)}
        return length
    return None


def split_batch(batch: Any, size: int | None, split: Split | None) -> list[Part]:
    """Parts of at most ``size`` samples, which share the batch's memory. None is no limit."""
    if split is not None:
        parts = [batch] if size is None else _call(split, batch, size) or [batch]
        return list(map(Part, parts, _samples_of_custom(parts, batch, split)))
    total = count_samples(batch, None)
    if size is None or total <= size:
        return [Part(batch, total)]
    if holds_iterator(batch):
        raise CannotSplit(
            "`micro_batch_size` cannot split a batch that holds an iterator, which the first part "
            "would use up. Make it a list, or pass `split=lambda batch, size: [...]`."
        )
    return parts_with(batch, even_rows(total, size))


def refined(parts: list[Part], number: int, split: Split | None) -> list[Part]:
    """Halve the largest parts until there are so many, so that no sample need run twice."""
    with suppress(CannotSplit):
        while len(parts) < number:
            index = max(range(len(parts)), key=lambda each: parts[each].samples)
            halves = split_batch(
                parts[index].batch, math.ceil(parts[index].samples / 2) or 1, split
            )
            if not 1 < len(halves) <= 1 + number - len(parts):
                break
            parts[index : index + 1] = halves
    return parts


def even_rows(total: int, size: int) -> list[range]:
    """The fewest runs of at most ``size`` rows. They differ by one at most, the larger first."""
    number = math.ceil(total / size)
    least, spare = divmod(total, number)
    starts = [index * least + min(index, spare) for index in range(number + 1)]
    return [range(*pair) for pair in itertools.pairwise(starts)]


def parts_with(batch: Any, choices: Iterable[Rows]) -> list[Part]:
    """A part for each choice of the batch's samples."""
    columns = set(map(id, columns_of(batch).values()))

    def part_with(rows: Rows) -> Any:
        return mapped(batch, lambda column: take(column, rows), lambda item: id(item) in columns)

    return [Part(part_with(rows), len(rows)) for rows in choices]


def take(column: Any, rows: Rows, axis: int = 0) -> Any:
    """Some rows of a tensor, an array or a sequence: a view, if there can be one."""
    if isinstance(column, list | tuple):
        return type(column)(column[row] for row in rows)
    if isinstance(column, Tensor) and column.is_nested:
        return torch.nested.as_nested_tensor(take(column.unbind(), rows), layout=column.layout)
    if isinstance(column, Tensor) and column.layout is not torch.strided:
        index = torch.tensor(rows, device=column.device)
        taken = column.to_sparse_coo().index_select(axis, index).coalesce()
        return taken.to_sparse(layout=column.layout)
    where = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
    return column[(*[slice(None)] * axis, where)]


def columns_of(batch: Any) -> dict[str, Any]:
    """The tensors, arrays and sequences that hold one entry for each sample, by their paths."""
    first: dict[int, str] = {}
    for lists_are_samples in False, True:
        columns = dict(_columns(batch, "batch", frozenset(), lists_are_samples))
        if len(lengths := {_length(column): path for path, column in columns.items()}) == 1:
            return columns
        first = first or lengths
    found = [f"{path} has length {length}" for length, path in first.items()]
    raise CannotSplit(
        "`micro_batch_size` cannot tell the samples of this batch apart: "
        f"{', but '.join(found[:3]) or f'a {type(batch).__name__} has no rows'}. Pass a "
        "function that returns its parts: `split=lambda batch, size: [...]`."
    )


def holds_iterator(batch: Any) -> bool:
    """Whether a step could use up some of the batch."""
    return any(isinstance(leaf, Iterator) for leaf in leaves(batch))


def copied(batch: Any, around: frozenset[int] = frozenset()) -> Any:
    """A batch that a step may change, without changing this one."""
    if isinstance(batch, Tensor | np.ndarray):
        return batch.clone() if isinstance(batch, Tensor) else batch.copy()
    if id(batch) in around or not (contents := _contents(batch)):
        return batch
    inside = around | {id(batch)}
    return rebuilt(type(batch), {key: copied(item, inside) for key, item in contents.items()})


def _call(split: Split, batch: Any, size: int) -> list[Any]:
    parts = split(batch, size)
    if isinstance(parts, Mapping | str | Tensor) or not isinstance(parts, Iterable):
        raise TypeError(f"`split` must return a list of parts, got a {type(parts).__name__}.")
    return list(parts)


def _samples_of_custom(parts: Sequence[Any], batch: Any, split: Split) -> list[int]:
    """Lengths count samples only if they add up: a first dimension may be time, for one."""
    try:
        total, *counts = (count_samples(each, None) for each in (batch, *parts))
    except CannotSplit:
        total, *counts = (len(each) if isinstance(each, Sized) else -1 for each in (batch, *parts))
    if len(parts) > 1 and sum(counts) == total:
        return counts
    return [count_samples(part, split) for part in parts]


def _length(column: Any) -> int:
    return column.size(0) if isinstance(column, Tensor) else len(column)  # it may be nested


def _contents(value: Any) -> Contents:
    return {} if isinstance(value, Tensor | nn.Module) else contents_of(value) or {}


def _columns(
    value: Any, path: str, around: frozenset[int], lists_are_samples: bool
) -> Iterator[tuple[str, Any]]:
    """``lists_are_samples`` reads any sequence inside the batch so, whatever its members."""
    if isinstance(value, Tensor | np.ndarray):
        yield from [(path, value)] if value.ndim else []
    elif lists_are_samples and around and type(value) in (list, tuple) and value:
        yield path, value
    elif id(value) not in around:  # which are the structures that hold this one
        inside = around | {id(value)}
        inner = [
            column
            for key, item in _contents(value).items()
            for column in _columns(item, f"{path}[{key!r}]", inside, lists_are_samples)
        ]
        is_column = not lists_are_samples and _lists_samples(value, [each for _, each in inner])
        yield from [(path, value)] if is_column else inner


def _lists_samples(value: Any, inner: Sequence[Any]) -> bool:
    """Whether a sequence's members are samples. Otherwise they are fields, as in ``[x, y]``."""
    if type(value) not in (list, tuple) or not value:
        return False
    # Images of different sizes agree in their first dimension, as fields do.
    dense = (each for each in inner if not getattr(each, "is_nested", False))
    images = [each.shape for each in dense if getattr(each, "ndim", 0) == 3 and len(each) in (1, 3)]
    if len(images) == len(value) > 2 and len(set(images)) > 1:
        return True
    if type(value) is tuple:
        return all(isinstance(member, str | bytes | Number | None) for member in value)
    # torch's collation makes tensors and tuples of its fields, so inner lists are a sample's own.
    return all(type(column) is list for column in inner) and not any(
        isinstance(member, Mapping) and inner for member in value
    )
