"""What suits each optimizer: a relative or an absolute threshold, and which betas."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_efficient import _private
from lightning_efficient._gradients import optimized_parameters
from lightning_efficient.compression.rules import FixedThreshold
from lightning_efficient.compression.settings import Settings

_ADAMS = (optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam)
_OTHER_NORMALIZERS = (optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.RMSprop)

# The shortest memory that Adam's second moment may have, as a share of the wait between arrivals.
_LEAST_MEMORY = 0.25


class Treatment(NamedTuple):
    """How compression treats one parameter group.

    An optimizer that gives every entry a step of like size needs small gradients to get their
    turn, which a relative threshold ensures. SGD needs the largest first, or it can diverge.
    """

    relative: bool
    adjusts_betas: bool
    is_measured: bool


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
    rule = settings.threshold
    if unmeasured and not (isinstance(rule, FixedThreshold) and rule.threshold == 0):
        warnings.warn(
            f"Gradient compression has not been measured to train well with "
            f"{' or '.join(unmeasured)}; with Lion, Muon and schedule-free AdamW the loss ends 6 "
            "to 22% higher. Use Adam, AdamW or SGD, or keep this optimizer and send every entry "
            "in half the bytes with `threshold=0, encoding='bfloat16'`.",
            stacklevel=2,
        )
    if settings.relative is not None:
        return set(parameters if settings.relative else ())
    # A parameter that is thawed later tends to join the first optimizer.
    usual = next(iter(choices.values()), False)
    return {name for name, parameter in parameters.items() if choices.get(id(parameter), usual)}


def _innermost(optimizer: Any, *outer: Optimizer) -> list[Optimizer]:
    """The optimizers that do the work, inside wrappers such as ZeRO's, SAM's and Lightning's."""
    held = [value for value in vars(optimizer).values() if isinstance(value, Optimizer | list)]
    candidates = [
        item for value in held for item in (value if isinstance(value, list) else [value])
    ]
    outer = (optimizer, *outer)
    inner = [each for each in candidates if isinstance(each, Optimizer) and each not in outer]
    return list(dict.fromkeys(e for each in inner for e in _innermost(each, *outer))) or [optimizer]


def _groups_and_steppers(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], Optimizer]]:
    """A wrapper's own groups, because under ZeRO the inner ones differ from rank to rank."""
    inner = _innermost(optimizer)
    steppers = {id(parameter): each for each in inner for parameter in optimized_parameters(each)}
    for group in optimizer.param_groups:
        if group["params"]:
            yield group, steppers.get(id(group["params"][0]), inner[0])


def _steps_like_adam(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Try a new optimizer of this class and group beside Adam. Betas alone fit Lion as well."""
    if not (group["params"] and isinstance(betas := group.get("betas"), Sequence)):
        return False
    generator = torch.Generator().manual_seed(0)
    # Large enough for 8-bit optimizers to quantize their state.
    gradients = torch.randn(6, 64, 64, generator=generator, device="cpu").to(
        group["params"][0].device
    )
    trial = {"lr": 1e-3, "weight_decay": 0.0, "eps": 1e-8}

    def travel(build: Callable[[dict[str, Any]], Optimizer]) -> Tensor:
        weight = torch.nn.Parameter(torch.zeros_like(gradients[0]))
        stepper = build({"params": [weight]})
        for step, gradient in enumerate(gradients):
            # A change on the way shows that the betas of a group are read on every step.
            stepper.param_groups[0]["betas"] = (0.9 if step < 3 else 0.0, 0.99, *betas[2:])
            weight.grad = gradient.clone()
            stepper.step()
        return weight.detach()

    def build_theirs(own: dict[str, Any]) -> Optimizer:
        settings = {key: trial.get(key, value) for key, value in group.items()} | own
        accepted = inspect.signature(type(optimizer)).parameters.keys() - {"params"}
        arguments: Any = {key: value for key, value in settings.items() if key in accepted}
        return type(optimizer)([settings], **arguments)

    with (
        contextlib.suppress(Exception),  # an optimizer that cannot be tried is not known to be Adam
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng([]),
        torch.enable_grad(),
    ):
        expected = travel(lambda own: optim.Adam([own | trial]))
        return bool((travel(build_theirs) - expected).norm() < 0.1 * expected.norm())
    return False


def compressed_betas(beta1: float, beta2: float, density: float) -> tuple[float, float]:
    """The betas to use when each entry arrives about once in ``1 / density`` steps.

    Momentum delays a gradient by ``beta1 / (1 - beta1)`` steps. The wait in the residual counts
    toward that delay, or the two add up and training suffers. A second moment that forgets an entry
    long before its next arrival would normalise every arrival to the same, too small, step.
    """
    wait = (1 - density) / max(density, 1e-4)
    delay = max(beta1 / (1 - beta1) - wait, 0.0)
    return delay / (1 + delay), max(beta2, 1 - 1 / (1 + _LEAST_MEMORY * wait))


class BetaOverride:
    """Swaps the betas only while the optimizer updates weights.

    Schedulers, loggers and checkpoints run outside that moment, so they see the user's values.
    """

    def __init__(self, density: Callable[[], float]) -> None:
        self._density = density
        self._has_adjusted = False
        self._originals: list[tuple[dict[str, Any], Any]] = []
        self._is_adam: dict[tuple[Optimizer, int], bool] = {}  # by the index of the group
        self._handles: dict[Optimizer, list[RemovableHandle]] = {}

    @property
    def has_adjusted(self) -> bool:
        """Whether any update has used other betas than the user's."""
        return self._has_adjusted

    def watch(self, optimizer: Optimizer) -> None:
        """Adjust those of its groups that step like Adam."""
        if optimizer in self._handles:
            return
        self._handles[optimizer] = []
        for inner in _innermost(optimizer):
            if _private.takes_step_hooks(inner) and not self._handles.get(inner):
                self._handles[inner] = [
                    inner.register_step_pre_hook(self._before_step),
                    inner.register_step_post_hook(lambda *_: self._restore()),
                    inner.register_state_dict_post_hook(self._save_originals),
                ]

    def remove(self) -> None:
        """Leave the optimizers as they were."""
        self._restore()
        self._is_adam.clear()
        while self._handles:
            for handle in self._handles.popitem()[1]:
                handle.remove()

    def _save_originals(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """A signal can save a checkpoint in the middle of an update."""
        originals = {id(group): betas for group, betas in self._originals}
        for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
            if id(group) in originals:
                saved["betas"] = originals[id(group)]

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._swap(optimizer)
            return None

        # Lightning runs the whole training step in this closure.
        def closure_then_swap() -> Any:
            result = closure()
            self._swap(optimizer)
            return result

        return args[:1], {**kwargs, "closure": closure_then_swap}

    def _swap(self, optimizer: Optimizer) -> None:
        self._restore()  # in case the previous step raised, or a subclass steps its base class
        density = self._density()
        for index, group in enumerate(optimizer.param_groups if density < 1 else ()):
            if (optimizer, index) not in self._is_adam:
                self._is_adam[optimizer, index] = treatment_of(optimizer, group).adjusts_betas
            if not self._is_adam[optimizer, index]:
                continue
            self._has_adjusted = True
            originals = group["betas"]
            self._originals.append((group, originals))
            adjusted = compressed_betas(float(originals[0]), float(originals[1]), density)
            group["betas"] = tuple(
                torch.full_like(old, new) if isinstance(old, Tensor) else new
                for old, new in zip(originals, (*adjusted, *originals[2:]), strict=True)
            )

    def _restore(self) -> None:
        for group, betas in self._originals:
            group["betas"] = betas
        self._originals.clear()
