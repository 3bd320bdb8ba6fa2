"""The wire format of a sparse vector.

Indices travel as Rice-coded gaps. At a shift of 0 that code is a plain bitmap, so high densities
need no second format; float values drop the indices altogether when a dense vector is smaller.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_efficient.compression.kernels import Kernels
from lightning_efficient.compression.spans import Entries
from lightning_efficient.compression.torch_kernels import pack_bits, set_positions, unpack_bits

Encoding = Literal["exponent", "sign", "bfloat16", "float32"]

_FLOATS = {"bfloat16": torch.bfloat16, "float32": torch.float32}
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_EXPONENT_SHIFTS = (1, 2, 3, 5, 9)  # the last bounds the cost of any values


class Header(NamedTuple):
    """What the host must know to receive and decode a payload."""

    entries: int = 0
    index_bytes: int = 0  # 0 for a dense vector
    value_bytes: int = 0
    value_shift: int = 0

    @property
    def payload_bytes(self) -> int:
        return self.index_bytes + self.value_bytes


class Message(NamedTuple):
    header: Header
    payload: Tensor  # uint8


def quantize(values: Tensor, encoding: Encoding, threshold: float) -> Tensor:
    """Round float32 ``values`` to what ``encoding`` carries exactly."""
    if encoding == "exponent":
        return _nearest_power_of_two(values)
    if encoding == "sign":
        return values.sign() * threshold
    return values.to(_FLOATS[encoding]).float()


class Codec:
    """Encodes quantized vectors of ``length`` entries without loss."""

    def __init__(self, length: int, encoding: Encoding, kernels: Kernels) -> None:
        self._length = length
        self._encoding = encoding
        self._kernels = kernels

    def encode(self, vectors: Sequence[Entries]) -> list[Message]:
        """One message for each vector, with one host synchronisation for all."""
        numbers = [self._numbers(vector) for vector in vectors]
        totals = torch.stack([self._unary_totals(*pair) for pair in numbers]).tolist()
        return [
            self._message(vector, *pair, total)
            for vector, pair, total in zip(vectors, numbers, totals, strict=True)
        ]

    def decode(self, message: Message) -> Entries:
        header, payload = message
        count = header.entries
        if count == 0:
            return Entries.empty(payload.device)
        # Cloned because a view as wider numbers needs an aligned start.
        value_bytes = payload[header.index_bytes :].clone()
        if header.index_bytes == 0:
            dense = value_bytes.view(_FLOATS[self._encoding]).float()
            indices = set_positions(dense != 0, count)
            return Entries(indices, dense[indices])
        index_bytes = payload[: header.index_bytes]
        gaps = self._kernels.rice_decode(index_bytes, count, self._index_shift(count))
        return Entries(gaps.add_(1).cumsum_(0).sub_(1), self._values(value_bytes, header))

    def _index_shift(self, count: int) -> int:
        """The best Rice parameter for gaps of a geometric distribution at this density."""
        if not 0 < count < self._length:
            return 0
        golden = math.log((math.sqrt(5) - 1) / 2)
        return max(0, 1 + math.floor(math.log2(golden / math.log1p(-count / self._length))))

    def _numbers(self, vector: Entries) -> tuple[Tensor, Tensor]:
        """The small non-negative numbers to Rice-code, for the indices and for the values."""
        indices, values = vector
        gaps = indices.diff(prepend=indices.new_full((1,), -1)).sub_(1)
        if self._encoding != "exponent":
            return gaps, gaps[:0]
        # Neighbours have gradients of like size, so the step between exponents is small.
        bits = values.view(torch.int32)
        exponents = (bits >> _MANTISSA_BITS).bitwise_and_(0xFF)
        steps = exponents.diff(prepend=exponents.new_full((1,), _EXPONENT_BIAS))
        zigzag = (steps << 1).bitwise_xor_(steps >> 31)
        return gaps, zigzag.bitwise_left_shift_(1).sub_(bits >> 31).long()

    def _unary_totals(self, gaps: Tensor, symbols: Tensor) -> Tensor:
        value_totals = [(symbols >> shift).sum() for shift in _EXPONENT_SHIFTS]
        return torch.stack([(gaps >> self._index_shift(len(gaps))).sum(), *value_totals])

    def _message(
        self, vector: Entries, gaps: Tensor, symbols: Tensor, totals: list[int]
    ) -> Message:
        indices, values = vector
        count = len(indices)
        if count == 0:
            return Message(Header(), indices.to(torch.uint8))
        index_bytes = self._kernels.rice_encode(gaps, self._index_shift(count), totals[0])
        shift = 0
        if self._encoding == "exponent":
            options = zip(_EXPONENT_SHIFTS, totals[1:], strict=True)
            shift, total = min(options, key=lambda option: count * option[0] + option[1])
            value_bytes = self._kernels.rice_encode(symbols, shift, total)
        elif self._encoding == "sign":
            value_bytes = torch.cat([values[:1].abs().view(torch.uint8), pack_bits(values < 0)])
        else:
            values = values.to(_FLOATS[self._encoding])
            if len(index_bytes) >= (self._length - count) * values.element_size():
                index_bytes = index_bytes[:0]
                values = values.new_zeros(self._length).index_copy_(0, indices, values)
            value_bytes = values.view(torch.uint8)
        header = Header(count, len(index_bytes), len(value_bytes), shift)
        return Message(header, torch.cat([index_bytes, value_bytes]))

    def _values(self, data: Tensor, header: Header) -> Tensor:
        if self._encoding == "sign":
            magnitude = data[:4].view(torch.float32)
            return torch.where(unpack_bits(data[4:])[: header.entries] > 0, -magnitude, magnitude)
        if self._encoding != "exponent":
            return data.view(_FLOATS[self._encoding]).float()
        symbols = self._kernels.rice_decode(data, header.entries, header.value_shift).int()
        zigzag = symbols >> 1
        steps = (zigzag >> 1).bitwise_xor_(-(zigzag & 1))
        exponents = steps.cumsum_(0).add_(_EXPONENT_BIAS)
        return (exponents << _MANTISSA_BITS).bitwise_or_(symbols << 31).view(torch.float32)


def _nearest_power_of_two(values: Tensor) -> Tensor:
    half = 1 << (_MANTISSA_BITS - 1)
    return (values.view(torch.int32) + half).bitwise_and_(-2 * half).view(torch.float32)
