"""The kernels, fused and vectorised, for CPUs. See ``kernels.Kernels`` for their contracts."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_efficient.compression import torch_kernels
from lightning_efficient.compression.spans import Entries, Parcel, Posting, Span

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

_KEEP = np.float32(torch_kernels.SIZE_DECAY)
_TAKE = np.float32(1 - torch_kernels.SIZE_DECAY)
_SMALLEST_SQUARE = np.float32(torch_kernels.SMALLEST_SQUARE)
_LARGEST_SQUARE = np.float32(torch_kernels.LARGEST_SQUARE)
_SMALLEST_SENT = np.float32(torch_kernels.SMALLEST_SENT)
_BLOCK = 1024  # entries that are still in the L1 cache when their hits are extracted


def _compiled(function: Function) -> Function:
    options = {"nogil": True, "error_model": "numpy"}  # no check for zero on each division
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # no writable folder for the cache
        return cast(Function, numba.njit(**options)(function))


def select(parcel: Parcel, threshold: float, ceiling: float) -> Entries | None:
    indices, values, count = np.empty(_BLOCK, np.int64), np.empty(_BLOCK, np.float32), 0
    for span, offset in zip(parcel.spans, parcel.bounds, strict=False):
        with np.errstate(over="ignore"):
            limit = np.float32(
                threshold if span.size is None else torch_kernels.reciprocal(threshold)
            )
        indices, values, count = _select(
            *_arrays(span, parcel.unscale),
            limit,
            np.float32(ceiling),
            offset,
            indices,
            values,
            count,
        )
        if count < 0:
            return None
    return Entries(torch.from_numpy(indices[:count]), torch.from_numpy(values[:count]))


def absorb(parcel: Parcel, postings: Sequence[Posting]) -> None:
    indices = np.concatenate([each.entries.indices.numpy() for each in postings])
    values = np.concatenate([each.entries.values.numpy() for each in postings])
    bounds = np.cumsum([0, *(len(each.entries.indices) for each in postings)])
    cursors, ends = bounds[:-1].copy(), bounds[1:]
    to_gradient = np.array([each.target == "gradient" for each in postings])
    for span, offset in zip(parcel.spans, parcel.bounds, strict=False):
        arrays = _arrays(span, parcel.unscale)
        factors = np.array([each.factor for each in postings], arrays[1].dtype)
        _absorb(*arrays, offset, indices, values, cursors, ends, factors, to_gradient)


def score_histogram(parcel: Parcel) -> Tensor:
    histogram = np.zeros(torch_kernels.SCORE_BINS, np.int64)
    for span in parcel.spans:
        _count_scores(*_arrays(span, parcel.unscale), histogram)
    return torch.from_numpy(histogram)


def rice_encode(numbers: Tensor, shift: int, unary_total: int) -> Tensor:
    low_bytes = (len(numbers) * shift + 7) // 8
    data = np.zeros(low_bytes + (unary_total + len(numbers) + 7) // 8, np.uint8)
    _write_bits(numbers.numpy(), shift, data[:low_bytes], data[low_bytes:])
    return torch.from_numpy(data)


def rice_decode(data: Tensor, count: int, shift: int) -> Tensor:
    low_bytes = (count * shift + 7) // 8
    array = data.numpy()
    return torch.from_numpy(_read_bits(array[:low_bytes], array[low_bytes:], count, shift))


def _arrays(span: Span, unscale: float) -> tuple[Array, Array, Array | None, Any]:
    residual = span.residual.numpy()
    size = None if span.size is None else span.size.numpy()
    return span.gradient.numpy(), residual, size, residual.dtype.type(unscale)


@_compiled
def _next_size(size: Any, gradient: Any) -> Any:
    square = np.float32(gradient) * np.float32(gradient)
    square = square if square > _SMALLEST_SQUARE else _SMALLEST_SQUARE
    square = square if square < _LARGEST_SQUARE else _LARGEST_SQUARE
    return square * _TAKE + size * _KEEP


@_compiled
def _mark(
    gradient: Array,
    residual: Array,
    size: Array | None,
    unscale: Any,
    limit: Any,
    ceiling: Any,
    start: int,
    stop: int,
    hits: Array,
) -> bool:
    """Free of branches and of signed indices, so that it vectorises."""
    finite = True
    for local in range(np.uint64(stop - start)):
        i = np.uint64(start) + np.uint64(local)
        unscaled = gradient[i] * unscale
        magnitude = abs(np.float32(residual[i] + unscaled))
        finite &= magnitude <= ceiling
        if size is None:
            reached = magnitude >= limit
        else:
            ratio = magnitude * limit  # here the threshold's reciprocal
            reached = ratio * ratio >= _next_size(size[i], unscaled)
        hits[local] = reached & (magnitude >= _SMALLEST_SENT)
    return finite


@_compiled
def _select(
    gradient: Array,
    residual: Array,
    size: Array | None,
    unscale: Any,
    limit: Any,
    ceiling: Any,
    offset: int,
    indices: Array,
    values: Array,
    count: int,
) -> tuple[Array, Array, int]:
    hits = np.zeros(_BLOCK, np.uint8)
    octets = hits.view(np.uint64)
    for start in range(0, len(gradient), _BLOCK):
        stop = min(start + _BLOCK, len(gradient))
        hits[stop - start :] = 0
        if not _mark(gradient, residual, size, unscale, limit, ceiling, start, stop, hits):
            return indices, values, -1
        if count + _BLOCK > len(indices):
            indices = np.concatenate((indices, np.empty_like(indices)))
            values = np.concatenate((values, np.empty_like(values)))
        for group in range(_BLOCK // 64):
            word = np.uint64(0)
            for octet in range(8):
                # The product gathers the low bit of each of eight bytes in its top byte.
                packed = octets[8 * group + octet] * np.uint64(0x0102040810204080) >> np.uint64(56)
                word |= packed << np.uint64(8 * octet)
            while word:
                i = start + 64 * group + _lowest_bit(word)
                indices[count] = offset + i
                values[count] = residual[i] + gradient[i] * unscale
                count += 1
                word &= word - np.uint64(1)
    return indices, values, count


@_compiled
def _absorb(
    gradient: Array,
    residual: Array,
    size: Array | None,
    unscale: Any,
    offset: int,
    indices: Array,
    values: Array,
    cursors: Array,
    ends: Array,
    factors: Array,
    to_gradient: Array,
) -> None:
    """Posts to each block while it is in the cache, which saves a pass for each posting."""
    for start in range(0, len(gradient), _BLOCK):
        stop = min(start + _BLOCK, len(gradient))
        for local in range(np.uint64(stop - start)):
            i = np.uint64(start) + np.uint64(local)
            unscaled = gradient[i] * unscale
            gradient[i] = 0
            residual[i] += unscaled
            if size is not None:
                size[i] = _next_size(size[i], unscaled)
        for posting in range(len(cursors)):
            cursor = cursors[posting]
            while cursor < ends[posting] and indices[cursor] < offset + stop:
                amount = values[cursor] * factors[posting]
                if to_gradient[posting]:
                    gradient[indices[cursor] - offset] += amount
                else:
                    residual[indices[cursor] - offset] += amount
                cursor += 1
            cursors[posting] = cursor


@_compiled
def _count_scores(
    gradient: Array, residual: Array, size: Array | None, unscale: Any, histogram: Array
) -> None:
    scores = np.empty(_BLOCK, np.float32)
    bits = scores.view(np.uint32)
    for start in range(0, len(gradient), _BLOCK):
        length = np.uint64(min(_BLOCK, len(gradient) - start))
        for local in range(length):
            i = np.uint64(start) + np.uint64(local)
            unscaled = gradient[i] * unscale
            score = abs(np.float32(residual[i] + unscaled))
            if size is not None:
                score /= np.sqrt(_next_size(size[i], unscaled))
            scores[local] = score if score < np.float32(np.inf) else np.float32(0)
        for local in range(length):
            histogram[bits[local] >> np.uint32(16)] += 1


@_compiled
def _lowest_bit(word: Any) -> int:
    """The position of the lowest set bit, read from the exponent of that bit as a float."""
    lowest = word & (~word + np.uint64(1))
    return int(np.float64(lowest).view(np.int64) >> 52) - 1023


@_compiled
def _write_bits(numbers: Array, shift: int, low: Array, unary: Array) -> None:
    waiting = waiting_bits = written = 0
    end = -1
    for number in numbers:
        end += (number >> shift) + 1
        unary[end >> 3] |= 1 << (end & 7)
        waiting |= (number & ((1 << shift) - 1)) << waiting_bits
        waiting_bits += shift
        while waiting_bits >= 8:
            low[written] = waiting & 0xFF
            waiting, waiting_bits, written = waiting >> 8, waiting_bits - 8, written + 1
    if waiting_bits:
        low[written] = waiting


@_compiled
def _read_bits(low: Array, unary: Array, count: int, shift: int) -> Array:
    # Every bit's position is written, and only a set bit keeps it: no branch to mispredict.
    numbers = np.empty(count + 1, np.int64)
    found = 0
    for byte in range(len(unary)):
        for bit in range(8):
            numbers[min(found, count)] = 8 * byte + bit
            found += (unary[byte] >> bit) & 1
    waiting = waiting_bits = read = 0
    previous_end = -1
    for i in range(count):
        while waiting_bits < shift:
            waiting |= int(np.int64(low[read])) << waiting_bits
            waiting_bits, read = waiting_bits + 8, read + 1
        end = numbers[i]
        numbers[i] = (end - previous_end - 1) << shift | waiting & ((1 << shift) - 1)
        waiting, waiting_bits, previous_end = waiting >> shift, waiting_bits - shift, end
    return numbers[:count]
