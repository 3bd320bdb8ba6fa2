"""Encoding and decoding for GPUs, a program for each block. See ``codec`` for the format."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_efficient.compression.kernels import Code, Selection
from lightning_efficient.compression.kernels.triton_launch import count_bits, kernel, launch
from lightning_efficient.compression.wire import codec
from lightning_efficient.compression.wire.codec import SYMBOL_BITS, Encoding, Entries, Messages
from lightning_efficient.compression.wire.layout import Layout

_BLOCK = tl.constexpr(codec.BLOCK)
_DESCRIPTOR_WORDS = tl.constexpr(codec.DESCRIPTOR_WORDS)
_UNARY_WORDS = tl.constexpr(codec.UNARY_WORDS)


def encode(selection: Selection, layout: Layout, encoding: Encoding) -> Messages:
    """One kernel measures the blocks, and a second writes them end to end."""
    (positions, values), bounds = selection.entries, selection.bounds
    capacity, messages = len(positions), len(bounds) - 1
    blocks = codec.most_blocks(capacity, messages)
    shared = {
        "positions": positions,
        "values": values.view(torch.int32),
        "bounds": bounds,
        "stride": bounds.stride(0),
        "messages": messages,
        "capacity": capacity,
        "WIDTH": SYMBOL_BITS[encoding],
        "MESSAGES": max(triton.next_power_of_2(messages), 128),  # one compilation for most runs
    }
    sizes = bounds.new_empty(blocks + 1)
    launch(_measure, blocks, **shared, sizes=sizes)
    words = bounds.new_empty(2 * codec.most_words(capacity, messages, encoding), dtype=torch.int32)
    word_bounds = bounds.new_empty(messages + 1)
    launch(
        _write,
        blocks,
        **shared,
        shard_length=layout.shard_length,
        earlier=sizes.cumsum(0),
        words=words,
        word_bounds=word_bounds,
    )
    return Messages(words, word_bounds)


def decode(words: Tensor, blocks: Tensor, out: Entries, shard_length: int, code: Code) -> Tensor:
    """Every load is masked to its message, so damage is reported and never followed."""
    is_intact = blocks.new_ones((), dtype=torch.int32)
    launch(
        _read,
        len(blocks),
        words=words,
        blocks=blocks,
        shard_length=shard_length,
        magnitude=code.magnitude,
        positions=out.positions,
        values=out.values,
        is_intact=is_intact,
        WIDTH=SYMBOL_BITS[code.encoding],
    )
    return is_intact


@triton.jit
def _find_block(
    bounds: tl.tensor,
    stride: tl.tensor,
    messages: tl.tensor,
    capacity: tl.tensor,
    MESSAGES: tl.constexpr,
) -> tl.tuple:
    """This program's message, its blocks, and this block's first entry and number of entries."""
    block, each = tl.program_id(0), tl.arange(0, MESSAGES)
    starts = tl.minimum(tl.load(bounds + each * stride, each < messages, 0), capacity)
    ends = tl.minimum(tl.load(bounds + (each + 1) * stride, each < messages, 0), capacity)
    blocks = (ends - starts + _BLOCK - 1) // _BLOCK
    end_blocks = tl.cumsum(blocks, 0)
    message = tl.minimum(tl.sum((end_blocks <= block).to(tl.int32)), messages - 1)
    is_own = each == message
    first_block = tl.sum(tl.where(is_own, end_blocks - blocks, 0))
    end_block = tl.sum(tl.where(is_own, end_blocks, 0))
    first = tl.sum(tl.where(is_own, starts, 0)) + (block - first_block) * _BLOCK
    count = tl.minimum(tl.maximum(tl.sum(tl.where(is_own, ends, 0)) - first, 0), _BLOCK)
    return message, first_block, end_block, end_blocks, first, count.to(tl.int32)


@triton.jit
def _rice_shift(numbers: tl.tensor, count: tl.tensor) -> tl.tensor:
    shifts = tl.arange(0, 32)
    total = tl.sum(numbers).to(tl.int64)
    return tl.sum(((total >> shifts.to(tl.int64) > 2 * count) & (shifts < 31)).to(tl.int32))


@triton.jit
def _numbers(
    positions: tl.tensor, values: tl.tensor, first: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """A block's gaps and symbols, their shifts, and their bits in unary."""
    lane = tl.arange(0, _BLOCK)
    live, previous = lane < count, first + tl.maximum(lane - 1, 0)
    gaps = tl.load(positions + first + lane, live, 0) - tl.load(positions + previous, live, 0)
    gaps = tl.maximum(gaps - 1, 0)
    gap_shift, bits = _rice_shift(gaps, count), tl.load(values + first + lane, live, 0)
    gap_bits = tl.where(live, (gaps >> gap_shift.to(gaps.dtype)).to(tl.int32) + 1, 0)
    if WIDTH > 0:
        symbols = (bits.to(tl.uint32, bitcast=True) >> 32 - WIDTH).to(tl.int64)
        symbol_shift, symbol_bits = tl.zeros_like(gap_shift) + WIDTH, tl.zeros_like(gap_bits)
    else:
        step = (bits >> 23 & 0xFF) - (tl.load(values + previous, live, 0) >> 23 & 0xFF)
        symbols = (step << 1 ^ step >> 31) << 1 | bits >> 31 & 1
        symbol_shift = tl.maximum(_rice_shift(symbols, count), 1)
        symbol_bits = tl.where(live, (symbols >> symbol_shift) + 1, 0)
    return gaps, gap_shift, gap_bits, symbols, symbol_shift, symbol_bits


@kernel
def _measure(
    positions: tl.tensor,
    values: tl.tensor,
    bounds: tl.tensor,
    stride: tl.tensor,
    messages: tl.tensor,
    capacity: tl.int64,
    sizes: tl.tensor,
    WIDTH: tl.constexpr,
    MESSAGES: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    found = _find_block(bounds, stride, messages, capacity, MESSAGES)
    numbers = _numbers(positions, values, found[4], found[5], WIDTH)
    bits = found[5] * (numbers[1] + numbers[4]) + tl.sum(numbers[2] + numbers[5])
    tl.store(sizes + block + 1, ((bits + 31) // 32).to(tl.int64))
    tl.store(sizes, 0, block == 0)


@triton.jit
def _put(
    body: tl.tensor, bit: tl.tensor, numbers: tl.tensor, width: tl.tensor, live: tl.tensor
) -> None:
    """Bits are set atomically, because neighbours share words. That does not depend on order."""
    one = tl.full((), 1, tl.int64)
    field = (numbers.to(tl.int64) & (one << width.to(tl.int64)) - 1) << (bit & 31).to(tl.int64)
    low, high = field.to(tl.int32), (field >> 32).to(tl.int32)
    tl.atomic_or(body + (bit >> 5), low, live & (low != 0), sem="relaxed")
    tl.atomic_or(body + (bit >> 5) + 1, high, live & (high != 0), sem="relaxed")


@kernel
def _write(
    positions: tl.tensor,
    values: tl.tensor,
    bounds: tl.tensor,
    stride: tl.tensor,
    messages: tl.tensor,
    capacity: tl.int64,
    shard_length: tl.int64,
    earlier: tl.tensor,
    words: tl.tensor,
    word_bounds: tl.tensor,
    WIDTH: tl.constexpr,
    MESSAGES: tl.constexpr,
) -> None:
    block, lane, each = tl.program_id(0), tl.arange(0, _BLOCK), tl.arange(0, MESSAGES)
    message, first_block, end_block, end_blocks, first, count = _find_block(
        bounds, stride, messages, capacity, MESSAGES
    )
    if block == 0:
        message_ends = end_blocks * _DESCRIPTOR_WORDS + tl.load(earlier + end_blocks)
        tl.store(word_bounds, 0)
        tl.store(word_bounds + each + 1, message_ends, each < messages)
    if count > 0:
        gaps, gap_shift, gap_bits, symbols, symbol_shift, symbol_bits = _numbers(
            positions, values, first, count, WIDTH
        )
        before, before_message = tl.load(earlier + block), tl.load(earlier + first_block)
        body, size = words + end_block * _DESCRIPTOR_WORDS + before, tl.load(earlier + block + 1)
        for part in tl.static_range(3):
            tl.store(body + part * _BLOCK + lane, 0, part * _BLOCK + lane < size - before)
        tl.debug_barrier()
        live = lane < count
        _put(body, lane * gap_shift, gaps, gap_shift, live)
        _put(body, count * gap_shift + lane * symbol_shift, symbols, symbol_shift, live)
        last = count * (gap_shift + symbol_shift) + tl.cumsum(gap_bits + symbol_bits, 0) - 1
        tl.atomic_or(body + (last >> 5), 1 << (last & 31), live, sem="relaxed")
        if WIDTH == 0:
            last -= symbol_bits
            tl.atomic_or(body + (last >> 5), 1 << (last & 31), live, sem="relaxed")

        descriptor = words + block * _DESCRIPTOR_WORDS + before_message
        position = tl.load(positions + first).to(tl.int64) - message.to(tl.int64) * shard_length
        begin = (end_block - first_block) * _DESCRIPTOR_WORDS + before - before_message
        settings = gap_shift | symbol_shift << 5 | (tl.load(values + first) >> 23 & 0xFF) << 11
        tl.store(descriptor, begin.to(tl.int32))
        tl.store(descriptor + 1, (position & 0x7FFFFFFF).to(tl.int32))
        tl.store(descriptor + 2, settings | (position >> 31 << 19).to(tl.int32))


@triton.jit
def _unsigned(words: tl.tensor) -> tl.tensor:
    return words.to(tl.int64) & (tl.full((), 1, tl.int64) << 32) - 1


@triton.jit
def _field(
    body: tl.tensor, size: tl.tensor, bit: tl.tensor, width: tl.tensor, live: tl.tensor
) -> tl.tensor:
    word = bit >> 5
    low = _unsigned(tl.load(body + word, live & (word < size), 0))
    high = tl.load(body + word + 1, live & (word + 1 < size), 0).to(tl.int64)
    one = tl.full((), 1, tl.int64)
    return (low | high << 32) >> (bit & 31).to(tl.int64) & (one << width.to(tl.int64)) - 1


@triton.jit
def _find_ones(unary: tl.tensor, earlier: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The bit at which the set bit of each ``wanted`` index lies, by two binary searches."""
    word = tl.zeros_like(wanted)
    for level in tl.static_range(8):
        further = word + (_UNARY_WORDS // 2 >> level)
        word = tl.where(tl.gather(earlier, further, 0) <= wanted, further, word)
    bits, left = tl.gather(unary, word, 0), wanted - tl.gather(earlier, word, 0)
    bit = tl.zeros_like(wanted)
    for level in tl.static_range(5):
        below = count_bits(bits >> bit & (1 << (16 >> level)) - 1)
        bit += tl.where(below <= left, 16 >> level, 0)
        left -= tl.where(below <= left, below, 0)
    return 32 * word + bit


@triton.jit
def _first_position(descriptor: tl.tensor, exists: tl.tensor) -> tl.tensor:
    low, rest = tl.load(descriptor + 1, exists, 0), tl.load(descriptor + 2, exists, 0)
    return _unsigned(low) | _unsigned(rest) >> 19 << 31


@kernel
def _read(
    words: tl.tensor,
    blocks: tl.tensor,
    shard_length: tl.int64,
    magnitude: tl.tensor,
    positions: tl.tensor,
    values: tl.tensor,
    is_intact: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    row, lane, each = (
        blocks + 7 * tl.program_id(0),
        tl.arange(0, _BLOCK),
        tl.arange(0, _UNARY_WORDS),
    )
    message, message_size = words + tl.load(row), tl.load(row + 1)
    index, block_count = tl.load(row + 2), tl.load(row + 3)
    first, count = tl.load(row + 4), tl.load(row + 5).to(tl.int32)
    descriptor, has_next = message + index * _DESCRIPTOR_WORDS, index + 1 < block_count
    begin, settings = _unsigned(tl.load(descriptor)), tl.load(descriptor + 2)
    stop = _unsigned(tl.load(descriptor + _DESCRIPTOR_WORDS, has_next, 0))
    stop = tl.where(has_next, stop, message_size)
    is_inside = (begin >= block_count * _DESCRIPTOR_WORDS) & (stop <= message_size)
    body, size, live = message + begin, tl.where(is_inside, stop - begin, 0), lane < count

    gap_shift, symbol_shift = settings & 31, tl.minimum(settings >> 5 & 63, 32)
    unary_start = count * (gap_shift + symbol_shift)
    unary = tl.load(body + (unary_start >> 5) + each, (unary_start >> 5) + each < size, 0)
    unary = tl.where(each == 0, unary & -1 << (unary_start & 31), unary)
    ones = count_bits(unary)
    earlier = tl.cumsum(ones, 0) - ones
    numbers = 1 if WIDTH > 0 else 2
    gap_end = _find_ones(unary, earlier, numbers * lane)
    entry_end = gap_end if WIDTH > 0 else _find_ones(unary, earlier, 2 * lane + 1)
    previous = tl.gather(entry_end, tl.maximum(lane - 1, 0), 0)
    rest = gap_end - tl.where(lane > 0, previous + 1, unary_start & 31)

    gaps = rest.to(tl.int64) << gap_shift.to(tl.int64)
    gaps |= _field(body, size, lane * gap_shift, gap_shift, live)
    places = _first_position(descriptor, True) - 1 + tl.cumsum(tl.where(live, gaps + 1, 0), 0)
    symbols = _field(body, size, count * gap_shift + lane * symbol_shift, symbol_shift, live)
    symbols = symbols.to(tl.int32)
    if WIDTH == 1:
        floats = tl.where(symbols > 0, -1.0, 1.0) * magnitude
    elif WIDTH > 0:
        floats = (symbols << 32 - WIDTH).to(tl.float32, bitcast=True)
    else:
        symbols |= entry_end - gap_end - 1 << symbol_shift
        exponents = (settings >> 11 & 0xFF) + tl.cumsum(symbols >> 2 ^ -(symbols >> 1 & 1), 0)
        floats = (exponents << 23 | symbols << 31).to(tl.float32, bitcast=True)
    shifted = places + tl.load(row + 6) * shard_length
    tl.store(positions + first + lane, shifted.to(positions.dtype.element_ty), live)
    tl.store(values + first + lane, floats, live)

    following = _first_position(descriptor + _DESCRIPTOR_WORDS, has_next)
    limit = tl.where(has_next, tl.minimum(following, shard_length), shard_length)
    is_complete = (tl.sum(ones) == numbers * count) & (size - (unary_start >> 5) <= _UNARY_WORDS)
    tl.store(is_intact, 0, ~(is_complete & (tl.max(places) < limit)))
