"""Activation checkpointing for a plain loop."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._shared.arguments import check_choice, check_flag
from lightning_efficient._shared.context import (
    unwrap,
)
from lightning_efficient._shared.selectors import Selectors
from lightning_efficient.activations.blocks import check_modules
from lightning_efficient.activations.handle import CheckpointHandle
from lightning_efficient.activations.planner.budget import (
    TrainingLoop,
    check_budget,
)
from lightning_efficient.activations.planner.predict import Cleared


def checkpoint_modules(
    model: nn.Module,
    modules: Selectors | None = None,
    *,
    memory_budget: int | float | str | None = None,
    step: Callable[[], Tensor] | None = None,
    device_memory: int | float | str | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    accumulates: bool | None = None,
    reduce_scatter: Literal["micro_batch", "window"] = "micro_batch",
    verify: bool = True,
) -> CheckpointHandle:
    """Make submodules of ``model`` recompute their activations during the backward pass.

    Gradients, buffers, random state and parameter names stay those of the unwrapped model.

    Args:
        model: A plain, DDP, sharded or Fabric module, or a LightningModule. It is changed in place.
        modules: Module classes and name globs. None finds the repeated blocks.
        memory_budget: The most that activations, gradients and temporaries may take: "auto" (what
            the device has left), a size such as "6GiB", or a share such as "50%" of the peak
            without checkpointing. None recomputes every block in full.
        step: A function of no arguments that returns the loss of the largest batch, and does not
            call backward. It is rehearsed a few times, now, to make and measure the plan.
        device_memory: The total from which "auto" subtracts, such as "24GiB". It implies "auto".
        optimizer: One or several, so that the budget allows for their memory. A LightningModule's
            are found without it. Otherwise "auto" assumes AdamW.
        accumulates: Whether a forward pass may find gradients in ``.grad``. None allows for that,
            and False saves recomputation in a loop that always frees them first.
        reduce_scatter: As for ``accumulate``. "window" allows for the whole gradients that a
            sharded model keeps while its reduction is put off.
        verify: Raise if a block's second run differs from its first.

    Returns:
        A handle whose ``plan`` prints as a table, and whose ``remove()`` restores the model.
    """
    budget = check_budget(memory_budget, device_memory)
    example = "such as `step=lambda: loss_fn(model(batch))`"
    if step is None and budget is not None:
        raise ValueError(f"`memory_budget` needs a `step` to rehearse, {example}.")
    if step is not None and not callable(step):
        raise TypeError(f"`step` must be a function of no arguments, {example}, got {step!r}.")
    cleared: Cleared | None = None
    if accumulates is not None:
        cleared = "never" if check_flag("accumulates", accumulates) else "before forward"
    check_choice("reduce_scatter", reduce_scatter, ("micro_batch", "window"))
    by_window = reduce_scatter == "window"
    loop = TrainingLoop(cleared, _optimizers_of(model, optimizer), keeps_whole_gradients=by_window)
    handle = CheckpointHandle(model, check_modules(modules), budget, check_flag("verify", verify))
    try:
        handle.hook_calls()
        if step is not None and not handle.plan_for(step, loop=loop):
            raise ValueError(f"`step` must return a loss with gradients for `model`, {example}.")
        if not handle.plan.chunks_logits:
            handle.unhook_calls()
    except BaseException:
        handle.remove()
        raise
    return handle


def _optimizers_of(model: nn.Module, given: object) -> list[Optimizer]:
    if given is None:
        return list(getattr(torch_wrappers.trainer_of(unwrap(model).module), "optimizers", ()))
    optimizers: list[Any] = list(given) if isinstance(given, Sequence) else [given]
    if not all(hasattr(each, "param_groups") for each in optimizers):
        raise TypeError(f"`optimizer` must be an optimizer, a list of them or None, got {given!r}.")
    return optimizers
