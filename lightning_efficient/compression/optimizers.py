"""What suits each optimizer: a relative or an absolute threshold, and which betas."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from lightning_efficient._shared.gradients import optimized_parameters
from lightning_efficient.compression.override import Changes, innermost
from lightning_efficient.compression.settings import Settings

_ADAMS = (optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam)
_OTHER_NORMALIZERS = (optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.RMSprop)

# The shortest memory that Adam's second moment may have, as a share of the wait between arrivals.
_LEAST_MEMORY = 0.25

TRIAL_LR = 1e-3
_TRIAL = {"lr": TRIAL_LR, "weight_decay": 0.0, "eps": 1e-8}  # Adam's defaults


class Treatment(NamedTuple):
    """How compression treats one parameter group.

    An optimizer that gives every entry a step of like size needs small gradients to get their
    turn, which a relative threshold ensures. SGD needs the largest first, or it can diverge.
    """

    relative: bool
    adjusts_betas: bool
    is_measured: bool


def as_optimizers(given: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    """The ``optimizer`` argument as a list."""
    optimizers = list(given) if isinstance(given, Sequence) else [] if given is None else [given]
    if not all(hasattr(each, "param_groups") for each in optimizers):
        raise TypeError(f"`optimizer` must be an optimizer, a list of them or None, got {given!r}.")
    return optimizers


def treatment_of(optimizer: Optimizer, group: dict[str, Any]) -> Treatment:
    """Decide for one group of an optimizer that wraps no other."""
    if isinstance(optimizer, _ADAMS) or _steps_like_adam(optimizer, group):
        return Treatment(relative=True, adjusts_betas=True, is_measured=True)
    normalizes = "betas" in group or isinstance(optimizer, _OTHER_NORMALIZERS)
    return Treatment(normalizes, adjusts_betas=False, is_measured=isinstance(optimizer, optim.SGD))


def relative_parameters(
    optimizers: Sequence[Optimizer], parameters: Mapping[str, Tensor], settings: Settings
) -> set[str]:
    """The names of those that get a relative threshold. Warns of optimizers that may suffer."""
    choices: dict[int, bool] = {}
    unmeasured: dict[str, None] = {}
    for optimizer in optimizers:
        for group, inner in _groups_and_steppers(optimizer):
            treatment = treatment_of(inner, group)
            choices |= dict.fromkeys(map(id, group["params"]), treatment.relative)
            if not treatment.is_measured:
                unmeasured[type(inner).__name__] = None
    if unmeasured and settings.holds_back:
        warnings.warn(
            f"Gradient compression has not been measured to train well with "
            f"{' or '.join(unmeasured)}; with Lion, Muon and schedule-free AdamW the loss ends 6 "
            "to 22% higher. Use `UpdateCompression` or `compress_updates` instead, or send every "
            "entry in half the bytes with `threshold=0, encoding='bfloat16'`.",
            stacklevel=2,
        )
    if settings.relative is not None:
        return set(parameters if settings.relative else ())
    # A parameter that is thawed later tends to join the first optimizer.
    usual = next(iter(choices.values()), False)
    return {name for name, parameter in parameters.items() if choices.get(id(parameter), usual)}


def _groups_and_steppers(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], Optimizer]]:
    """A wrapper's own groups, because under ZeRO the inner ones differ from rank to rank."""
    inner = innermost(optimizer)
    steppers = {id(parameter): each for each in inner for parameter in optimized_parameters(each)}
    for group in optimizer.param_groups:
        if group["params"]:
            yield group, steppers.get(id(group["params"][0]), inner[0])


def _steps_like_adam(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Try a new optimizer of this class and group beside Adam. Betas alone fit Lion as well."""
    if not (group["params"] and isinstance(betas := group.get("betas"), Sequence)):
        return False
    # A change on the way shows that the betas of a group are read on every step.
    steps = [{"betas": (beta1, 0.99, *betas[2:])} for beta1 in (0.9, 0.9, 0.9, 0.0, 0.0, 0.0)]
    theirs = trial_travel(type(optimizer), group, steps)
    expected = trial_travel(optim.Adam, {"params": group["params"]}, steps)
    if theirs is None or expected is None:
        return False
    return bool((theirs - expected).norm() < 0.1 * expected.norm())


def trial_travel(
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
        settings = {key: _TRIAL.get(key, value) for key, value in group.items()}
        accepted = inspect.signature(kind).parameters.keys() - {"params"}
        arguments: Any = {key: value for key, value in settings.items() if key in accepted}
        settings.pop("param_names", None)
        stepper = kind([settings | {"params": [weight]}], **arguments)
        getattr(stepper, "train", lambda: None)()  # as schedule-free optimizers demand
        for index, (changes, gradient) in enumerate(zip(steps, gradients, strict=True)):
            if index:
                between(stepper, weight)
            stepper.param_groups[0].update(changes)
            weight.grad = gradient.to(weight, copy=True)
            stepper.step()
        return weight.detach()
    return None


def compressed_betas(beta1: float, beta2: float, density: float) -> tuple[float, float]:
    """The betas to use when each entry arrives about once in ``1 / density`` steps.

    Momentum delays a gradient by ``beta1 / (1 - beta1)`` steps. The wait in the residual counts
    toward that delay, or the two add up and training suffers. A second moment that forgets an entry
    long before its next arrival would normalise every arrival to the same, too small, step.
    """
    wait = (1 - density) / max(density, 1e-4)
    delay = max(beta1 / (1 - beta1) - wait, 0.0)
    return delay / (1 + delay), max(beta2, 1 - 1 / (1 + _LEAST_MEMORY * wait))


def beta_changes(
    optimizer: Optimizer, group: dict[str, Any], density: Callable[[], float]
) -> Changes:
    """For a ``StepOverride``: the betas that suit the density, if the group steps like Adam."""
    is_adam = functools.cache(lambda: treatment_of(optimizer, group).adjusts_betas)

    def changes(settings: Mapping[str, Any]) -> dict[str, Any]:
        if (sent := density()) >= 1 or not is_adam():
            return {}
        beta1, beta2, *others = settings["betas"]
        return {"betas": (*compressed_betas(float(beta1), float(beta2), sent), *others)}

    return changes
