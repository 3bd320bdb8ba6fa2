"""Following the user's optimizers, so that each outer loop hears of every step exactly once."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._compat.fsdp import is_creating_optimizer_state
from lightning_efficient._compat.patches import Patches
from lightning_efficient.compression.override import Changes, StepOverride, innermost, wrap_closures
from lightning_efficient.compression.updates.confinement import Confinement
from lightning_efficient.compression.updates.outer import OuterLoop
from lightning_efficient.compression.updates.rounds import Coordinator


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
        self,
        coordinator: Coordinator,
        parameters: Mapping[str, Tensor],
        on_step: Callable[[], None],
        mesh: Any,
    ) -> None:
        self._coordinator, self._on_step = coordinator, on_step
        self._unclaimed = {parameter: name for name, parameter in parameters.items()}
        self._confinement = None if mesh is None else Confinement(mesh)
        self.optimizers: list[Optimizer] = []
        self._loops: list[OuterLoop] = []
        self._loops_of: dict[Optimizer, list[OuterLoop]] = {}
        self._hooks: list[RemovableHandle] = []
        self._override = StepOverride(self._changes)
        self._patches = Patches()
        self._updating: dict[OuterLoop, None] = {}
        # The loops whose optimizer is in a step, each with its groups from before, unless it skips.
        self._stepping: dict[OuterLoop, list[dict[str, Any]]] = {}
        self._is_in_wrapper = False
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
            if not torch_wrappers.takes_step_hooks(inner):
                raise TypeError(
                    f"{type(inner).__name__} takes no step hooks, so update compression cannot see "
                    "its steps. Have its `__init__` call that of `torch.optim.Optimizer`."
                )
            if index < len(self._loops):
                self._loops[index].follow(inner, outer)
            else:
                self._loops.append(
                    OuterLoop(self._coordinator, index, self._unclaimed, inner, outer)
                )
            loop = self._loops[index]
            for each in {inner, outer}:
                self._loops_of.setdefault(each, []).append(loop)
            begin = partial(self._begin, [loop], True)
            # torch's own optimizers call their closure before they touch a weight.
            if not type(inner).step.__module__.startswith("torch.optim."):
                self._hooks.append(inner.register_step_pre_hook(begin))
            self._hooks.append(wrap_closures(inner, partial(self._outside, begin), begin))
            self._override.watch(inner)
            self._hooks += [
                *(self._confinement.watch(inner) if self._confinement else ()),
                inner.register_step_post_hook(
                    partial(self._after_step, loop)
                ),  # last, since an exchange may raise
            ]
        for outer in optimizers:
            if innermost(outer) != [outer]:
                self._watch_wrapper(outer)

    def unwatch(self) -> None:
        """Leave the optimizers as they were."""
        self._override.remove()
        self._patches.restore()
        self._updating, self._stepping = {}, {}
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
        loops = self._loops_of.get(torch_wrappers.wrapped_optimizer(optimizer)[0], [])
        counts = [loop.steps for loop in loops]
        result = step(optimizer, *args, **kwargs)
        for loop, count in zip(loops, counts, strict=True):
            if loop.steps == count:
                self._begin([loop], False)
                self._stepping[loop] = []
                self._end()
        return result

    def _after_step(self, loop: OuterLoop, *_: object) -> None:
        # A subclass may have gone on after its base class's step, which ran this hook too.
        self._updating[loop] = None
        self._end()

    def _watch_wrapper(self, wrapper: Optimizer) -> None:
        """What it does around the inner step, as Lookahead does, is a part of the update."""
        original, begin = wrapper.step, partial(self._begin, self._loops_of[wrapper], False)

        @wraps(original)
        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if args and callable(args[0]):
                args = self._outside(begin, wrapper, args[0]), *args[1:]
            elif callable(closure := kwargs.get("closure")):
                kwargs["closure"] = self._outside(begin, wrapper, closure)
            begin()
            self._is_in_wrapper = True
            try:
                result = original(*args, **kwargs)
            finally:
                self._is_in_wrapper = False
            self._end()
            return result

        self._patches.replace(wrapper, "step", MethodType(step, wrapper))  # as schedulers expect

    def _outside(
        self, begin: Callable[[Optimizer], None], optimizer: Optimizer, closure: Callable[..., Any]
    ) -> Callable[..., Any]:
        """A closure is no part of the update: Lightning runs the whole training step in it."""

        def run(*args: Any, **kwargs: Any) -> Any:
            if any(loop.may_return_early for loop in self._loops_of.get(optimizer, ())):
                begin(optimizer)
            self._end_update()
            result = closure(*args, **kwargs)
            begin(optimizer)
            return result

        return run

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _begin(self, loops: list[OuterLoop], steps: bool, *_: object) -> None:
        if self._confinement and is_creating_optimizer_state():
            return
        self._on_step()
        with self._coordinator.peers.stopwatch.working():
            for loop in loops:
                for each in self._loops:
                    if each is loop or each.shares_with(loop.optimizer):
                        each.begin_update(is_own=each is loop)
                        self._updating[each] = None
                if steps:
                    self._stepping[loop] = list(map(dict, loop.optimizer.param_groups))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _end(self, *_: object) -> None:
        if self._is_in_wrapper:
            return
        # Each once, though a subclass's step may run its base class's hooks.
        while self._stepping:
            groups = self._stepping.pop(loop := next(iter(self._stepping)))
            before = loop.dense_bytes
            with self._coordinator.peers.stopwatch.working():
                if not getattr(loop.optimizer, "found_inf", 0):  # by which a fused step skips
                    for each in self._updating:
                        each.note_decay(loop, groups)
                loop.after_step()
            self._time_step(loop, loop.dense_bytes - before)
        self._end_update()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _end_update(self) -> None:
        with self._coordinator.peers.stopwatch.working():
            while self._updating:
                self._updating.popitem()[0].end_update()

    def _time_step(self, loop: OuterLoop, dense_bytes: int) -> None:
        """A lap is ``sync_every`` steps of the busiest optimizer, and so holds one exchange."""
        self._lap_steps[loop] += 1
        self._lap_dense_bytes += dense_bytes
        if self._lap_steps[loop] >= self._coordinator.settings.sync_every:
            self._coordinator.timing.end_lap(self._lap_steps[loop], self._lap_dense_bytes)
            self._lap_steps, self._lap_dense_bytes = Counter(), 0

    def _changes(self, optimizer: Optimizer, group: dict[str, Any]) -> Changes:
        loop = self._loops_of[optimizer][0]
        return loop.recipe.changes(optimizer, group, lambda: loop.exchanges)
