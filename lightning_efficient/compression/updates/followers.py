"""The copies of the weights that some optimizers keep: master weights, slow weights, averages."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_efficient._private_fsdp import local
from lightning_efficient.compression.updates.recipe import is_schedule_free
from lightning_efficient.compression.updates.weights import own_values


class Followers:
    """Finds those entries of the optimizers' state that must move when the weights are moved.

    A schedule-free optimizer also makes its weights for evaluation from such a copy, which differs
    between ranks. So while the weights are in use, the copy is level with them and its lead waits.

    Attributes:
        keys: The names of those entries.
        leads: How far each parameter's copy was ahead of it, while it is level.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        """``optimizers`` are one that steps, and any that wraps it."""
        self._optimizers = optimizers
        self._schedule_free = [each for each in optimizers if is_schedule_free(each)]
        self.keys: list[str] = []
        self.leads: dict[str, Tensor] = {}

    def __call__(self, parameter: Tensor) -> list[Tensor]:
        """The parameter's copies, or this rank's shards of them."""
        if not self.keys:
            return []
        return [entry for key, entry in self._entries(parameter) if key in self.keys]

    def recognise(self, parameters: Mapping[str, Tensor]) -> bool:
        """Take for a copy whatever lies close to the weights. Returns whether it could tell.

        The largest weight that varies decides. A bias or a gain may be as constant as a new moment.
        """
        for parameter in sorted(parameters.values(), key=Tensor.numel, reverse=True):
            if entries := list(self._entries(parameter)):
                weight = _sample(parameter)
                if (spread := (weight - weight.mean()).norm()) > 0:
                    close = (
                        k for k, each in entries if (_sample(each) - weight).norm() < spread / 4
                    )
                    self.keys = list(dict.fromkeys([*self.keys, *close]))
                    return True
        return False

    def level(self, parameters: Mapping[str, Tensor]) -> None:
        """Make the weights for evaluation equal to those for training."""
        for name, parameter in parameters.items() if self._schedule_free else ():
            if name not in self.leads:
                weight = local(parameter).detach()
                self.leads[name] = torch.zeros_like(weight)
                for copy in self(parameter)[:1]:
                    torch.sub(copy, weight, out=self.leads[name])
                    copy.copy_(weight)

    def restore_leads(self, parameters: Mapping[str, Tensor]) -> None:
        """Undo ``level``."""
        while self.leads:
            name, lead = self.leads.popitem()
            for copy in self(parameters[name])[:1]:
                copy.add_(lead)

    @contextmanager
    def in_training_mode(self) -> Iterator[None]:
        """For a user who has called ``optimizer.eval()`` already, which is no update."""
        evaluating = [
            each for each in self._schedule_free if each.param_groups[0].get("train_mode") is False
        ]
        for optimizer in evaluating:
            optimizer.train()  # type: ignore[attr-defined]
        try:
            yield
        finally:
            for optimizer in evaluating:
                optimizer.eval()  # type: ignore[attr-defined]

    def _entries(self, parameter: Tensor) -> Iterator[tuple[str, Tensor]]:
        # A wrapper may share the state of the optimizer inside it.
        states = (getattr(each, "state", {}).get(parameter, {}) for each in self._optimizers)
        for state in {id(each): each for each in states}.values():
            for key, entry in state.items():
                if isinstance(entry, Tensor) and _is_alike(local(entry), local(parameter)):
                    yield key, local(entry)


def _sample(tensor: Tensor) -> Tensor:
    return own_values(tensor).flatten()[: 1 << 14].float()


def _is_alike(entry: Tensor, parameter: Tensor) -> bool:
    is_weight = entry.is_floating_point() or entry.is_complex()
    fits = (entry.shape, entry.device) == (parameter.shape, parameter.device)
    return is_weight and fits and not entry.is_sparse and entry.data_ptr() != parameter.data_ptr()
