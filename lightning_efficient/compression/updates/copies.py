"""The copies of the weights that some optimizers keep: master weights, slow weights, averages."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_efficient._compat.fsdp import local
from lightning_efficient._shared.optimizers import is_schedule_free
from lightning_efficient.compression.parameters import own_values


class WeightCopies:
    """Finds those entries of the optimizers' state that must move when the weights are moved.

    A schedule-free optimizer's weights lie between such a copy and their own running average, which
    ``eval()`` works out from the two. A rank's own average would be a noisy one. So while the
    shared weights are in use, the copy is set to give their average, and its own lead waits.

    Attributes:
        keys: The names of those entries.
        leads: How far each parameter's copy was ahead of it, while that waits.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        """``optimizers`` are one that steps, and any that wraps it."""
        self._optimizers = optimizers
        # A wrapper may merely hand `eval()` on, to any optimizer.
        own = [optimizers[0], *(each for each in optimizers if "train_mode" in vars(each))]
        self._schedule_free: Any = next(filter(is_schedule_free, own), None)
        self.keys: list[str] = []
        self.leads: dict[str, Tensor] = {}

    @property
    def is_schedule_free(self) -> bool:
        """Whether the optimizer has other weights for evaluation than for training."""
        return self._schedule_free is not None

    @property
    def is_evaluating(self) -> bool:
        """Whether the parameters hold those."""
        if (optimizer := self._schedule_free) is None:
            return False
        return (vars(optimizer) | optimizer.param_groups[0]).get("train_mode") is False

    def of(self, parameter: Tensor) -> list[Tensor]:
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

    @contextmanager
    def moving_with(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        """Or an optimizer would rebuild the parameters from its copies, and undo a change."""
        pairs = [(copy, local(each).detach()) for each in parameters for copy in self.of(each)]
        for copy, weight in pairs:
            copy.sub_(weight)
        yield
        for copy, weight in pairs:
            copy.add_(weight)

    def overwrite(self, parameter: Tensor, before: Tensor) -> None:
        """Hand a write on to master weights. A step that undid it would count as an update."""
        weight = own_values(parameter)
        for copy in map(own_values, () if self.is_schedule_free else self.of(parameter)):
            is_stale = (copy.to(weight.dtype) == before) & (weight != before)
            copy.copy_(weight.where(is_stale, copy))

    def _beta(self, group: Mapping[str, Any]) -> float:
        """The average's share in a schedule-free optimizer's training weights."""
        settings = {**group, **vars(self._schedule_free)}  # a wrapper's own come first
        is_wrapper = self._schedule_free is not self._optimizers[0]
        betas = None if is_wrapper else settings.get("betas")
        return float(betas[0] if betas else settings.get("momentum", 0))

    def average_retained(
        self, before: Mapping[str, Any], after: Mapping[str, Any], steps: int
    ) -> float:
        """What a step keeps of the average, if that is taken over the training weights.

        ``before`` and ``after`` are the group's. Steps count by their rates if it sums those.
        """
        total, beta = float(after.get("weight_sum") or 0), self._beta(before)
        share = 1 - float(before.get("weight_sum", 0)) / total if total else 1 / steps
        return 1 - share / (1 - beta + share * beta) if share else 1.0

    def read_average(self, parameter: Tensor, average: Tensor) -> None:
        """Work out what ``eval()`` would make of the parameter."""
        average.copy_(own_values(parameter))
        if reach := self._reach(parameter):
            average.lerp_(own_values(self.of(parameter)[0]).to(average.dtype), reach)

    def show_average(self, name: str, parameter: Tensor, average: Tensor) -> None:
        """Have ``eval()`` make ``average`` of the parameter."""
        weight, reach = local(parameter).detach(), self._reach(parameter)
        is_waiting = name in self.leads
        if not is_waiting:
            self.leads[name] = torch.zeros_like(weight)
        for copy in self.of(parameter)[:1]:
            if not is_waiting:
                torch.sub(copy, weight, out=self.leads[name])
            real = own_values(parameter).to(average.dtype)
            own_values(copy).copy_(real.lerp(average, 1 / reach if reach else 0))

    def restore_leads(self, parameters: Mapping[str, Tensor]) -> None:
        """Undo ``show_average``."""
        while self.leads:
            name, lead = self.leads.popitem()
            for copy in self.of(parameters[name])[:1]:
                torch.add(local(parameters[name]).detach(), lead, out=copy)

    @contextmanager
    def in_training_mode(self) -> Iterator[None]:
        """For a user who has called ``optimizer.eval()`` already, which is no update."""
        if was_evaluating := self.is_evaluating:
            self._schedule_free.train()
        try:
            yield
        finally:
            if was_evaluating:
                self._schedule_free.eval()

    def _reach(self, parameter: Tensor) -> float:
        """How far ``eval()`` moves the parameter toward its copy."""
        for group in self._schedule_free.param_groups if self.of(parameter) else ():
            if any(each is parameter for each in group["params"]) and (beta := self._beta(group)):
                return 1 - 1 / beta
        return 0.0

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
