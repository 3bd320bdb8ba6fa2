"""Keeping ranks from communicating between exchanges, and refusing what cannot do without."""

import gc
import sys
from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._compat.fsdp import has_separate_replicas
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.context import context_of, unwrap
from lightning_efficient._shared.gradients import optimized_parameters
from lightning_efficient._shared.optimizers import Traits, innermost
from lightning_efficient._shared.peers import Peers, is_single_process, world_group
from lightning_efficient._shared.sharding import refuse_part


class _IdleReducer:
    """Takes the calls meant for DDP's reducer, which is then never armed for a backward pass."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._context = context_of(ddp)

    def prepare_for_forward(self) -> None:
        """Too early to refuse: a rank without inputs still waits to hear of this pass."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)
        # Each forward pass makes such a call, and so does a rank that has run out of inputs.
        return lambda *_, **__: self._context.refuse_join("Update compression")


def silence(ddp: DistributedDataParallel, patches: Patches) -> None:
    """Stop DDP from reducing gradients and broadcasting buffers, whoever sets its flags."""
    patches.replace(ddp, "reducer", _IdleReducer(ddp))
    patches.replace(ddp, "will_sync_module_buffers", lambda: False)


def buffer_bytes(ddp: DistributedDataParallel, peers: Peers) -> int:
    """A rank's share of the broadcast that ``silence`` spares on each step."""
    named = ddp.module.named_buffers() if ddp.will_sync_module_buffers() else ()
    sent = (each for name, each in named if name not in ddp.parameters_to_ignore)
    return sum(map(peers.dense_bytes, sent)) // 2


def find_wrappers(model: nn.Module) -> list[DistributedDataParallel]:
    """All DDP wrappers that reduce the model's gradients, whether around it or inside it."""
    module, ddp = unwrap(model)
    if ddp is not None or is_single_process() or context_of(model).sharding:
        return [] if ddp is None else [ddp]
    own = set(module.parameters())

    def search() -> list[DistributedDataParallel]:  # a module has no reference to its wrapper
        found = (
            each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel)
        )
        built = (each for each in found if "reducer" in vars(each))
        return [each for each in built if not own.isdisjoint(each.parameters())]

    if search():
        gc.collect()  # or the ranks might find different dead ones
    wrappers = search()
    if any(p.requires_grad and p not in own for each in wrappers for p in each.parameters()):
        raise ValueError(
            "`model` is only a part of a DistributedDataParallel model, which would go on reducing "
            "every gradient. Pass the DDP wrapper as `model`, with all its optimizers."
        )
    return wrappers


def refuse_late_wrapper(model: nn.Module) -> None:
    """Before the first step: one that was built after the handle has reduced every gradient."""
    if find_wrappers(model):
        raise ValueError(
            "The model was wrapped in DistributedDataParallel after `compress_updates`, so every "
            "gradient is still sent. Wrap it first, and pass the wrapper as `model`."
        )


def find_group(
    model: nn.Module, wrappers: Sequence[DistributedDataParallel], given: dist.ProcessGroup | None
) -> dist.ProcessGroup | None:
    """The ranks that hold the same weights as this one, or None if it is the only one."""
    if sharding := context_of(model).sharding:
        if given is not None:
            raise ValueError(
                "A sharded model's updates are exchanged between the replicas of its mesh. Leave "
                "`process_group` out."
            )
        return sharding.replicate_group
    group = given or next((each.process_group for each in wrappers), world_group())
    return group if group is not None and group.size() > 1 else None


def refuse_conflicts(
    model: nn.Module, wrappers: Sequence[DistributedDataParallel], optimizers: Sequence[Optimizer]
) -> None:
    """Refuse all that needs the other ranks on every step, or would undo an exchange."""
    module = unwrap(model).module
    refuse_part(module, "Update compression")
    if context_of(model).local_steps is not None:
        raise ValueError(
            "This model's updates are compressed already. Give all its optimizers to one call of "
            "`compress_updates`, or `close()` the earlier handle."
        )
    hook = next(filter(None, map(torch_wrappers.communication_hook, wrappers)), None)
    if hook or has_separate_replicas(module):
        is_ours = not hook or "threshold_hook" in hook
        theirs = "GradientCompression" if is_ours else f"the hook {hook}"
        raise ValueError(
            f"Update compression sends no gradients, so {theirs} would do nothing beside it. Keep "
            "one of the two."
        )
    if option := next(filter(None, map(torch_wrappers.option_past_reducer, wrappers)), None):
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
    own: set[Tensor] = set(module.parameters())
    for optimizer in optimizers:
        _refuse_hidden_weights(optimizer, own)


def _refuse_hidden_weights(optimizer: Optimizer, own: set[Tensor]) -> None:
    """A copy in an optimizer's ``state`` moves with an exchange. Any other would undo it."""
    for inner in innermost(optimizer):
        stepped = list(optimized_parameters(inner))
        is_elsewhere = inner is not optimizer and bool(stepped) and own.isdisjoint(stepped)
        first = next((group for group in inner.param_groups if group["params"]), None)
        if is_elsewhere or (first and Traits(inner, first).hides_master_weights):
            raise ValueError(
                f"{type(optimizer).__name__} steps a copy of the weights that is not in its "
                "`state`, and so would undo every exchange. Use an optimizer that steps the "
                "model's own parameters, or use GradientCompression."
            )
