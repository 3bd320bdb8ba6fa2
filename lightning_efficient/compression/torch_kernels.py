"""The kernels as tensor operators, for any device. See ``kernels.Kernels`` for their contracts.

Multiplications and additions are kept apart: a fused one would round unlike the Numba kernels.
"""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_efficient.compression.spans import Entries, Parcel, Posting

SCORE_BINS = 1 << 15
SIZE_DECAY = 0.99
# Bounds on a squared gradient. Its running mean must not overflow, nor decay to slow denormals.
SMALLEST_SQUARE = 1e-35
LARGEST_SQUARE = 1e35
# Smaller values have no exponent to send. They wait in the residual.
SMALLEST_SENT = torch.finfo(torch.float32).tiny


def select(parcel: Parcel, threshold: float, ceiling: float) -> Entries | None:
    hits = parcel.mask()
    largest = torch.zeros((), dtype=torch.float32, device=parcel.device)
    for place, gradient, residual, size in _chunks(parcel):
        magnitude = (residual + gradient).float().abs_()
        largest = torch.maximum(largest, magnitude.max())
        if size is None:
            torch.ge(magnitude, max(threshold, SMALLEST_SENT), out=hits[place])
        else:
            torch.ge(magnitude, SMALLEST_SENT, out=hits[place])
            hits[place] &= magnitude.mul_(reciprocal(threshold)).square_() >= _next_size(
                size, gradient
            )
    if not largest.item() <= ceiling:
        return None
    indices = hits.nonzero().squeeze(1)
    values = torch.empty_like(indices, dtype=torch.float32)
    for _, span, local, place in parcel.split([indices]):
        values[place] = (
            span.residual[local] + span.gradient[local].to(span.residual.dtype) * parcel.unscale
        )
    return Entries(indices, values)


def reciprocal(threshold: float) -> float:
    """Values are divided by the threshold before squaring, so that no magnitude is out of range."""
    return 1 / threshold if threshold > SMALLEST_SENT else math.inf


def absorb(parcel: Parcel, postings: Sequence[Posting]) -> None:
    for _, gradient, residual, size in _chunks(parcel):
        residual.add_(gradient)
        if size is not None:
            size.copy_(_next_size(size, gradient))
    for span in parcel.spans:
        span.gradient.zero_()
    parcel.post(postings)


def score_histogram(parcel: Parcel) -> Tensor:
    histogram = torch.zeros(SCORE_BINS, dtype=torch.int64, device=parcel.device)
    one = histogram.new_ones(1)
    for _, gradient, residual, size in _chunks(parcel):
        score = (residual + gradient).float()
        if size is not None:
            # By way of float64, because torch's float32 root may be off in its last bit.
            score /= _next_size(size, gradient).double().sqrt_().float()
        upper_bits = score.nan_to_num_(0, 0, 0).abs_().view(torch.int32) >> 16
        histogram.index_add_(0, upper_bits, one.expand(len(score)))
    return histogram


def clip_residual(parcel: Parcel, limit: float) -> None:
    for _, _, residual, size in _chunks(parcel):
        if size is None:
            residual.clamp_(-limit, limit)
        else:
            bound = size.sqrt().mul_(limit).to(residual.dtype)
            residual.clamp_(-bound, bound)


def rice_encode(numbers: Tensor, shift: int, unary_total: int) -> Tensor:
    places = torch.arange(shift, device=numbers.device)
    low_bits = (numbers[:, None] >> places).bitwise_and_(1).flatten()
    unary = numbers.new_zeros(unary_total + len(numbers), dtype=torch.uint8)
    unary.index_fill_(0, (numbers >> shift).add_(1).cumsum_(0).sub_(1), 1)
    return torch.cat([pack_bits(low_bits), pack_bits(unary)])


def rice_decode(data: Tensor, count: int, shift: int) -> Tensor:
    low_bytes = (count * shift + 7) // 8
    low_bits = unpack_bits(data[:low_bytes])[: count * shift].view(count, shift)
    low = (low_bits.long() << torch.arange(shift, device=data.device)).sum(1)
    ends = set_positions(unpack_bits(data[low_bytes:]), count)
    return ends.diff(prepend=ends.new_full((1,), -1)).sub_(1).bitwise_left_shift_(shift) | low


def pack_bits(bits: Tensor) -> Tensor:
    octets = F.pad(bits.to(torch.uint8), (0, -len(bits) % 8)).view(-1, 8)
    places = torch.arange(8, dtype=torch.uint8, device=bits.device)
    return (octets << places).sum(1, dtype=torch.uint8)


def unpack_bits(data: Tensor) -> Tensor:
    places = torch.arange(8, dtype=torch.uint8, device=data.device)
    return (data[:, None] >> places).bitwise_and_(1).flatten()


def set_positions(bits: Tensor, count: int) -> Tensor:
    """``nonzero`` for a known count, which needs no host synchronisation."""
    return torch.searchsorted(bits.cumsum(0), torch.arange(1, count + 1, device=bits.device))


def _next_size(size: Tensor, gradient: Tensor) -> Tensor:
    square = gradient.float().square().clamp_(SMALLEST_SQUARE, LARGEST_SQUARE)
    return square.mul_(1 - SIZE_DECAY).add_(size * SIZE_DECAY)


def _chunks(parcel: Parcel) -> Iterator[tuple[slice, Tensor, Tensor, Tensor | None]]:
    """Pieces of fixed size bound the temporaries: cache-sized on a CPU, launch-sized elsewhere."""
    step = 1 << 17 if parcel.device.type == "cpu" else 1 << 23
    for span, offset in zip(parcel.spans, parcel.bounds, strict=False):
        for start in range(0, len(span.gradient), step):
            local = slice(start, start + step)
            residual = span.residual[local]
            yield (
                slice(offset + start, offset + start + len(residual)),
                span.gradient[local].to(residual.dtype) * parcel.unscale,
                residual,
                None if span.size is None else span.size[local],
            )
