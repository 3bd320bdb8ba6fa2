"""Messages of unequal sizes, from every rank to every other, on torch's own collectives."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_efficient.compression.codec import Header, Message


class Network:
    """A process group, and a count of the bytes that this rank has sent through it."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.rank = dist.get_rank(group)
        self.world_size = dist.get_world_size(group)
        self.peers = [rank for rank in range(self.world_size) if rank != self.rank]
        self.sent_bytes = 0

    def ring_bytes(self, tensor: Tensor) -> int:
        """What each rank sends in a ring all-reduce of ``tensor``."""
        if tensor.is_sparse:  # these are gathered instead
            coalesced = tensor.coalesce()
            return (coalesced.indices().nbytes + coalesced.values().nbytes) * len(self.peers)
        return 2 * tensor.nbytes * len(self.peers) // self.world_size

    def start_sum(self, tensor: Tensor) -> dist.Work:
        self.sent_bytes += self.ring_bytes(tensor)
        work: dist.Work = dist.all_reduce(tensor, group=self.group, async_op=True)
        return work

    def any(self, flags: Sequence[bool], device: torch.device) -> list[int]:
        """For each flag, whether any rank raised it."""
        tensor = torch.tensor(flags, dtype=torch.uint8, device=device)
        self.sent_bytes += self.ring_bytes(tensor)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return tensor.tolist()

    def swap_rows(self, rows: Tensor) -> Tensor:
        """Send row i to rank i; row i of the result came from rank i."""
        received = torch.empty_like(rows)
        self.sent_bytes += rows[0].nbytes * len(self.peers)
        dist.all_to_all_single(received, rows, group=self.group)
        return received


class Transfer:
    """One message to and from each peer. Headers are swapped at once, payloads in the background.

    Both start on the calling thread, so all ranks issue their collectives in the same order.
    Starting one from a future's callback can mix up the messages of different buckets.
    """

    def __init__(
        self, network: Network, messages: Sequence[Message], selected: int, finite: bool
    ) -> None:
        """``messages`` has one for each rank. This rank's own is not sent."""
        own = messages[network.rank].payload
        outgoing = list(messages)
        outgoing[network.rank] = Message(Header(), own[:0])
        rows = [(selected if finite else -1, *header) for header, _ in outgoing]
        received = network.swap_rows(torch.tensor(rows, device=own.device)).tolist()
        self.finite = all(row[0] >= 0 for row in received)
        self.selected: int = sum(row[0] for row in received)
        if not self.finite:
            return

        self._headers = [Header(*row[1:]) for row in received]
        self._sizes = [header.payload_bytes for header in self._headers]
        self._incoming = own.new_empty(sum(self._sizes))
        payloads = torch.cat([payload for _, payload in outgoing])
        sizes = [header.payload_bytes for header, _ in outgoing]
        network.sent_bytes += len(payloads)
        self._work = dist.all_to_all_single(
            self._incoming, payloads, self._sizes, sizes, group=network.group, async_op=True
        )

    def receive(self) -> list[Message]:
        """Wait for each rank's message. Raises if a peer has died."""
        self._work.wait()
        return list(map(Message, self._headers, self._incoming.split(self._sizes)))
