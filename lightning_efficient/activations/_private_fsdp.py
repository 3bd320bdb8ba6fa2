"""The private names of FSDP2 that only recomputation and rehearsals use, each with its reason.

``tests/sharded/test_activations.py`` fails when one of them moves.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn


def units_among(modules: Sequence[nn.Module]) -> list[Any]:
    """``fsdp.units`` without the walk, for each call of a block."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return [] if kind is None else [each for each in modules if isinstance(each, kind)]


def all_units() -> list[Any]:
    """Every sharded module of this process. A module does not know the unit around it."""
    registry = sys.modules.get("torch.distributed._composable_state")
    return [] if registry is None else units_among(list(registry._module_state_mapping))


def class_before_sharding(module: nn.Module) -> type:
    """``fully_shard`` gives a module a new class, whose last base is the old one."""
    kind = type(module)
    return (
        kind.__bases__[-1] if kind.__name__.startswith("FSDP") and units_among([module]) else kind
    )


def forward_passes(unit: Any) -> int:
    """A count that grows with each forward pass of a unit that has parameters."""
    return sum(len(group._post_forward_indices) for group in _groups(unit))


def parameter_tables(units: Sequence[Any]) -> list[dict[str, Any]]:
    """The dicts in which FSDP2 swaps these units' shards for their gathered weights and back."""
    places = (each._module_info for unit in units for g in _groups(unit) for each in g.fsdp_params)
    return [m._parameters for place in places for m in (place.module, *place.shared_modules)]


@contextmanager
def as_in_backward(units: Sequence[Any]) -> Iterator[None]:
    """Have the units' forward hooks take a call for a recomputation.

    They then neither prefetch nor free weights, and leave nothing half done if it stops early.
    """
    before = [(state, state._training_state) for state in (u._get_fsdp_state() for u in units)]
    for state, phase in before:
        state._training_state = type(phase).PRE_BACKWARD
    try:
        yield
    finally:
        for state, phase in before:
            state._training_state = phase


def _groups(unit: Any) -> list[Any]:
    """Those of this unit alone, where ``fsdp.parameter_groups`` adds those of units inside it."""
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group]
