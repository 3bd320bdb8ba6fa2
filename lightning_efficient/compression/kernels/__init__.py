"""The passes over gradients and messages. All sets of kernels give identical messages."""

import math
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from lightning_efficient.compression.wire.codec import Encoding, Entries, Messages
from lightning_efficient.compression.wire.layout import BucketGroup, Layout

KernelName = Literal["auto", "triton", "numba", "torch"]

SECOND_MOMENT_DECAY = 0.99
# Bounds on a squared gradient. Its running mean must not overflow, nor decay to slow denormals.
SMALLEST_SQUARE = 1e-35
LARGEST_SQUARE = 1e35
# Smaller values have no exponent to send. They wait in the residual.
SMALLEST_SENT = torch.finfo(torch.float32).tiny

INTO_RESIDUAL, INTO_GRADIENT, UNSCALE, CEILING = range(4)
"""The items of ``Criterion.factors``."""


class Criterion(NamedTuple):
    """Which entries of residual + gradient are sent, and how.

    Attributes:
        factors: On the device, in float64: on the gradient as it enters the residual; on a sent
            value as it enters the mean gradient; one over the loss scale; and the largest
            magnitude that counts as finite.
        used: A flag for each parameter, or None for all. The others are left untouched.
        as_owner: Select from the residual of the own shard, rather than from the other shards.
    """

    threshold: float
    encoding: Encoding
    factors: Tensor
    used: Tensor | None = None
    as_owner: bool = False

    @property
    def magnitude(self) -> float:
        """The threshold in float32, which is what a sign stands for."""
        return _rounded(self.threshold)

    def limit(self, group: BucketGroup) -> float:
        """An absolute threshold, or one over a relative one, so that no square is out of range."""
        if group.second_moment is None:
            return _rounded(max(self.threshold, SMALLEST_SENT))
        return _rounded(1 / self.threshold) if self.threshold > SMALLEST_SENT else math.inf

    def wire_encoding(self, group: BucketGroup) -> Encoding:
        """A relative threshold differs by entry, so it travels with the sign, as an exponent."""
        is_relative_sign = self.encoding == "sign" and group.second_moment is not None
        return "exponent" if is_relative_sign else self.encoding


class Selection(NamedTuple):
    """The entries to send, rounded to what their encoding carries exactly.

    Attributes:
        entries: As many as the capacity, so that the host need not wait for their number. An
            owner's positions count from the start of its shard.
        bounds: Where each message's entries start, and how many there are in all. If those
            exceed the capacity, the rest are missing, and the caller must select again.
        squared_norm: Of the gradient as it enters the residual, or NaN if a value is not finite.
    """

    entries: Entries
    bounds: Tensor
    squared_norm: Tensor


class Kernels(Protocol):
    """One set of kernels. None waits for the device, and only the commits write."""

    def select(self, group: BucketGroup, criterion: Criterion, capacity: int) -> Selection:
        """Find the entries that reach the threshold."""

    def encode(self, selection: Selection, layout: Layout, encoding: Encoding) -> Messages:
        """Write a message for each shard that was selected from."""

    def decode(
        self, words: Tensor, blocks: Tensor, out: Entries, shard_length: int, code: "Code"
    ) -> Tensor:
        """Read the ``blocks`` of ``find_blocks`` into ``out``, and return if all were intact.

        The positions of each message follow those of the one before it, a shard's length on.
        """

    def commit(
        self, group: BucketGroup, criterion: Criterion, sent: Entries, received: Entries
    ) -> None:
        """Move the gradient, less what was sent, into the residual, and update its second moment.

        With one shard, the gradient becomes the mean of the sent and the received. With more,
        the received are added to the own shard's residual, and ``commit_sums`` must follow.
        """

    def commit_sums(self, group: BucketGroup, criterion: Criterion, sums: Entries) -> None:
        """Make the gradient the mean of all owners' sums, and deduct this rank's own."""


class RowCodec(Protocol):
    """The quantized level's kernels. ``wire.quantization`` has the format, in tensor operators."""

    def encode(self, values: Tensor) -> Tensor:
        """The message for these rows, which are left as its error."""

    def add_decoded(self, message: Tensor, total: Tensor) -> None:
        """Add the message's values to as many rows."""


class Code(NamedTuple):
    """What a receiver must know to read values."""

    encoding: Encoding
    magnitude: float


def _rounded(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))
