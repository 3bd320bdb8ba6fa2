"""Finding the optimizers that step a model, and choosing the threshold and betas for each."""

import gc
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_efficient._compat import torch_ops, torch_wrappers
from lightning_efficient._shared.closures import single_use
from lightning_efficient._shared.gradients import optimized_parameters
from lightning_efficient._shared.hooks import weakly
from lightning_efficient._shared.optimizers import (
    Traits,
    innermost,
    may_misuse_closure,
    traits_by_index,
)
from lightning_efficient.compression.levels import LevelChoice
from lightning_efficient.compression.settings import GradientSettings
from lightning_efficient.compression.step_hooks import StepHooks

_ONE_GRADIENT = (
    "but gradient compression would carry parts of each of those gradients into the next. Use "
    "`UpdateCompression` or `compress_updates`. Or hold nothing back with `threshold=0` and "
    "`encoding='bfloat16'`, or 'float32' for LBFGS, which magnifies rounding errors."
)

# The shortest memory that Adam's second moment may have, as a share of the wait between arrivals.
_LEAST_MEMORY = 0.25

_WATCHES: "weakref.WeakSet[OptimizerWatch]" = weakref.WeakSet()
_REDUCED: "weakref.WeakSet[OptimizerWatch]" = weakref.WeakSet()  # since the last optimizers' steps


class OptimizerWatch:
    """Adjusts Adam's betas, refuses SAM's closures, and announces each update.

    An optimizer that it was not given is taken up as soon as it applies a reduced gradient. Other
    updates are left alone: the model may go on training without compression.

    Args:
        density: The latest density, or 1 where nothing is held back.
        before_update: Takes the parameters, and the flag by which a scaler skips a fused step.
        levels: Is told of the optimizers, and whether they share their losses.
        make_relative: Takes the names that new optimizers want a relative threshold for.

    Attributes:
        has_adjusted_betas: Whether any update has been changed.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        settings: GradientSettings,
        density: Callable[[], float],
        before_update: Callable[[Sequence[Tensor], Tensor | None], None],
        make_relative: Callable[[set[str]], None],
        levels: LevelChoice,
    ) -> None:
        self._parameters, self._settings = parameters, settings
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._density, self._before_update = density, before_update
        self._make_relative, self._levels = make_relative, levels
        self._watched: dict[Optimizer, ExitStack] = {}
        self._hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # with those inside wrappers
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._updated: set[Optimizer] | None = None  # since the latest reduction
        self._backward = -1  # the pass that it ended
        self.has_adjusted_betas = self._has_searched = False
        self._trained_meanwhile: weakref.WeakSet[OptimizerWatch] = weakref.WeakSet()  # while frozen
        _watch_all_optimizers()
        _WATCHES.add(self)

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
                self._watched.pop(old).close()
        for optimizer in new:
            self._watch(optimizer)
        if choose:
            needs = needs_of([*self._watched], self._parameters, self._settings)
            self._levels.optimizers = needs.known_optimizers
            self._make_relative(needs.relative)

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

    def expect_updates(self, *, is_finite: bool) -> None:
        """Gradients have just been reduced."""
        self._updated, self._backward = set(), torch_ops.backward_number()
        (_REDUCED.add if is_finite else _REDUCED.discard)(self)
        # A GAN's critic may be frozen in the generator's pass, which then never reaches it.
        for watch in (self, *self._trained_meanwhile) if self._trained_meanwhile else ():
            watch._levels.note_losses("several")
        for watch in _WATCHES:
            is_beside = watch._updated is not None and watch._levels.group is self._levels.group
            if is_beside and not any(each.requires_grad for each in watch._parameters.values()):
                watch._trained_meanwhile.add(self)

    @staticmethod
    def count_losses() -> None:
        """Before a reduction: have all stepped whose gradients were reduced, or only some?

        It looks at all models that one pass reached, because a GAN's may have a wrapper each.
        """
        for backward in {watch._backward for watch in _REDUCED if watch._updated}:
            reached = [watch for watch in _REDUCED if watch._backward == backward]
            _REDUCED.difference_update(reached)
            if not all(watch._have_all_stepped() for watch in reached):
                for watch in reached:
                    watch._levels.note_losses("several")

    def remove(self) -> None:
        """Leave the optimizers as they were."""
        _WATCHES.discard(self)
        _REDUCED.discard(self)
        self._updated = None
        while self._watched:
            self._watched.popitem()[1].close()

    def notice(self, optimizer: Optimizer) -> None:
        """Hear of any optimizer's step."""
        if optimizer in self._hooked or self._updated is None:
            return
        names = self._names_of(optimizer)
        if names and all(names.isdisjoint(self._names_of(each)) for each in self._updated):
            # One that merely replaces another may do so on this rank alone, and only for a while.
            self.follow([optimizer], choose=not names <= self.stepped_names())

    def counted(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The closure, with one call allowed for as long as anything may be held back."""
        if self._levels.is_dense_for_good:
            return closure
        refuse = self._levels.refuse if self._levels.on_refusal else None
        is_first = optimizer not in self._stepped and refuse is None
        self._stepped.add(optimizer)
        return single_use(
            optimizer, closure, _ONE_GRADIENT, first_step=is_first, only_counts=True, refuse=refuse
        )

    def _have_all_stepped(self) -> bool:
        hooked = (self._hooked & {each, *innermost(each)} for each in self._watched)
        return all(not own or not own.isdisjoint(self._updated or ()) for own in hooked)

    def _names_of(self, optimizer: Optimizer) -> set[str]:
        own = self._names.keys() & map(id, optimized_parameters(optimizer))
        return {self._names[each] for each in own}

    def _watch(self, optimizer: Optimizer) -> None:
        stack = self._watched[optimizer] = ExitStack()
        inner, settings = innermost(optimizer), self._settings
        checks_closure = settings.holds_back and may_misuse_closure(optimizer)
        counted = partial(_counted, weakref.ref(self)) if checks_closure else None
        for each in filter(torch_wrappers.takes_step_hooks, dict.fromkeys([optimizer, *inner])):
            betas = partial(weakly(self._betas, {}), each, traits_by_index(each))
            hooks = StepHooks(
                each,
                before_update=partial(weakly(self._announce), weakref.ref(optimizer)),
                after_step=weakly(self._note_update),
                check_closure=counted if each is optimizer else None,
                override=betas if each in inner and settings.momentum == "auto" else None,
            )
            self._hooked.add(each)
            stack.callback(self._hooked.discard, each)
            stack.callback(hooks.remove)

    def _is_expected(self, optimizer: Optimizer) -> bool:
        return self._updated is not None and optimizer not in self._updated

    def _note_update(self, optimizer: Optimizer) -> None:
        if self._updated is not None:
            self._updated.add(optimizer)
            if not self._levels.knows_losses and self._have_all_stepped():  # in time for a save
                self._levels.note_losses("one")

    def _betas(
        self,
        optimizer: Optimizer,
        traits: Callable[[int], Traits],
        index: int,
        group: Mapping[str, Any],
    ) -> dict[str, Any]:
        density = self._density() if self._is_expected(optimizer) else 1.0
        if density >= 1 or not traits(index).is_adam:
            return {}
        self.has_adjusted_betas = True
        beta1, beta2, *others = group["betas"]
        return {"betas": (*compressed_betas(float(beta1), float(beta2), density), *others)}

    def _announce(self, outer: Callable[[], Optimizer], stepped: Optimizer) -> None:
        """A wrapper's own parameters, because under ZeRO the inner ones differ between ranks."""
        if self._is_expected(stepped):
            self._before_update(optimized_parameters(outer()), getattr(stepped, "found_inf", None))


class Needs(NamedTuple):
    """What some optimizers ask of compression.

    Attributes:
        relative: The parameters that get a relative threshold.
        known_optimizers: Their number if all step as Adam or SGD, which train well sparse; else 0.
    """

    relative: set[str]
    known_optimizers: int


def needs_of(
    optimizers: Sequence[Optimizer], parameters: Mapping[str, Tensor], settings: GradientSettings
) -> Needs:
    """Warns of optimizers that may suffer.

    An optimizer that gives every entry a step of like size needs small gradients to get their
    turn, which a relative threshold ensures. SGD needs the largest first, or it can diverge.
    """
    choices: dict[int, bool] = {}
    unmeasured: dict[str, None] = {}
    for optimizer in optimizers:
        for group, inner in _groups_and_steppers(optimizer):
            traits = Traits(inner, group)
            choices |= dict.fromkeys(map(id, group["params"]), traits.is_adaptive)
            if not (traits.is_adam or traits.is_sgd):
                unmeasured[type(inner).__name__] = None
    if unmeasured and settings.holds_back and settings.level == "sparse":
        warnings.warn(
            f"Sparse gradient compression has not been measured to train well with "
            f"{' or '.join(unmeasured)}; with Lion, Muon and schedule-free AdamW the loss ends 6 "
            "to 22% higher. Use `level='quantized'`, or `UpdateCompression` or `compress_updates`.",
            stacklevel=2,
        )
    known = 0 if unmeasured else len(optimizers)
    if settings.relative is not None:
        return Needs(set(parameters if settings.relative else ()), known)
    # A parameter that is thawed later tends to join the first optimizer.
    usual = next(iter(choices.values()), False)
    return Needs({name for name, p in parameters.items() if choices.get(id(p), usual)}, known)


def compressed_betas(beta1: float, beta2: float, density: float) -> tuple[float, float]:
    """The betas to use when each entry arrives about once in ``1 / density`` steps.

    Momentum delays a gradient by ``beta1 / (1 - beta1)`` steps. The wait in the residual counts
    toward that delay, or the two add up and training suffers. A second moment that forgets an entry
    long before its next arrival would normalise every arrival to the same, too small, step.
    """
    wait = (1 - density) / max(density, 1e-4)
    delay = max(beta1 / (1 - beta1) - wait, 0.0)
    return delay / (1 + delay), max(beta2, 1 - 1 / (1 + _LEAST_MEMORY * wait))


def _groups_and_steppers(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], Optimizer]]:
    """A wrapper's own groups, because under ZeRO the inner ones differ from rank to rank."""
    inner = innermost(optimizer)
    steppers = {id(parameter): each for each in inner for parameter in optimized_parameters(each)}
    for group in optimizer.param_groups:
        if group["params"]:
            yield group, steppers.get(id(group["params"][0]), inner[0])


def _counted(
    owner: Callable[[], OptimizerWatch | None], optimizer: Optimizer, closure: Callable[[], Any]
) -> Callable[[], Any]:
    return closure if (watch := owner()) is None else watch.counted(optimizer, closure)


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
