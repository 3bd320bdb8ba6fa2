"""Checkpoints under ``ModelParallelStrategy`` of an optimizer that has not stepped yet.

To learn the layout of its state, torch steps such an optimizer once on zero gradients. That step
counts towards Adam's bias correction. And torch leaves it out if there are gradients, as after a
skipped step or inside a window: the checkpoint then lacks entries, and never opens.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.gradients import optimized_parameters

_KEY = "lightning_efficient_unstepped_optimizers"  # part of the format: a list of indices
_KEPT: weakref.WeakSet[object] = weakref.WeakSet()


def keep_unstepped_optimizers(strategy: Any) -> None:
    """Save them with a placeholder state, and clear that after saving and after loading.

    This lasts as long as the strategy, because a script may save once ``fit`` has ended.
    """
    if strategy not in _KEPT:
        _KEPT.add(strategy)
        patches = Patches()
        patches.wrap(strategy, "optimizer_state", _with_placeholder)
        patches.wrap(strategy, "save_checkpoint", partial(_save, strategy))
        patches.wrap(strategy, "load_checkpoint", partial(_load, strategy))


def _save(
    strategy: Any, original: Callable[..., None], checkpoint: dict[str, Any], *a: Any, **k: Any
) -> None:
    unstepped = [index for index, each in enumerate(strategy.optimizers) if not each.state]
    has_mark = unstepped and "optimizer_states" in checkpoint
    original(checkpoint | {_KEY: unstepped} if has_mark else checkpoint, *a, **k)


def _load(strategy: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    checkpoint = original(*args, **kwargs)
    for index, optimizer in enumerate(strategy.optimizers):
        if index in checkpoint.get(_KEY, ()):
            optimizer.state.clear()
    return checkpoint


def _with_placeholder(original: Callable[[Optimizer], Any], optimizer: Optimizer) -> Any:
    inner, _ = torch_wrappers.wrapped_optimizer(optimizer)
    if inner.state:
        return original(optimizer)
    gradients = {parameter: parameter.grad for parameter in optimized_parameters(inner)}
    for parameter in gradients:
        parameter.grad = None
    try:
        return original(optimizer)
    finally:
        inner.state.clear()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
