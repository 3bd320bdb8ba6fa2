"""Telling an optimizer's weight decay from its update, by trying it on a small tensor."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_efficient.compression.optimizers import TRIAL_LR, trial_travel


class Decay(NamedTuple):
    """How one parameter group decays.

    Attributes:
        is_proportional: The decay grows with the weight, whatever the gradient. Adam's L2 penalty
            does not: it is a part of the gradient, and needs no care.
        rate: What a step takes off every entry, over the learning rate times ``weight_decay``. It
            is 0 if entries differ in that, so that other ranks cannot know the decay.
        momentum_rate: With a ``momentum`` that lengthens the decay, this over 1 - ``momentum``.
    """

    is_proportional: bool = False
    rate: float = 0.0
    momentum_rate: float = 0.0

    def retained(self, group: Mapping[str, Any]) -> float:
        """What one step with these settings leaves of a weight."""
        if not self.rate:
            return 1.0
        momentum = group["momentum"] if self.momentum_rate else 0
        rate = self.momentum_rate / (1 - momentum) if 0 < momentum < 1 else self.rate
        return 1 - rate * float(group["lr"]) * float(group["weight_decay"])


def decay_of(optimizer: Optimizer, group: Mapping[str, Any]) -> Decay:
    """Decide for one group of an optimizer that wraps no other."""
    if not all(isinstance(group.get(key), Real | Tensor) for key in ("lr", "weight_decay")):
        return Decay()
    kind = type(optimizer)
    rates, others = _rates(kind, group, 1.0, 1.0), _rates(kind, group, 2.0, 0.01)
    if rates is None or others is None or not (rates - others).norm() < 0.01 * rates.norm():
        return Decay()
    # In half precision most of a step's decay is lost to rounding, and so it is in dense training.
    is_exact = all(each.real.itemsize >= 4 for each in group["params"])
    if not (is_exact and rates.std() < 0.01 * rates.mean()):
        return Decay(is_proportional=True)
    rate = float(f"{rates.mean():.3g}")
    if isinstance(group.get("momentum"), Real):
        low, high = (_settled_rate(kind, group, momentum) for momentum in (0.25, 0.5))
        if high > 1.4 * low:
            return Decay(True, rate, float(f"{high / 2:.2g}"))
    return Decay(True, rate)


def _rates(
    kind: type[Optimizer], group: Mapping[str, Any], start: float, gradient_size: float
) -> Tensor | None:
    kept, decayed = (
        trial_travel(kind, group, [{"weight_decay": each}], gradient_size, start)
        for each in (0.0, 10.0)
    )
    return None if kept is None or decayed is None else (kept - decayed) / (start * 10 * TRIAL_LR)


def _settled_rate(kind: type[Optimizer], group: Mapping[str, Any], momentum: float) -> float:
    step = {"weight_decay": 1.0, "momentum": momentum}
    before, after = (trial_travel(kind, group, [step] * count, 0.0, 1.0) for count in (11, 12))
    return 0 if before is None or after is None else float(1 - (after / before).mean()) / TRIAL_LR
