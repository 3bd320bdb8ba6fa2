"""Selecting and committing, fused and vectorised, for CPUs. See ``Kernels`` for contracts.

Indices are unsigned wherever a loop is hot, because Numba checks a signed one for being negative.
"""

import math
from typing import Any

import numba
import numpy as np
import torch

from lightning_efficient.compression import kernels
from lightning_efficient.compression.kernels import (
    CEILING,
    INTO_GRADIENT,
    INTO_RESIDUAL,
    Criterion,
    Selection,
)
from lightning_efficient.compression.kernels.numba_codec import decode, encode
from lightning_efficient.compression.kernels.numba_compiler import as_pointer, compiled, lowest_bit
from lightning_efficient.compression.kernels.torch_kernels import quantize
from lightning_efficient.compression.wire.codec import Entries
from lightning_efficient.compression.wire.layout import (
    ADDRESS,
    LENGTH,
    OFFSET,
    PARAMETER,
    POSITION,
    TILE,
    Array,
    BucketGroup,
)

__all__ = ["commit", "commit_sums", "decode", "encode", "select"]

_KEEP = np.float32(kernels.SECOND_MOMENT_DECAY)
_TAKE = np.float32(1 - kernels.SECOND_MOMENT_DECAY)
_SMALLEST_SQUARE = np.float32(kernels.SMALLEST_SQUARE)
_LARGEST_SQUARE = np.float32(kernels.LARGEST_SQUARE)
_SMALLEST_SENT = np.float32(kernels.SMALLEST_SENT)
_ROUNDING_MARGIN = 1.001


def select(group: BucketGroup, criterion: Criterion, capacity: int) -> Selection:
    """Marks a few more entries than it needs with a cheap test, and then looks at those."""
    layout, limit = group.layout, criterion.limit(group)
    residual, second_moment, used, factors = _arrays(group, criterion)
    ceiling = float(factors[CEILING])
    reach = max(1 / limit if limit else 0, 1 / ceiling)
    if second_moment is not None:  # which shrinks by no more than its decay, and is bounded
        shrunk = limit / math.sqrt(kernels.SECOND_MOMENT_DECAY)
        reach = max(shrunk, math.sqrt(kernels.LARGEST_SQUARE) / ceiling)
    sign = criterion.magnitude if second_moment is not None and criterion.encoding == "sign" else -1
    with np.errstate(over="ignore"):
        limits = np.array([limit, reach * _ROUNDING_MARGIN, sign], np.float32)

    tiles, own, skipped = layout.tiles.numpy(), layout.own_tiles, (0, 0)
    if criterion.as_owner:
        tiles = tiles[own]
    elif layout.shards > 1:
        skipped = own.start, own.stop
    positions = torch.empty(capacity + 1, dtype=layout.position_dtype)
    values, earlier = np.empty(capacity + 1, np.float32), np.zeros(len(tiles) + 1, np.int64)
    arrays = tiles, residual, second_moment, used, factors
    squared_norm = _select(
        *arrays, limits, criterion.as_owner, *skipped, positions.numpy(), values, earlier
    )
    count = min(int(earlier[-1]), capacity)
    if criterion.as_owner:
        positions[:count] -= layout.own_shard * layout.shard_length
    sent = torch.from_numpy(values[:capacity])
    sent[:count] = quantize(sent[:count], criterion.wire_encoding(group), criterion.magnitude)
    bounds = earlier[[0, -1] if criterion.as_owner else layout.shard_tiles.numpy()]
    entries = Entries(positions[:capacity], sent)
    return Selection(
        entries, torch.from_numpy(bounds), torch.tensor(squared_norm, dtype=torch.double)
    )


def commit(group: BucketGroup, criterion: Criterion, sent: Entries, received: Entries) -> None:
    """Takes the tiles in memory order, and applies the entries while each is in the cache."""
    layout = group.layout
    shard = layout.shards, layout.own_shard, layout.shard_length
    _commit(layout.host_tiles, *_arrays(group, criterion), *shard, _numpy(sent), _numpy(received))


def commit_sums(group: BucketGroup, criterion: Criterion, sums: Entries) -> None:
    """Also zeroes the gradient, so that each tile is written once."""
    layout, (residual, _, used, factors) = group.layout, _arrays(group, criterion)
    shard = layout.shards, layout.own_shard, layout.shard_length
    _commit_sums(layout.host_tiles, residual, used, factors[INTO_GRADIENT], *shard, _numpy(sums))


def _numpy(entries: Entries) -> tuple[Array, Array]:
    return entries.positions.numpy(), entries.values.numpy()


def _arrays(group: BucketGroup, criterion: Criterion) -> tuple[Array, Array | None, Array, Array]:
    layout, residual, second_moment = group
    return (
        residual.numpy(),
        None if second_moment is None else second_moment.numpy(),
        np.ones(len(layout.names), np.uint8) if criterion.used is None else criterion.used.numpy(),
        criterion.factors.to(residual.dtype).numpy(),
    )


@compiled(inline="always")
def _gradient_of(tiles: Array, tile: int, residual: Array) -> Any:
    return numba.carray(as_pointer(tiles[tile, ADDRESS]), (tiles[tile, LENGTH],), residual.dtype)


@compiled()
def _next_second_moment(second_moment: Any, gradient: Any) -> Any:
    square = np.float32(gradient) * np.float32(gradient)
    square = square if square > _SMALLEST_SQUARE else _SMALLEST_SQUARE
    square = square if square < _LARGEST_SQUARE else _LARGEST_SQUARE
    return square * _TAKE + second_moment * _KEEP


@compiled(fastmath={"reassoc"})
def _sum_squares(gradient: Array, factor: Any) -> Any:
    total = gradient.dtype.type(0)
    for i in range(np.uint64(len(gradient))):
        total += np.square(gradient[i] * factor)
    return total


@compiled()
def _mark(
    gradient: Array,
    residual: Array,
    second_moment: Array | None,
    offset: int,
    factor: Any,
    reach: Any,
    marks: Array,
) -> None:
    """Also marks all that are not finite."""
    for i in range(np.uint64(len(gradient))):
        at = np.uint64(offset) + np.uint64(i)
        ratio = (residual[at] + gradient[i] * factor) * reach
        marks[i] = not ratio * ratio < (
            np.float32(1) if second_moment is None else second_moment[at]
        )
    marks[len(gradient) :] = 0


@compiled()
def _list_marks(octets: Array, marked: Array) -> int:
    one, count = np.uint64(1), np.uint64(0)
    for group in range(TILE // 64):
        word = np.uint64(0)
        for octet in range(8):
            # The product gathers the low bit of each of eight bytes in its top byte.
            packed = octets[8 * group + octet] * np.uint64(0x0102040810204080) >> np.uint64(56)
            word |= packed << np.uint64(8 * octet)
        while True:
            # Three at a time, found or not: a loop of unforeseeable length costs more.
            for _ in range(3):
                marked[count] = 64 * group + lowest_bit(word)
                count += np.uint64(word != 0)
                word &= word - one
            if not word:
                break
    return int(count)


@compiled()
def _select(
    tiles: Array,
    residual: Array,
    second_moment: Array | None,
    used: Array,
    factors: Array,
    limits: Array,
    as_owner: bool,
    first_skipped: int,
    end_skipped: int,
    positions: Array,
    values: Array,
    earlier: Array,
) -> float:
    limit, reach, relative_sign = limits[0], limits[1], limits[2]
    factor, ceiling = factors[INTO_RESIDUAL], factors[CEILING]
    marks, marked = np.zeros(TILE, np.uint8), np.empty(TILE + 1, np.uint32)
    octets, zeros = marks.view(np.uint64), np.zeros(TILE, residual.dtype)
    count, spare, squared_norm = np.uint64(0), np.uint64(len(values) - 1), 0.0
    for tile in range(len(tiles)):
        earlier[tile + 1] = count
        if not used[tiles[tile, PARAMETER]]:
            continue
        address = np.int64(zeros.ctypes.data) if as_owner else tiles[tile, ADDRESS]
        gradient = numba.carray(as_pointer(address), (tiles[tile, LENGTH],), residual.dtype)
        offset, position = tiles[tile, OFFSET], tiles[tile, POSITION]
        if first_skipped <= tile < end_skipped:
            squares = np.float64(_sum_squares(gradient, factor))
            if not np.sqrt(squares) <= ceiling and not (np.abs(gradient * factor) <= ceiling).all():
                squares = np.float64(np.nan)
            squared_norm += squares
            continue
        _mark(gradient, residual, second_moment, offset, factor, reach, marks)
        squared_norm += _sum_squares(gradient, factor)
        for mark in range(np.uint64(_list_marks(octets, marked))):
            at = np.uint64(offset) + marked[mark]
            unscaled = gradient[marked[mark]] * factor
            value = np.float32(residual[at] + unscaled)
            if not abs(value) <= ceiling:
                squared_norm = np.nan
            if second_moment is None:
                reached = abs(value) >= limit
            else:
                score = np.square(value * limit)
                reached = score >= _next_second_moment(second_moment[at], unscaled)
                reached &= abs(value) >= _SMALLEST_SENT
                if relative_sign >= 0:
                    threshold = max(np.sqrt(second_moment[at]) * relative_sign, _SMALLEST_SENT)
                    value = np.copysign(threshold, value)
            positions[min(count, spare)], values[min(count, spare)] = position + marked[mark], value
            count += np.uint64(reached)
        earlier[tile + 1] = count
    return squared_norm


@compiled(inline="always")
def _scatter(
    target: Array, at: int, start: int, length: int, factor: Any, entries: Any, cursor: Any
) -> Any:
    """Add the entries from ``cursor`` that lie in a tile, whose first belongs at ``at``."""
    positions, values = entries
    while cursor < np.uint64(len(positions)) and positions[cursor] < start + length:
        if positions[cursor] >= start:  # only damage puts an entry in the padding between tiles
            target[np.uint64(at + positions[cursor] - start)] += values[cursor] * factor
        cursor += np.uint64(1)
    return cursor


@compiled()
def _shard_starts(positions: Array, shards: int, shard_length: int) -> Array:
    """The index of each shard's first entry. ``np.searchsorted`` is slow to compile."""
    cursors = np.zeros(shards, np.uint64)
    for shard in range(shards):
        low, high = 0, len(positions)
        while low < high:
            middle = (low + high) // 2
            low, high = (
                (middle + 1, high) if positions[middle] < shard * shard_length else (low, middle)
            )
        cursors[shard] = low
    return cursors


@compiled()
def _commit(
    tiles: Array,
    residual: Array,
    second_moment: Array | None,
    used: Array,
    factors: Array,
    shards: int,
    own_shard: int,
    shard_length: int,
    sent: tuple[Array, Array],
    received: tuple[Array, Array],
) -> None:
    factor, mean, one = factors[INTO_RESIDUAL], factors[INTO_GRADIENT], residual.dtype.type(1)
    to_sent = _shard_starts(sent[0], shards, shard_length)
    to_received = _shard_starts(received[0], shards, shard_length)
    sums = np.zeros(TILE, residual.dtype)
    for tile in range(len(tiles)):
        if not used[tiles[tile, PARAMETER]]:
            continue
        gradient, offset = _gradient_of(tiles, tile, residual), tiles[tile, OFFSET]
        start, length = tiles[tile, POSITION], len(gradient)
        shard = start // shard_length
        _absorb(gradient, residual, second_moment, offset, factor, shards == 1)
        if shards == 1:
            _scatter(gradient, 0, start, length, mean, sent, to_sent[0])
            to_received[0] = _scatter(gradient, 0, start, length, mean, received, to_received[0])
        elif shard == own_shard:
            for sender in range(shards):  # summed apart from the residual, to round as others do
                at = start + (sender - own_shard) * shard_length
                to_received[sender] = _scatter(
                    sums, 0, at, length, one, received, to_received[sender]
                )
            _absorb(sums[:length], residual, None, offset, one, True)
        to_sent[shard] = _scatter(residual, offset, start, length, -one, sent, to_sent[shard])


@compiled()
def _absorb(
    gradient: Array,
    residual: Array,
    second_moment: Array | None,
    offset: int,
    factor: Any,
    clears: bool,
) -> None:
    for i in range(np.uint64(len(gradient))):
        at, unscaled = np.uint64(offset) + np.uint64(i), gradient[i] * factor
        if clears:
            gradient[i] = 0
        residual[at] += unscaled
        if second_moment is not None:
            second_moment[at] = _next_second_moment(second_moment[at], unscaled)


@compiled()
def _commit_sums(
    tiles: Array,
    residual: Array,
    used: Array,
    mean: Any,
    shards: int,
    own_shard: int,
    shard_length: int,
    sums: tuple[Array, Array],
) -> None:
    cursors, one = _shard_starts(sums[0], shards, shard_length), residual.dtype.type(1)
    for tile in range(len(tiles)):
        if not used[tiles[tile, PARAMETER]]:
            continue
        gradient, start = _gradient_of(tiles, tile, residual), tiles[tile, POSITION]
        shard, length = start // shard_length, len(gradient)
        for i in range(np.uint64(length)):
            gradient[i] = 0
        if shard == own_shard:
            _scatter(residual, tiles[tile, OFFSET], start, length, -one, sums, cursors[shard])
        cursors[shard] = _scatter(gradient, 0, start, length, mean, sums, cursors[shard])
