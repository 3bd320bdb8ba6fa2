"""A budget in bytes, and all that it must allow for beside activations."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._compat.fsdp import whole_gradient_bytes
from lightning_efficient._shared.context import Footprint, context_of, unwrap
from lightning_efficient._shared.gradients import optimized_parameters
from lightning_efficient._shared.sharding import named_parameters
from lightning_efficient.activations.planner.budget import AutoBudget, Budget
from lightning_efficient.activations.planner.capacity import MARGIN, Capacity
from lightning_efficient.activations.planner.optimizers import optimizer_footprint
from lightning_efficient.activations.planner.plan import Plan
from lightning_efficient.activations.planner.surroundings import Loop, Surroundings


class Ledger:
    """``update`` must come first. ``model`` is as the user gave it, with any wrappers."""

    def __init__(self, model: nn.Module, budget: Budget | AutoBudget | None) -> None:
        self._model, self._budget = model, budget
        self._loop = Loop()
        self._footprints: dict[str, Footprint] = {}
        self._capacity: Capacity | None = None
        self._largest_unwrapped = 0

    @property
    def has_budget(self) -> bool:
        """False if plans are only measured."""
        return self._budget is not None

    def update(self, loop: Loop, device: torch.device) -> Hashable:
        """Ask the optimizers and the other pieces again. The result changes if their needs have."""
        module, ddp = unwrap(self._model)
        is_auto, optimizers = isinstance(self._budget, AutoBudget), loop.optimizers
        stepped = {parameter for each in optimizers for parameter in optimized_parameters(each)}
        parameters = named_parameters(module).values()
        if stepped and any(p.requires_grad and p not in stepped for p in parameters):
            loop = loop._replace(cleared=loop.cleared and "never")  # no optimizer clears those
        if (context := context_of(module)).sharding is not None and context.splitter is not None:
            loop = loop._replace(cleared="never")  # a rank runs as many parts as any other needs
        if is_auto and not optimizers:
            optimizers = [torch.optim.AdamW(parameters)]
        footprints = {"Optimizer": optimizer_footprint(optimizers, device, tries_any=is_auto)}
        if ddp is not None:
            size = torch_wrappers.reduced_size(ddp)[1]
            footprints["DDP's buckets"] = Footprint(lasting=size, existing=size)
        if loop.keeps_whole_gradients:
            size = whole_gradient_bytes(module)
            footprints["a window's whole gradients"] = Footprint(in_forward=size, in_backward=size)
        declared = context.footprints()
        if isinstance(self._budget, Budget) and self._budget.is_share:
            # Compression's first calibrations can outweigh a small model, whatever it recomputes.
            declared = {name: each._replace(in_step=0) for name, each in declared.items()}
        self._loop, self._footprints = loop, footprints | declared
        if isinstance(self._budget, AutoBudget) and self._capacity is None:
            total, ranks = self._budget.total, loop.local_ranks
            self._capacity = Capacity(module, device, self._footprints, total, ranks)
        # A step count beside each tensor of the state is not worth a new plan.
        return loop.cleared, *(
            each._replace(lasting=each.lasting >> 20 if is_auto else 0, existing=0)
            for each in self._footprints.values()
        )

    def surroundings(self, parts: int = 1) -> Surroundings:
        """Of the passes of a batch that is split into this many parts."""
        cleared = self._loop.cleared if parts == 1 else None
        return Surroundings(cleared or "never", self._footprints, parts)

    def certain_surroundings(self, parts: int) -> Surroundings:
        """Without what is only allowed for to be safe, or only at the start."""
        lasting = {name: each._replace(at_start=0) for name, each in self._footprints.items()}
        cleared = self.surroundings(parts).cleared if self._loop.cleared else "before forward"
        return Surroundings(cleared, lasting, parts)

    def blank_plan(self, unwrapped_peak: int, batch: Any) -> Plan:
        """A plan without choices, which holds the budget for a batch with this peak."""
        plan = Plan({}, unwrapped_peak=unwrapped_peak)
        if isinstance(self._budget, Budget):
            largest = max(unwrapped_peak, self._largest_unwrapped + self._at_start())
            return replace(plan, budget=self._budget.in_bytes(largest))
        if self._capacity is None:
            return plan
        total, outside = self._capacity.total, self._capacity.outside_step(self._footprints, batch)
        budget = max(total - sum(outside.values()), 0)
        return replace(plan, budget=budget, device_memory=total, outside_step=outside)

    def note_rehearsed(self, unwrapped_peak: int) -> bool:
        """A share is of the largest batch so far. Returns whether the budget has just grown."""
        unwrapped_peak -= self._at_start()  # which must not raise the share for good
        has_grown = unwrapped_peak > self._largest_unwrapped
        self._largest_unwrapped = max(unwrapped_peak, self._largest_unwrapped)
        return has_grown and isinstance(self._budget, Budget) and self._budget.is_share

    def hard_limit(self, plan: Plan) -> int | None:
        """The size that the user has named, if a run that passes it should not even start."""
        if self._loop.has_started or plan.budget is None:
            return None
        if isinstance(self._budget, AutoBudget):
            is_named = self._budget.total is not None
            return plan.budget + plan.outside_step.get(MARGIN, 0) if is_named else None
        return None if self._budget is None or self._budget.is_share else plan.budget

    def _at_start(self) -> int:
        return sum(each.at_start for each in self._footprints.values())
