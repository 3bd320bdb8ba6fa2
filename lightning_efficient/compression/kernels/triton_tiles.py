"""Triton functions on the entries of a tile, which selecting and committing must do alike."""

from typing import Any

import torch
import triton
import triton.language as tl

from lightning_efficient.compression import kernels
from lightning_efficient.compression.kernels import Criterion
from lightning_efficient.compression.wire.layout import BucketGroup

INTO_RESIDUAL = tl.constexpr(kernels.INTO_RESIDUAL)
INTO_GRADIENT = tl.constexpr(kernels.INTO_GRADIENT)
UNSCALE = tl.constexpr(kernels.UNSCALE)
CEILING = tl.constexpr(kernels.CEILING)
_KEEP = tl.constexpr(kernels.SECOND_MOMENT_DECAY)
_TAKE = tl.constexpr(1 - kernels.SECOND_MOMENT_DECAY)
_SMALLEST_SQUARE = tl.constexpr(kernels.SMALLEST_SQUARE)
_LARGEST_SQUARE = tl.constexpr(kernels.LARGEST_SQUARE)
_SMALLEST_SENT = tl.constexpr(kernels.SMALLEST_SENT)


def group_arguments(group: BucketGroup, criterion: Criterion) -> dict[str, Any]:
    """What the kernels over tiles all take."""
    # `like` gives the tiles' addresses their type. bfloat16 is converted as bits, which rounds the
    # same in Triton's interpreter.
    dtype = torch.int16 if group.layout.dtype == torch.bfloat16 else group.layout.dtype
    return {
        "like": group.residual[:1].view(dtype),
        "residual": group.residual,
        "second_moment": group.second_moment,
        "factors": criterion.factors,
    }


def used_arguments(group: BucketGroup, criterion: Criterion) -> dict[str, Any]:
    """For ``is_used``. None would be another variant, which FSDP2 may first need in mid-run."""
    if criterion.used is None:
        return {"used": group.residual[:1].view(torch.uint8), "flags": 0}
    return {"used": criterion.used, "flags": len(criterion.used)}


@triton.jit
def is_used(tiles: tl.tensor, tile: tl.tensor, used: tl.tensor, flags: tl.tensor) -> tl.tensor:
    """Whether a tile's parameter got a gradient. Without flags, all did."""
    parameter = tl.load(tiles + 5 * tile + 3)
    return tl.load(used + parameter, parameter < flags, 1) > 0


@triton.jit
def locate(tiles: tl.tensor, tile: tl.tensor, like: tl.tensor, ALIGNED: tl.constexpr) -> tl.tuple:
    """A tile's gradient, offset and length."""
    row = tiles + 5 * tile
    gradient = tl.load(row).to(like.dtype)
    offset, length = tl.load(row + 1), tl.load(row + 2).to(tl.int32)
    if ALIGNED:  # which allows wide loads
        gradient = tl.multiple_of(gradient, 16)
        offset, length = tl.multiple_of(offset, 8), tl.multiple_of(length, 8)
    return gradient, offset, length


@triton.jit
def widen(stored: tl.tensor, like_residual: tl.tensor) -> tl.tensor:
    """A stored gradient in the residual's dtype."""
    if stored.dtype == tl.int16:
        stored = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return stored.to(like_residual.dtype.element_ty)


@triton.jit
def _round_to_bfloat16(value: tl.tensor) -> tl.tensor:
    bits = value.to(tl.int32, bitcast=True)
    return bits + 0x7FFF + (bits >> 16 & 1) & -65536


@triton.jit
def narrow(value: tl.tensor, like: tl.tensor) -> tl.tensor:
    """The nearest finite value of the gradient's dtype, as it is stored."""
    if like.dtype.element_ty == tl.int16:
        largest = 3.3895313892515355e38
        rounded = _round_to_bfloat16(tl.minimum(tl.maximum(value, -largest), largest))
        value = (rounded >> 16).to(tl.int16)
    elif like.dtype.element_ty == tl.float16:
        value = tl.minimum(tl.maximum(value, -65504.0), 65504.0).to(tl.float16)
    return value


@triton.jit
def next_second_moment(second_moment: tl.tensor, gradient: tl.tensor) -> tl.tensor:
    """The running mean of the squared gradient, one step on."""
    square = gradient.to(tl.float32) * gradient.to(tl.float32)
    square = tl.minimum(tl.maximum(square, _SMALLEST_SQUARE), _LARGEST_SQUARE)
    return square * _TAKE + second_moment * _KEEP


@triton.jit
def reaches(value: tl.tensor, following: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Whether each value reaches the threshold, given the following second moment or None."""
    if following is None:
        reached = tl.abs(value) >= limit
    else:
        score = (value * limit) * (value * limit)
        reached = (score >= following) & (tl.abs(value) >= _SMALLEST_SENT)
    return reached


@triton.jit
def quantize(
    value: tl.tensor, second_moment: tl.tensor, magnitude: tl.tensor, ENCODING: tl.constexpr
) -> tl.tensor:
    """Round float32 values to what the encoding carries exactly."""
    if ENCODING == "sign":
        size = tl.zeros_like(value) + magnitude
        if second_moment is not None:
            size = tl.maximum(tl.sqrt_rn(second_moment) * size, _SMALLEST_SENT)
        value = tl.where(value < 0, -size, size)
    if ENCODING == "exponent" or (ENCODING == "sign" and second_moment is not None):
        bits = value.to(tl.int32, bitcast=True) + (1 << 22) & -(1 << 23)
        value = bits.to(tl.float32, bitcast=True)
    elif ENCODING == "bfloat16":
        value = _round_to_bfloat16(value).to(tl.float32, bitcast=True)
    return value
