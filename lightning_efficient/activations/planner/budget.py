"""The memory budget: reading it as people write it, and what it must allow for."""

import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._compat.fsdp import whole_gradient_bytes
from lightning_efficient._shared.context import Footprint, context_of, unwrap
from lightning_efficient._shared.gradients import optimized_parameters
from lightning_efficient._shared.sharding import named_parameters
from lightning_efficient.activations.planner.capacity import (
    MARGIN,
    DeviceCapacity,
    optimizer_footprint,
)
from lightning_efficient.activations.planner.plan import Plan
from lightning_efficient.activations.planner.predict import Cleared, LoopMemory

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_QUANTITY = re.compile(r"\s*([-+]?[\d_.]+(?:e[-+]?\d+)?)\s*([a-z]*|%)\s*")
_SIZES = "a number of bytes or a size such as '6GiB' or '500 MB'"
_BUDGETS = f"'auto', a share such as '50%', {_SIZES}"
_FEWEST_BARE_BYTES = 1000

IF_SPLIT = "A split batch's own gradients"
"""The name under which to declare memory that a whole batch does not need."""


@dataclass(frozen=True)
class Budget:
    """A number of bytes, or a share of the peak without checkpointing."""

    amount: float
    is_share: bool = False

    def in_bytes(self, unwrapped_peak: int) -> int:
        """The budget for a step with this peak."""
        return int(self.amount * unwrapped_peak if self.is_share else self.amount)


@dataclass(frozen=True)
class AutoBudget:
    """What is left of the device's memory, which is found out unless ``total`` names it.

    An optional one is not the user's own demand. It refuses no excess, and raises if the step
    cannot be rehearsed.
    """

    total: int | None = None
    is_optional: bool = False


def check_budget(memory_budget: object, device_memory: object) -> Budget | AutoBudget | None:
    """Read the two arguments. ``device_memory`` alone implies "auto"."""
    is_auto = isinstance(memory_budget, str) and memory_budget.strip().lower() == "auto"
    if device_memory is None:
        if is_auto:
            return AutoBudget()
        return None if memory_budget is None else parse_budget(memory_budget)
    if not (is_auto or memory_budget is None):
        raise ValueError(
            f"`device_memory` is the total from which `memory_budget='auto'` is worked out, so it "
            f"cannot go with `memory_budget={memory_budget!r}`. Give one of them."
        )
    number, unit = _read("device_memory", device_memory, _SIZES, tuple(_UNITS))
    if not unit and number < _FEWEST_BARE_BYTES:
        raise ValueError(f"`device_memory={device_memory!r}` needs a unit, as in '{number:g}GiB'.")
    return AutoBudget(int(number * _UNITS[unit]))


def parse_budget(value: object) -> Budget:
    """Read a ``memory_budget`` that is a size or a share."""
    number, unit = _read("memory_budget", value, _BUDGETS, (*_UNITS, "%"))
    if unit == "%":
        if number > 100:
            raise ValueError(
                f"`memory_budget` is a share of the peak without checkpointing, so it cannot "
                f"exceed 100%, got {value!r}."
            )
        return Budget(number / 100, is_share=True)
    if not unit and number < _FEWEST_BARE_BYTES:
        percent = number * 100 if number <= 1 else number
        share = f" For a share, write '{percent:g}%'." if percent <= 100 else ""
        raise ValueError(f"`memory_budget={value!r}` needs a unit, as in '{number:g}GiB'.{share}")
    return Budget(number * _UNITS[unit])


def _read(name: str, value: object, forms: str, units: tuple[str, ...]) -> tuple[float, str]:
    message = f"`{name}` must be {forms}, got {value!r}."
    if isinstance(value, str):
        match = _QUANTITY.fullmatch(value.lower())
        if match is None or match[2] not in units:
            raise ValueError(f"{message} The units are B, kB, MB, GB, TB, KiB, MiB, GiB and TiB.")
        try:
            number, unit = float(match[1]), match[2]
        except ValueError:
            raise ValueError(message) from None
    elif isinstance(value, Real) and not isinstance(value, bool):
        number, unit = float(value), ""
    else:
        raise TypeError(message)
    if not (math.isfinite(number) and number > 0):
        raise ValueError(f"`{name}` must be positive and finite, got {value!r}.")
    return number, unit


class TrainingLoop(NamedTuple):
    """What the caller knows of the loop that will follow the plan.

    Attributes:
        cleared: None, for a loop that cannot be seen, is planned for as if it accumulated.
        steps: The optimizer's steps since the blocks were wrapped.
        has_started: Whether there is progress to lose, as in a resumed run.
        local_ranks: The processes that share this host's memory.
        keeps_whole_gradients: Whether FSDP2 reduces once a window, and no piece declares that.
        trains: False for one that only evaluates, and needs no room for an optimizer.
    """

    cleared: Cleared | None = None
    optimizers: Sequence[Optimizer] = ()
    steps: int = 0
    has_started: bool = False
    local_ranks: int | None = None
    keeps_whole_gradients: bool = False
    trains: bool = True


class MemoryAccounting:
    """Works out the budget in bytes, and what the loop and other pieces need beside activations.

    ``update`` must come first. ``model`` is as the user gave it, with any wrappers.
    """

    def __init__(self, model: nn.Module, budget: Budget | AutoBudget | None) -> None:
        self._model, self._budget = model, budget
        self._loop = TrainingLoop()
        self._footprints: dict[str, Footprint] = {}
        self._capacity: DeviceCapacity | None = None
        self._largest_unwrapped = 0

    @property
    def has_budget(self) -> bool:
        """False if plans are only measured."""
        return self._budget is not None

    @property
    def is_optional(self) -> bool:
        """See ``AutoBudget``."""
        return isinstance(self._budget, AutoBudget) and self._budget.is_optional

    def update(self, loop: TrainingLoop, device: torch.device) -> Hashable:
        """Ask the optimizers and the other pieces again. The result changes if their needs have."""
        module, ddp = unwrap(self._model)
        is_auto, optimizers = isinstance(self._budget, AutoBudget), loop.optimizers
        stepped = {parameter for each in optimizers for parameter in optimized_parameters(each)}
        parameters = named_parameters(module).values()
        if stepped and any(p.requires_grad and p not in stepped for p in parameters):
            loop = loop._replace(cleared=loop.cleared and "never")  # no optimizer clears those
        if (context := context_of(module)).sharding is not None and context.splitter is not None:
            loop = loop._replace(cleared="never")  # a rank runs as many parts as any other needs
        if is_auto and loop.trains and not optimizers:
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
            self._capacity = DeviceCapacity(module, device, self._footprints, total, ranks)
        # A step count beside each tensor of the state is not worth a new plan.
        return loop.cleared, *(
            each._replace(lasting=each.lasting >> 20 if is_auto else 0, existing=0)
            for each in self._footprints.values()
        )

    def loop_memory(self, parts: int = 1) -> LoopMemory:
        """Of the passes of a batch that is split into this many parts."""
        cleared = self._loop.cleared if parts == 1 else None
        needed = {name: x for name, x in self._footprints.items() if parts > 1 or name != IF_SPLIT}
        return LoopMemory(cleared or "never", needed, parts)

    def certain_loop_memory(self, parts: int) -> LoopMemory:
        """Without what is only allowed for to be safe, or only at the start."""
        lasting = {name: each._replace(at_start=0) for name, each in self._footprints.items()}
        cleared = self.loop_memory(parts).cleared if self._loop.cleared else "before forward"
        return LoopMemory(cleared, lasting, parts)

    def blank_plan(self, unwrapped_peak: int, batch: tuple[Any, ...]) -> Plan:
        """A plan without choices, which holds the budget for a step's arguments with this peak."""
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
        if self._loop.has_started or plan.budget is None or self.is_optional:
            return None
        if isinstance(self._budget, AutoBudget):
            is_named = self._budget.total is not None
            return plan.budget + plan.outside_step.get(MARGIN, 0) if is_named else None
        return None if self._budget is None or self._budget.is_share else plan.budget

    def _at_start(self) -> int:
        return sum(each.at_start for each in self._footprints.values())
