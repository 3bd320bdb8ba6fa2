"""The format of a quantized message: four bits for each entry, and a scale for each row of 64.

A row is 34 bytes. The first 32 hold two entries each, the earlier in the low bits, and the last two
the scale as a bfloat16. The bits ``k + 8`` stand for ``scale * k * |k| / 49``, with ``k`` from -7
to 7. Squares keep the small entries, which Adam magnifies, without much error in the large.
"""

import torch
from torch import Tensor

ROW, ROW_BYTES = 64, 34
STEPS = 7
# Chunks bound the temporaries: to a CPU's cache, and elsewhere to what is worth a launch.
_CPU_ROWS, _DEVICE_ROWS = 1 << 11, 1 << 17


def encode(values: Tensor) -> Tensor:
    """The message for these rows, which are left as its error."""
    message = values.new_empty((len(values), ROW_BYTES), dtype=torch.uint8)
    for rows, out in _chunks(values, message):
        magnitudes = rows.abs()
        scales = magnitudes.amax(1, keepdim=True).bfloat16()
        out[:, -2:] = scales.view(torch.uint8)
        unit = _unit(scales, rows.dtype)
        steps = magnitudes.div_(unit.clamp(min=torch.finfo(torch.float32).tiny)).sqrt_().round_()
        steps = steps.clamp_(max=STEPS).copysign_(rows)
        rows.sub_(steps.abs().mul_(steps).mul_(unit))
        # Two bytes as one integer, so that no operator needs a stride.
        pairs = steps.add_(8).to(torch.uint8).view(torch.int16)
        out[:, :-2] = pairs.bitwise_or_(pairs >> 4).bitwise_and_(255)
    return message


def add_decoded(message: Tensor, total: Tensor) -> None:
    """Add the message's values to as many rows."""
    for rows, data in _chunks(total, message):
        pairs = data[:, :-2].to(torch.int16)
        pairs = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F)
        steps = pairs.view(torch.uint8).to(rows.dtype).sub_(8)
        rows.add_(steps.abs().mul_(steps).mul_(_unit(scales_of(data), rows.dtype)))


def scales_of(message: Tensor) -> Tensor:
    """Each row's largest magnitude, which is not finite if any of its entries was not."""
    return message[:, -2:].clone(memory_format=torch.contiguous_format).view(torch.bfloat16)


def _unit(scales: Tensor, dtype: torch.dtype) -> Tensor:
    return scales.to(dtype) / STEPS**2


def _chunks(values: Tensor, message: Tensor) -> "zip[tuple[Tensor, Tensor]]":
    size = _CPU_ROWS if values.is_cpu else _DEVICE_ROWS
    return zip(values.split(size), message.split(size), strict=True)
