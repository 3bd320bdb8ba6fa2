"""Keeping an optimizer's step inside its own replica of a sharded model.

On a hybrid mesh a DTensor counts as equal on all replicas, so torch may divide a matrix product,
such as Muon's, between them. Replicas that step alone differ: that would mix their values, and
cross the slow link. So for the length of an update, the tensors are on the shard group's mesh.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_efficient._compat.fsdp import MeshChange, is_dtensor
from lightning_efficient._shared.gradients import optimized_parameters
from lightning_efficient.compression.override import around_update


class Confinement:
    """For the parameters, gradients and state of the optimizers that it watches."""

    def __init__(self, mesh: Any) -> None:
        self._change = MeshChange(mesh)

    def watch(self, optimizer: Optimizer) -> list[RemovableHandle]:
        """Confine each of its steps, until the handles are removed."""
        return around_update(optimizer, self._confine, self.release)

    def release(self, optimizer: Optimizer) -> None:
        """Put all back on the whole mesh, new state too. A step that raises does not do so."""
        for tensor in _tensors_of(optimizer):
            self._change.widen(tensor)

    def _confine(self, optimizer: Optimizer) -> None:
        for tensor in _tensors_of(optimizer):
            self._change.narrow(tensor)


def _tensors_of(optimizer: Optimizer) -> Iterator[Tensor]:
    gradients = [each.grad for each in optimized_parameters(optimizer)]
    pending: list[Any] = [*gradients, *optimizer.param_groups, *optimizer.state.values()]
    while pending:
        if isinstance(value := pending.pop(), dict):
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
        elif is_dtensor(value):
            yield value
