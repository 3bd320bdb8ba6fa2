"""Stepping an optimizer so that no overflow reaches the weights."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._compat.fsdp import is_creating_optimizer_state
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.gradients import optimized_parameters
from lightning_efficient.precision.gradients import ScaledGradients

_GUARDED: weakref.WeakSet[ScaledGradients] = weakref.WeakSet()
_IN_CHECKED_STEP = ContextVar("in_checked_step", default=False)


def guard(gradients: ScaledGradients) -> None:
    """Until ``release``, refuse any optimizer that steps on these gradients without the check."""
    _watch_all_optimizers()
    _GUARDED.add(gradients)


def release(gradients: ScaledGradients) -> None:
    """Undo ``guard``."""
    _GUARDED.discard(gradients)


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


@cache
def _watch_all_optimizers() -> None:
    # A wrapper may hide its inner optimizer anywhere, so only the global hook is sure to see it.
    register_optimizer_step_pre_hook(_refuse_unchecked_step)


def _refuse_unchecked_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or _IN_CHECKED_STEP.get():
        return
    for gradients in list(_GUARDED):
        if not gradients.guarded().isdisjoint(optimized_parameters(optimizer)):
            if is_creating_optimizer_state():  # on zeros of its own
                return
            raise RuntimeError(
                f"{type(optimizer).__name__}.step() was called directly, so loss scaling could not "
                "skip an overflow. Call `scaler.step(optimizer)` or, under LossScalingPrecision, "
                "`step()` of the optimizer that `self.optimizers()` returns, not of one inside it. "
                "For a wrapper that steps in another method, such as SAM's `second_step()`, drop "
                "loss scaling and use plain autocast: `precision='bf16-mixed'`."
            )
