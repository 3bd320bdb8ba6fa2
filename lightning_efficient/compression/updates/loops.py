"""Following the user's optimizers, so that each outer loop hears of every step exactly once."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._compat.fsdp import MeshChange, is_creating_optimizer_state, is_dtensor
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.gradients import optimized_parameters
from lightning_efficient._shared.optimizers import has_stock_step, innermost
from lightning_efficient.compression.step_hooks import Closure, StepHooks, wrap_closure
from lightning_efficient.compression.updates.outer import OuterLoop
from lightning_efficient.compression.updates.rounds import Coordinator


class OuterLoops:
    """An outer loop for each optimizer that does work itself, inside any wrappers.

    Args:
        parameters: Those that the ranks share, by name. The first optimizer to hold one owns it.
        on_step: Called before each step, with whether an optimizer has yet to take its first.
        mesh: That of a sharded model with replicas, or None.

    Attributes:
        optimizers: As the user gave them.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        parameters: Mapping[str, Tensor],
        on_step: Callable[[bool], None],
        mesh: Any,
    ) -> None:
        self._coordinator, self._on_step = coordinator, on_step
        self._unclaimed = {parameter: name for name, parameter in parameters.items()}
        self._mesh = None if mesh is None else MeshChange(mesh)
        self.optimizers: list[Optimizer] = []
        self._loops: list[OuterLoop] = []
        self._loops_of: dict[Optimizer, list[OuterLoop]] = {}
        self._hooks = ExitStack()
        self._adjusted: dict[str, None] = {}
        self._patches = Patches()
        self._updating: dict[OuterLoop, None] = {}
        # The loops whose optimizer is in a step, each with its groups from before, unless it skips.
        self._stepping: dict[OuterLoop, list[dict[str, Any]]] = {}
        self._started: set[OuterLoop] = set()
        self._is_in_wrapper = False
        self._lap_steps, self._lap_dense_bytes = Counter[OuterLoop](), 0

    def __iter__(self) -> Iterator[OuterLoop]:
        return iter(self._loops)

    def __len__(self) -> int:
        return len(self._loops)

    @property
    def adjusted_settings(self) -> list[str]:
        """Those settings of the optimizers that have been replaced in a step."""
        return list(self._adjusted)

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
            self._watch_inner(loop)
        for outer in optimizers:
            if innermost(outer) != [outer]:
                self._watch_wrapper(outer)

    def unwatch(self) -> None:
        """Leave the optimizers as they were."""
        self._hooks.close()
        self._patches.restore()
        self._updating, self._stepping = {}, {}
        for loop in self._loops:
            self._use_mesh(loop.optimizer, of_replica=False)  # after a step that raised
        self._loops_of.clear()

    def inherit(self, earlier: "OuterLoops") -> bool:
        """Take a finished run's residuals, where weights are as it left them. False if none are."""
        theirs = ((array, loop.outer_lr) for loop in earlier for array in loop.arrays)
        left = [(*each, rate) for array, rate in theirs for each in array.left_behind()]
        # A weight that no exchange has moved would not show that it has been reset with the rest.
        is_intact = not any(has_changed for *_, has_changed, _ in left)
        kept = {
            parameter: (residual, rate)
            for parameter, residual, has_moved, has_changed, rate in left
            if is_intact or (has_moved and not has_changed)
        }
        for loop in self._loops:
            for array in loop.arrays:
                for name, own in array.by_name(array.residual).items():
                    if array.parameters[name] in kept:
                        residual, rate = kept[array.parameters[name]]
                        own.copy_(residual).mul_(rate / loop.outer_lr)
        return bool(kept)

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

    def _watch_inner(self, loop: OuterLoop) -> None:
        inner, begin = loop.optimizer, partial(self._begin, [loop], True)

        def before_update(optimizer: Optimizer) -> None:
            begin()
            self._use_mesh(optimizer, of_replica=True)

        def before_closure(optimizer: Optimizer) -> None:
            self._use_mesh(optimizer, of_replica=False)
            self._before_closure(optimizer, begin)

        def after_step(optimizer: Optimizer) -> None:
            self._use_mesh(optimizer, of_replica=False)
            # A subclass may have gone on after its base class's step, which ran this hook too.
            self._updating[loop] = None
            self._end()

        def override(index: int, group: Mapping[str, Any]) -> dict[str, Any]:
            changes = loop.overrides(index, group)
            self._adjusted |= dict.fromkeys(changes)
            return changes

        if not has_stock_step(inner):  # it may touch a weight before it calls its closure
            self._hooks.enter_context(inner.register_step_pre_hook(begin))
        hooks = StepHooks(
            inner,
            before_update=before_update,
            before_closure=before_closure,
            after_step=after_step,
            override=override if loop is self._loops_of[inner][0] else None,
        )
        self._hooks.callback(hooks.remove)

    def _watch_wrapper(self, wrapper: Optimizer) -> None:
        """What it does around the inner step, as Lookahead does, is a part of the update.

        Many wrappers take no hooks.
        """
        original, begin = wrapper.step, partial(self._begin, self._loops_of[wrapper], False)

        def outside_update(closure: Closure, *args: Any, **kwargs: Any) -> Any:
            self._before_closure(wrapper, begin)
            result = closure(*args, **kwargs)
            begin()
            return result

        @wraps(original)
        def step(*args: Any, **kwargs: Any) -> Any:
            wrapped = wrap_closure(lambda each: partial(outside_update, each), args, kwargs)
            args, kwargs = wrapped or (args, kwargs)
            begin()
            self._is_in_wrapper = True
            try:
                result = original(*args[1:], **kwargs)
            finally:
                self._is_in_wrapper = False
            self._end()
            return result

        self._patches.replace(wrapper, "step", MethodType(step, wrapper))  # as schedulers expect

    def _before_closure(self, optimizer: Optimizer, begin: Callable[[], None]) -> None:
        if any(loop.may_show_own for loop in self._loops_of.get(optimizer, ())):
            begin()
        self._end_update()

    def _use_mesh(self, optimizer: Optimizer, *, of_replica: bool) -> None:
        """Put an optimizer's parameters, gradients and state on one replica's mesh, or the whole.

        On the whole mesh, torch may divide a matrix product, such as Muon's, between the replicas.
        That would mix their values, which differ, and cross the slow link.
        """
        if self._mesh is None:
            return
        move = self._mesh.narrow if of_replica else self._mesh.widen
        gradients = [each.grad for each in optimized_parameters(optimizer)]
        pending: list[Any] = [*gradients, *optimizer.param_groups, *optimizer.state.values()]
        while pending:
            if isinstance(value := pending.pop(), dict):
                pending += value.values()
            elif isinstance(value, list | tuple):
                pending += value
            elif is_dtensor(value):
                move(value)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _begin(self, loops: list[OuterLoop], steps: bool, *_: object) -> None:
        if self._mesh and is_creating_optimizer_state():
            return
        self._on_step(not self._started.issuperset(loops))
        self._started.update(loops)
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
