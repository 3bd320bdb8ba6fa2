"""Machines with several ranks each, where only the link between the machines is slow."""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._shared.peers import Peers, world_group

# Of torchrun, of Lightning's launcher and of SLURM, which may have started either of those.
_MACHINE_VARIABLES = "GROUP_RANK", "NODE_RANK", "SLURM_NODEID"
_LOCAL_RANK_VARIABLES = "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"


class MachinePeers(Peers):
    """One rank of each machine. A machine is a ``replica``, and each of its ranks has a slice.

    ``sent_bytes`` is this rank's share of all that leaves its machine, through ``everyone`` too.
    """

    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, machine: dist.ProcessGroup
    ) -> None:
        super().__init__(group, device, machine)
        self.slices = machine.size()
        self._grid, self._machine = _AllRanks(self), machine

    def uncounted(self) -> Peers:
        assert self.group is not None
        return MachinePeers(self.group, self.device, self._machine)


class _AllRanks(Peers):
    """Only the first rank of each machine crosses the link, for all its ranks."""

    def __init__(self, column: MachinePeers) -> None:
        super().__init__(world_group(), column.device)
        self._column, self.stopwatch = column, column.stopwatch

    def dense_bytes(self, tensor: Tensor) -> int:
        """A ring through all ranks leaves each machine once."""
        return super().dense_bytes(tensor) // self._column.slices

    def count(self, sent_bytes: int) -> None:
        self._column.count(sent_bytes)

    def sum(self, tensor: Tensor) -> Tensor:
        return self._across(Peers.sum, self._column.replica.sum(tensor))

    def max(self, tensor: Tensor) -> Tensor:
        return self._across(Peers.max, self._column.replica.max(tensor))

    def broadcast(self, tensor: Tensor) -> Tensor:
        return self._across(Peers.broadcast, tensor, trips=1)

    def _across(
        self, collective: Callable[[Peers, Tensor], Tensor], tensor: Tensor, trips: int = 2
    ) -> Tensor:
        column = self._column
        if column.replica.rank == 0:
            collective(Peers(column.group, self.device), tensor)
        self.count(column.dense_bytes(tensor) * trips // (2 * column.slices))
        return column.replica.broadcast(tensor)


def by_machine(peers: Peers, module: nn.Module) -> Peers:
    """``peers``, unless they are all ranks of several machines of one size. Call it on all."""
    if peers.size < 4 or peers.size < dist.get_world_size():
        return peers
    ranks_of: dict[int, list[int]] = {}
    for rank, machine in enumerate(peers.uncounted().gather_json(_own_machine(module, peers.rank))):
        ranks_of.setdefault(machine, []).append(rank)
    machines = list(ranks_of.values())
    if len(set(map(len, machines))) > 1 or len(machines) in (1, peers.size):
        return peers
    columns = list(map(list, zip(*machines, strict=True)))
    return MachinePeers(peers.subgroup(columns), peers.device, peers.subgroup(machines))


def _own_machine(module: nn.Module, rank: int) -> int:
    """Host names would mislead: containers share one, or have one for each rank."""
    if (trainer := torch_wrappers.trainer_of(module)) is not None:
        return int(trainer.node_rank)
    if number := next(filter(None, map(os.environ.get, _MACHINE_VARIABLES)), None):
        return int(number)
    local_rank = next(filter(None, map(os.environ.get, _LOCAL_RANK_VARIABLES)), None)
    return 0 if local_rank is None else rank - int(local_rank)
