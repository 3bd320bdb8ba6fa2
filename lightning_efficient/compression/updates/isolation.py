"""Keeping ranks from communicating between exchanges, and refusing what cannot do without."""

import sys
import weakref
from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_efficient import _private
from lightning_efficient._context import context_of, unwrap
from lightning_efficient._patches import Patches
from lightning_efficient._private_fsdp import has_separate_replicas
from lightning_efficient._sharding import refuse_part

# Kept for the next run, which spares NCCL a communicator for each `fit`.
_SIDE_GROUPS: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup]
_SIDE_GROUPS = weakref.WeakKeyDictionary()


class _IdleReducer:
    """Takes the calls meant for DDP's reducer, which is then never armed for a backward pass."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *_, **__: None


def silence(ddp: DistributedDataParallel, patches: Patches) -> None:
    """Stop DDP from reducing gradients and broadcasting buffers, whoever sets its flags."""
    patches.replace(ddp, "reducer", _IdleReducer())
    patches.replace(ddp, "will_sync_module_buffers", lambda: False)


def find_group(model: nn.Module, given: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """The ranks that hold the same weights as this one, or None if it is the only one."""
    if sharding := context_of(model).sharding:
        if given is not None:
            raise ValueError(
                "A sharded model's updates are exchanged between the replicas of its mesh. Leave "
                "`process_group` out."
            )
        return sharding.replicate_group
    group = given or getattr(unwrap(model).ddp, "process_group", None)
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    return group if group is not None and group.size() > 1 else None


def take_side_group(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """The same ranks over connections of their own, so that no other collective waits for ours."""
    side = _SIDE_GROUPS.pop(group, None)
    if side is None:
        ranks, is_part = dist.get_process_group_ranks(group), group.size() < dist.get_world_size()
        backend = dist.get_backend(group) if is_part else None
        side = dist.new_group(
            ranks, _private.timeout_of(group), backend, use_local_synchronization=is_part
        )
    return side


def return_side_group(group: dist.ProcessGroup, side: dist.ProcessGroup) -> None:
    """Offer a group that has no collective under way to the next run."""
    _SIDE_GROUPS[group] = side


def refuse_conflicts(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Refuse all that needs the other ranks on every step."""
    module, ddp = unwrap(model)
    refuse_part(module, "Update compression")
    if context_of(model).local_steps is not None:
        raise ValueError(
            "This model's updates are compressed already. Give all its optimizers to one call of "
            "`compress_updates`, or `close()` the earlier handle."
        )
    hook = None if ddp is None else _private.communication_hook(ddp)
    if hook or has_separate_replicas(module):
        is_ours = not hook or "threshold_hook" in hook
        theirs = "GradientCompression" if is_ours else f"the hook {hook}"
        raise ValueError(
            f"Update compression sends no gradients, so {theirs} would do nothing beside it. Keep "
            "one of the two."
        )
    if ddp is not None and (option := _private.option_past_reducer(ddp)):
        raise ValueError(
            f"Update compression cannot keep DDP from reducing gradients with {option}. Remove it."
        )
    for name, each in module.named_modules():
        if isinstance(each, nn.SyncBatchNorm):
            raise ValueError(
                f"SyncBatchNorm ({name!r}) waits for all ranks in every forward pass, which "
                "defeats update compression. Use plain BatchNorm, without `sync_batchnorm=True`: "
                "its statistics are averaged whenever the weights are used."
            )
    distributed = sys.modules.get("torch.distributed.optim")  # or there can be no instances
    for name in ("ZeroRedundancyOptimizer", "PostLocalSGDOptimizer"):
        if any(isinstance(each, getattr(distributed, name, ())) for each in optimizers):
            raise ValueError(
                f"{name} sends dense weights between the ranks itself, but under update "
                "compression each rank steps all its own weights. Use the optimizer inside it "
                "directly, or use GradientCompression."
            )
