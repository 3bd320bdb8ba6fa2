"""Moving gradients between scaled and true units, and letting no step use them unchecked."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_efficient._compat import fsdp, torch_ops, torch_wrappers
from lightning_efficient._compat.patches import Patches
from lightning_efficient._compat.torch_ops import largest_magnitudes, unscale_and_check
from lightning_efficient._shared.context import context_of, unwrap
from lightning_efficient._shared.gradients import (
    accelerator_of,
    gradient_values,
    optimized_parameters,
)
from lightning_efficient._shared.peers import Peers
from lightning_efficient._shared.sharding import named_parameters
from lightning_efficient.precision.accounting import CheckResult
from lightning_efficient.precision.fp32 import refuse_reduced_weights

_GUARDED: "weakref.WeakSet[ScaledGradients]" = weakref.WeakSet()
_IN_CHECKED_STEP = ContextVar("in_checked_step", default=False)


class ScaledGradients:
    """Knows the one factor that all gradients carry, whatever the scale does next."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._module = model, unwrap(model).module
        self._scale = self._scale_of_backward = 1.0
        self._are_unscaled = True
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._all_optimizers: Callable[[], Sequence[Optimizer]] | None = None
        self._is_sharded = context_of(model).look_for_sharding("LossScaler") is not None
        self._parameters = self._module_parameters()
        self._found: dict[int, Tensor] = {}  # by optimizer: 1 if unscaling met a non-finite value
        self._losses: list[Tensor] = []  # of the backward passes that the next check answers for
        self._losses_are_checked = False

    @property
    def scale(self) -> float:
        """The factor on ``.grad`` now."""
        return self._scale

    @property
    def scale_of_backward(self) -> float:
        """The factor in the latest backward pass."""
        return self._scale_of_backward

    @property
    def device(self) -> torch.device:
        """Where the model computes."""
        return accelerator_of(self._parameters)

    @property
    def is_sharded(self) -> bool:
        """Whether this rank holds only a shard of each gradient."""
        return self._is_sharded

    def restrict_to(self, optimizers: Callable[[], Sequence[Optimizer]]) -> None:
        """Leave alone the parameters that none of these optimizers holds."""
        self._all_optimizers = optimizers

    def index(self, optimizer: Optimizer) -> int:
        """A number for the optimizer, in order of first appearance."""
        if (reference := weakref.ref(optimizer)) not in self._optimizers:
            # A model may be sharded at any time before its optimizer is made.
            self._is_sharded = context_of(self._model).look_for_sharding("LossScaler") is not None
            if self._are_unscaled and self._all_optimizers is None:
                # Parameters outside the model were unknown until now, and so are still scaled.
                known = set(self._parameters)
                outside = [each for each in optimized_parameters(optimizer) if each not in known]
                torch_ops.multiply_all(gradient_values(outside), 1 / self._scale_of_backward)
                self._parameters += outside
            self._optimizers.append(reference)
        return self._optimizers.index(reference)

    def guard(self) -> None:
        """Until ``release``, refuse any optimizer that steps on them without the check."""
        _watch_all_optimizers()
        _GUARDED.add(self)

    def release(self) -> None:
        """Undo ``guard``."""
        _GUARDED.discard(self)

    def guarded(self) -> set[Tensor]:
        """The parameters whose gradients may be scaled, or may have overflowed."""
        groups = self._by_optimizer(with_rest=not self._are_unscaled)
        return {parameter for parameters in groups.values() for parameter in parameters}

    def before_backward(self, scale: float, loss: Tensor) -> None:
        """Bring earlier gradients to the ``scale`` of those about to be added to them."""
        if scale != self._scale:
            torch_ops.multiply_all(gradient_values(self._parameters), scale / self._scale)
        if self._is_sharded and scale != self._scale_of_backward:
            # What FSDP2 has yet to reduce is out of everybody's sight, and so is never unscaled.
            held = fsdp.held_gradients(self._module)
            torch_ops.multiply_all(held, scale / self._scale_of_backward)
        self._scale = self._scale_of_backward = scale
        self._are_unscaled = False
        self._found.clear()
        if self._losses_are_checked:
            self._losses, self._losses_are_checked = [], False
        self._losses.append(loss)

    def unscale(self, *, check: bool = False) -> None:
        """Restore true units, noting on the device which optimizers hold a non-finite value.

        With a scale of 1 there is nothing to do, unless ``check`` asks for the note.
        """
        if self._are_unscaled:
            return
        seen: dict[int, Tensor] = {}
        for index, parameters in self._by_optimizer(with_rest=True).items():
            earlier = len(seen)
            seen.update(zip(map(id, parameters), parameters, strict=True))
            own = list(seen.values())[earlier:]
            if check or self._scale != 1:
                found = self._unscale_and_check(own, 1 / self._scale)
                if len(own) == len(parameters):
                    self._found[index] = found
        self._parameters, self._scale, self._are_unscaled = list(seen.values()), 1.0, True

    def check(self, optimizer: Optimizer, *, again: bool, deferred: bool) -> "OverflowCheck":
        """Unscale, and agree with the other ranks on whether the step overflowed.

        Args:
            again: The user has seen the unscaled gradients, and may have changed them.
            deferred: The gradients will be gone by the time that the result is read.
        """
        index = self.index(optimizer)
        self.unscale()
        parameters = [each for each in optimized_parameters(optimizer) if each.grad is not None]
        found = self._found.pop(index, None) if parameters else None
        magnitudes = None
        if deferred and parameters:
            magnitudes = _magnitudes(parameters, self.device)
            now = (~magnitudes.isfinite()).any().float()
        elif found is None or again:
            now = self._unscale_and_check(parameters, 1.0)
        else:
            now = found
        found = now if found is None or found is now else torch.maximum(found, now)
        self._losses_are_checked = True
        return OverflowCheck(self._model, parameters, found, magnitudes, self._losses)

    def close(self) -> None:
        """Let go of the optimizers, and of all that it keeps on the device."""
        self.release()
        self._all_optimizers, self._found, self._losses = None, {}, []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_optimizers": [], "_found": {}}

    def _by_optimizer(self, *, with_rest: bool) -> dict[int, list[Tensor]]:
        if self._all_optimizers is not None:
            return {self.index(each): optimized_parameters(each) for each in self._all_optimizers()}
        living = {index: each() for index, each in enumerate(self._optimizers)}
        groups = {index: optimized_parameters(each) for index, each in living.items() if each}
        return groups | {-1: self._module_parameters()} if with_rest else groups

    def _module_parameters(self) -> list[Tensor]:
        if self._is_sharded:
            return list(named_parameters(self._module).values())
        return list(self._module.parameters())

    def _unscale_and_check(self, parameters: Sequence[Tensor], inverse_scale: float) -> Tensor:
        groups = defaultdict(list)
        for values in gradient_values(parameters):
            groups[values.device, values.dtype].append(values)
        home = self.device
        found = torch.zeros((), dtype=torch.float32, device=home)
        for (device, dtype), tensors in groups.items():
            if dtype == torch.float16:  # thawed since the start. Unscaled, small values would be 0
                refuse_reduced_weights(self._module)
            found = found.to(device)
            unscale_and_check(tensors, inverse_scale, found)
        return found.to(home)


class OverflowCheck:
    """One collective's result for one optimizer. It stays on the device until somebody asks.

    Attributes:
        overflowed: A flag on the device, equal on all ranks.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[Tensor],
        found: Tensor,
        magnitudes: Tensor | None,
        losses: Sequence[Tensor],
    ) -> None:
        self._model, self._parameters, self._magnitudes = model, parameters, magnitudes
        self._context, self._has_loss = context_of(model), bool(losses)
        self._world_size, self._device = self._context.world_size, found.device
        values = torch.stack([loss.to(found) for loss in losses] or [torch.zeros_like(found)])
        figures = torch.stack([found, (~values.isfinite()).any().to(found), values[-1]])
        self._figures = self._context.peers(self._device).sum(figures)
        self.overflowed = self._figures[0] > 0
        self._copied = None
        if magnitudes is None:
            _ = self.result  # now, while the gradients can still show which of them overflowed
        elif figures.is_cuda:
            # Reading later would also wait for all the work that has been queued in between.
            self._figures = self._figures.to("cpu", non_blocking=True)
            self._copied = torch.cuda.current_stream(self._device).record_event()

    @property
    def is_read(self) -> bool:
        """Whether the host has the result."""
        return "result" in vars(self)

    @cached_property
    def result(self) -> CheckResult:
        """The result on the host. Read it before the next backward pass."""
        if self._copied is not None:
            self._copied.synchronize()
        overflows, bad_losses, loss_sum = self._figures.tolist()
        culprits = self._culprits() if overflows else ()
        return CheckResult(
            has_gradients=bool(self._parameters or overflows),
            overflowed=overflows > 0,
            loss_was_finite=bad_losses == 0,
            last_loss=loss_sum / self._world_size if self._has_loss else None,
            parameters=culprits,
        )

    def _culprits(self) -> Sequence[str]:
        sources, sharding = self._context.overflow_sources, self._context.sharding
        if not self._parameters or (sources and sharding is None):
            return sources
        if self._magnitudes is None:
            self._magnitudes = _magnitudes(self._parameters, self._device)
        flags = (~self._magnitudes.isfinite()).float()
        if sharding is not None:  # any one shard may hold the overflow
            Peers(sharding.shard_group).sum(flags)
        named = named_parameters(unwrap(self._model).module)
        names = {id(each): name for name, each in named.items()}
        return sources or [
            names.get(id(parameter), "(outside the module)")
            for parameter, has_overflowed in zip(self._parameters, flags.tolist(), strict=True)
            if has_overflowed
        ]


def inner_optimizer(optimizer: Optimizer) -> Optimizer:
    """The optimizer itself, if it comes in a Trainer's or Fabric's wrapper."""
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"`optimizer` must be a torch optimizer, got {optimizer!r}.")
    inner, plugin = torch_wrappers.wrapped_optimizer(optimizer)
    if getattr(plugin, "scaler", None) is not None or hasattr(plugin, "loss_scale"):
        raise ValueError(
            f"LossScaler cannot share an optimizer with {type(plugin).__name__}, which also scales "
            "the loss. Leave the `precision` of Fabric or the Trainer at its default, with no "
            "precision plugin, and run forward passes inside `scaler.autocast()`."
        )
    return inner


@contextmanager
def checked_step(optimizer: Optimizer, skip_if: Tensor | None) -> Iterator[None]:
    """Let the optimizer step, and those inside it. ``skip_if`` is a flag on the device."""
    patches, token = Patches(), _IN_CHECKED_STEP.set(True)
    if skip_if is not None:
        patches.replace(optimizer, "found_inf", skip_if.float())
    try:
        yield
    finally:
        patches.restore()
        _IN_CHECKED_STEP.reset(token)


@cache
def _watch_all_optimizers() -> None:
    # A wrapper may hide its inner optimizer anywhere, so only the global hook is sure to see it.
    register_optimizer_step_pre_hook(_refuse_unchecked_step)


def _refuse_unchecked_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or _IN_CHECKED_STEP.get():
        return
    for gradients in list(_GUARDED):
        if not gradients.guarded().isdisjoint(optimized_parameters(optimizer)):
            if fsdp.is_creating_optimizer_state():  # on zeros of its own
                return
            raise RuntimeError(
                f"{type(optimizer).__name__}.step() was called directly, so loss scaling could not "
                "skip an overflow. Call `scaler.step(optimizer)` or, under LossScalingPrecision, "
                "`step()` of the optimizer that `self.optimizers()` returns, not of one inside it. "
                "For a wrapper that steps in another method, such as SAM's `second_step()`, drop "
                "loss scaling and use plain autocast: `precision='bf16-mixed'`."
            )


def _magnitudes(parameters: Sequence[Tensor], device: torch.device) -> Tensor:
    values = [each if each.numel() else each.new_zeros(1) for each in gradient_values(parameters)]
    return largest_magnitudes(values, device)
