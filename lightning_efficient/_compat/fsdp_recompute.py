"""The private names of FSDP2 that only recomputation and rehearsals use, each with its reason.

``test_activations.py`` and ``test_budget.py`` in ``tests/sharded`` fail when one of them moves.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_efficient._compat.fsdp import units_among
from lightning_efficient._compat.patches import Patches

START_GATHER, END_GATHER = "unshard", "wait_for_unshard"
END_FORWARD, REDUCE = "post_forward", "post_backward"
"""The methods of a parameter group that allocate memory, or communicate."""

# What FSDP2's objects hold between two steps. They lack some of these names in some releases.
_BETWEEN_STEPS: dict[str, Any] = {
    **dict.fromkeys(("reduce_grads", "all_reduce_grads", "reshard_after_backward"), True),
    "is_last_backward": True,
    "post_backward_final_callback_queued": False,
    **dict.fromkeys(("iter_forward_root", "all_gather_state", "_all_gather_result")),
    **dict.fromkeys(("reduce_scatter_state", "_all_reduce_state", "_partial_reduce_output")),
    "unsharded_accumulated_grad": None,
}
_EMPTY_BETWEEN_STEPS = (
    *("all_gather_outputs", "_unsharded_inner_tensors", "reduce_scatter_states"),
    *("post_forward_order", "_post_forward_indices", "_modules_to_run_forward"),
)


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
    """Have the units' forward hooks only cast, and gather weights that are missing.

    They then neither prefetch nor free weights, and leave nothing half done if a call stops early.
    FSDP2's own state for a recomputation would do, but under it torch 2.9 leaves the casts out.
    """
    states = [unit._get_fsdp_state() for unit in units]
    before, patches = _copies([state._modules_to_run_forward for state in states]), Patches()
    for state in states:
        patches.replace(state, "_training_state", type(state._training_state).IDLE)
        patches.replace(state, "_states_to_forward_prefetch", [])
        patches.replace(state, "_root_pre_forward", lambda _, args, kwargs: (args, kwargs))
        patches.replace(state, "_register_pre_backward_hook", lambda output: output)
    for group in groups_of(units):
        patches.replace(group, "pre_forward", partial(_gather, group))
        patches.replace(group, END_FORWARD, lambda _, __, output: output)
    try:
        yield
    finally:
        patches.restore()
        _refill(before)


def _gather(group: Any, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    if not group.is_unsharded:
        group.unshard()
        group.wait_for_unshard()
    return args, kwargs


def groups_of(units: Sequence[Any]) -> list[Any]:
    """What FSDP2 gathers and reduces in one collective."""
    return list(dict.fromkeys(group for unit in units for group in _groups(unit)))


def weights_of(group: Any) -> list[tuple[Tensor, Tensor | None]]:
    """Each sharded parameter, and the stand-in that autograd sees, once that has been gathered."""
    return [(p.sharded_param, getattr(p, "_unsharded_param", None)) for p in group.fsdp_params]


@contextmanager
def set_aside(units: Sequence[Any]) -> Iterator[None]:
    """Give the units a state as before their first gather, and afterwards the one that they had.

    Weights that are gathered stay so: freeing them would cost this rank alone a collective.
    Methods that others have patched are set aside too.
    """
    states, groups = [unit._get_fsdp_state() for unit in units], groups_of(units)
    records = [each for group in groups for each in group.fsdp_params]
    unpadded = list(filter(_awaits_padding, groups))
    for each in (each for group in unpadded for each in group.fsdp_params):
        # The first pass would do this. torch 2.9 then copies short shards, which is no step's cost.
        each.reset_sharded_param()
        each._init_extensions()
    shared = (each for state in states for each in (state._state_ctx, state._comm_ctx))
    owners = dict.fromkeys([*states, *shared, *groups, *(g.comm_ctx for g in groups), *records])
    tables = [vars(owner) for owner in owners]
    parts = [part for table in tables for part in table.values() if type(part) in (list, set, dict)]
    before = _copies([*tables, *parts, *parameter_tables(units)])
    for owner in owners:
        _start_afresh(owner)
    for group in unpadded:
        group._reset_sharded_params = True
    try:
        for group in groups:
            group._to_sharded()
        yield
    finally:
        for device in {group.device for group in groups if group.device.type != "cpu"}:
            torch.get_device_module(device).synchronize(device)  # FSDP2's streams may be at work
        for each in records:
            each.free_unsharded_param()
        _refill(before)


def _copies(containers: list[Any]) -> list[tuple[Any, Any]]:
    return [(each, each.copy()) for each in containers]


def _refill(copies: list[tuple[Any, Any]]) -> None:
    for container, contents in copies:
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(contents)


def _awaits_padding(group: Any) -> bool:
    """Whether it has yet to run, and its modules still hold the shards that it made."""
    return not group._reset_sharded_params and all(
        getattr(each._module_info.module, each._module_info.param_name, None) is each.sharded_param
        for each in group.fsdp_params
    )


def _start_afresh(owner: Any) -> None:
    table = vars(owner)
    for name, value in list(table.items()):
        if name in _BETWEEN_STEPS:
            table[name] = _BETWEEN_STEPS[name]
        elif name in _EMPTY_BETWEEN_STEPS:
            value.clear()
        elif name == "_training_state":
            table[name] = type(value).IDLE
        elif name == "_unsharded_param" or callable(getattr(type(owner), name, None)):
            del table[name]


def _groups(unit: Any) -> list[Any]:
    """Those of this unit alone, where ``fsdp.parameter_groups`` adds those of units inside it."""
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group]
