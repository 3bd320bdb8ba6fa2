"""The defaults that follow the ranks and the optimizer: small steps alone, large ones together.

A rank's own update is mostly noise, so the ranks' mean is short, and the outer rate stretches it.
The rank's own learning rate shrinks to match, or the noise that waits in its weights would spoil
its gradients. docs/internals.md says how the constants were found.
"""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_efficient._shared.optimizers import Decay, Traits
from lightning_efficient.compression.rules import (
    FixedThreshold,
    TargetDensityThreshold,
    ThresholdRule,
)
from lightning_efficient.compression.settings import UpdateSettings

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

_LOWEST_RATE = 1e-3  # of a parameter group beside the fastest, so that a rate of 0 divides nothing


def default_update_rule(world_size: int) -> ThresholdRule:
    """What ``threshold=None`` stands for."""
    return TargetDensityThreshold(_DENSITY_OF_TWO if world_size <= 2 else _DENSITY_OF_MORE)


def relative_rates(optimizer: Optimizer, parameters: Sequence[Tensor]) -> list[float]:
    """Each parameter's learning rate over the optimizer's highest."""
    groups = optimizer.param_groups
    rates = {each: float(group.get("lr") or 0) for group in groups for each in group["params"]}
    highest = max(rates.values(), default=0)
    return [max(rates.get(p, 0) / highest, _LOWEST_RATE) if highest else 1 for p in parameters]


class Tuning:
    """The outer rate for one optimizer, and how its own steps change to suit that.

    Attributes:
        outer_lr: The factor on the ranks' mean update.
    """

    def __init__(
        self, settings: UpdateSettings, rule: ThresholdRule, optimizer: Optimizer, world_size: int
    ) -> None:
        self._is_dense = isinstance(rule, FixedThreshold) and rule.threshold == 0
        self._adjusts = settings.momentum == "auto" and not self._is_dense
        self._ranks, self._sync_every = min(world_size, _MOST_TUNED_RANKS), settings.sync_every
        groups = [group for group in optimizer.param_groups if group["params"]]
        traits = [Traits(optimizer, group) for group in groups]
        # In half precision, a shorter step than the user's may round to nothing.
        self._may_shorten = all(p.element_size() > 2 for each in groups for p in each["params"])
        has_rates = all(isinstance(group.get("lr"), Real | Tensor) for group in groups)
        if self._is_dense:
            gain = 1.0
        elif self._adjusts and has_rates and self._may_shorten:
            gain = self._tuned_gain(rule, traits)
        else:
            gain = min(_SAFE_OUTER_LR, *map(self._stretch, traits))
        self.outer_lr = settings.outer_lr or gain * (1 - settings.outer_momentum)
        self._gain = self.outer_lr / (1 - settings.outer_momentum)

    def overrides(self, traits: Traits, group: Mapping[str, Any], exchanges: int) -> dict[str, Any]:
        """The momentum, learning rate and decay that replace a group's in a rank's own step.

        Args:
            exchanges: How many there have been. Unlike steps, all ranks save the same number.
        """
        if not (self._adjusts and group["params"]):
            return {}
        changes, rate = _lower_momentum(traits, group), self._own_rate(traits, exchanges)
        if rate != 1 and group.get("lr") is not None:
            changes["lr"] = group["lr"] * rate
        # A decay that the other ranks cannot know is sent, and so meets the outer rate.
        decay = self.decay(traits, group)
        factor = rate if decay.rate else rate * self._gain
        if decay.is_proportional and factor != 1:
            changes["weight_decay"] = group["weight_decay"] / factor
        return changes

    def decay(self, traits: Traits, group: Mapping[str, Any]) -> Decay:
        """How the group decays. In local SGD and DiLoCo, that is a part of the update."""
        is_update = self._is_dense or not (group.get("weight_decay") and group["params"])
        return Decay() if is_update else traits.decay

    def _own_rate(self, traits: Traits, exchanges: int) -> float:
        if not self._may_shorten:
            return 1.0
        stretch = self._stretch(traits)
        to_come = 1 - exchanges * self._sync_every / _RAMP_STEPS if self._ranks > 2 else 0
        return min((stretch - (stretch - 1) * max(to_come, 0)) / self._gain, 1.0)

    def _tuned_gain(self, rule: ThresholdRule, traits: Sequence[Traits]) -> float:
        band = getattr(rule, "density_band", None)
        # Nothing bounds the steps of SGD, so for it an overshoot would grow without end.
        if band is None or not all(each.is_scale_invariant for each in traits):
            return _SAFE_OUTER_LR
        # These two keep much of their momentum, which overshoots as well.
        is_heavy = any(each.is_schedule_free or each.is_muon for each in traits)
        gain: float = (2 if is_heavy else 3) * 1.63 ** math.log2(self._ranks / 2)
        return max(min(gain, gain * math.sqrt(_SPARSE / band[1])), 1.0)

    def _stretch(self, traits: Traits) -> float:
        """How much longer dense DDP's step is than the mean of the ranks' own.

        An optimizer that normalises divides by the size of a rank's gradient, which is noisier
        than the ranks' mean.
        """
        return max(math.sqrt(self._ranks), 1.5) if traits.is_scale_invariant else 1.0


def _lower_momentum(traits: Traits, group: Mapping[str, Any]) -> dict[str, Any]:
    def at_most(*limits: float) -> dict[str, Any]:
        return {"betas": (*map(min, group["betas"], limits), *group["betas"][len(limits) :])}

    if traits.is_adam:
        return at_most(0.0)
    if traits.is_schedule_free and isinstance(group.get("betas"), Sequence):
        return at_most(_SCHEDULE_FREE_BETA)
    if traits.is_lion:
        return at_most(*_LION_BETAS)
    if traits.is_muon and group["momentum"]:
        return {"momentum": min(group["momentum"], _MUON_MOMENTUM)}
    return {}
