"""One rank's shards of a model under hybrid sharding, and the whole tensors that are saved."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_efficient._compat.fsdp import local
from lightning_efficient._shared.sharding import Sharding
from lightning_efficient.compression.gradients.residuals import KINDS, as_real


class Shards:
    """Shows the compressor a model that consists of this rank's shards.

    An empty shard counts as one entry whose gradient is always zero. So all ranks of a shard group
    compress the same parameters, and meet in the same collectives.

    Attributes:
        stand_ins: For each parameter, a tensor without memory of its own in its shard's shape.
    """

    def __init__(self, sharding: Sharding, parameters: Mapping[str, Tensor]) -> None:
        self._sharding, self._parameters = sharding, parameters
        self.stand_ins: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            shard = local(parameter)
            stand_in = shard.new_zeros(()).expand(shard.shape if shard.numel() else (1,))
            self.stand_ins[name] = stand_in.requires_grad_(parameter.requires_grad)

    def unpadded(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Turn values in the shapes of the stand-ins into values in the shapes of the shards."""
        shards = {name: as_real(local(self._parameters[name])) for name in values}
        return {
            name: each if shards[name].numel() else each.new_empty(shards[name].shape)
            for name, each in values.items()
        }

    def joined(self, state: Mapping[str, Any], *, synchronize: bool) -> dict[str, Any]:
        """A compressor's state with whole tensors. Alone, the other shards count as zero."""
        join = self._sharding.whole if synchronize else self._among_zeros
        return dict(state) | {
            kind: {
                name: join(shard, self._parameters[name])
                for name, shard in self.unpadded(state[kind]).items()
            }
            for kind in KINDS
        }

    def own_part(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The opposite of ``joined``. It holds on to none of the whole tensors."""
        return dict(state) | {
            kind: {name: self._padded_shard(name, whole) for name, whole in state[kind].items()}
            for kind in KINDS
        }

    def _among_zeros(self, shard: Tensor, parameter: Tensor) -> Tensor:
        whole = shard.new_zeros(parameter.shape + shard.shape[parameter.ndim :])
        self._sharding.shard_of(whole, parameter).copy_(shard)
        return whole

    def _padded_shard(self, name: str, whole: Tensor) -> Tensor:
        shard = self._sharding.shard_of(whole, self._parameters[name])
        if shard.numel():
            return shard.clone(memory_format=torch.contiguous_format)
        return shard.new_zeros(as_real(self.stand_ins[name]).shape)
