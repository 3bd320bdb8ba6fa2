"""Selecting, fused, for GPUs: a program for each tile."""

import torch
import triton.language as tl

from lightning_efficient.compression.kernels import Criterion, Selection
from lightning_efficient.compression.kernels.triton_launch import count_bits, kernel, launch
from lightning_efficient.compression.kernels.triton_tiles import (
    CEILING,
    INTO_RESIDUAL,
    group_arguments,
    is_used,
    locate,
    next_second_moment,
    quantize,
    reaches,
    used_arguments,
    widen,
)
from lightning_efficient.compression.wire.codec import Entries
from lightning_efficient.compression.wire.layout import BucketGroup


def select(group: BucketGroup, criterion: Criterion, capacity: int) -> Selection:
    """One pass marks the entries, and a second kernel lists those that are marked."""
    layout, as_owner = group.layout, criterion.as_owner
    rows = layout.tiles[layout.own_tiles] if as_owner else layout.tiles
    own = layout.own_tiles if layout.shards > 1 and not as_owner else slice(0, 0)
    masks = rows.new_empty((len(rows), 32), dtype=torch.int32)
    counts = rows.new_empty(len(rows) + 1) if len(rows) else rows.new_zeros(1)
    squares = rows.new_empty(len(rows), dtype=torch.float64)
    shared = group_arguments(group, criterion) | {
        "tiles": rows,
        "masks": masks,
        "AS_OWNER": as_owner,
    }
    launch(
        _mark,
        len(rows),
        **shared,
        **used_arguments(group, criterion),
        limit=criterion.limit(group),
        first_own=own.start,
        end_own=own.stop,
        counts=counts,
        squares=squares,
        ALIGNED=layout.is_aligned,
    )
    earlier = counts.cumsum(0)
    positions = rows.new_empty(capacity, dtype=layout.position_dtype)
    values = rows.new_empty(capacity, dtype=torch.float32)
    launch(
        _list,
        len(rows),
        **shared,
        magnitude=criterion.magnitude,
        earlier=earlier,
        origin=layout.own_shard * layout.shard_length if as_owner else 0,
        capacity=capacity,
        positions=positions,
        values=values,
        ENCODING=criterion.encoding,
        num_warps=1,
    )
    if as_owner or layout.shards == 1:
        bounds = earlier[:: len(rows)] if len(rows) else earlier.expand(2)
    else:
        bounds = earlier[layout.shard_tiles]
    return Selection(Entries(positions, values), bounds, squares.sum())


@kernel
def _mark(
    tiles: tl.tensor,
    like: tl.tensor,
    residual: tl.tensor,
    second_moment: tl.tensor,
    factors: tl.tensor,
    used: tl.tensor,
    flags: tl.tensor,
    limit: tl.tensor,
    first_own: tl.tensor,
    end_own: tl.tensor,
    masks: tl.tensor,
    counts: tl.tensor,
    squares: tl.tensor,
    AS_OWNER: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    tile, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, 32)
    gradient, offset, length = locate(tiles, tile, like, ALIGNED)
    entry = 32 * lanes[:, None] + lanes[None, :]
    length = tl.where(is_used(tiles, tile, used, flags), length, 0)
    inside = entry < length
    eligible = entry < tl.where((tile < first_own) | (tile >= end_own), length, 0)
    value = tl.load(residual + offset + entry, eligible, 0.0)
    unscaled = tl.zeros_like(value)
    if not AS_OWNER:
        factor = tl.load(factors + INTO_RESIDUAL).to(value.dtype)
        unscaled = widen(tl.load(gradient + entry, inside, 0), residual) * factor
    value = (value + unscaled).to(tl.float32)
    following = None
    if second_moment is not None:
        old = tl.load(second_moment + offset + entry, eligible, 0.0)
        following = next_second_moment(old, unscaled)
    hits = (eligible & reaches(value, following, limit)).to(tl.int32)
    words = tl.sum(hits << lanes[None, :], axis=1)
    tl.store(masks + 32 * tile + lanes, words)
    tl.store(counts + tile + 1, tl.sum(count_bits(words)).to(tl.int64))
    tl.store(counts, 0, tile == 0)
    is_finite = tl.abs(value) <= tl.load(factors + CEILING).to(tl.float32)
    total = tl.sum(tl.sum(tl.where(is_finite, unscaled * unscaled, float("nan")), axis=1))
    tl.store(squares + tile, total.to(tl.float64))


@kernel
def _list(
    tiles: tl.tensor,
    like: tl.tensor,
    residual: tl.tensor,
    second_moment: tl.tensor,
    factors: tl.tensor,
    magnitude: tl.tensor,
    masks: tl.tensor,
    earlier: tl.tensor,
    origin: tl.int64,
    capacity: tl.int64,
    positions: tl.tensor,
    values: tl.tensor,
    ENCODING: tl.constexpr,
    AS_OWNER: tl.constexpr,
) -> None:
    tile, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, 32)
    gradient, offset, _ = locate(tiles, tile, like, False)
    position = tl.load(tiles + 5 * tile + 4) - origin
    factor = tl.load(factors + INTO_RESIDUAL).to(residual.dtype.element_ty)
    words = tl.load(masks + 32 * tile + lanes)
    counts = count_bits(words)
    slot = tl.load(earlier + tile) + (tl.cumsum(counts, 0) - counts)
    remaining = tl.max(counts)
    while remaining > 0:  # each row takes its lowest set bit
        entry = 32 * lanes + count_bits((words & -words) - 1)
        live = (words != 0) & (slot < capacity)
        value = tl.load(residual + offset + entry, live, 0.0)
        if not AS_OWNER:
            value += widen(tl.load(gradient + entry, live, 0), residual) * factor
        old = None
        if second_moment is not None and ENCODING == "sign":
            old = tl.load(second_moment + offset + entry, live, 0.0)
        tl.store(values + slot, quantize(value.to(tl.float32), old, magnitude, ENCODING), live)
        tl.store(positions + slot, (position + entry).to(positions.dtype.element_ty), live)
        words &= words - 1
        slot += 1
        remaining -= 1
