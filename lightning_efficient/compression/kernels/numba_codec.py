"""Encoding and decoding for CPUs, a block at a time. See ``codec`` for the format."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_efficient.compression.kernels import Code, Selection
from lightning_efficient.compression.kernels.numba_compiler import compiled, lowest_bit
from lightning_efficient.compression.wire.codec import (
    BLOCK,
    DESCRIPTOR_WORDS,
    SYMBOL_BITS,
    UNARY_WORDS,
    Encoding,
    Entries,
    Messages,
    most_words,
)
from lightning_efficient.compression.wire.layout import Array, Layout


def encode(selection: Selection, layout: Layout, encoding: Encoding) -> Messages:
    """See ``Kernels.encode``."""
    positions, values = (part.numpy() for part in selection.entries)
    bounds = np.minimum(selection.bounds.numpy(), len(positions))
    words = np.zeros(2 * most_words(len(positions), len(bounds) - 1, encoding), np.uint32)
    width, bits = SYMBOL_BITS[encoding], values.view(np.uint32)
    word_bounds = _encode(positions, bits, bounds, layout.shard_length, width, words)
    return Messages(torch.from_numpy(words.view(np.int32)), torch.from_numpy(word_bounds))


def decode(words: Tensor, blocks: Tensor, out: Entries, shard_length: int, code: Code) -> Tensor:
    """See ``Kernels.decode``. Each block is checked before it is read."""
    positions, bits = out.positions.numpy(), out.values.numpy().view(np.uint32)
    magnitude = int(np.float32(code.magnitude).view(np.uint32)) if code.encoding == "sign" else 0
    symbols = SYMBOL_BITS[code.encoding], magnitude
    data = words.numpy().view(np.uint32)
    return torch.tensor(_decode(data, blocks.numpy(), shard_length, *symbols, positions, bits))


@compiled()
def _rice_shift(numbers: Array) -> int:
    total, shift = numbers.sum(), 0
    while shift < 31 and total >> shift > 2 * len(numbers):
        shift += 1
    return shift


@compiled()
def _write_fields(words: Array, bit: int, numbers: Array, width: int) -> int:
    word, filled = np.uint64(bit >> 5), bit & 31
    waiting = np.int64(words[word])
    for number in numbers:
        waiting |= (number & (1 << width) - 1) << filled
        words[word] = waiting & 0xFFFFFFFF  # whether it is full or not, to spare a branch
        full = filled + width & 32
        word, waiting, filled = word + np.uint64(full >> 5), waiting >> full, filled + width & 31
    words[word] = waiting
    return bit + width * len(numbers)


@compiled()
def _encode(
    positions: Array, bits: Array, bounds: Array, shard_length: int, width: int, words: Array
) -> Array:
    word_bounds = np.zeros(len(bounds), np.int64)
    all_gaps, all_symbols = np.zeros(BLOCK, np.int64), np.zeros(BLOCK, np.int64)
    for message in range(len(bounds) - 1):
        descriptor = start = word_bounds[message]
        body = start + DESCRIPTOR_WORDS * -((bounds[message] - bounds[message + 1]) // BLOCK)
        for first in range(bounds[message], bounds[message + 1], BLOCK):
            count = min(bounds[message + 1] - first, BLOCK)
            places, floats = positions[first : first + count], bits[first : first + count]
            gaps, symbols = all_gaps[:count], all_symbols[:count]
            symbols[0] = np.int64(floats[0]) >> 32 - (width or 1)
            for i in range(count - 1):
                gaps[i + 1], number = places[i + 1] - places[i] - 1, np.int64(floats[i + 1])
                step = (number >> 23 & 0xFF) - (np.int64(floats[i]) >> 23 & 0xFF)
                signed_step = (step << 1 ^ step >> 63) << 1 | number >> 31
                symbols[i + 1] = number >> 32 - width if width else signed_step
            gap_shift, symbol_shift = _rice_shift(gaps), width or max(_rice_shift(symbols), 1)

            position, exponent = (
                places[0] - message * shard_length,
                np.int64(floats[0]) >> 23 & 0xFF,
            )
            words[descriptor], words[descriptor + 1] = body - start, position & 0x7FFFFFFF
            words[descriptor + 2] = (
                gap_shift | symbol_shift << 5 | exponent << 11 | position >> 31 << 19
            )
            bit = _write_fields(words, 32 * body, gaps, gap_shift)
            bit = _write_fields(words, bit, symbols, symbol_shift) - 1
            for i in range(count):
                bit += (gaps[i] >> gap_shift) + 1
                words[np.uint64(bit >> 5)] |= 1 << (bit & 31)
                if not width:
                    bit += (symbols[i] >> symbol_shift) + 1
                    words[np.uint64(bit >> 5)] |= 1 << (bit & 31)
            descriptor, body = descriptor + DESCRIPTOR_WORDS, (bit >> 5) + 1
        word_bounds[message + 1] = body
    return word_bounds


@compiled(inline="always")
def _field(body: Array, bit: int, width: int) -> Any:
    word = np.uint64(bit >> 5)
    pair = np.int64(body[word]) | np.int64(body[word + np.uint64(1)]) << 32
    return pair >> (bit & 31) & (1 << width) - 1


@compiled(inline="always")
def _first_position(words: Array, descriptor: int) -> Any:
    return np.int64(words[descriptor + 1]) | np.int64(words[descriptor + 2]) >> 19 << 31


@compiled()
def _decode(
    words: Array,
    blocks: Array,
    shard_length: int,
    width: int,
    magnitude: int,
    positions: Array,
    bits: Array,
) -> bool:
    ends, numbers = np.empty(32 * UNARY_WORDS + 1, np.int64), 1 if width else 2
    body = np.zeros(2 * BLOCK + UNARY_WORDS + 2, np.uint32)  # a copy, with room to read past it
    for start, size, index, block_count, first, count, message in blocks:
        descriptor, is_last = start + DESCRIPTOR_WORDS * index, index + 1 == block_count
        begin, settings = int(np.int64(words[descriptor])), int(np.int64(words[descriptor + 2]))
        stop = size if is_last else np.int64(words[descriptor + DESCRIPTOR_WORDS])
        gap_shift, symbol_shift = settings & 31, min(settings >> 5 & 63, 32)
        unary_start = count * (gap_shift + symbol_shift)
        unary_words = stop - begin - (unary_start >> 5)
        if begin < DESCRIPTOR_WORDS * block_count or stop > size:
            return False
        if not 0 < unary_words <= UNARY_WORDS:
            return False
        source = words[start + begin : start + stop]
        for i in range(len(source)):  # assigning to a slice takes Numba seconds to compile
            body[i] = source[i]

        ends[0], found = unary_start - 1, np.uint64(0)
        for word in range(unary_start >> 5, stop - begin):
            before = max(unary_start - 32 * word, 0)
            ones = np.uint64(np.int64(body[word]) >> before << before)
            while ones:
                found += np.uint64(1)
                ends[found] = 32 * word + lowest_bit(ones)
                ones &= ones - np.uint64(1)
        if found != numbers * count:
            return False

        position, exponent = _first_position(words, descriptor) - 1, settings >> 11 & 0xFF
        places, floats = positions[first : first + count], bits[first : first + count]
        for i in range(count):
            rest = ends[np.uint64(numbers * i + 1)] - ends[np.uint64(numbers * i)] - 1
            position += (rest << gap_shift | _field(body, i * gap_shift, gap_shift)) + 1
            places[i] = position + message * shard_length
            symbol = _field(body, count * gap_shift + i * symbol_shift, symbol_shift)
            if width:
                floats[i] = symbol << 32 - width | magnitude
            else:
                symbol |= (
                    ends[np.uint64(2 * i + 2)] - ends[np.uint64(2 * i + 1)] - 1 << symbol_shift
                )
                exponent += symbol >> 2 ^ -(symbol >> 1 & 1)
                floats[i] = exponent << 23 | symbol << 31
        following = shard_length if is_last else _first_position(words, descriptor + 3)
        if position >= min(following, shard_length):
            return False
    return True
