"""The checkpointed blocks of one model, and the plans that they follow."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_efficient._arguments import check_flag
from lightning_efficient._context import context_of, unwrap
from lightning_efficient._selectors import Selector, Selectors
from lightning_efficient._structures import leaves
from lightning_efficient.activations.blocks import check_modules, choose_blocks
from lightning_efficient.activations.budget import Budget, parse_budget
from lightning_efficient.activations.extent import Extent, extent_of
from lightning_efficient.activations.plan import Plan, make_plan
from lightning_efficient.activations.sandbox import probe_step
from lightning_efficient.activations.wrap import CheckpointedForward, warn_unwrapped


class CheckpointHandle:
    """What ``checkpoint_modules`` returns.

    Attributes:
        forwards: The wrapped blocks' forward methods, by the names of the blocks.
    """

    def __init__(
        self,
        model: nn.Module,
        selectors: Sequence[Selector] | None,
        budget: Budget | None,
        verify: bool,
    ) -> None:
        self._model, self._budget, self._verify = unwrap(model).module, budget, verify
        try:
            blocks = choose_blocks(self._model, selectors)
        except ValueError:
            if selectors is None or model is self._model:
                raise
            blocks = choose_blocks(model, selectors)  # names may start with a wrapper's prefix
        for name, block in list(blocks.items()):
            if any(isinstance(module, torch.jit.ScriptModule) for module in block.modules()):
                cause = "TorchScript hides a module's state, so it cannot be rewound"
                warn_unwrapped(name, cause, "Use the module without `torch.jit.script`")
                del blocks[name]
        self.forwards = {
            name: CheckpointedForward.attach(name, block, verify) for name, block in blocks.items()
        }
        self._plans: list[tuple[Extent, Plan]] = []
        self._plan: Plan | None = None
        self._parameters: list[nn.Parameter] = []

    @property
    def plan(self) -> Plan:
        """The plan in force, which prints as a table."""
        return self._plan or Plan({name: each.choice for name, each in self.forwards.items()})

    def plan_for(self, step: Callable[..., Tensor | None], *batch: Any) -> bool:
        """Follow a plan that fits ``step(*batch)``, and return whether it had to be made.

        A step that returns no loss with gradients tells nothing: every block then recomputes.
        """
        self._parameters = self._parameters or list(self._model.parameters())
        extent = extent_of(batch[0] if len(batch) == 1 else batch)
        # Unfreezing a layer makes a step larger, just as more samples do.
        extent.update(id(parameter) for parameter in self._parameters if parameter.requires_grad)
        for covered, plan in reversed(self._plans if batch else []):
            if extent <= covered:
                if plan is not self._plan:
                    plan.apply(self.forwards)
                self._plan = plan
                return False
        self.check_can_plan()
        # A forward pass opens a loss scaler's window, so the scaler is rewound too.
        others = [context_of(self._model).scaler, *_held(step)]
        probe = functools.partial(probe_step, self._model, step, batch=batch, others=others)
        devices = [parameter.device for parameter in self._model.parameters()]
        device = max(devices, key=lambda each: each.type != "cpu", default=torch.device("cpu"))
        self._plan = make_plan(probe, self.forwards, self._budget, device)
        if self._plan is None:
            return False
        self._plans.append((extent, self._plan))
        for forward in self.forwards.values():
            forward.verify_again()
        return True

    def check_can_plan(self) -> None:
        """Refuse a model whose first step cannot be undone."""
        if any(map(is_lazy, self._model.parameters())):
            raise ValueError(
                "Activation checkpointing cannot plan for lazy modules that are not initialized. "
                "Run one forward pass first."
            )

    def remove(self) -> None:
        """Restore the modules, except those that another handle still checkpoints."""
        self._plan = self.plan
        for forward in self.forwards.values():
            forward.detach(self._verify)
        self.forwards, self._plans, self._parameters = {}, [], []


def checkpoint_modules(
    model: nn.Module,
    modules: Selectors | None = None,
    *,
    memory_budget: int | float | str | None = None,
    step: Callable[[], Tensor] | None = None,
    verify: bool = True,
) -> CheckpointHandle:
    """Make submodules of ``model`` recompute their activations during the backward pass.

    Gradients, buffers, random state and parameter names stay those of the unwrapped model.

    Args:
        model: A plain, DDP or Fabric module, or a LightningModule. It is changed in place.
        modules: Module classes and name globs. None finds the repeated blocks.
        memory_budget: The most that a step may allocate for activations and gradients: bytes, a
            size such as "6GiB", or a share such as "50%" of the peak without checkpointing. None
            recomputes every block in full.
        step: A function of no arguments that returns the loss of the largest batch, and does not
            call backward. It is rehearsed a few times, now, to make and measure the plan.
        verify: On the first steps, raise if a block's second run differs from its first.

    Returns:
        A handle whose ``plan`` prints as a table, and whose ``remove()`` restores the model.
    """
    budget = None if memory_budget is None else parse_budget(memory_budget)
    example = "such as `step=lambda: loss_fn(model(batch))`"
    if step is None and budget is not None:
        raise ValueError(f"`memory_budget` needs a `step` to rehearse, {example}.")
    if step is not None and not callable(step):
        raise TypeError(f"`step` must be a function of no arguments, {example}, got {step!r}.")
    handle = CheckpointHandle(model, check_modules(modules), budget, check_flag("verify", verify))
    try:
        if step is not None and not handle.plan_for(step):
            raise ValueError(f"`step` must return a loss with gradients for `model`, {example}.")
    except BaseException:
        handle.remove()
        raise
    return handle


def _held(step: Any) -> list[Any]:
    """The batches that a function refers to, which it may change as it would an argument."""
    if isinstance(step, functools.partial):
        return [*step.args, *step.keywords.values(), *_held(step.func)]
    if not inspect.isfunction(step):
        return []
    try:
        names = inspect.getclosurevars(step)
    except ValueError:  # a variable that has no value yet
        return []
    values = *names.nonlocals.values(), *names.globals.values(), *(step.__defaults__ or ())
    return [value for value in values if any(isinstance(leaf, Tensor) for leaf in leaves(value))]
