"""Moving tensors and messages between the ranks, on collectives that gloo and NCCL both have."""

import json
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor

from lightning_efficient.compression.stopwatch import Stopwatch, clock_of
from lightning_efficient.compression.wire.codec import Messages
from lightning_efficient.compression.wire.layout import Array, to_device

_ROLL_CALL_SECONDS = 10.0
_PATIENCE = timedelta(minutes=30)  # as long as a collective waits by default


class Transport:
    """A process group, with a count of the bytes that this rank has sent, and of its waits."""

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        device: torch.device,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        """Without a group, this process is alone and only ``handshake`` and ``table`` work."""
        self._group, self.device = group, device
        self.stopwatch = stopwatch or Stopwatch(clock_of(device))
        self.rank, self.world_size = (0, 1) if group is None else (group.rank(), group.size())
        self.is_peer: Array = np.arange(self.world_size) != self.rank
        self._sent_bytes = self._last_call = 0
        self._run_id = uuid.uuid4().hex  # the first rank's, after the handshake

    @property
    def sent_bytes(self) -> int:
        """The bytes sent since the handshake."""
        return self._sent_bytes

    @cached_property
    def peers(self) -> Tensor:
        """The other ranks' numbers, on the device."""
        return to_device(self.is_peer.nonzero()[0], self.device)

    def let_go(self) -> None:
        """Hold nothing on the device."""
        vars(self).pop("peers", None)

    def count(self, sent_bytes: int) -> None:
        """Add what has been sent to the same ranks by other means."""
        self._sent_bytes += sent_bytes

    def uncounted(self) -> "Transport":
        """The same ranks, for traffic that is no part of training."""
        return Transport(self._group, self.device)

    def wait(self, work: "dist.Work") -> None:
        """Wait for a collective, on the stopwatch. Raises if a peer has died."""
        with self.stopwatch.waiting():
            work.wait()

    def dense_bytes(self, tensor: Tensor) -> int:
        """What each rank sends in a ring all-reduce of ``tensor``."""
        if tensor.is_sparse:  # these are gathered instead
            coalesced = tensor.coalesce()
            return (coalesced.indices().nbytes + coalesced.values().nbytes) * (self.world_size - 1)
        return 2 * tensor.nbytes * (self.world_size - 1) // self.world_size

    def start_reduce(self, tensor: Tensor, operation: Any = None) -> "dist.Work":
        """Start an all-reduce in place."""
        self._sent_bytes += self.dense_bytes(tensor)
        operation = dist.ReduceOp.SUM if operation is None else operation
        work: dist.Work = dist.all_reduce(tensor, operation, self._group, async_op=True)
        return work

    def any(self, flags: list[bool]) -> Tensor:
        """For each flag, whether any rank raised it, as bytes on the device."""
        tensor = to_device(np.array(flags, np.uint8), self.device)
        self.wait(self.start_reduce(tensor, dist.ReduceOp.MAX))
        return tensor

    def swap_rows(self, rows: Tensor) -> Tensor:
        """Send row i to rank i. Row i of the result came from rank i."""
        rows = rows.to(self.device).contiguous()
        received = torch.empty_like(rows)
        self._sent_bytes += rows[0].nbytes * (self.world_size - 1)
        with self.stopwatch.waiting():
            dist.all_to_all_single(received, rows, group=self._group)
        return received

    def table(self, numbers: ArrayLike) -> Array:
        """Row i holds the numbers of rank i. Sums over it round alike on all ranks."""
        rows = np.tile(np.asarray(numbers, np.float64), (self.world_size, 1))
        if len(rows) == 1:
            return rows
        bits = self.swap_rows(torch.from_numpy(rows.view(np.int64)))  # MPS has no float64
        return bits.cpu().numpy().view(np.float64)

    def start_swap(self, data: Tensor, outgoing: Array, incoming: Array) -> tuple[Tensor, Any]:
        """Start sending each rank its part of ``data``. Returns what will arrive, and the work."""
        received = data.new_empty(int(incoming.sum()))
        self._sent_bytes += int(outgoing[self.is_peer].sum()) * data.element_size()
        sizes = incoming.tolist(), outgoing.tolist()
        return received, dist.all_to_all_single(received, data, *sizes, self._group, async_op=True)

    def gather(self, data: Tensor) -> tuple[Tensor, list[int]]:
        """All ranks' flat tensors end to end, and their lengths. This waits for the device."""
        own = np.full(self.world_size, len(data))
        lengths = self.swap_rows(torch.from_numpy(own)).cpu().numpy()
        received, work = self.start_swap(data.repeat(self.world_size), own, lengths)
        self.wait(work)
        return received, lengths.tolist()

    def handshake(self, value: Any) -> list[Any]:
        """Begin a run, and return every rank's ``value``."""
        if self.world_size == 1:
            return [value]
        pairs = self.gather_json([self._run_id, value])
        self._run_id, self._sent_bytes = pairs[0][0], 0
        return [theirs for _, theirs in pairs]

    def gather_json(self, value: Any) -> list[Any]:
        """Every rank's ``value``. Under NCCL, ``all_gather_object`` could pick the wrong GPU."""
        text = bytearray(json.dumps(value).encode() + b",")
        everyone, _ = self.gather(torch.frombuffer(text, dtype=torch.uint8).to(self.device))
        values: list[Any] = json.loads(b"[" + everyone.cpu().numpy().tobytes()[:-1] + b"]")
        return values

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite ``tensor`` with the first rank's. All ranks count equal shares of the bytes."""
        assert self._group is not None
        self._sent_bytes += self.dense_bytes(tensor) // 2
        dist.broadcast(tensor, dist.get_global_rank(self._group, 0), self._group)
        return tensor

    def sum_sparse(self, tensor: Tensor) -> Tensor:
        """The sum of the ranks' sparse tensors. NCCL has no all-reduce for these."""
        own = tensor.coalesce()
        indices = self.gather(own.indices().T.flatten())[0].view(-1, own.sparse_dim()).T
        values = self.gather(own.values().flatten())[0].view(-1, *own.values().shape[1:])
        return torch.sparse_coo_tensor(
            indices, values, own.shape, check_invariants=False
        ).coalesce()

    def roll_call(self) -> bool:
        """Whether every rank calls this, at most a few seconds after the first rank of the group.

        All that call it get the same answer. A collective would hang on those that do not.
        """
        if self._group is None or not dist.is_initialized():
            return False
        store, key = self._group.get_group_store(), f"lightning_efficient/{self._run_id}"
        if self.rank == 0:
            call = store.add(key, 1)
            everyone = [f"{key}/{call}/{rank}" for rank in range(1, self.world_size)]
            store.set(f"{key}/{call}", str(_comes_true(lambda: store.check(everyone))))
        else:
            _comes_true(lambda: store.add(key, 0) > self._last_call, _PATIENCE.total_seconds())
            # One that is over was either this call, come too late, or one of rank 0's own.
            _comes_true(lambda: not store.check([f"{key}/{store.add(key, 0)}"]))
            call = self._last_call = store.add(key, 0)
            store.set(f"{key}/{call}/{self.rank}", "")
        store.wait([f"{key}/{call}"], _PATIENCE)
        return store.get(f"{key}/{call}") == b"True"


class Transfer:
    """This rank's messages on their way: one for each rank, or a single one for all.

    Their lengths are on the device, and asking for those during backward would stall it. So the
    first ``head`` words of each, a number that all ranks know, leave at once, and the rest once
    the step's headers have been read. All collectives start on the calling thread, in one order.
    """

    def __init__(self, transport: Transport, messages: Messages, head: int) -> None:
        self._transport, self._words, self._head = transport, messages.words, head
        self._is_scatter = len(messages.bounds) > 2
        self._works: list[Any] = []
        if head:
            heads = self._words[:head]
            if self._is_scatter:
                starts = messages.bounds[transport.peers.to(heads.device)]
                heads = self._words.unfold(0, head, 1)[starts].flatten()
            sizes = head * transport.is_peer
            self._heads = self._start(heads, sizes, sizes)

    def send_rest(self, outgoing: Array, incoming: Array) -> None:
        """Send what the heads left out, given the words of each rank's message out and in."""
        self._rests = np.maximum(incoming - self._head, 0)
        rests = np.maximum(outgoing - self._head, 0)
        if not self._is_scatter:
            data = self._words[self._head : self._head + int(rests.max())]
            data = data.expand(int((rests > 0).sum()), -1).flatten()
        elif self._head:
            cuts = np.stack([outgoing - rests, rests], axis=1).flatten()
            data = torch.cat(self._words[: int(cuts.sum())].split(cuts.tolist())[1::2])
        else:
            data = self._words[: int(rests.sum())]
        self._received = self._start(data, rests, self._rests)

    def wait(self) -> None:
        """Leave no collective unfinished. Raises if a peer has died."""
        while self._works:
            self._transport.wait(self._works.pop())

    def receive(self) -> tuple[Tensor, Array]:
        """The words that arrived, and where each rank's message starts in them."""
        self.wait()
        words, heads = self._received, self._head * self._transport.is_peer
        if self._head:
            parts = self._heads.split(heads.tolist()), words.split(self._rests.tolist())
            words = torch.cat(list(chain.from_iterable(zip(*parts, strict=True))))
        sizes = heads + self._rests
        return words, sizes.cumsum() - sizes

    def _start(self, data: Tensor, outgoing: Array, incoming: Array) -> Tensor:
        received, work = self._transport.start_swap(data, outgoing, incoming)
        self._works.append(work)
        return received


def _comes_true(condition: Callable[[], bool], seconds: float | None = None) -> bool:
    deadline = time.monotonic() + (seconds or _ROLL_CALL_SECONDS)
    while not (is_true := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return is_true
