"""The private names of FSDP2 and of DTensor that the pieces share, each with its reason.

Their modules are slow to import, so this looks for them only if they are loaded.
``tests/sharded/test_private.py`` fails when one of the names moves.
"""

import copy
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

MESH_INFO = "mesh_info"
"""The attribute of a parameter group that names the ranks over which it all-reduces."""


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


def is_pre_backward_hook(hook: Any) -> bool:
    """Whether it is the one on a unit's outputs, which gathers weights and reads no gradient."""
    return getattr(hook, "__qualname__", "") == "FSDPState._pre_backward"


def units(module: nn.Module) -> list[Any]:
    """The modules on which ``fully_shard`` was called, outermost first."""
    return units_among(module.modules())


def units_among(modules: Iterable[nn.Module]) -> list[Any]:
    """Those of the modules on which ``fully_shard`` was called."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return [] if kind is None else [each for each in modules if isinstance(each, kind)]


def all_units() -> list[Any]:
    """Every sharded module of this process. A module does not know the unit around it."""
    registry = sys.modules.get("torch.distributed._composable_state")
    return [] if registry is None else units_among(list(registry._module_state_mapping))


def parameter_groups(module: nn.Module) -> list[Any]:
    """What FSDP2 gathers and reduces in one collective. Its settings have setters only."""
    groups = (
        getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for state in states(module)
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


def gathered_dtypes(module: nn.Module) -> dict[Tensor, Any]:
    """The ``param_dtype`` of each sharded parameter's ``MixedPrecisionPolicy``, or None."""
    return {each.sharded_param: each.mp_policy.param_dtype for each in _records(module)}


def held_gradients(module: nn.Module) -> list[Tensor]:
    """What FSDP2 keeps out of ``.grad`` while a reduction is put off. It bears the loss scale."""
    held = [group._partial_reduce_output for group in parameter_groups(module)]
    for each in _records(module):
        gathered = getattr(each, "_unsharded_param", None)
        held += _widened_gradient(each), None if gathered is None else gathered.grad
    return [each for each in held if each is not None]


def _widened_gradient(record: Any) -> Tensor | None:
    """The sum in ``reduce_dtype``. In newer releases the name is only an alias of ``.grad``."""
    gradient: Tensor | None = vars(record).get("unsharded_accumulated_grad")
    return gradient


REDUCE = "post_backward"
"""The method of a parameter group that reduces its gradients, or holds them back."""


def match_held_dtypes(group: Any) -> None:
    """Widen a parameter's first gradient like the others' sums. ``REDUCE`` refuses a mixture."""
    if any(_widened_gradient(each) is not None for each in group.fsdp_params):
        for each in group.fsdp_params:
            if _widened_gradient(each) is None:
                each.to_accumulated_grad_if_needed()


class _Alone(dist.ProcessGroup):
    """A group of one rank that reduces nothing. A real one's average is unreliable under NCCL."""

    def allreduce(self, *_: Any) -> None:  # type: ignore[override]
        """Leave the tensors as they are."""


def mesh_info_without_replicas(group: Any) -> Any:
    """A value for ``MESH_INFO``. FSDP2's public hook runs after the all-reduce, not instead."""
    info = copy.copy(group.mesh_info)
    info.replicate_process_group = _Alone(0, 1)  # type: ignore[call-arg]
    return info


def has_separate_replicas(module: nn.Module) -> bool:
    """Whether something has taken the all-reduce between replicas away."""
    infos = (group.mesh_info for group in parameter_groups(module))
    return any(isinstance(getattr(i, "replicate_process_group", None), _Alone) for i in infos)


END_OF_BACKWARD = "_root_post_backward_final_callback"
"""The method of one of ``states`` that reduces what is left, at the end of a backward pass."""


def states(module: nn.Module) -> list[Any]:
    """What FSDP2 keeps for each call of ``fully_shard``."""
    return list(dict.fromkeys(unit._get_fsdp_state() for unit in units(module)))


def after_backward(callback: Callable[[], None]) -> None:
    """Run this after the callbacks that a backward pass has queued so far, or now outside one."""
    if torch._C._current_graph_task_id() < 0:
        callback()
    else:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def parameters_of(group: Any) -> list[Tensor]:
    """The sharded parameters to which a parameter group gives their gradients."""
    return [each.sharded_param for each in group.fsdp_params]


def reduces_over_replicas(group: Any) -> bool:
    """Whether ``set_requires_gradient_sync`` and ``set_requires_all_reduce`` are both on."""
    return bool(group.reduce_grads and group.all_reduce_grads)


def wait_for_reduction(group: Any) -> None:
    """Make ``.grad`` safe to read on this stream, even after ``set_is_last_backward(False)``."""
    group._wait_for_post_backward()


REDUCES, ALL_REDUCES = "reduce_grads", "all_reduce_grads"
"""A parameter group's two flags. Their public setters cannot tell what to put back."""


def mesh_info_of_shard_group(group: Any) -> Any:
    """A value for ``MESH_INFO`` under which ``.grad`` is written whatever ``ALL_REDUCES`` says."""
    common = sys.modules["torch.distributed.fsdp._fully_shard._fsdp_common"]
    info = common.FSDPMeshInfo(group.mesh_info.mesh, shard_mesh_dim=group.mesh_info.shard_mesh_dim)
    if separate := getattr(group.mesh_info, "reduce_scatter_process_group", None):
        info.reduce_scatter_process_group = separate
    return info


def has_been_gathered(group: Any) -> bool:
    """FSDP2 fails if it is to hold back the gradients of a group that has never run."""
    return all(hasattr(each, "_unsharded_param") for each in group.fsdp_params)


def end_backward(module: nn.Module, *, only_holding: bool) -> None:
    """Have roots reduce what they hold after this backward pass, even if it misses them, or now."""

    def queue(_: object = None) -> None:
        for root in (unit for unit in units(module) if unit._get_fsdp_state()._is_root):
            if not only_holding or held_gradients(root):
                root._get_fsdp_state()._register_root_post_backward_final_callback()

    if torch._C._current_graph_task_id() >= 0:
        queue()
        return
    with torch.inference_mode(False):  # FSDP2 can only end a pass that it has seen begin
        empty_pass = torch.zeros((), device="cpu", requires_grad=True)
        empty_pass.register_hook(queue)
        empty_pass.backward()


def drop_held_gradients(module: nn.Module) -> None:
    """Free the whole gradients that ``set_requires_gradient_sync(False)`` has kept."""
    for each in _records(module):
        if _widened_gradient(each) is not None:
            each.unsharded_accumulated_grad = None
        if hasattr(each, "_unsharded_param"):
            each._unsharded_param.grad = None


def whole_gradient_bytes(module: nn.Module) -> int:
    """The size of those, in the dtypes that each ``MixedPrecisionPolicy`` gives them."""
    trained = (each for each in _records(module) if each.sharded_param.requires_grad)
    return sum(each.sharded_param.numel() * _held_dtype(each).itemsize for each in trained)


def _held_dtype(record: Any) -> torch.dtype:
    policy, follows_shard = record.mp_policy, hasattr(record, "sharded_grad_dtype")  # from 2.15
    default = record.sharded_grad_dtype if follows_shard else policy.param_dtype
    dtype: torch.dtype = policy.reduce_dtype or default or record.sharded_param.dtype
    return dtype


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


class MeshChange:
    """Moves DTensors between a hybrid mesh and its shard group's, in place.

    An optimizer knows a parameter by its identity, and every public way makes a new tensor.
    """

    def __init__(self, mesh: Any) -> None:
        self._whole, self._part = mesh, mesh[mesh.mesh_dim_names[-1]]
        self._replicate = sys.modules["torch.distributed.tensor"].Replicate()
        self._specs: dict[Any, Any] = {}

    def narrow(self, tensor: Any) -> None:
        """Leave the replicas out."""
        if (spec := tensor._spec).mesh.ndim == 2:
            tensor._spec = self._specs.get(spec) or self._moved(spec, self._part, ())

    def widen(self, tensor: Any) -> None:
        """Count it as replicated again."""
        if (spec := tensor._spec).mesh.ndim == 1:
            added = (self._replicate,)
            tensor._spec = self._specs.get(spec) or self._moved(spec, self._whole, added)

    def _moved(self, spec: Any, mesh: Any, added: tuple[Any, ...]) -> Any:
        placements = *added, spec.placements[-1]
        return self._specs.setdefault(spec, type(spec)(mesh, placements, spec.tensor_meta))


def is_creating_optimizer_state() -> bool:
    """Distributed checkpoints step a new optimizer once, at a rate of 0, and set no flag."""
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_name == "_init_optim_state" for frame, _ in frames)


def _records(module: nn.Module) -> Iterator[Any]:
    return (each for group in parameter_groups(module) for each in group.fsdp_params)
