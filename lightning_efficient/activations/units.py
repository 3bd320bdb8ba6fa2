"""Blocks and FSDP2's units, which are the modules that ``fully_shard`` was called on.

A block that is a unit, or lies inside one, finds its weights gathered when it recomputes. Only a
block that holds units needs help.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook

from lightning_efficient import _private_fsdp as fsdp
from lightning_efficient._sharding import USE_FSDP2, refuse_tensor_parallelism
from lightning_efficient._structures import leaves
from lightning_efficient.activations._private_fsdp import all_units, forward_passes

T = TypeVar("T")


def gathered_together(units: Sequence[Any], call: Callable[[], T]) -> T:
    """Make a block's call, and gather the units that it ran as soon as its backward pass starts.

    A recomputation needs them all at once, and each stays for its own backward pass. A block that
    keeps its activations does the same, so ranks pair their collectives whatever each has chosen.
    """
    before = list(map(forward_passes, units))
    output = call()
    ran = [unit for unit, count in zip(units, before, strict=True) if forward_passes(unit) > count]

    def gather(_: object) -> None:
        for unit in ran:
            unit.unshard()

    results = [leaf for leaf in leaves(output) if isinstance(leaf, Tensor) and leaf.grad_fn]
    register_multi_grad_hook(results, gather, mode="any")
    return output


def refuse_other_sharding(module: nn.Module, piece: str) -> None:
    """Recomputing needs no more of FSDP2 than that it is FSDP2. ``module`` may lie in a unit."""
    if any(map(fsdp.is_flattened, module.parameters())):
        raise ValueError(f"{piece} does not support FullyShardedDataParallel (FSDP1). {USE_FSDP2}")
    if spread := {name: p for name, p in module.named_parameters() if fsdp.is_dtensor(p)}:
        managed: set[Tensor] = set()
        for unit in all_units():
            managed.update(fsdp.sharded_parameters(unit), fsdp.sharded_by_gathered(unit))
        for name in (name for name, parameter in spread.items() if parameter not in managed):
            refuse_tensor_parallelism(piece, f"{name!r} is not sharded by `fully_shard` alone")
