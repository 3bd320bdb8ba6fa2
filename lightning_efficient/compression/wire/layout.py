"""Where each entry of a group of buckets lies: in memory, and in the messages."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array: TypeAlias = NDArray[Any]
ThresholdKind: TypeAlias = Literal["absolute", "relative"]

TILE = 1024
"""The entries that a kernel takes at a time, and that one rank owns together."""

ADDRESS, OFFSET, LENGTH, PARAMETER, POSITION = range(5)
"""The columns of ``Layout.tiles``."""


class Member(NamedTuple):
    """A parameter's place in its bucket and in the model."""

    name: str
    buffer: Tensor  # the bucket's gradients, flat and real
    start: int
    length: int
    first_tile: int  # counted over the whole model


class Layout:
    """Cuts parameters of one dtype into tiles, and deals the tiles to the ranks' shards in turn.

    An entry has an *offset*, in the parameters laid end to end, which is how residuals are stored,
    and a *position*, in the shards laid end to end, which is how it is sent. One or two ranks have
    a single shard. A tile's owner does not depend on DDP's buckets, which differ between a resumed
    run and the run that saved it.

    Attributes:
        segments: The gradients, as views that join neighbouring parameters.
        tiles: A row for each tile, by position: its gradient's address, its offset, its length,
            the index of its parameter, and its position.
        own_tiles: The rows of this rank's shard, or all of them if there is one shard.
    """

    def __init__(self, members: Sequence[Member], rank: int, world_size: int) -> None:
        self.names = [member.name for member in members]
        self.lengths = [member.length for member in members]
        self.length = sum(self.lengths)
        self.segments = _joined(members)
        self._members = members
        self.device, self.dtype = members[0].buffer.device, members[0].buffer.dtype
        self.shards = world_size if world_size > 2 else 1
        self.own_shard = rank if world_size > 2 else 0

        lengths = np.array(self.lengths)
        parameter, within = enumerate_runs(-(-lengths // TILE))
        start = within * TILE
        size = members[0].buffer.element_size()
        self._addresses = addresses = _addresses(members)
        self.tile_numbers = np.array([each.first_tile for each in members])[parameter] + within
        table = np.empty((len(parameter), 5), np.int64)
        table[:, ADDRESS] = addresses[parameter] + start * size
        table[:, OFFSET] = (lengths.cumsum() - lengths)[parameter] + start
        table[:, LENGTH] = np.minimum(lengths[parameter] - start, TILE)
        table[:, PARAMETER] = parameter

        owners = self.tile_numbers % self.shards
        order = owners.argsort(kind="stable")
        self._shard_tiles = owners[order].searchsorted(np.arange(self.shards + 1))
        # Each tile starts a new word of a bit mask.
        starts = np.append(0, (-(-table[order, LENGTH] // 32) * 32).cumsum())
        self.shard_length = int(np.diff(starts[self._shard_tiles]).max())
        shard_starts = starts[self._shard_tiles[owners[order]]]
        table[order, POSITION] = owners[order] * self.shard_length + starts[:-1] - shard_starts
        self.host_tiles: Array = table
        """The same rows, in the order of their offsets."""
        self.tiles = to_device(table[order], self.device)
        self.own_tiles = slice(*map(int, self._shard_tiles[self.own_shard : self.own_shard + 2]))
        self._has_aligned_lengths = not (lengths % 8).any()
        is_narrow = (self.shards + 1) * self.shard_length + TILE < 2**31
        self.position_dtype = torch.int32 if is_narrow else torch.int64

    @property
    def is_aligned(self) -> bool:
        """Whether every tile suits wide loads."""
        return self._has_aligned_lengths and not (self._addresses % 16).any()

    def move_to(self, members: Sequence[Member]) -> None:
        """Follow the gradients of the same parameters to other buffers."""
        self._members, self.segments = members, _joined(members)
        addresses = _addresses(members)
        shifts, self._addresses = addresses - self._addresses, addresses
        self.host_tiles[:, ADDRESS] += shifts[self.host_tiles[:, PARAMETER]]
        self.tiles[:, ADDRESS] += to_device(shifts, self.device)[self.tiles[:, PARAMETER]]

    def let_go(self) -> None:
        """Hold no buffer until ``move_to``. No kernel may run in between."""
        self._members, self.segments = [], []

    def gradients(self) -> list[Tensor]:
        """A view of each parameter's gradient."""
        return [each.buffer[each.start : each.start + each.length] for each in self._members]

    def first_entries(self) -> list[Tensor]:
        """A view of the first entry of each parameter's gradient."""
        return [each.buffer[each.start] for each in self._members]

    def selected_tiles(self, as_owner: bool) -> Array:
        """Flags, in the order of offsets, for the tiles that a sender or an owner selects from."""
        is_own = self.tile_numbers % self.shards == self.own_shard
        flags: Array = is_own if as_owner or self.shards == 1 else ~is_own
        return flags

    def offsets_of(self, positions: Tensor) -> Tensor:
        """The offset of the entry at each position."""
        return renumber(positions.long(), self.by_position, POSITION, OFFSET)

    @cached_property
    def device_lengths(self) -> Tensor:
        """``lengths``, on the device."""
        return to_device(np.array(self.lengths), self.device)

    @cached_property
    def shard_tiles(self) -> Tensor:
        """The row of ``tiles`` at which each shard starts, and the number of rows."""
        return to_device(self._shard_tiles, self.device)

    @cached_property
    def by_offset(self) -> Tensor:
        """The columns of ``tiles``, each contiguous, in the order of offsets."""
        return to_device(self.host_tiles.T, self.device)

    @cached_property
    def by_position(self) -> Tensor:
        """The columns of ``tiles``, each contiguous."""
        return self.tiles.T.contiguous()

    @cached_property
    def own_tile_starts(self) -> Tensor:
        """Where each own tile starts in each of the received messages, laid end to end."""
        senders = torch.arange(self.shards, device=self.device) - self.own_shard
        starts = senders[:, None] * self.shard_length + self.tiles[self.own_tiles, POSITION]
        return starts.to(self.position_dtype)

    @cached_property
    def tile_starts(self) -> Tensor:
        """Each tile's position, and the end of the last shard."""
        end = self.tiles.new_full((1,), self.shards * self.shard_length)
        return torch.cat([self.tiles[:, POSITION], end]).to(self.position_dtype)


class BucketGroup(NamedTuple):
    """Parameters that travel in one message, and what this rank keeps for them, unscaled."""

    layout: Layout
    residual: Tensor
    second_moment: Tensor | None  # of the gradient, if the threshold is relative to it

    @property
    def threshold_kind(self) -> ThresholdKind:
        """Relative, if each entry is measured against its own second moment."""
        return "absolute" if self.second_moment is None else "relative"


def enumerate_runs(lengths: Array) -> tuple[Array, Array]:
    """For runs of these lengths laid end to end: each item's run, and its index within that."""
    runs = np.repeat(np.arange(len(lengths)), lengths)
    return runs, np.arange(len(runs)) - (lengths.cumsum() - lengths)[runs]


def renumber(numbers: Tensor, columns: Tensor, old: int, new: int) -> Tensor:
    """Turn offsets into positions or back, by the ``columns`` of tiles in the order of ``old``."""
    tiles = torch.searchsorted(columns[old], numbers, right=True).sub_(1)
    return numbers + (columns[new] - columns[old])[tiles]


def to_device(array: Array, device: torch.device) -> Tensor:
    """Copy a small table without waiting for the device."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _addresses(members: Sequence[Member]) -> Array:
    size = members[0].buffer.element_size()
    return np.array([each.buffer.data_ptr() + each.start * size for each in members])


def _joined(members: Sequence[Member]) -> list[Tensor]:
    runs: list[tuple[Tensor, int, int]] = []
    for _, buffer, start, length, _ in members:
        follows = bool(runs) and runs[-1][0] is buffer and runs[-1][2] == start
        runs.append((buffer, runs.pop()[1] if follows else start, start + length))
    return [buffer[start:stop] for buffer, start, stop in runs]
