"""Selecting and committing as tensor operators, for any device. See ``Kernels`` for contracts.

Multiplications and additions are kept apart: a fused one would round unlike the other kernels.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_efficient.compression.kernels import (
    CEILING,
    INTO_GRADIENT,
    INTO_RESIDUAL,
    LARGEST_SQUARE,
    SECOND_MOMENT_DECAY,
    SMALLEST_SENT,
    SMALLEST_SQUARE,
    UNSCALE,
    Criterion,
    Selection,
)
from lightning_efficient.compression.kernels.torch_codec import decode, encode
from lightning_efficient.compression.wire.codec import Encoding, Entries
from lightning_efficient.compression.wire.layout import (
    OFFSET,
    PARAMETER,
    POSITION,
    BucketGroup,
    Layout,
    renumber,
    to_device,
)

__all__ = ["commit", "commit_sums", "decode", "encode", "select"]

# Chunks bound the temporaries: to a CPU's cache, and elsewhere to what is worth a launch.
CPU_CHUNK, DEVICE_CHUNK = 1 << 17, 1 << 24


def select(group: BucketGroup, criterion: Criterion, capacity: int) -> Selection:
    """Needs five temporary bytes for each entry of the group."""
    layout, factors = group.layout, criterion.factors.to(group.residual.dtype)
    limit, used = criterion.limit(group), _used_entries(layout, criterion)
    hits = _selected_entries(layout, criterion)
    candidates = torch.empty_like(group.residual, dtype=torch.float32)
    squares, peaks = [factors.new_zeros(())], [factors.new_zeros(())]
    for place, gradient in _chunks(layout):
        value = group.residual[place]
        unscaled = factors.new_zeros(1)
        if not criterion.as_owner:
            unscaled = gradient.to(value.dtype) * factors[INTO_RESIDUAL]
            unscaled = unscaled if used is None else unscaled.where(used[place], 0)
            value = value + unscaled
            squares.append(unscaled.square().sum())
        magnitude = candidates[place].copy_(value).abs()
        peaks.append(magnitude.max())
        if group.second_moment is None:
            hits[place] &= magnitude >= limit
        else:
            hits[place] &= magnitude >= SMALLEST_SENT
            second_moment = next_second_moment(group.second_moment[place], unscaled)
            hits[place] &= magnitude.mul_(limit).square_() >= second_moment

    offsets = hits.nonzero_static(size=capacity)[:, 0]
    end = layout.shards * layout.shard_length
    positions = renumber(offsets, layout.by_offset, OFFSET, POSITION).where(offsets >= 0, end)
    shards = 1 if criterion.as_owner else layout.shards
    if shards > 1:
        positions, order = positions.sort()
        offsets = offsets[order]
    elif criterion.as_owner:
        positions -= layout.own_shard * layout.shard_length
    values = candidates[offsets]
    if group.second_moment is not None and criterion.encoding == "sign":
        threshold = exact_root(group.second_moment[offsets]) * criterion.magnitude
        values = values.sign() * threshold.clamp(min=SMALLEST_SENT)
    values = quantize(values, criterion.wire_encoding(group), criterion.magnitude)

    starts = torch.arange(shards, device=layout.device) * layout.shard_length
    # By chunks, because a GPU counts flags in an int64 copy of them.
    count = torch.stack([part.count_nonzero() for part in _split(hits)]).sum(0, keepdim=True)
    bounds = torch.cat([torch.searchsorted(positions, starts), count])
    is_finite = torch.stack(peaks).max() <= factors[CEILING]
    squared_norm = torch.stack(squares).sum(dtype=torch.float64).where(is_finite, math.nan)
    return Selection(Entries(positions.to(layout.position_dtype), values), bounds, squared_norm)


def commit(group: BucketGroup, criterion: Criterion, sent: Entries, received: Entries) -> None:
    """Needs one temporary of the residual's size."""
    layout, residual = group.layout, group.residual
    factors, used = criterion.factors.to(residual.dtype), _used_entries(layout, criterion)
    for place, gradient in _chunks(layout):
        unscaled = gradient.to(residual.dtype) * factors[INTO_RESIDUAL]
        residual[place] += unscaled if used is None else unscaled.where(used[place], 0)
        if group.second_moment is not None:
            old = group.second_moment[place]
            new = next_second_moment(old, unscaled)
            old.copy_(new if used is None else new.where(used[place], old))
    sent_offsets, sent_values = layout.offsets_of(sent.positions), sent.values.to(residual.dtype)
    residual.index_add_(0, sent_offsets, -sent_values)

    own_start = layout.own_shard * layout.shard_length
    offsets = layout.offsets_of(received.positions % layout.shard_length + own_start)
    values, dense = received.values.to(residual.dtype), torch.zeros_like(residual)
    if layout.shards == 1:
        dense.index_add_(0, sent_offsets, sent_values * factors[INTO_GRADIENT])
        dense.index_add_(0, offsets, values * factors[INTO_GRADIENT])
        _write_gradient(group, dense, factors, used)
    elif residual.is_cpu:
        residual += dense.index_add_(0, offsets, values)
    else:  # where `index_add_` would sum the senders in any order
        residual += dense.index_put_((offsets,), values, accumulate=True)


def commit_sums(group: BucketGroup, criterion: Criterion, sums: Entries) -> None:
    """Writes the whole gradient, so that ``commit`` need not zero it."""
    layout, residual = group.layout, group.residual
    factors, values = criterion.factors.to(residual.dtype), sums.values.to(residual.dtype)
    offsets = layout.offsets_of(sums.positions)
    is_own = sums.positions // layout.shard_length == layout.own_shard
    residual.index_add_(0, offsets, -values.where(is_own, 0))
    dense = torch.zeros_like(residual).index_copy_(0, offsets, values * factors[INTO_GRADIENT])
    _write_gradient(group, dense, factors, _used_entries(layout, criterion))


def quantize(values: Tensor, encoding: Encoding, magnitude: float) -> Tensor:
    """Round float32 ``values`` to what ``encoding`` carries exactly."""
    if encoding == "exponent":  # the nearest power of two
        return (values.view(torch.int32) + (1 << 22)).bitwise_and_(-1 << 23).view(torch.float32)
    if encoding == "sign":
        return values.sign() * magnitude
    return values.bfloat16().float() if encoding == "bfloat16" else values


def next_second_moment(second_moment: Tensor, gradient: Tensor) -> Tensor:
    """The running mean of the squared gradient, one step on."""
    square = gradient.float().square().clamp_(SMALLEST_SQUARE, LARGEST_SQUARE)
    return (second_moment * SECOND_MOMENT_DECAY).add_(square.mul_(1 - SECOND_MOMENT_DECAY))


def exact_root(values: Tensor) -> Tensor:
    """By way of float64, because torch's float32 root may be off in its last bit."""
    return values.double().sqrt_().float()


def _write_gradient(
    group: BucketGroup, dense: Tensor, factors: Tensor, used: Tensor | None
) -> None:
    for place, gradient in _chunks(group.layout):
        result = dense[place]
        if gradient.dtype != dense.dtype:
            largest = torch.finfo(gradient.dtype).max
            result = result.clamp(-largest, largest).to(gradient.dtype)
            # What half precision cannot hold returns to the residual, on every rank.
            group.residual[place] += (dense[place] - result) * factors[UNSCALE]
        gradient.copy_(result if used is None else result.where(used[place], gradient))


def _chunks(layout: Layout) -> Iterator[tuple[slice, Tensor]]:
    start = 0
    for segment in layout.segments:
        for gradient in _split(segment):
            if len(gradient):
                yield slice(start, start + len(gradient)), gradient
            start += len(gradient)


def _split(array: Tensor) -> tuple[Tensor, ...]:
    chunks: tuple[Tensor, ...] = array.split(CPU_CHUNK if array.is_cpu else DEVICE_CHUNK)
    return chunks


def _selected_entries(layout: Layout, criterion: Criterion) -> Tensor:
    if layout.shards == 1 and criterion.used is None:
        return torch.ones(layout.length, dtype=torch.bool, device=layout.device)
    flags = to_device(layout.selected_tiles(criterion.as_owner), layout.device)
    if criterion.used is not None:
        flags &= criterion.used[layout.by_offset[PARAMETER]] > 0
    return _spread(layout, flags)


def _used_entries(layout: Layout, criterion: Criterion) -> Tensor | None:
    used = criterion.used
    return None if used is None else _spread(layout, used[layout.by_offset[PARAMETER]])


def _spread(layout: Layout, flags: Tensor) -> Tensor:
    """Each tile's flag for each of its entries. ``repeat_interleave`` takes nine bytes for that."""
    numbers = flags.to(torch.int8)
    changes = numbers.diff(prepend=numbers.new_zeros(1))
    spread = numbers.new_zeros(layout.length).index_copy_(0, layout.by_offset[OFFSET], changes)
    return spread.cumsum_(0).view(torch.bool)
