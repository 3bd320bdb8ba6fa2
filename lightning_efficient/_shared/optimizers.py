"""What an optimizer is, told by trying a new one of its class on a small tensor.

Names and base classes say little: Lion has Adam's arguments, and an 8-bit Adam none of its classes.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._shared.gradients import optimized_parameters

_ADAMS = (optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam)
_OTHER_ADAPTIVE = (optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.RMSprop)

_TRIAL_LR = 1e-3
_TRIAL_SETTINGS = {"lr": _TRIAL_LR, "weight_decay": 0.0, "eps": 1e-8}  # Adam's defaults


def as_optimizers(given: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    """The ``optimizer`` argument as a list."""
    optimizers = list(given) if isinstance(given, Sequence) else [] if given is None else [given]
    if not all(hasattr(each, "param_groups") for each in optimizers):
        raise TypeError(f"`optimizer` must be an optimizer, a list of them or None, got {given!r}.")
    return optimizers


def innermost(optimizer: Any, *outer: Optimizer) -> list[Optimizer]:
    """The optimizers that do the work, inside wrappers such as ZeRO's, SAM's and Lightning's."""
    held = [value for value in vars(optimizer).values() if isinstance(value, Optimizer | list)]
    candidates = [
        item for value in held for item in (value if isinstance(value, list) else [value])
    ]
    outer = (optimizer, *outer)
    inner = [each for each in candidates if isinstance(each, Optimizer) and each not in outer]
    return list(dict.fromkeys(e for each in inner for e in innermost(each, *outer))) or [optimizer]


def is_from_torch(code: object) -> bool:
    """Whether a class or a method is one of ``torch.optim``."""
    return code.__module__.startswith("torch.optim.")


def has_stock_step(optimizer: Optimizer) -> bool:
    """Whether ``step`` is that of one of torch's optimizers, with nothing added by a subclass."""
    return is_from_torch(type(optimizer).step)


@cache
def takes_closure(step: Callable[..., object]) -> bool:
    """Whether the ``step`` of an optimizer's class accepts a closure."""
    parameters = inspect.signature(step).parameters.values()
    return any(each.name == "closure" or each.kind is each.VAR_KEYWORD for each in parameters)


def may_misuse_closure(optimizer: Optimizer) -> bool:
    """False for those that are known to call it once, before they touch a weight or a gradient."""
    return not has_stock_step(optimizer) or isinstance(optimizer, optim.LBFGS)


def is_schedule_free(optimizer: Optimizer) -> bool:
    """Whether it has other weights for evaluation than for training."""
    return callable(getattr(optimizer, "eval", None)) and hasattr(optimizer, "train")


def skips_on_device(optimizer: Optimizer) -> bool:
    """Whether a flag on the device can skip this optimizer's step without a trace.

    torch's fused kernels read one. A subclass's own code and hooks would run regardless, and a
    parameter's first step creates its state, which fused SGD would leave uninitialised.
    """
    return (
        torch_wrappers.unscales_in_step(optimizer)
        and has_stock_step(optimizer)
        and not torch_wrappers.has_step_hooks(optimizer)
        and all(group.get("fused") for group in optimizer.param_groups)
        and all(
            parameter.grad is None or optimizer.state.get(parameter)
            for parameter in optimized_parameters(optimizer)
        )
    )


def new_optimizer(
    kind: type[Optimizer], settings: Mapping[str, Any], weights: Sequence[Tensor]
) -> Optimizer:
    """One of this class for a trial, with one parameter group that has these settings."""
    accepted = inspect.signature(kind).parameters.keys() - {"params"}
    arguments: Any = {key: value for key, value in settings.items() if key in accepted}
    group = {key: value for key, value in settings.items() if key != "param_names"}
    return kind([group | {"params": list(weights)}], **arguments)


class Decay(NamedTuple):
    """How one parameter group decays.

    Attributes:
        is_proportional: The decay grows with the weight, whatever the gradient. Adam's L2 penalty
            does not: it is a part of the gradient.
        rate: What a step takes off every entry, over the learning rate times ``weight_decay``. It
            is 0 if entries differ in that.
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


class Traits:
    """How an optimizer that wraps no other treats one parameter group.

    Each answer is found when it is first asked for. A trial that fails answers False.
    """

    def __init__(self, optimizer: Optimizer, group: Mapping[str, Any]) -> None:
        self._kind, self._group = type(optimizer), group
        self.is_sgd = isinstance(optimizer, optim.SGD)
        self.is_schedule_free = is_schedule_free(optimizer)

    @cached_property
    def is_adam(self) -> bool:
        """Whether it is of the Adam family: one of torch's, or one that steps as Adam does."""
        if issubclass(self._kind, _ADAMS):
            return True
        if not isinstance(betas := self._group.get("betas"), Sequence):
            return False
        # A change on the way shows that the betas of a group are read on every step.
        steps = [{"betas": (beta1, 0.99, *betas[2:])} for beta1 in (0.9, 0.9, 0.9, 0.0, 0.0, 0.0)]
        theirs = _trial(self._kind, self._group, steps)
        expected = _trial(optim.Adam, {"params": self._group["params"]}, steps)
        if theirs is None or expected is None:
            return False
        return bool((theirs - expected).norm() < 0.1 * expected.norm())

    @cached_property
    def is_lion(self) -> bool:
        """Whether it has two betas, and moves every entry equally far."""
        if len(self._group.get("betas") or ()) != 2 or (step := self._late_step()) is None:
            return False
        return bool(step.abs().std() < 0.01 * step.abs().mean())

    @cached_property
    def is_muon(self) -> bool:
        """Whether momentum leaves a step's length alone, as Muon's does. SGD's lengthens it."""
        if not isinstance(self._group.get("momentum"), Real):
            return False
        low, high = (self._late_step(momentum=each) for each in (0.1, 0.99))
        return low is not None and high is not None and bool(0.8 < high.norm() / low.norm() < 1.25)

    @property
    def is_adaptive(self) -> bool:
        """Whether it scales each entry's step by that entry's own gradients. Muon does not."""
        return "betas" in self._group or issubclass(self._kind, _ADAMS + _OTHER_ADAPTIVE)

    @cached_property
    def is_scale_invariant(self) -> bool:
        """Whether far larger gradients make steps of much the same size."""
        small, large = (self._late_step(size) for size in (0.01, 1.0))
        return small is not None and large is not None and bool(large.norm() < 10 * small.norm())

    @cached_property
    def decay(self) -> Decay:
        """What its ``weight_decay`` does."""
        group = self._group
        if self.is_schedule_free:  # it decays the weights through a copy, and so with a delay
            return Decay(is_proportional=True)
        if not all(isinstance(group.get(key), Real | Tensor) for key in ("lr", "weight_decay")):
            return Decay()
        rates, others = self._decay_rates(1.0, 1.0), self._decay_rates(2.0, 0.01)
        if rates is None or others is None or not (rates - others).norm() < 0.01 * rates.norm():
            return Decay()
        # In half precision most of a step's decay is lost to rounding.
        is_exact = all(each.real.itemsize >= 4 for each in group["params"])
        if not (is_exact and rates.std() < 0.01 * rates.mean()):
            return Decay(is_proportional=True)
        rate = float(f"{rates.mean():.3g}")
        if isinstance(group.get("momentum"), Real):
            low, high = map(self._settled_decay_rate, (0.25, 0.5))
            if high > 1.4 * low:
                return Decay(True, rate, float(f"{high / 2:.2g}"))
        return Decay(True, rate)

    @cached_property
    def hides_master_weights(self) -> bool:
        """Whether a step takes back a shift of a weight, and of all in its state that equals it."""

        def shift(optimizer: Optimizer, weight: Tensor) -> None:
            state = (each for each in optimizer.state[weight].values() if isinstance(each, Tensor))
            copies = [e for e in state if e.shape == weight.shape and (e - weight).abs().max() < 1]
            for each in {tensor.data_ptr(): tensor for tensor in (weight, *copies)}.values():
                each.detach().add_(8)

        end = _trial(self._kind, self._group, [{}, {}], start=8.0, between=shift)
        return end is not None and bool((end - 8).abs().max() < 1)

    def _late_step(self, gradient_size: float = 1.0, **settings: float) -> Tensor | None:
        """The eighth, since RAdam steps like SGD until its sixth."""
        group = {**self._group, **settings}
        before, after = (_trial(self._kind, group, [{}] * n, gradient_size) for n in (7, 8))
        return None if before is None or after is None else after - before

    def _decay_rates(self, start: float, gradient_size: float) -> Tensor | None:
        kept, decayed = (
            _trial(self._kind, self._group, [{"weight_decay": each}], gradient_size, start)
            for each in (0.0, 10.0)
        )
        if kept is None or decayed is None:
            return None
        return (kept - decayed) / (start * 10 * _TRIAL_LR)

    def _settled_decay_rate(self, momentum: float) -> float:
        step = {"weight_decay": 1.0, "momentum": momentum}
        before, after = (_trial(self._kind, self._group, [step] * n, 0.0, 1.0) for n in (11, 12))
        if before is None or after is None:
            return 0
        return float(1 - (after / before).mean()) / _TRIAL_LR


def traits_by_index(optimizer: Optimizer) -> Callable[[int], Traits]:
    """Looks up a parameter group's traits, so that a loop tries each group only once."""
    return cache(lambda index: Traits(optimizer, optimizer.param_groups[index]))


def _trial(
    kind: type[Optimizer],
    group: Mapping[str, Any],
    steps: Sequence[Mapping[str, Any]],
    gradient_size: float = 1.0,
    start: float = 0.0,
    between: Callable[[Optimizer, Tensor], None] = lambda *_: None,
) -> Tensor | None:
    """Where a new optimizer with the group's settings takes a weight, or None if it fails.

    Each of ``steps`` holds settings that change before that step. The gradients are random, but
    always the same. ``between`` runs between two steps.
    """
    generator = torch.Generator().manual_seed(0)
    # Large enough for 8-bit optimizers to quantize their state.
    gradients = torch.randn(len(steps), 64, 64, generator=generator, device="cpu") * gradient_size
    with (
        contextlib.suppress(Exception),
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng([]),
        torch.enable_grad(),
    ):
        weight = torch.nn.Parameter(torch.full((64, 64), start, device=group["params"][0].device))
        settings = {key: _TRIAL_SETTINGS.get(key, value) for key, value in group.items()}
        optimizer = new_optimizer(kind, settings, [weight])
        getattr(optimizer, "train", lambda: None)()  # as schedule-free optimizers demand
        for index, (changes, gradient) in enumerate(zip(steps, gradients, strict=True)):
            if index:
                between(optimizer, weight)
            optimizer.param_groups[0].update(changes)
            weight.grad = gradient.to(weight, copy=True)
            optimizer.step()
        return weight.detach()
    return None
