"""Committing, fused, for GPUs: a program for each tile."""

import torch
import triton
import triton.language as tl

from lightning_efficient.compression.kernels import Criterion
from lightning_efficient.compression.kernels.triton_launch import count_bits, kernel, launch
from lightning_efficient.compression.kernels.triton_tiles import (
    INTO_GRADIENT,
    INTO_RESIDUAL,
    UNSCALE,
    group_arguments,
    is_used,
    locate,
    narrow,
    next_second_moment,
    quantize,
    reaches,
    used_arguments,
    widen,
)
from lightning_efficient.compression.wire.codec import Entries
from lightning_efficient.compression.wire.layout import BucketGroup


def commit(group: BucketGroup, criterion: Criterion, sent: Entries, received: Entries) -> None:
    """Works out again what was sent, which costs less than reading it."""
    layout, count = group.layout, len(received.positions)
    end = layout.shards * layout.shard_length
    masks = layout.tiles.new_zeros(end // 32, dtype=torch.int32)
    blocks = triton.cdiv(count, 1024)
    launch(_set_bits, blocks, positions=received.positions, count=count, end=end, masks=masks)
    launch(
        _commit,
        len(layout.tiles),
        **group_arguments(group, criterion),
        **used_arguments(group, criterion),
        tiles=layout.tiles,
        limit=criterion.limit(group),
        magnitude=criterion.magnitude,
        first_own=layout.own_tiles.start,
        end_own=layout.own_tiles.stop,
        shards=layout.shards,
        starts=layout.own_tile_starts,
        earlier=torch.searchsorted(received.positions, layout.own_tile_starts),
        masks=masks,
        count=count,
        values=received.values,
        ENCODING=criterion.encoding,
        SHARDED=layout.shards > 1,
        ALIGNED=layout.is_aligned,
    )


def commit_sums(group: BucketGroup, criterion: Criterion, sums: Entries) -> None:
    """Touches only the entries of ``sums``."""
    layout, arguments = group.layout, group_arguments(group, criterion)
    del arguments["second_moment"]
    launch(
        _commit_sums,
        len(layout.tiles),
        **arguments,
        tiles=layout.tiles,
        first_own=layout.own_tiles.start,
        end_own=layout.own_tiles.stop,
        earlier=torch.searchsorted(sums.positions, layout.tile_starts),
        positions=sums.positions,
        values=sums.values,
        num_warps=1,
    )


@kernel
def _set_bits(positions: tl.tensor, count: tl.int64, end: tl.int64, masks: tl.tensor) -> None:
    entry = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    position = tl.load(positions + entry, entry < count, -1)
    bit = 1 << (position & 31).to(tl.int32)
    tl.atomic_or(masks + (position >> 5), bit, (position >= 0) & (position < end), sem="relaxed")


@triton.jit
def _expand(
    starts: tl.tensor,
    earlier: tl.tensor,
    masks: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
) -> tl.tensor:
    """One message's values in a tile, and zero where it has none."""
    lanes = tl.arange(0, 32)
    words = tl.load(masks + (tl.load(starts) >> 5) + lanes, 32 * lanes < length, 0)
    counts, first = count_bits(words), tl.load(earlier)
    bit = (1 << lanes)[None, :]
    rank = (tl.cumsum(counts, 0) - counts)[:, None] + count_bits(words[:, None] & bit - 1)
    is_set = (words[:, None] & bit != 0) & (rank < tl.minimum(count - first, 1024).to(tl.int32))
    return tl.load(values + first + rank, is_set, 0.0)


@kernel
def _commit(
    tiles: tl.tensor,
    like: tl.tensor,
    residual: tl.tensor,
    second_moment: tl.tensor,
    factors: tl.tensor,
    used: tl.tensor,
    flags: tl.tensor,
    limit: tl.tensor,
    magnitude: tl.tensor,
    first_own: tl.tensor,
    end_own: tl.tensor,
    shards: tl.tensor,
    starts: tl.tensor,
    earlier: tl.tensor,
    masks: tl.tensor,
    count: tl.int64,
    values: tl.tensor,
    ENCODING: tl.constexpr,
    SHARDED: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    tile, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, 32)
    gradient, offset, length = locate(tiles, tile, like, ALIGNED)
    entry = 32 * lanes[:, None] + lanes[None, :]
    length = tl.where(is_used(tiles, tile, used, flags), length, 0)
    inside = entry < length
    total = tl.load(residual + offset + entry, inside, 0.0)
    factor = tl.load(factors + INTO_RESIDUAL).to(total.dtype)
    unscaled = widen(tl.load(gradient + entry, inside, 0), residual) * factor
    total += unscaled
    old = None
    following = None
    if second_moment is not None:
        old = tl.load(second_moment + offset + entry, inside, 0.0)
        following = next_second_moment(old, unscaled)
    value = total.to(tl.float32)
    sent = quantize(value, old, magnitude, ENCODING)
    sent = tl.where(reaches(value, following, limit), sent, 0.0).to(total.dtype)

    if SHARDED:
        if (tile >= first_own) & (tile < end_own):
            received, row, sender = tl.zeros_like(total), tile - first_own, tl.zeros_like(shards)
            while sender < shards:
                received += _expand(starts + row, earlier + row, masks, values, count, length)
                row += end_own - first_own
                sender += 1
            total += received
        else:
            total -= sent
        stored = tl.zeros((32, 32), like.dtype.element_ty)
    else:
        mean = tl.load(factors + INTO_GRADIENT).to(total.dtype)
        received = _expand(starts + tile, earlier + tile, masks, values, count, length)
        result = sent * mean + received.to(total.dtype) * mean
        stored = narrow(result, like)
        total -= sent
        if stored.dtype != result.dtype:  # what half precision cannot hold returns to the residual
            total += (result - widen(stored, residual)) * tl.load(factors + UNSCALE).to(tl.float32)
    tl.debug_barrier()  # the compiler may have several threads load an entry that one stores
    tl.store(residual + offset + entry, total, inside)
    tl.store(gradient + entry, stored, inside)
    if second_moment is not None:
        tl.store(second_moment + offset + entry, following, inside)


@kernel
def _commit_sums(
    tiles: tl.tensor,
    like: tl.tensor,
    residual: tl.tensor,
    factors: tl.tensor,
    first_own: tl.tensor,
    end_own: tl.tensor,
    earlier: tl.tensor,
    positions: tl.tensor,
    values: tl.tensor,
) -> None:
    tile = tl.program_id(0).to(tl.int64)
    gradient, offset, length = locate(tiles, tile, like, False)
    position = tl.load(tiles + 5 * tile + 4)
    first, end = tl.load(earlier + tile), tl.load(earlier + tile + 1)
    is_own = (tile >= first_own) & (tile < end_own)
    mean = tl.load(factors + INTO_GRADIENT).to(residual.dtype.element_ty)
    while first < end:
        slot = first + tl.arange(0, 32)
        entry = tl.load(positions + slot, slot < end, -1) - position
        live = (entry >= 0) & (entry < length)
        value = tl.load(values + slot, live, 0.0).to(mean.dtype)
        stored = narrow(value * mean, like)
        tl.store(gradient + entry, stored, live)
        if stored.dtype == value.dtype:
            live &= entry < tl.where(is_own, length, 0)
        total = tl.load(residual + offset + entry, live, 0.0) - tl.where(is_own, value, 0.0)
        if stored.dtype != value.dtype:
            unscale = tl.load(factors + UNSCALE).to(tl.float32)
            total += (value * mean - widen(stored, residual)) * unscale
        tl.store(residual + offset + entry, total, live)
        first += 32
