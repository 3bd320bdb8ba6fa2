"""Finding the optimizers that step a model, and following their steps."""

import gc
import inspect
import traceback
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._shared.closures import may_misuse, single_use
from lightning_efficient._shared.gradients import optimized_parameters
from lightning_efficient.compression.optimizers import beta_changes, relative_parameters
from lightning_efficient.compression.override import (
    Changes,
    StepOverride,
    around_update,
    innermost,
    wrap_closures,
)
from lightning_efficient.compression.parameters import weakly
from lightning_efficient.compression.settings import Settings

_ONE_GRADIENT = (
    "but gradient compression would carry parts of each of those gradients into the next. Use "
    "`UpdateCompression` or `compress_updates`. Or hold nothing back with `threshold=0` and "
    "`encoding='bfloat16'`, or 'float32' for LBFGS, which magnifies rounding errors."
)

_WATCHES: "weakref.WeakSet[OptimizerWatch]" = weakref.WeakSet()


class OptimizerWatch:
    """Adjusts Adam's betas, refuses SAM's closures, and announces each update.

    An optimizer that it was not given is taken up as soon as it applies a reduced gradient. Other
    updates are left alone: the model may go on training without compression.

    Args:
        density: The latest density, or 1 where nothing is held back.
        before_update: Takes the parameters, and the flag by which a scaler skips a fused step.
        make_relative: Takes the names that new optimizers want a relative threshold for.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        settings: Settings,
        density: Callable[[], float],
        before_update: Callable[[Sequence[Tensor], Tensor | None], None],
        make_relative: Callable[[set[str]], None],
    ) -> None:
        self._parameters, self._settings = parameters, settings
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._density, self._before_update = density, before_update
        self._make_relative = make_relative
        self._watched: dict[Optimizer, tuple[StepOverride, ExitStack]] = {}
        self._hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # with those inside wrappers
        self.stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._updated: set[Optimizer] | None = None  # since the latest reduction
        self._had_adjusted = self._has_searched = False
        _watch_all_optimizers()
        _WATCHES.add(self)

    @property
    def has_adjusted_betas(self) -> bool:
        """Whether any update has been changed."""
        return self._had_adjusted or any(betas.adjusted for betas, _ in self._watched.values())

    def stepped_names(self) -> set[str]:
        """The parameters whose updates will be announced."""
        announced = (each for each in self._watched if self._hooked & {each, *innermost(each)})
        return set().union(*map(self._names_of, announced))

    def follow(self, optimizers: Sequence[Optimizer], *, choose: bool) -> None:
        """Watch these, in place of any that they replace. ``choose`` the thresholds for them."""
        if not (new := [each for each in optimizers if each not in self._watched]):
            return
        names = set().union(*map(self._names_of, new))
        for old in [each for each in self._watched if each not in optimizers]:
            if self._names_of(old) <= names:
                self._unwatch(old)
        for optimizer in new:
            self._watch(optimizer)
        if choose:
            self._make_relative(
                relative_parameters([*self._watched], self._parameters, self._settings)
            )

    def search(self) -> None:
        """Once, if none is known. A first step shows one too, but only after the first exchange."""
        if self._watched or self._has_searched or self not in _WATCHES:
            return
        self._has_searched = True
        if not (references := [*map(weakref.ref, filter(self._names_of, _all_optimizers()))]):
            return
        gc.collect()  # or the ranks might find different dead ones
        found = [each for reference in references if (each := reference()) is not None]
        inner = {inner for each in found for inner in innermost(each) if inner is not each}
        outer = [each for each in found if each not in inner]
        order = {each: (sorted(self._names_of(each)), type(each).__name__) for each in outer}
        self.follow(sorted(outer, key=order.__getitem__), choose=True)

    def expect_updates(self) -> None:
        """Gradients have just been reduced."""
        self._updated = set()

    def remove(self) -> None:
        """Leave the optimizers as they were."""
        _WATCHES.discard(self)
        self._updated = None
        for optimizer in list(self._watched):
            self._unwatch(optimizer)

    def notice(self, optimizer: Optimizer) -> None:
        """Hear of any optimizer's step."""
        if optimizer in self._hooked or self._updated is None:
            return
        names = self._names_of(optimizer)
        if names and all(names.isdisjoint(self._names_of(each)) for each in self._updated):
            # One that merely replaces another may do so on this rank alone, and only for a while.
            self.follow([optimizer], choose=not names <= self.stepped_names())

    def _names_of(self, optimizer: Optimizer) -> set[str]:
        own = self._names.keys() & map(id, optimized_parameters(optimizer))
        return {self._names[each] for each in own}

    def _watch(self, optimizer: Optimizer) -> None:
        betas, hooks = StepOverride(weakly(self._plan, lambda _: {})), ExitStack()
        self._watched[optimizer] = betas, hooks
        if self._settings.holds_back and may_misuse(optimizer):
            for each in _hookable([optimizer]):
                hooks.enter_context(wrap_closures(each, partial(_counted, weakref.ref(self))))
        announce = torch.compiler.disable(partial(weakly(self._announce), weakref.ref(optimizer)))
        for each in _hookable([optimizer, *innermost(optimizer)]):
            self._hooked.add(each)
            hooks.callback(self._hooked.discard, each)
            hooks.enter_context(each.register_step_post_hook(weakly(self._note_update)))
            for handle in around_update(each, announce, lambda _: None):
                hooks.enter_context(handle)
        if self._settings.momentum == "auto":
            betas.watch(optimizer)

    def _unwatch(self, optimizer: Optimizer) -> None:
        self._had_adjusted = self.has_adjusted_betas
        betas, hooks = self._watched.pop(optimizer)
        betas.remove()
        hooks.close()

    def _is_expected(self, optimizer: Optimizer) -> bool:
        return self._updated is not None and optimizer not in self._updated

    def _note_update(self, optimizer: Optimizer, *_: object) -> None:
        if self._updated is not None:
            self._updated.add(optimizer)

    def _plan(self, optimizer: Optimizer, group: dict[str, Any]) -> Changes:
        return beta_changes(optimizer, group, partial(weakly(self._density_for, 1.0), optimizer))

    def _density_for(self, optimizer: Optimizer) -> float:
        return self._density() if self._is_expected(optimizer) else 1.0

    def _announce(self, outer: Callable[[], Optimizer], stepped: Optimizer) -> None:
        """A wrapper's own parameters, because under ZeRO the inner ones differ between ranks."""
        if self._is_expected(stepped):
            self._before_update(optimized_parameters(outer()), getattr(stepped, "found_inf", None))


def refuse_unknown_scaler() -> None:
    """Call this before an update for which no scaler is known. One would be making this step."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    steps = (frame for frame in frames if frame.f_code is GradScaler.step.__code__)
    if any(frame.f_locals["self"].is_enabled() for frame in steps):
        raise ValueError(
            "A GradScaler steps this optimizer, but gradient compression does not know it, and "
            "would mix gradients of different scales in its residual. Pass it as `scaler=` to "
            "`compress_gradients` or `CompressionState`. Under a Trainer, use "
            "`precision='16-mixed'` or `LossScalingPrecision` instead of a scaler of your own."
        )


def _hookable(optimizers: Iterable[Optimizer]) -> Iterable[Optimizer]:
    return filter(torch_wrappers.takes_step_hooks, dict.fromkeys(optimizers))


def _counted(
    owner: Callable[[], OptimizerWatch | None], optimizer: Optimizer, closure: Callable[[], Any]
) -> Callable[[], Any]:
    if (watch := owner()) is None:
        return closure
    is_first = optimizer not in watch.stepped
    watch.stepped.add(optimizer)
    return single_use(optimizer, closure, _ONE_GRADIENT, first_step=is_first, only_counts=True)


def _all_optimizers() -> list[Optimizer]:
    """A parameter has no reference to its optimizer."""
    every = (each for each in gc.get_objects() if issubclass(type(each), Optimizer))
    return [each for each in every if hasattr(each, "param_groups")]


@cache
def _watch_all_optimizers() -> None:
    register_optimizer_step_pre_hook(_notice)


def _notice(optimizer: Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        for watch in list(_WATCHES):
            watch.notice(optimizer)
