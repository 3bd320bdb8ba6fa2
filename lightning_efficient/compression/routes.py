"""A parcel's way across the ranks.

Two ranks swap their messages. With more, every message sent to everyone would make a rank's
traffic grow with their number. Instead each entry goes to one owner, who adds it to its own
residual and broadcasts what then reaches a threshold: a sparse reduce-scatter and all-gather.
"""

import math

from lightning_efficient.compression.codec import Codec, Encoding, quantize
from lightning_efficient.compression.exchange import Network, Transfer
from lightning_efficient.compression.kernels import kernels_for
from lightning_efficient.compression.shards import Shards
from lightning_efficient.compression.spans import Entries, Parcel, Posting
from lightning_efficient.compression.torch_kernels import SMALLEST_SENT


class Route:
    def __init__(self, network: Network, parcel: Parcel, encoding: Encoding) -> None:
        self.parcel = parcel
        self._network = network
        self._encoding = encoding
        self._kernels = kernels_for(parcel)
        self._shards = Shards(parcel, network.world_size) if network.world_size > 2 else None
        length = parcel.length if self._shards is None else self._shards.length
        # A relative threshold differs by entry, so it must travel, as an exponent, with the sign.
        self._wire: Encoding = "exponent" if encoding == "sign" and parcel.relative else encoding
        self._codec = Codec(length, self._wire, self._kernels)

    @property
    def sharded(self) -> bool:
        return self._shards is not None

    @property
    def finite(self) -> bool:
        return self._transfer.finite

    @property
    def selected(self) -> int:
        """Entries chosen, over all ranks."""
        return self._transfer.selected

    def send(self, threshold: float, ceiling: float) -> None:
        """Start sending what reaches ``threshold``. This changes no residual."""
        chosen, finite = self._choose(threshold, ceiling)
        if self._shards is None:
            self._sent = [chosen]
            messages = self._codec.encode([chosen]) * self._network.world_size
        else:
            dealt = self._shards.deal(chosen)
            # This rank's own shard stays in its residual, where the others' entries will join it.
            self._sent = [self._shards.expand(dealt[peer], peer) for peer in self._network.peers]
            messages = self._codec.encode(dealt)
        self._transfer = Transfer(self._network, messages, len(chosen.indices), finite)

    def deliver(self) -> None:
        """Move the gradient into the residual, and book what was sent and received."""
        postings = [Posting(entries, -1, "residual") for entries in self._sent]
        received = self._receive(self._sent[0])
        if self._shards is None:
            postings += self._as_mean_gradient(received)
        else:
            for peer in self._network.peers:
                owned = self._shards.expand(received[peer], self._network.rank)
                postings.append(Posting(owned, +1, "residual"))
        self._kernels.absorb(self.parcel, postings)

    def abandon(self) -> None:
        """Leave no collective unfinished."""
        if self.finite:
            self._transfer.receive()

    def broadcast_own_shard(self, threshold: float) -> None:
        """The second half of a sharded exchange, which writes the gradient."""
        assert self._shards is not None
        rank, world_size = self._network.rank, self._network.world_size
        own = self._shards.deal(self._choose(threshold, math.inf)[0])[rank]
        messages = self._codec.encode([own]) * world_size
        self._transfer = Transfer(self._network, messages, len(own.indices), finite=True)
        sums = [self._shards.expand(part, owner) for owner, part in enumerate(self._receive(own))]
        self.parcel.post([Posting(sums[rank], -1, "residual"), *self._as_mean_gradient(sums)])

    def _as_mean_gradient(self, vectors: list[Entries]) -> list[Posting]:
        factor = self.parcel.scale / self._network.world_size
        return [Posting(entries, factor, "gradient") for entries in vectors]

    def _choose(self, threshold: float, ceiling: float) -> tuple[Entries, bool]:
        chosen = self._kernels.select(self.parcel, threshold, ceiling)
        if chosen is None:
            return Entries.empty(self.parcel.device), False
        indices, values = chosen
        if self._wire != self._encoding:
            thresholds = self.parcel.sizes_at(indices).sqrt() * threshold
            values = values.sign() * thresholds.clamp(min=SMALLEST_SENT)
        return Entries(indices, quantize(values, self._wire, threshold)), True

    def _receive(self, own: Entries) -> list[Entries]:
        return [
            own if rank == self._network.rank else self._codec.decode(message)
            for rank, message in enumerate(self._transfer.receive())
        ]
