"""Which rank sums which entries when there are more than two."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_efficient.compression.spans import Entries, Parcel


class Shards:
    """Deals each parameter's entries to the ranks in turn.

    Ownership therefore balances any pattern of density, and does not depend on DDP's buckets,
    which differ between a resumed run and the run that saved it. Within its shard an entry has a
    compact index, which costs fewer bits than its index in the parcel.
    """

    def __init__(self, parcel: Parcel, world_size: int) -> None:
        self._world_size = world_size
        none = torch.zeros(0, dtype=torch.int64)
        lengths = torch.cat([none, *(span.lengths for span in parcel.spans)])
        rounds = (lengths + world_size - 1) // world_size
        self.length = int(rounds.sum())
        starts, padded_starts = (F.pad(n.cumsum(0), (1, 0)) for n in (lengths, rounds * world_size))
        self._starts = starts.to(parcel.device, non_blocking=True)
        self._padded_starts = padded_starts.to(parcel.device, non_blocking=True)

    def deal(self, entries: Entries) -> list[Entries]:
        """Each rank's entries, by compact index."""
        padded = _renumber(entries.indices, self._starts, self._padded_starts)
        owners, order = (padded % self._world_size).to(torch.int32).sort(stable=True)
        indices, values = padded[order] // self._world_size, entries.values[order]
        ranks = torch.arange(self._world_size + 1, dtype=torch.int32, device=owners.device)
        cuts = torch.searchsorted(owners, ranks).tolist()
        return [Entries(indices[a:b], values[a:b]) for a, b in pairwise(cuts)]

    def expand(self, entries: Entries, owner: int) -> Entries:
        """The entries of ``owner``'s shard, by their index in the parcel."""
        padded = entries.indices * self._world_size + owner
        return Entries(_renumber(padded, self._padded_starts, self._starts), entries.values)


def _renumber(indices: Tensor, starts: Tensor, new_starts: Tensor) -> Tensor:
    parameter = torch.searchsorted(starts, indices, right=True) - 1
    return indices + (new_starts - starts)[parameter]
