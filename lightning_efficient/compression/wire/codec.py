"""The format of a message, which every set of kernels writes and reads alike.

A message is a sparse vector in int32 words, cut into blocks of ``BLOCK`` entries that decode
independently. It starts with three words for each block:

0. the word of the message at which the block's bits start;
1. the low 31 bits of its first position;
2. from the lowest bit: the Rice shifts of its gaps (5 bits) and of its symbols (6 bits), its first
   exponent (8 bits), and the rest of its first position.

A block's bits, from the lowest, are the low bits of each gap between positions, the low bits of
each value's symbol, and then, entry by entry, the rest of the gap in unary (zeros, then a one).

A symbol is the sign, the bfloat16 or the float32 itself. For "exponent" it is the sign under the
step from the previous exponent, which is small because neighbours have gradients of like size, and
its rest follows the gap's in unary.
"""

from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from lightning_efficient.compression.wire.layout import Array, enumerate_runs

Encoding = Literal["exponent", "sign", "bfloat16", "float32"]

BLOCK = 1024
DESCRIPTOR_WORDS = 3
UNARY_WORDS = 256
"""A bound for a block: a Rice shift is the least that leaves two zeros a number on average."""

SYMBOL_BITS: dict[Encoding, int] = {"exponent": 0, "sign": 1, "bfloat16": 16, "float32": 32}
"""The width of a symbol, or 0 where each block chooses its Rice shift."""


class Entries(NamedTuple):
    """A sparse vector: ascending positions and their float32 values."""

    positions: Tensor
    values: Tensor


class Messages(NamedTuple):
    """Messages laid end to end. ``bounds`` says where each starts, and where the last ends."""

    words: Tensor
    bounds: Tensor


class DamagedMessageError(RuntimeError):
    """A message's length or contents disagree with its header."""

    def __init__(self) -> None:
        super().__init__(
            "A compressed message is truncated or damaged, and was not applied. Check that all "
            "ranks run the same release of lightning_efficient, and that no other thread "
            "communicates on their process group."
        )


def most_blocks(capacity: int, messages: int) -> int:
    """The most blocks that ``capacity`` entries can fill."""
    return capacity // BLOCK + messages


def most_words(capacity: int, messages: int, encoding: Encoding) -> int:
    """The most words that ``capacity`` entries can need."""
    bits = 31 + 3 + (SYMBOL_BITS[encoding] or 9 + 3)
    return capacity * bits // 32 + most_blocks(capacity, messages) * (DESCRIPTOR_WORDS + 10)


def find_blocks(
    starts: Array, sizes: Array, counts: Array, total_words: int, shard_length: int
) -> Array:
    """Check the messages' starts, sizes and counts of entries, and list their blocks.

    The columns are the message's start and size, the block's index in it, the message's number of
    blocks, the block's first entry over all messages, its entries, and the message's index.
    """
    blocks = -(-counts // BLOCK)
    least_words = DESCRIPTOR_WORDS * blocks + counts // 16
    is_whole = (counts >= 0) & (counts <= shard_length) & (sizes >= least_words) & (starts >= 0)
    if not (is_whole & (starts + sizes <= total_words) & ((counts > 0) | (sizes == 0))).all():
        raise DamagedMessageError
    message, index = enumerate_runs(blocks)
    first = (counts.cumsum() - counts)[message] + index * BLOCK
    entries = np.minimum(counts[message] - index * BLOCK, BLOCK)
    columns = starts[message], sizes[message], index, blocks[message], first, entries, message
    return np.stack(columns, axis=1)
