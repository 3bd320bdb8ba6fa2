"""Models that ``fully_shard`` (FSDP2) has spread over ranks: their groups, and their shards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_efficient._compat import fsdp
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.peers import Peers, world_group

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

USE_FSDP2 = (
    "To shard a model, use `fully_shard` (FSDP2), under `ModelParallelStrategy` or in a plain "
    "loop: see docs/sharding.md."
)


class Sharding(NamedTuple):
    """The mesh of a sharded model, which holds all ranks. They all average their gradients.

    Attributes:
        shard_group: The ranks that hold one copy of the model between them, a *replica*.
        replicate_group: The ranks that hold the same shard, or None if there is one replica.
    """

    mesh: "DeviceMesh"
    shard_group: dist.ProcessGroup
    replicate_group: dist.ProcessGroup | None

    def whole(self, shard: Tensor, parameter: Tensor) -> Tensor:
        """Join the shard group's tensors, each laid out like its shard of ``parameter``.

        All ranks of the shard group must call this, and all get the result on the host.
        """
        if not fsdp.is_dtensor(parameter):
            return shard.cpu()
        dim, length, size = self._chunking(parameter)
        rows = shard.detach().to(self.mesh.device_type).movedim(dim, 0)
        padded = rows.new_zeros(size, *rows.shape[1:])
        padded[: len(rows)] = rows
        gathered = Peers(self.shard_group).gather_tensors(padded)
        return torch.cat([each.cpu() for each in gathered])[:length].movedim(0, dim).clone()

    def shard_of(self, whole: Tensor, parameter: Tensor) -> Tensor:
        """This rank's view of a tensor that is laid out like the whole of ``parameter``."""
        if not fsdp.is_dtensor(parameter):
            return whole
        dim, length, size = self._chunking(parameter)
        start = min(size * self.shard_group.rank(), length)
        return whole.narrow(dim, start, min(size, length - start))

    def _chunking(self, parameter: Any) -> tuple[int, int, int]:
        """The sharded dimension, its length, and a shard's. The last shards are short or empty."""
        dim = parameter.placements[-1].dim
        return dim, parameter.shape[dim], -(-parameter.shape[dim] // self.shard_group.size())


def find_sharding(module: nn.Module, piece: str) -> Sharding | None:
    """The sharding of a model, or None if it has none. Refuses every kind but plain FSDP2's."""
    if (world := world_group()) is None:
        return None
    parameters = named_parameters(module)
    if any(map(fsdp.is_flattened, parameters.values())):
        raise ValueError(f"{piece} does not support FullyShardedDataParallel (FSDP1). {USE_FSDP2}")
    sharded: dict[str, Any] = {name: p for name, p in parameters.items() if fsdp.is_dtensor(p)}
    if not sharded:
        return None
    managed = fsdp.sharded_parameters(module)
    mesh = next(iter(sharded.values())).device_mesh
    for name, parameter in sharded.items():
        if parameter not in managed:
            refuse_tensor_parallelism(piece, f"{name!r} is not sharded by `fully_shard` alone")
        if parameter.device_mesh != mesh:
            raise ValueError(
                f"{piece} needs all parameters on one mesh, but {name!r} is on another than "
                f"{next(iter(sharded))!r}. Give every call of `fully_shard` the same `mesh`."
            )
    if mesh.size() != world.size():
        raise ValueError(
            f"{piece} needs a mesh of all {world.size()} ranks, but the model is sharded "
            f"over {mesh.size()}, as under tensor or pipeline parallelism. Give `fully_shard` a "
            "mesh of all ranks: (shards,) or (replicas, shards)."
        )
    for name, parameter in parameters.items():
        if parameter.requires_grad and name not in sharded:
            raise ValueError(
                f"{piece} found that {name!r} is trained but not sharded, so nothing would reduce "
                "its gradient. Call `fully_shard` on a module that holds it, or freeze it."
            )
    if option := fsdp.unsupported_option(module):
        raise ValueError(f"{piece} does not support FSDP2's {option}. Remove it.")
    has_replicas = mesh.ndim == 2 and mesh.size(0) > 1
    return Sharding(
        mesh, mesh.get_group(mesh.ndim - 1), mesh.get_group(0) if has_replicas else None
    )


def refuse_tensor_parallelism(piece: str, evidence: str) -> NoReturn:
    """Its ranks share their batches, so their weights and losses would be counted twice."""
    raise ValueError(
        f"{piece} does not support tensor parallelism: {evidence}. Shard with `fully_shard` only, "
        "and under a Trainer use `ModelParallelStrategy(data_parallel_size=<all ranks>, "
        "tensor_parallel_size=1)`."
    )


def named_parameters(module: nn.Module) -> dict[str, Tensor]:
    """Those that the optimizers hold. A module shows others while its weights are gathered."""
    sharded = fsdp.sharded_by_gathered(module)
    return {name: sharded.get(each, each) for name, each in module.named_parameters()}


def reshard(module: nn.Module) -> None:
    """Free the gathered weights, which would go stale when their shards are written."""
    for unit in fsdp.units(module):
        unit.reshard()


def refuse_part(module: nn.Module, piece: str) -> None:
    """Only the outermost unit hears of the end of a backward pass, and it does so for all."""
    own = set(fsdp.units(module))
    for unit in fsdp.all_units():
        if unit not in own and not own.isdisjoint(fsdp.units(unit)):
            raise ValueError(
                f"{piece} was given only a part of a sharded {type(unit).__name__}. Give it the "
                "whole model."
            )


@contextmanager
def separate_replicas(module: nn.Module) -> Iterator[None]:
    """Have FSDP2 reduce inside the shard group only. ``.grad`` is then one replica's mean."""
    patches = Patches()
    for group in fsdp.parameter_groups(module):
        patches.replace(group, fsdp.MESH_INFO, fsdp.mesh_info_without_replicas(group))
    try:
        yield
    finally:
        patches.restore()
