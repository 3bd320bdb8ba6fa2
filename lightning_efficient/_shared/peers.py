"""The ranks of a run, the collectives between them, and the count of their bytes.

No other module calls a collective or creates a process group. All collectives here exist in both
gloo and NCCL.
"""

import json
import time
import uuid
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._shared.stopwatch import Stopwatch, clock_of

_CPU = torch.device("cpu")
_ROLL_CALL_SECONDS = 10.0
_PATIENCE = timedelta(minutes=30)  # as long as a collective waits by default

# They serve all runs, since each holds threads and sockets, or a communicator of NCCL's.
_SUBGROUPS: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, dist.ProcessGroup]]
_SUBGROUPS = weakref.WeakKeyDictionary()


def world_group() -> dist.ProcessGroup | None:
    """The group of all ranks, or None where ``torch.distributed`` is not in use or not built."""
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


class Peers:
    """The ranks that hold the same values as this one. All of them must make each collective call.

    Ranks may form a grid, as under hybrid sharding. Each row is a *replica*: ranks with a fast link
    that hold one slice of the model each. This object is then a column, whose link is the slow one,
    and ``replica`` and ``everyone`` are the row and the grid. Each counts its own bytes.

    Args:
        group: None for a process that is alone. The methods that start no work then send nothing.
        device: Where the backend wants the tensors that these methods make.
        replica_group: This rank's row, if the ranks form a grid.

    Attributes:
        sent_bytes: What this rank has sent through this object.
        slices: How many ranks of a replica hold the same tensors, and send a slice of them each.
    """

    slices = 1

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        device: torch.device = _CPU,
        replica_group: dist.ProcessGroup | None = None,
    ) -> None:
        self.group, self.device, self._replica_group = group, device, replica_group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self.is_grid = replica_group is not None
        self._grid = Peers(world_group(), device) if self.is_grid else None
        self.sent_bytes = self._last_call = 0
        self._run_id = ""

    @cached_property
    def replica(self) -> "Peers":
        """The ranks that hold the other slices of this one's model. Without a grid, it is alone."""
        replica = Peers(self._replica_group, self.device)
        replica.stopwatch = self.stopwatch
        return replica

    @property
    def everyone(self) -> "Peers":
        """All ranks of all replicas."""
        return self._grid or self

    @property
    def holders(self) -> "Peers":
        """All ranks that hold the same tensors as this one, which dense training averages."""
        return self.everyone if self.slices > 1 else self

    @cached_property
    def stopwatch(self) -> Stopwatch:
        """Times the waits for these ranks and for the ``replica``."""
        return Stopwatch(clock_of(self.device))

    @cached_property
    def is_other(self) -> NDArray[np.bool_]:
        """A flag for each rank, which is False for this one."""
        flags: NDArray[np.bool_] = np.arange(self.size) != self.rank
        return flags

    def uncounted(self) -> "Peers":
        """The same ranks with counts of their own, for traffic that is no part of training."""
        return Peers(self.group, self.device, self._replica_group)

    def on_side_group(self) -> "Peers":
        """The same ranks over connections of their own, so that no other collective waits for ours.

        A part of the world keeps its group. NCCL may make a new one by splitting the world's
        communicator, and would then wait for ranks that never call this.
        """
        if self.group is None or self.size < dist.get_world_size():
            return self
        return Peers(self.subgroup([[*range(self.size)]]), self.device, self._replica_group)

    def subgroup(self, parts: list[list[int]]) -> dist.ProcessGroup:
        """The group of this rank's part of the world, which these peers must be."""
        assert self.group is not None
        known = _SUBGROUPS.setdefault(self.group, {})
        if (own := known.get(key := repr(parts))) is not None:
            counts = self.uncounted().table([torch_wrappers.collectives_so_far(own) or 0])
            if all(counts[part].min() == counts[part].max() for part in parts):
                return own
            dist.destroy_process_group(own)  # a failure has left the ranks out of step on it
        for part in parts:
            group = dist.new_group(part, torch_wrappers.timeout_of(self.group))
            if self.rank in part:
                known[key] = group
        return known[key]

    def dense_bytes(self, tensor: Tensor) -> int:
        """What each rank sends in a ring all-reduce of ``tensor``. A broadcast counts half."""
        if tensor.is_sparse:  # these are gathered instead
            coalesced = tensor.coalesce()
            return (coalesced.indices().nbytes + coalesced.values().nbytes) * (self.size - 1)
        return 2 * tensor.nbytes * (self.size - 1) // self.size

    def count(self, sent_bytes: int) -> None:
        """Add what has been sent to these ranks, by us or by torch on our behalf."""
        self.sent_bytes += sent_bytes

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum in place."""
        return tensor if self.size == 1 else self._reduce(tensor, dist.ReduceOp.SUM)

    def mean(self, tensor: Tensor) -> Tensor:
        """Average in place. It divides first, so that the sum cannot overflow."""
        return self.sum(tensor.div_(self.size))

    def max(self, tensor: Tensor) -> Tensor:
        """Take the largest in place."""
        return tensor if self.size == 1 else self._reduce(tensor, dist.ReduceOp.MAX)

    def any(self, flags: Sequence[bool]) -> Tensor:
        """For each flag, whether any rank raised it, as bytes. It does not wait for the device."""
        own = torch.from_numpy(np.array(flags, np.uint8))
        own = own.pin_memory() if self.device.type == "cuda" else own
        own = own.to(self.device, non_blocking=True)
        with self.stopwatch.waiting():
            return self.max(own)

    def sum_sparse(self, tensor: Tensor) -> Tensor:
        """The sum of the ranks' sparse tensors. NCCL has no all-reduce for these."""
        own = tensor.coalesce()
        indices = self.concatenate(own.indices().T.flatten())[0].view(-1, own.sparse_dim()).T
        values = self.concatenate(own.values().flatten())[0].view(-1, *own.values().shape[1:])
        return torch.sparse_coo_tensor(
            indices, values, own.shape, check_invariants=False
        ).coalesce()

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite ``tensor`` with the first rank's. All ranks count equal shares of the bytes."""
        if self.group is not None:
            self.count(self.dense_bytes(tensor) // 2)
            dist.broadcast(tensor, dist.get_global_rank(self.group, 0), self.group)
        return tensor

    def gather(self, numbers: Sequence[float]) -> list[list[float]]:
        """For each of this rank's numbers, its values on all ranks.

        It is an all-reduce, which needs no connection between each pair of ranks.
        """
        if self.group is None:
            return [[number] for number in numbers]
        rows = torch.zeros(self.size, len(numbers), dtype=torch.float64, device=self.device)
        rows[self.rank] = rows.new_tensor(numbers)
        columns: list[list[float]] = self.sum(rows).T.tolist()
        return columns

    def gather_tensors(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's ``tensor``. They all have one shape."""
        if self.size == 1:
            return [tensor]
        self.count(tensor.nbytes * (self.size - 1))
        gathered = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(gathered, tensor, self.group)
        return gathered

    def gather_json(self, value: Any) -> list[Any]:
        """Every rank's ``value``. Under NCCL, ``all_gather_object`` could pick the wrong GPU."""
        if self.size == 1:
            return [value]
        text = bytearray(json.dumps(value).encode() + b",")
        texts, _ = self.concatenate(torch.frombuffer(text, dtype=torch.uint8).to(self.device))
        values: list[Any] = json.loads(b"[" + texts.cpu().numpy().tobytes()[:-1] + b"]")
        return values

    def concatenate(self, data: Tensor) -> tuple[Tensor, list[int]]:
        """All ranks' flat tensors end to end, and their lengths. This waits for the device."""
        if self.group is None:
            return data, [len(data)]
        own = np.full(self.size, len(data))
        lengths = self.swap_rows(torch.from_numpy(own)).cpu().numpy()
        received, work = self.start_swap(data.repeat(self.size), own, lengths)
        self.wait(work)
        return received, lengths.tolist()

    def table(self, numbers: ArrayLike) -> NDArray[np.float64]:
        """Row i holds the numbers of rank i. Unlike ``gather``, it takes one trip over the link."""
        rows = np.tile(np.asarray(numbers, np.float64), (self.size, 1))
        if self.size == 1:
            return rows
        bits = self.swap_rows(torch.from_numpy(rows.view(np.int64)))  # MPS has no float64
        return bits.cpu().numpy().view(np.float64)

    def swap_rows(self, rows: Tensor) -> Tensor:
        """Send row i to rank i. Row i of the result came from rank i."""
        rows = rows.to(self.device).contiguous()
        if self.group is None:
            return rows
        received = torch.empty_like(rows)
        self.count(rows[0].nbytes * (self.size - 1))
        with self.stopwatch.waiting():
            dist.all_to_all_single(received, rows, group=self.group)
        return received

    def start_mean(self, tensor: Tensor) -> Any:
        """Start to average in place. Returns the work."""
        self.count(self.dense_bytes(tensor))
        return dist.all_reduce(tensor.div_(self.size), group=self.group, async_op=True)

    def start_swap(
        self, data: Tensor, outgoing: NDArray[Any], incoming: NDArray[Any]
    ) -> tuple[Tensor, Any]:
        """Start sending each rank its part of ``data``. Returns what will arrive, and the work."""
        received = data.new_empty(int(incoming.sum()))
        self.count(int(outgoing[self.is_other].sum()) * data.element_size())
        sizes = incoming.tolist(), outgoing.tolist()
        return received, dist.all_to_all_single(received, data, *sizes, self.group, async_op=True)

    def wait(self, work: Any) -> None:
        """Wait for work that has been started, on the stopwatch. Raises if a peer has died."""
        with self.stopwatch.waiting():
            work.wait()

    def handshake(self, value: Any) -> list[Any]:
        """Return every rank's ``value``, uncounted, and agree on a name for the ``roll_call``."""
        pairs = self.uncounted().gather_json([self._run_id or uuid.uuid4().hex, value])
        self._run_id = pairs[0][0]
        return [theirs for _, theirs in pairs]

    def roll_call(self) -> bool:
        """Whether every rank calls this, at most a few seconds after the first rank of the group.

        All that call it get the same answer. It goes through the group's store, because a
        collective would hang on those that do not.
        """
        if self.group is None or not dist.is_initialized():
            return False
        store, key = self.group.get_group_store(), f"lightning_efficient/{self._run_id}"
        if self.rank == 0:
            call = store.add(key, 1)
            others = [f"{key}/{call}/{rank}" for rank in range(1, self.size)]
            store.set(f"{key}/{call}", str(_comes_true(lambda: store.check(others))))
        else:
            _comes_true(lambda: store.add(key, 0) > self._last_call, _PATIENCE.total_seconds())
            # One that is over was either this call, come too late, or one of rank 0's own.
            _comes_true(lambda: not store.check([f"{key}/{store.add(key, 0)}"]))
            call = self._last_call = store.add(key, 0)
            store.set(f"{key}/{call}/{self.rank}", "")
        store.wait([f"{key}/{call}"], _PATIENCE)
        return store.get(f"{key}/{call}") == b"True"

    def all_arrive(self, place: str) -> bool:
        """Whether every rank calls this with the same ``place`` within a few seconds.

        Unlike a roll call, it never waits longer, so one that comes late may get another answer.
        """
        assert self.group is not None
        store, key = self.group.get_group_store(), f"lightning_efficient/{place}"
        complete = -(-store.add(key, 1) // self.size) * self.size  # the place may have been used
        return _comes_true(lambda: store.add(key, 0) >= complete)

    def _reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        self.count(self.dense_bytes(tensor))
        dist.all_reduce(tensor, operation, self.group)
        return tensor


def is_single_process() -> bool:
    """Whether there is no other rank at all."""
    return Peers(world_group()).size == 1


def _comes_true(condition: Callable[[], bool], seconds: float | None = None) -> bool:
    deadline = time.monotonic() + (seconds or _ROLL_CALL_SECONDS)
    while not (is_true := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return is_true
