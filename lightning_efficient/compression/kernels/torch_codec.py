"""Encoding and decoding as tensor operators, with a row for each block and no loop."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_efficient.compression.kernels import Code, Selection
from lightning_efficient.compression.wire.codec import (
    BLOCK,
    DESCRIPTOR_WORDS,
    SYMBOL_BITS,
    UNARY_WORDS,
    Encoding,
    Entries,
    Messages,
    most_blocks,
    most_words,
)
from lightning_efficient.compression.wire.layout import Layout

_WORD = 0xFFFFFFFF


def encode(selection: Selection, layout: Layout, encoding: Encoding) -> Messages:
    """See ``Kernels.encode``."""
    positions, values = selection.entries
    capacity, messages = len(positions), len(selection.bounds) - 1
    bounds = selection.bounds.clamp(max=capacity)
    first_blocks = F.pad(((bounds.diff() + BLOCK - 1) // BLOCK).cumsum(0), (1, 0))
    block = torch.arange(most_blocks(capacity, messages), device=layout.device)[:, None]
    lane = torch.arange(BLOCK, device=layout.device)
    message = torch.searchsorted(first_blocks[1:-1], block, right=True)
    first = bounds[message] + (block - first_blocks[message]) * BLOCK
    count = (bounds[message + 1] - first).clamp_(0, BLOCK)
    live, entry = lane < count, (first + lane).clamp_(max=capacity - 1)

    places, bits = positions[entry].long(), values.view(torch.int32)[entry].long() & _WORD
    gaps = places.diff(prepend=places[:, :1] - 1).sub_(1).mul_(live)
    gap_shift, exponents = _rice_shift(gaps, count), bits >> 23 & 0xFF
    unary = (gaps >> gap_shift).add_(1)
    if width := SYMBOL_BITS[encoding]:
        symbols, symbol_shift = (bits >> 32 - width).mul_(live), torch.full_like(count, width)
        ends = [(unary * live).cumsum(1)]
    else:
        steps = exponents.diff(prepend=exponents[:, :1])
        symbols = ((steps << 1 ^ steps >> 63) << 1 | bits >> 31).mul_(live)
        symbol_shift = _rice_shift(symbols, count).clamp_(min=1)
        rests = (symbols >> symbol_shift).add_(1)
        ends = [((unary + rests) * live).cumsum(1)]
        ends.append(ends[0] - rests)
    fixed_bits = count * (gap_shift + symbol_shift)
    sizes = (fixed_bits + ends[0][:, -1:] + 31) // 32
    earlier = F.pad(sizes[:, 0].cumsum(0), (1, 0))
    word_bounds = DESCRIPTOR_WORDS * first_blocks + earlier[first_blocks]
    body = DESCRIPTOR_WORDS * first_blocks[message + 1] + earlier[:-1, None]

    # Each field is added to the word in which it starts, and what spills over is carried after.
    sums = gaps.new_zeros(2 * most_words(capacity, messages, encoding))

    def put(bit: Tensor, numbers: Tensor) -> None:
        word = (bit >> 5).clamp_(0, len(sums) - 1)  # a row's unused lanes add zero, anywhere
        sums.index_add_(0, word.flatten(), (numbers << (bit & 31)).flatten())

    put(32 * body + lane * gap_shift, gaps & (1 << gap_shift) - 1)
    put(32 * body + count * gap_shift + lane * symbol_shift, symbols & (1 << symbol_shift) - 1)
    for end in ends:
        put(32 * body + fixed_bits + end - 1, live.long())
    start = places[:, :1] - message * layout.shard_length
    rest = gap_shift | symbol_shift << 5 | exponents[:, :1] << 11 | start >> 31 << 19
    descriptors = torch.cat([body - word_bounds[message], start & _WORD >> 1, rest], dim=1)
    descriptor = DESCRIPTOR_WORDS * block + earlier[first_blocks[message]] + lane[:DESCRIPTOR_WORDS]
    put(32 * descriptor, descriptors * (count > 0))
    sums[1:] |= sums[:-1] >> 32
    return Messages(sums.int(), word_bounds)


def decode(words: Tensor, blocks: Tensor, out: Entries, shard_length: int, code: Code) -> Tensor:
    """See ``Kernels.decode``. Every index is clamped, so damage is reported and never followed."""
    start, size, index, block_count, first, count, message = blocks.T[:, :, None]
    lane, width = torch.arange(BLOCK, device=words.device), SYMBOL_BITS[code.encoding]
    live, is_last = lane < count, index + 1 == block_count

    def read(word: Tensor) -> Tensor:
        return words[word.clamp(0, len(words) - 1)].long() & _WORD

    def field(bit: Tensor, bits: Tensor) -> Tensor:
        return (read(bit >> 5) | read((bit >> 5) + 1) << 32) >> (bit & 31) & (1 << bits) - 1

    own, following = read(start + DESCRIPTOR_WORDS * index + lane[:6]).T[:, :, None].split(3)
    body, stop = start + own[0], start + torch.where(is_last, size, following[0])
    gap_shift, symbol_shift = own[2] & 31, (own[2] >> 5 & 63).clamp_(max=32)
    unary_start = 32 * body + count * (gap_shift + symbol_shift)
    unary_word = (unary_start >> 5) + lane[:UNARY_WORDS]
    octets = (read(unary_word) * (unary_word < stop)).int().view(torch.uint8)
    unary = (octets[:, :, None] >> lane[:8].to(torch.uint8)).bitwise_and_(1).flatten(1)
    unary[:, :32] *= lane[:32] >= unary_start & 31
    ones = unary.cumsum(1, dtype=torch.int16)
    numbers = 1 if width else 2
    wanted = torch.arange(1, numbers * BLOCK + 1, dtype=torch.int16, device=words.device)
    ends = torch.searchsorted(ones, wanted.repeat(len(blocks), 1))
    rests = ends.diff(prepend=(unary_start & 31) - 1).sub_(1)

    gaps = rests[:, ::numbers] << gap_shift | field(32 * body + lane * gap_shift, gap_shift)
    places = _first_position(own) - 1 + ((gaps + 1) * live).cumsum(1)
    symbols = field(32 * body + count * gap_shift + lane * symbol_shift, symbol_shift)
    if width:
        values = (symbols << 32 - width).int().view(torch.float32)
        if code.encoding == "sign":
            values = torch.full_like(values, code.magnitude).copysign_(values)
    else:
        symbols |= rests[:, 1::2] << symbol_shift
        exponents = (own[2] >> 11 & 0xFF) + (symbols >> 2 ^ -(symbols >> 1 & 1)).cumsum(1)
        values = (exponents << 23 | symbols << 31).int().view(torch.float32)

    entry = torch.arange(len(out.values), device=words.device)
    block = torch.searchsorted(first[:, 0].contiguous(), entry, right=True).sub_(1)
    source = entry + (torch.arange(len(blocks), device=words.device) * BLOCK - first[:, 0])[block]
    out.positions.copy_((places + message * shard_length).flatten()[source])
    out.values.copy_(values.flatten()[source])
    limit = torch.where(is_last, shard_length, _first_position(following).clamp(max=shard_length))
    is_inside = (own[0] >= DESCRIPTOR_WORDS * block_count) & (stop <= start + size)
    is_complete = (ones[:, -1:] == numbers * count) & (stop - unary_word[:, :1] <= UNARY_WORDS)
    return torch.all(is_inside & is_complete & (places[:, -1:] < limit))


def _rice_shift(numbers: Tensor, count: Tensor) -> Tensor:
    shifted = numbers.sum(1, keepdim=True) >> torch.arange(31, device=numbers.device)
    return (shifted > 2 * count).sum(1, keepdim=True)


def _first_position(descriptor: Tensor) -> Tensor:
    return descriptor[1] | descriptor[2] >> 19 << 31
