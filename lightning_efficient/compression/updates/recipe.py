"""The defaults that follow the ranks and the optimizer: small steps alone, large ones together.

A rank's own update is mostly noise, so the ranks' mean is short, and the outer rate stretches it.
The rank's own learning rate shrinks to match, or the noise that waits in its weights would spoil
its gradients. docs/benchmarks.md says how the constants were found.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_efficient.compression.optimizers import treatment_of, trial_travel
from lightning_efficient.compression.override import Changes
from lightning_efficient.compression.rules import (
    FixedThreshold,
    TargetDensityThreshold,
    ThresholdRule,
)
from lightning_efficient.compression.updates.decay import Decay, decay_of
from lightning_efficient.compression.updates.settings import UpdateSettings

# With more than two ranks an entry waits twice, at its sender and at its owner, so more are sent.
_DENSITY_OF_TWO, _DENSITY_OF_MORE = 0.026, 0.05
_MOST_TUNED_RANKS = 8  # more ranks get the same rates

# When the ranks agree, an outer rate above 2 overshoots by more than the error that it corrects.
# Training stands that only while few entries move at once.
_SPARSE, _SAFE_OUTER_LR = 0.06, 1.5

# Early in a run the ranks agree, so their mean needs no stretching, and overshoots if it gets any.
# Two ranks stand that. With more, the stretch grows from 1 over this many steps.
_RAMP_STEPS = 720

# Updates that wait act as momentum already, so these bound the optimizer's own.
_MUON_MOMENTUM = 0.82  # which needs a smooth gradient to orthogonalise
_LION_BETAS = 0.5, 0.9
_SCHEDULE_FREE_BETA = 0.7


def default_update_rule(world_size: int) -> ThresholdRule:
    """What ``threshold=None`` stands for."""
    return TargetDensityThreshold(_DENSITY_OF_TWO if world_size <= 2 else _DENSITY_OF_MORE)


def is_schedule_free(optimizer: Optimizer) -> bool:
    """Whether it has other weights for evaluation than for training."""
    return callable(getattr(optimizer, "eval", None)) and hasattr(optimizer, "train")


class Recipe:
    """The outer rate for one optimizer, and how its own steps change to suit that.

    Attributes:
        outer_lr: The factor on the ranks' mean update.
    """

    def __init__(
        self, settings: UpdateSettings, rule: ThresholdRule, optimizer: Optimizer, world_size: int
    ) -> None:
        is_dense = isinstance(rule, FixedThreshold) and rule.threshold == 0
        self._is_dense, self._decays = is_dense, dict[tuple[Optimizer, int], Decay]()
        self._adjusts = settings.momentum == "auto" and not is_dense
        self._ranks, self._sync_every = min(world_size, _MOST_TUNED_RANKS), settings.sync_every
        groups = [group for group in optimizer.param_groups if group["params"]]
        if is_dense:
            gain = 1.0
        elif self._adjusts and all(isinstance(group.get("lr"), Real | Tensor) for group in groups):
            gain = self._tuned_gain(rule, optimizer, groups)
        else:
            gain = min(_SAFE_OUTER_LR, *(self._stretch(optimizer, group) for group in groups))
        self.outer_lr = settings.outer_lr or gain * (1 - settings.outer_momentum)
        self._gain = self.outer_lr / (1 - settings.outer_momentum)

    def changes(
        self, optimizer: Optimizer, group: dict[str, Any], exchanges: Callable[[], int]
    ) -> Changes:
        """For a ``StepOverride``: the learning rate, decay and momentum of a rank's own steps.

        Args:
            exchanges: How many there have been. Unlike steps, all ranks save the same number.
        """
        if not (self._adjusts and group["params"]):
            return lambda _: {}
        stretch = self._stretch(optimizer, group)
        bounds: dict[str, Any] = {}
        if treatment_of(optimizer, group).adjusts_betas:
            bounds["betas"] = (0.0,)
        elif isinstance(group.get("betas"), Sequence) and is_schedule_free(optimizer):
            bounds["betas"] = (_SCHEDULE_FREE_BETA,)
        elif _steps_by_sign(optimizer, group):
            bounds["betas"] = _LION_BETAS
        elif _smooths_direction(optimizer, group):
            bounds["momentum"] = _MUON_MOMENTUM

        def changed(now: Mapping[str, Any]) -> dict[str, Any]:
            rate = self._own_rate(stretch, exchanges())
            changes, decay = _bounded(now, rate, bounds), self.decay(optimizer, now)
            # A decay that the other ranks cannot know is sent, and so meets the outer rate.
            factor = rate if decay.rate else rate * self._gain
            if decay.is_proportional and factor != 1:
                changes["weight_decay"] = now["weight_decay"] / factor
            return changes

        return changed

    def decay(self, optimizer: Optimizer, group: Mapping[str, Any]) -> Decay:
        """How the group decays. In local SGD and DiLoCo, that is a part of the update."""
        if self._is_dense or not (group.get("weight_decay") and group["params"]):
            return Decay()
        if (key := (optimizer, id(group["params"][0]))) not in self._decays:
            # A schedule-free step decays the weights through a copy, and so with a delay.
            is_delayed = is_schedule_free(optimizer)
            self._decays[key] = Decay(True) if is_delayed else decay_of(optimizer, group)
        return self._decays[key]

    def _own_rate(self, stretch: float, exchanges: int) -> float:
        to_come = 1 - exchanges * self._sync_every / _RAMP_STEPS if self._ranks > 2 else 0
        return min((stretch - (stretch - 1) * max(to_come, 0)) / self._gain, 1.0)

    def _tuned_gain(
        self, rule: ThresholdRule, optimizer: Optimizer, groups: Sequence[dict[str, Any]]
    ) -> float:
        band = getattr(rule, "density_band", None)
        # Nothing bounds the steps of SGD, so for it an overshoot would grow without end.
        if band is None or not all(_normalizes(optimizer, group) for group in groups):
            return _SAFE_OUTER_LR
        # These two keep much of their momentum, which overshoots as well.
        is_heavy = is_schedule_free(optimizer) or any(
            _smooths_direction(optimizer, g) for g in groups
        )
        gain: float = (2 if is_heavy else 3) * 1.63 ** math.log2(self._ranks / 2)
        return max(min(gain, gain * math.sqrt(_SPARSE / band[1])), 1.0)

    def _stretch(self, optimizer: Optimizer, group: dict[str, Any]) -> float:
        """How much longer dense DDP's step is than the mean of the ranks' own.

        An optimizer that normalises divides by the size of a rank's gradient, which is noisier
        than the ranks' mean.
        """
        return max(math.sqrt(self._ranks), 1.5) if _normalizes(optimizer, group) else 1.0


def _bounded(group: Mapping[str, Any], rate: float, bounds: Mapping[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if limits := bounds.get("betas"):
        betas = group["betas"]
        changes["betas"] = (*map(min, betas, limits), *betas[len(limits) :])
    if group.get("momentum") and "momentum" in bounds:
        changes["momentum"] = min(group["momentum"], bounds["momentum"])
    if rate != 1 and group.get("lr") is not None:
        changes["lr"] = group["lr"] * rate
    return changes


def _normalizes(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether far larger gradients make steps of much the same size. RAdam's do from its sixth."""
    small, large = (_last_step(optimizer, group, gradient_size=size) for size in (0.01, 1.0))
    return small is not None and large is not None and bool(large.norm() < 10 * small.norm())


def _steps_by_sign(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether it has Lion's two betas, and moves every entry equally far."""
    if len(group.get("betas") or ()) != 2 or (step := _last_step(optimizer, group)) is None:
        return False
    return bool(step.abs().std() < 0.01 * step.abs().mean())


def _smooths_direction(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether momentum leaves a step's length alone, as Muon's does. SGD's lengthens it."""
    if not isinstance(group.get("momentum"), Real):
        return False
    low, high = (_last_step(optimizer, group | {"momentum": each}) for each in (0.1, 0.99))
    return low is not None and high is not None and bool(0.8 < high.norm() / low.norm() < 1.25)


def _last_step(
    optimizer: Optimizer, group: dict[str, Any], gradient_size: float = 1.0
) -> Tensor | None:
    before, after = (
        trial_travel(type(optimizer), group, [{}] * steps, gradient_size) for steps in (7, 8)
    )
    return None if before is None or after is None else after - before
