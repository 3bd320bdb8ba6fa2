"""Checkpoints under ``ModelParallelStrategy`` of an optimizer that has not stepped yet.

To learn the layout of its state, torch steps such an optimizer once on zero gradients. That step
counts towards Adam's bias correction. And torch leaves it out if there are gradients, as after a
skipped step or inside a window: the checkpoint then lacks entries, and never opens.
"""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.optim import Optimizer

from lightning_efficient import _private
from lightning_efficient._gradients import optimized_parameters
from lightning_efficient._patches import Patches
from lightning_efficient.trainer.namespaces import is_instance

_KEY = "lightning_efficient_unstepped_optimizers"  # part of the format: a list of indices


def keep_unstepped_optimizers(trainer: Trainer, patches: Patches) -> None:
    """Save them with a placeholder state, and clear that after saving and after loading."""
    if not is_instance(trainer.strategy, ModelParallelStrategy):
        return

    def save(original: Callable[..., None], checkpoint: dict[str, Any], *a: Any, **k: Any) -> None:
        unstepped = [index for index, each in enumerate(trainer.optimizers) if not each.state]
        has_mark = unstepped and "optimizer_states" in checkpoint
        original(checkpoint | {_KEY: unstepped} if has_mark else checkpoint, *a, **k)

    def load(original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = original(*args, **kwargs)
        for index in checkpoint.get(_KEY, ()):
            trainer.optimizers[index].state.clear()
        return checkpoint

    patches.wrap(trainer.strategy, "optimizer_state", _with_placeholder)
    patches.wrap(trainer.strategy, "save_checkpoint", save)
    patches.wrap(trainer.strategy, "load_checkpoint", load)


def _with_placeholder(original: Callable[[Optimizer], Any], optimizer: Optimizer) -> Any:
    inner, _ = _private.wrapped_optimizer(optimizer)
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
