"""Quantizing float32 rows in one pass, for CPUs. See ``RowCodec`` for contracts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_efficient.compression.kernels.numba_compiler import compiled
from lightning_efficient.compression.wire.layout import Array
from lightning_efficient.compression.wire.quantization import ROW, ROW_BYTES, STEPS

_TINY = np.float32(torch.finfo(torch.float32).tiny)
_MOST, _SQUARED = np.float32(STEPS), np.float32(STEPS**2)
_QUIET_NAN = 0x7FC00000


def encode(values: Tensor) -> Tensor:
    """The message for these rows, which are left as its error."""
    message = values.new_empty((len(values), ROW_BYTES), dtype=torch.uint8)
    _encode(values.numpy(), message.numpy())
    return message


def add_decoded(message: Tensor, total: Tensor) -> None:
    """Add the message's values to as many rows."""
    _add_decoded(message.numpy(), total.numpy())


@compiled()
def _encode(values: Array, message: Array) -> None:
    bits, codes = values.view(np.int32), np.empty(ROW, np.uint8)
    for row in range(len(values)):
        largest: Any = np.int32(0)  # as bits, whose maximum vectorises, and is NaN if any is
        for index in range(ROW):
            largest = max(largest, np.int32(bits[row, index] & 0x7FFFFFFF))
        scale = (min(largest, _QUIET_NAN) + 0x7FFF + (largest >> 16 & 1)) >> 16
        unit = np.int32(scale << 16).view(np.float32) / _SQUARED
        divisor = max(unit, _TINY)
        for index in range(ROW):
            value = values[row, index]
            size = np.rint(np.sqrt(abs(value) / divisor))
            size = size if size < _MOST else _MOST
            step = -size if value < 0 else size
            values[row, index] = value - size * step * unit
            codes[index] = np.int32(step) + 8
        for index in range(ROW // 2):
            message[row, index] = codes[2 * index] | codes[2 * index + 1] << 4
        message[row, ROW // 2], message[row, ROW // 2 + 1] = scale & 255, scale >> 8


@compiled()
def _add_decoded(message: Array, total: Array) -> None:
    codes = np.empty(ROW, np.uint8)
    pairs = codes.view(np.uint16)
    for row in range(len(total)):
        scale = np.int32(message[row, ROW // 2]) | np.int32(message[row, ROW // 2 + 1]) << 8
        unit = np.int32(scale << 16).view(np.float32) / _SQUARED
        for index in range(ROW // 2):
            pair = np.uint16(message[row, index])
            pairs[index] = (pair | pair << 4) & 0x0F0F
        for index in range(ROW):
            step = np.float32(codes[index]) - np.float32(8)
            total[row, index] += abs(step) * step * unit
