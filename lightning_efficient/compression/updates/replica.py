"""Under hybrid sharding, the ranks that hold one copy of the model between them.

Each of them exchanges its own shards with the same rank of the other replicas. They need each
other only to fail together, and to save a state that opens on any mesh.
"""

from collections.abc import Mapping
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_efficient._compat.fsdp import is_dtensor
from lightning_efficient._shared.sharding import Sharding, named_parameters
from lightning_efficient.compression.updates import agreement
from lightning_efficient.compression.updates.values import own_values
from lightning_efficient.compression.wire.transport import Transport

_BY_PARAMETER = "residual", "velocity", "lead"


class Replica:
    """Call each method but ``split`` on all ranks of the shard group.

    Attributes:
        mesh: That of all replicas.
        transport: Inside the shard group. Its bytes are not counted: they cross no slow link.
    """

    def __init__(self, sharding: Sharding, between_replicas: Transport) -> None:
        device, stopwatch = between_replicas.device, between_replicas.stopwatch
        self.transport = Transport(sharding.shard_group, device, stopwatch)
        self._sharding, self.mesh = sharding, sharding.mesh

    def equalize(self, module: nn.Module, *, average: bool) -> None:
        """Agree on what each rank holds whole, such as BatchNorm's statistics."""
        sharded = {name for name, each in named_parameters(module).items() if is_dtensor(each)}
        whole = agreement.saved_tensors(module, sharded)
        agreement.equalize(whole, self.transport, average=average)

    def join(self, state: dict[str, Any], parameters: Mapping[str, Tensor]) -> dict[str, Any]:
        """An outer loop's state for whole parameters, from each rank's state for its shards."""
        joined = {"shard_thresholds": agreement.all_ranks(state["thresholds"], self.transport)}
        flags = self.transport.any([name in state["constrained"] for name in parameters]).tolist()
        joined["constrained"] = list(compress(parameters, flags))
        tensors: dict[str, dict[str, Tensor]] = {kind: {} for kind in _BY_PARAMETER}
        for kind, wholes in tensors.items():
            is_held = self.transport.any([name in state[kind] for name in parameters]).tolist()
            for (name, parameter), is_wanted in zip(parameters.items(), is_held, strict=True):
                if is_wanted:
                    shard = state[kind].get(name)
                    if shard is None:  # as for an empty shard
                        shard = _zeros_for(kind, parameter)
                    wholes[name] = self._sharding.whole(shard, parameter)
        return state | joined | tensors | {"thresholds": joined["shard_thresholds"][0]}

    def split(self, state: Mapping[str, Any], parameters: Mapping[str, Tensor]) -> dict[str, Any]:
        """This rank's part of a checked state. Other shards than it had share one threshold."""
        own = dict(state)
        for kind in _BY_PARAMETER:
            own[kind] = {
                name: self._sharding.shard_of(whole, parameters[name])
                for name, whole in state[kind].items()
            }
        if len(thresholds := state.get("shard_thresholds", ())) == self.transport.world_size:
            own["thresholds"] = thresholds[self.transport.rank]
        return own


def _zeros_for(kind: str, parameter: Tensor) -> Tensor:
    shard = own_values(parameter)
    dtype = shard.dtype if kind == "lead" else torch.promote_types(shard.dtype, torch.float32)
    return torch.zeros_like(shard, dtype=dtype)
