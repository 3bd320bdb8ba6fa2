"""The part of a residual from which a rank selects: all of it, or its slice in its machine."""

from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import Tensor

from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.wire.codec import Entries
from lightning_efficient.compression.wire.layout import TILE, BucketGroup, Layout, Member


class Offer:
    """A machine's ranks hold the same residual, and take its entries in turn.

    So all slices are alike, and thresholds that each rank finds alone come out about equal.

    Args:
        lengths: Of the parameters in the flat ``residual``, by name.

    Attributes:
        group: What the kernels select from, after ``refresh``.
    """

    def __init__(self, residual: Tensor, lengths: Mapping[str, int], peers: Peers) -> None:
        self._residual, self._peers, own = residual, peers, residual
        if peers.slices > 1:
            own = residual.new_zeros(-(-len(residual) // peers.slices))
            lengths = {"slice": len(own)}
        starts = accumulate(lengths.values(), initial=0)
        first_tiles = accumulate((-(-length // TILE) for length in lengths.values()), initial=0)
        places = zip(lengths, starts, lengths.values(), first_tiles, strict=False)
        layout = Layout(
            [Member(name, own, *place) for name, *place in places], peers.rank, peers.size
        )
        self.group = BucketGroup(layout, own, None)
        # Tiles start at multiples of 32 positions, so a table spares a search for each entry.
        words = torch.arange(0, layout.shards * layout.shard_length, 32, device=layout.device)
        self._shifts = layout.offsets_of(words) - words

    @property
    def nbytes(self) -> int:
        """The memory that it holds besides the residual."""
        return self._shifts.nbytes + self.group.residual.nbytes * (self._peers.slices > 1)

    def refresh(self) -> None:
        """Follow the residual."""
        if self._peers.slices > 1:
            own = self._residual[self._peers.replica.rank :: self._peers.slices]
            self.group.residual[: len(own)] = own

    def by_offset(self, entries: Entries) -> Entries:
        """A message's entries as the whole residual indexes them."""
        offsets = self._shifts.index_select(0, entries.positions >> 5).add_(entries.positions)
        if self._peers.slices > 1:
            offsets.mul_(self._peers.slices).add_(self._peers.replica.rank)
        return Entries(offsets, entries.values.to(self._residual.dtype))

    def of_all_slices(self, entries: Entries) -> Entries:
        """Join those of the machine's ranks, by offset. Call it on all of them."""
        if self._peers.slices == 1:
            return entries
        machine = self._peers.replica
        joined = (machine.concatenate(each.to(machine.device))[0] for each in entries)
        return Entries(*(each.to(self._residual.device) for each in joined))
