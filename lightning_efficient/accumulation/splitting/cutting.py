"""Cutting a batch into parts of a few samples."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from numbers import Number
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from torch import Tensor, nn

from lightning_efficient._shared.trees import Contents, contents_of, leaves, rebuilt

Split: TypeAlias = Callable[[Any, int], Iterable[Any]]
"""Cuts a batch into parts of at most so many samples."""


class Part(NamedTuple):
    """Some of a batch's samples, in the batch's own form."""

    batch: Any
    samples: int


def count_samples(batch: Any, split: Split | None) -> int:
    """The samples in a batch."""
    if split is not None:
        return len(_call(split, batch, 1))
    lengths = {len(column): path for path, column in _columns(batch, "batch", frozenset())}
    if len(lengths) != 1:
        found = [f"{path} has length {length}" for length, path in lengths.items()]
        raise ValueError(
            "`micro_batch_size` cannot tell the samples of this batch apart: "
            f"{', but '.join(found[:3]) or f'a {type(batch).__name__} has no rows'}. Pass a "
            "function that returns its parts: `split=lambda batch, size: [...]`."
        )
    return next(iter(lengths))


def samples_in(batch: Any) -> int | None:
    """The same for a batch that need not be cut, where only its tensors need agree. Or None."""
    with suppress(Exception):  # a batch may be anything
        columns = [column for _, column in _columns(batch, "batch", frozenset())]
        tensors = [column for column in columns if isinstance(column, Tensor)]
        (length,) = set(map(len, tensors or columns))
        return length
    return None


def split_batch(batch: Any, size: int | None, split: Split | None) -> list[Part]:
    """Parts of at most ``size`` samples, which share the batch's memory. None is no limit."""
    if split is not None:
        parts = [batch] if size is None else _call(split, batch, size) or [batch]
        return list(map(Part, parts, _samples_of_custom(parts, batch, split)))
    total, size = count_samples(batch, None), size or sys.maxsize
    if total <= size:
        return [Part(batch, total)]
    if holds_iterator(batch):
        raise ValueError(
            "`micro_batch_size` cannot split a batch that holds an iterator, which the first part "
            "would use up. Make it a list, or pass `split=lambda batch, size: [...]`."
        )
    columns = {id(column) for _, column in _columns(batch, "batch", frozenset())}
    return [
        Part(_rows(batch, slice(start, start + size), columns, set()), min(size, total - start))
        for start in range(0, total, size)
    ]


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
    except ValueError:
        total, *counts = (len(each) if isinstance(each, Sized) else -1 for each in (batch, *parts))
    if len(parts) > 1 and sum(counts) == total:
        return counts
    return [count_samples(part, split) for part in parts]


def _contents(value: Any) -> Contents:
    return {} if isinstance(value, Tensor | nn.Module) else contents_of(value) or {}


def _columns(value: Any, path: str, around: frozenset[int]) -> Iterator[tuple[str, Any]]:
    """The tensors, arrays and lists that hold one entry for each sample, with their paths."""
    if isinstance(value, Tensor | np.ndarray):
        yield from [(path, value)] if value.ndim else []
    elif id(value) not in around:  # which are the structures that hold this one
        inner = [
            column
            for key, item in _contents(value).items()
            for column in _columns(item, f"{path}[{key!r}]", around | {id(value)})
        ]
        yield from [(path, value)] if _lists_samples(value, inner) else inner


def _lists_samples(value: Any, inner: Sequence[tuple[str, Any]]) -> bool:
    """Whether a sequence's members are samples. Otherwise they are fields, as in ``[x, y]``."""
    if type(value) not in (list, tuple) or not value:
        return False
    if type(value) is tuple:
        return all(isinstance(member, str | bytes | Number | None) for member in value)
    # torch's collation makes tensors and tuples of its fields, so inner lists are a sample's own.
    return all(type(column) is list for _, column in inner) and not any(
        isinstance(member, Mapping) and inner for member in value
    )


def _rows(value: Any, rows: slice, columns: set[int], around: set[int]) -> Any:
    if id(value) in columns:
        return value[rows]
    if id(value) in around:
        return value
    contents = _contents(value)
    cut = {key: _rows(item, rows, columns, around | {id(value)}) for key, item in contents.items()}
    is_shared = all(cut[key] is item for key, item in contents.items())
    return value if is_shared else rebuilt(type(value), cut)
