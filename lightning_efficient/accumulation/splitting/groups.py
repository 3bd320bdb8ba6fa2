"""Choosing the few samples on which a step is checked."""

import math
import random
from collections.abc import Iterator
from typing import Any

from lightning_efficient.accumulation.splitting.cutting import (
    Part,
    Split,
    columns_of,
    count_samples,
    even_rows,
    parts_with,
    split_batch,
)
from lightning_efficient.accumulation.splitting.novelty import padding_of

GROUPS, MOST_GROUPS = 4, 16
"""How many every check runs, and how many it may run for the sake of a logged value."""

WITHOUT_SINGLES = 5
"""A group of so many samples has parts of three and two."""

_SMALL, _LARGE = 8, 64  # the most samples in the later groups, and in the first


def group_size(fitting: int) -> int:
    """A trial also holds copies of its samples, so a large part's memory serves for fewer."""
    return min(max(fitting, 2), max(fitting // 2, _SMALL), _LARGE)


def groups_of(batch: Any, samples: int, split: Split | None) -> Iterator[tuple[Part, list[Part]]]:
    """Each with its parts, of which the first is odd, so that it comes between any pairs."""
    if split is not None:
        yield from _custom_groups(batch, samples, split)
        return
    total = count_samples(batch, None)
    paddings = (padding_of(column) for column in columns_of(batch).values())
    counts = [each.tolist() for each in paddings if each is not None]
    # Divisors go wrong where the most padded sample meets the least.
    order = sorted(range(total), key=lambda row: [each[row] for each in counts])
    rows = [order[round(index * (total - 1) / (samples - 1))] for index in range(samples)]
    for turn in range(MOST_GROUPS):
        if turn:
            # Of two samples, a median is also the minimum.
            number = min(max(samples, 3 if turn >= GROUPS else 2), _SMALL)
            rows = random.Random(turn).sample(order * math.ceil(number / total), number)
        if turn == GROUPS - 1:  # a term may need two samples with the same label
            rows[-1] = rows[0]
        first = 1 if len(rows) < WITHOUT_SINGLES else 3
        pieces = (
            even_rows(len(rows), 1) if samples == 2 else [range(first), range(first, len(rows))]
        )
        (group,) = parts_with(batch, [rows])
        yield group, parts_with(group.batch, pieces)


def _custom_groups(batch: Any, samples: int, split: Split) -> Iterator[tuple[Part, list[Part]]]:
    """The user's function may keep some samples together, so groups grow until it cuts one."""
    while True:
        groups, found = split_batch(batch, samples, split), 0
        for group in groups[:: math.ceil(len(groups) / GROUPS)]:
            pieces = split_batch(group.batch, max(2 * group.samples // 3, 1), split)
            if len(pieces) > 1:
                found += 1
                yield group, pieces
        if found or len(groups) == 1:
            return
        samples *= 2
