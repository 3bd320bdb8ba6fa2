"""The format of a saved state of update compression. It holds whole tensors, on any mesh."""

from collections.abc import Mapping
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from lightning_efficient._shared.peers import Peers
from lightning_efficient._shared.saved_state import (
    Each,
    Expected,
    SomeOf,
    check_entries,
    check_format,
)
from lightning_efficient._shared.sharding import Sharding
from lightning_efficient.compression.parameters import as_real, own_values
from lightning_efficient.compression.thresholds import SAVED_THRESHOLDS
from lightning_efficient.compression.updates import agreement

FORMAT_VERSION = 2
OWNER = "UpdateCompression"
BY_PARAMETER = "residual", "velocity", "lead"


def check_state(state: Mapping[str, Any], parameters: Mapping[str, Tensor], loops: int) -> None:
    """Refuse a state that is damaged, or is not for these parameters and so many optimizers."""
    version = check_format(OWNER, state, FORMAT_VERSION)
    shapes = SomeOf({name: as_real(parameter).shape for name, parameter in parameters.items()})
    loop: dict[str, Expected] = {
        "steps": int,
        "exchanges": int,
        "outer_lr": float,
        "arrays": Each(Each(str, list), list),
        "thresholds": SAVED_THRESHOLDS,
        "residual": shapes,
        "velocity": shapes,
        "followers": Each(str, list),
        "lead": shapes,
    }
    if version > 1:
        loop["constrained"] = Each(str, list)
    totals = dict.fromkeys(("sent_bytes", "dense_bytes"), int)
    check_entries(OWNER, state, {**totals, "optimizers": Each(loop, list)})
    if len(state["optimizers"]) != loops:
        raise ValueError(
            f"The {OWNER} state was saved for {len(state['optimizers'])} optimizers, but this run "
            f"has {loops}. Resume with the same optimizers, or load only the weights."
        )
    for saved in state["optimizers"]:
        names = dict.fromkeys((name for array in saved["arrays"] for name in array), Tensor)
        check_entries(OWNER, saved, {"residual": names})
        if "shard_thresholds" in saved:  # of a sharded model
            check_entries(OWNER, saved, {"shard_thresholds": Each(SAVED_THRESHOLDS, list)})


def join_shards(
    state: dict[str, Any], parameters: Mapping[str, Tensor], sharding: Sharding, replica: Peers
) -> dict[str, Any]:
    """An outer loop's state for whole parameters. Call it on all ranks of the ``replica``."""
    thresholds = agreement.all_ranks(state["thresholds"], replica)

    def on_any_rank(kind: str) -> list[str]:
        flags = replica.any([name in state[kind] for name in parameters])
        return list(compress(parameters, flags.tolist()))

    def whole(kind: str, name: str) -> Tensor:
        if (shard := state[kind].get(name)) is None:  # as for an empty shard
            own = own_values(parameters[name])
            dtype = own.dtype if kind == "lead" else torch.promote_types(own.dtype, torch.float32)
            shard = torch.zeros_like(own, dtype=dtype)
        return sharding.whole(shard, parameters[name])

    return state | {
        "thresholds": thresholds[0],
        "shard_thresholds": thresholds,
        "constrained": on_any_rank("constrained"),
        **{kind: {name: whole(kind, name) for name in on_any_rank(kind)} for kind in BY_PARAMETER},
    }


def without_tensors(state: dict[str, Any]) -> dict[str, Any]:
    """For a rank that saves alone, whose shards make up no parameter."""
    return state | {"arrays": []} | {kind: {} for kind in BY_PARAMETER}


def own_shards(
    state: Mapping[str, Any], parameters: Mapping[str, Tensor], sharding: Sharding, replica: Peers
) -> dict[str, Any]:
    """This rank's part of a checked state. Other shards than it had share one threshold."""
    own = dict(state)
    for kind in BY_PARAMETER:
        own[kind] = {
            name: sharding.shard_of(whole, parameters[name]) for name, whole in state[kind].items()
        }
    if len(thresholds := state.get("shard_thresholds", ())) == replica.size:
        own["thresholds"] = thresholds[replica.rank]
    return own
