"""Every private name of FSDP2 and of DTensor that the package uses, each with its reason.

Their modules are slow to import, so this looks for them only if they are loaded.
``tests/sharded/test_private.py`` fails when one of the names moves.
"""

import sys
import traceback
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

MESH_INFO = "mesh_info"
"""The attribute of a parameter group whose class decides whether it all-reduces."""


def is_dtensor(tensor: Tensor) -> bool:
    """Whether this is one rank's handle on a tensor that is spread over a mesh."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, or a plain tensor itself. ``to_local`` would go through autograd."""
    shard: Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard


def is_flattened(parameter: Tensor) -> bool:
    """Whether FSDP1 manages it."""
    return hasattr(parameter, "_fsdp_flattened")


def units(module: nn.Module) -> list[Any]:
    """The modules on which ``fully_shard`` was called, outermost first."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return [] if kind is None else [each for each in module.modules() if isinstance(each, kind)]


def parameter_groups(module: nn.Module) -> list[Any]:
    """What FSDP2 gathers and reduces in one collective. Its settings have setters only."""
    states = (unit._get_fsdp_state() for unit in units(module))
    groups = (
        getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group] for state in states
    )
    return list(dict.fromkeys(group for several in groups for group in several if group))


def sharded_parameters(module: nn.Module) -> set[Tensor]:
    """Those that FSDP2 shards, and that were plain tensors before: not tensor-parallel ones."""
    return {
        each.sharded_param
        for each in _records(module)
        if not each.is_dtensor and each.sharded_param.placements[-1].is_shard()
    }


def sharded_by_gathered(module: nn.Module) -> dict[Tensor, Tensor]:
    """Each stand-in that autograd sees, once it has been gathered, and the parameter behind it."""
    return {
        stand_in: each.sharded_param
        for each in _records(module)
        for name in ("_unsharded_param", "_sharded_post_forward_param")
        if (stand_in := getattr(each, name, None)) is not None
    }


def held_gradients(module: nn.Module) -> list[Tensor]:
    """What FSDP2 keeps out of ``.grad`` while a reduction is put off. It bears the loss scale."""
    held = [group._partial_reduce_output for group in parameter_groups(module)]
    for each in _records(module):
        gathered = getattr(each, "_unsharded_param", None)
        held += each.unsharded_accumulated_grad, None if gathered is None else gathered.grad
    return [each for each in held if each is not None]


def mesh_info_without_replicas(group: Any) -> Any:
    """A value for ``MESH_INFO``. FSDP2's public hook runs after the all-reduce, not instead."""
    common = sys.modules["torch.distributed.fsdp._fully_shard._fsdp_common"]
    info = common.FSDPMeshInfo(group.mesh_info.mesh, shard_mesh_dim=group.mesh_info.shard_mesh_dim)
    if separate := getattr(group.mesh_info, "reduce_scatter_process_group", None):
        info.reduce_scatter_process_group = separate
    return info


def unsupported_option(module: nn.Module) -> str | None:
    """A setting under which ``.grad`` is no mean over the ranks, or is not on their device."""
    for group in parameter_groups(module):
        if group.gradient_divide_factor is not None:
            return "`set_gradient_divide_factor`"
        if group._all_reduce_hook is not None:
            return "`set_all_reduce_hook`"
        if any(each.offload_to_cpu for each in group.fsdp_params):
            return "`CPUOffloadPolicy`"
    return None


def is_creating_optimizer_state() -> bool:
    """Distributed checkpoints step a new optimizer once, at a rate of 0, and set no flag."""
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_name == "_init_optim_state" for frame, _ in frames)


def _records(module: nn.Module) -> Iterator[Any]:
    return (each for group in parameter_groups(module) for each in group.fsdp_params)
