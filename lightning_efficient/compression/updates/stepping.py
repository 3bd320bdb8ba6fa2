"""Following the user's optimizers, so that each outer loop hears of every step exactly once."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_efficient import _private
from lightning_efficient._private_fsdp import is_creating_optimizer_state
from lightning_efficient.compression.override import Changes, StepOverride, innermost
from lightning_efficient.compression.updates.confinement import Confinement
from lightning_efficient.compression.updates.link import Link
from lightning_efficient.compression.updates.outer import OuterLoop


class OuterLoops:
    """An outer loop for each optimizer that does work itself, inside any wrappers.

    Args:
        parameters: Those that the ranks share, by name. The first optimizer to hold one owns it.
        on_step: Called before each step.
        mesh: That of a sharded model with replicas, or None.

    Attributes:
        optimizers: As the user gave them.
    """

    def __init__(
        self, link: Link, parameters: Mapping[str, Tensor], on_step: Callable[[], None], mesh: Any
    ) -> None:
        self._link, self._on_step = link, on_step
        self._unclaimed = {parameter: name for name, parameter in parameters.items()}
        self._confinement = None if mesh is None else Confinement(mesh)
        self.optimizers: list[Optimizer] = []
        self._loops: list[OuterLoop] = []
        self._loops_of: dict[Optimizer, list[OuterLoop]] = {}
        self._hooks: list[RemovableHandle] = []
        self._override = StepOverride(self._changes)
        self._stepping: OuterLoop | None = None
        self._lap_steps, self._lap_dense_bytes = Counter[OuterLoop](), 0

    def __iter__(self) -> Iterator[OuterLoop]:
        return iter(self._loops)

    def __len__(self) -> int:
        return len(self._loops)

    @property
    def adjusted_settings(self) -> list[str]:
        """Those settings of the optimizers that have been replaced in a step."""
        return self._override.adjusted

    def watch(self, optimizers: Sequence[Optimizer]) -> None:
        """Follow these optimizers, if a framework has replaced the earlier ones."""
        if list(optimizers) == self.optimizers:
            return
        self.unwatch()
        self.optimizers = list(optimizers)
        pairs = [(inner, outer) for outer in optimizers for inner in innermost(outer)]
        for index, (inner, outer) in enumerate(pairs):
            if not _private.takes_step_hooks(inner):
                raise TypeError(
                    f"{type(inner).__name__} takes no step hooks, so update compression cannot see "
                    "its steps. Have its `__init__` call that of `torch.optim.Optimizer`."
                )
            if index < len(self._loops):
                self._loops[index].follow(inner, outer)
            else:
                self._loops.append(OuterLoop(self._link, index, self._unclaimed, inner, outer))
            loop = self._loops[index]
            for each in {inner, outer}:
                self._loops_of.setdefault(each, []).append(loop)
            self._override.watch(inner)
            before, after = (
                partial(torch.compiler.disable(hook), loop)
                for hook in (self._before_step, self._after_step)
            )
            self._hooks += [
                inner.register_step_pre_hook(before),
                *(self._confinement.watch(inner) if self._confinement else ()),
                inner.register_step_post_hook(after),  # last, since an exchange may raise
            ]

    def unwatch(self) -> None:
        """Leave the optimizers as they were."""
        self._override.remove()
        for loop in self._loops:
            if self._confinement:
                self._confinement.release(loop.optimizer)
        self._loops_of.clear()
        while self._hooks:
            self._hooks.pop().remove()

    def counting_step(
        self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        """Call ``step``, and count a step of the optimizer even if it never gets that far."""
        loops = self._loops_of.get(_private.wrapped_optimizer(optimizer)[0], [])
        counts = [loop.steps for loop in loops]
        result = step(optimizer, *args, **kwargs)
        for loop, count in zip(loops, counts, strict=True):
            if loop.steps == count:
                self._before_step(loop)
                self._after_step(loop)
        return result

    @torch.no_grad()
    def _before_step(self, loop: OuterLoop, *_: object) -> None:
        if self._confinement and is_creating_optimizer_state():
            return
        self._stepping = loop
        self._on_step()
        with self._link.transport.stopwatch.working():
            for other in self._loops:
                if other is not loop and other.has_aside(loop.optimizer):
                    other.take_up()
            loop.before_step()

    @torch.no_grad()
    def _after_step(self, loop: OuterLoop, *_: object) -> None:
        if self._stepping is loop:  # once, though a subclass's step may run its base class's hooks
            self._stepping, before = None, loop.dense_bytes
            with self._link.transport.stopwatch.working():
                loop.after_step()
            self._time_step(loop, loop.dense_bytes - before)

    def _time_step(self, loop: OuterLoop, dense_bytes: int) -> None:
        """A lap is ``sync_every`` steps of the busiest optimizer, and so holds one exchange."""
        self._lap_steps[loop] += 1
        self._lap_dense_bytes += dense_bytes
        if self._lap_steps[loop] >= self._link.settings.sync_every:
            self._link.timing.end_lap(self._lap_steps[loop], self._lap_dense_bytes)
            self._lap_steps, self._lap_dense_bytes = Counter(), 0

    def _changes(self, optimizer: Optimizer, group: dict[str, Any]) -> Changes:
        loop = self._loops_of[optimizer][0]
        return loop.recipe.changes(optimizer, group, lambda: loop.exchanges)
