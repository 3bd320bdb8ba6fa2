"""Blocks and FSDP2's units, which are the modules that ``fully_shard`` was called on.

A block that is a unit, or lies inside one, finds its weights gathered when it recomputes. Only a
block that holds units needs help.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.autograd.graph import register_multi_grad_hook

from lightning_efficient._compat.fsdp_recompute import forward_passes
from lightning_efficient._shared.trees import leaves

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
