"""The kernels, fused and vectorised, for CPUs. See ``kernels.Kernels`` for their contracts."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numba.extending import intrinsic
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
_ROUNDING_MARGIN = 1.001
_BLOCK = 4096  # entries that are still in the cache when they are visited again
_FUSED_POSTINGS = 3  # all that two ranks have; each further number would be compiled anew


def _compiled(function: Function) -> Function:
    options = {"nogil": True, "error_model": "numpy"}  # no check for zero on each division
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # no writable folder for the cache
        return cast(Function, numba.njit(**options)(function))


def select(parcel: Parcel, threshold: float, ceiling: float) -> Entries | None:
    indices, values, count = np.empty(1 << 16, np.int64), np.empty(1 << 16, np.float32), 0
    reciprocal = torch_kernels.reciprocal(threshold)
    limit, reach = threshold, max(reciprocal, 1 / ceiling)
    if parcel.relative:  # a size shrinks by no more than its decay, and has an upper bound
        largest_size = math.sqrt(torch_kernels.LARGEST_SQUARE)
        limit = reciprocal
        reach = max(reciprocal / math.sqrt(torch_kernels.SIZE_DECAY), largest_size / ceiling)
    with np.errstate(over="ignore"):
        bounds = np.float32(limit), np.float32(reach * _ROUNDING_MARGIN), np.float32(ceiling)
    for span, offset in zip(parcel.spans, parcel.bounds, strict=False):
        arrays = _arrays(span, parcel.unscale)
        indices, values, count = _select(*arrays, *bounds, offset, indices, values, count)
        if count < 0:
            return None
    return Entries(torch.from_numpy(indices[:count]), torch.from_numpy(values[:count]))


def absorb(parcel: Parcel, postings: Sequence[Posting]) -> None:
    fused = postings[:_FUSED_POSTINGS]
    indices = tuple(each.entries.indices.numpy() for each in fused)
    values = tuple(each.entries.values.numpy() for each in fused)
    to_gradient = np.array([each.target == "gradient" for each in fused])
    cursors = np.zeros(len(fused), np.uint64)
    for span, offset in zip(parcel.spans, parcel.bounds, strict=False):
        arrays = _arrays(span, parcel.unscale)
        factors = np.array([each.factor for each in fused], arrays[1].dtype)
        _absorb(*arrays, offset, indices, values, cursors, factors, to_gradient)
    if rest := postings[_FUSED_POSTINGS:]:
        parcel.post(rest)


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
    gradient: Array, residual: Array, size: Array | None, unscale: Any, reach: Any, marks: Array
) -> None:
    """Mark a few more entries than will be chosen, and all that are not finite.

    This is the only code that sees every entry, so it is a cheap test that vectorises.
    """
    for i in range(len(gradient)):
        ratio = (residual[i] + gradient[i] * unscale) * reach
        marks[i] = not ratio * ratio < (np.float32(1) if size is None else size[i])


@_compiled
def _list_marks(marks: Array, positions: Array) -> int:
    octets, one, count = marks.view(np.uint64), np.uint64(1), np.uint64(0)
    for group in range(len(marks) // 64):
        word = np.uint64(0)
        for octet in range(8):
            # The product gathers the low bit of each of eight bytes in its top byte.
            packed = octets[8 * group + octet] * np.uint64(0x0102040810204080) >> np.uint64(56)
            word |= packed << np.uint64(8 * octet)
        while True:
            # Three at a time, found or not: a loop of unforeseeable length costs more.
            for _ in range(3):
                positions[count] = 64 * group + _lowest_bit(word)
                count += np.uint64(word != 0)
                word &= word - one
            if not word:
                break
    return int(count)


@_compiled
def _enlarged(array: Array, used: int) -> Array:
    larger = np.empty(8 * len(array), array.dtype)
    for i in range(used):
        larger[i] = array[i]
    return larger


@_compiled
def _select(
    gradient: Array,
    residual: Array,
    size: Array | None,
    unscale: Any,
    limit: Any,
    reach: Any,
    ceiling: Any,
    offset: int,
    indices: Array,
    values: Array,
    count: int,
) -> tuple[Array, Array, int]:
    """``limit`` is the threshold if that is absolute, else its reciprocal."""
    marks, positions = np.zeros(_BLOCK, np.uint8), np.empty(_BLOCK + 1, np.uint32)
    for start in range(0, len(gradient), _BLOCK):
        block = slice(start, start + _BLOCK)
        marks[len(gradient) - start :] = 0
        if size is None:
            _mark(gradient[block], residual[block], None, unscale, reach, marks)
        else:
            _mark(gradient[block], residual[block], size[block], unscale, reach, marks)
        if count + _BLOCK > len(indices):
            indices, values = _enlarged(indices, count), _enlarged(values, count)
        for position in positions[: _list_marks(marks, positions)]:
            i = np.uint64(start) + position
            unscaled = gradient[i] * unscale
            value = np.float32(residual[i] + unscaled)
            if not abs(value) <= ceiling:
                return indices, values, -1
            if size is None:
                reached = abs(value) >= limit
            else:
                reached = (value * limit) * (value * limit) >= _next_size(size[i], unscaled)
            indices[np.uint64(count)], values[np.uint64(count)] = offset + np.int64(i), value
            count += reached & (abs(value) >= _SMALLEST_SENT)
    return indices, values, count


@_compiled
def _absorb(
    gradient: Array,
    residual: Array,
    size: Array | None,
    unscale: Any,
    offset: int,
    indices: tuple[Array, ...],
    values: tuple[Array, ...],
    cursors: Array,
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
        for posting in range(len(indices)):
            places, amounts = indices[posting], values[posting]
            array = gradient if to_gradient[posting] else residual
            cursor, factor = cursors[posting], factors[posting]
            while cursor < np.uint64(len(places)) and places[cursor] < offset + stop:
                array[np.uint64(places[cursor] - offset)] += amounts[cursor] * factor
                cursor += np.uint64(1)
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


@intrinsic  # type: ignore[untyped-decorator]
def _lowest_bit(context: Any, word: Any) -> Any:
    """The position of the lowest set bit, as the one instruction that Numba has no name for."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], context.get_constant(numba.boolean, False))

    return numba.int64(numba.uint64), emit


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
