"""The checkpointed blocks of one model, and the plans that they follow."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._shared.arguments import check_choice, check_flag
from lightning_efficient._shared.context import SplitsBatches, StepContext, context_of, unwrap
from lightning_efficient._shared.gradients import accelerator_of
from lightning_efficient._shared.selectors import Selector, Selectors
from lightning_efficient._shared.sharding import named_parameters
from lightning_efficient.activations.blocks import check_modules, choose_blocks
from lightning_efficient.activations.planner.batches import SplittableBatch
from lightning_efficient.activations.planner.budget import (
    AutoBudget,
    Budget,
    MemoryAccounting,
    TrainingLoop,
    check_budget,
)
from lightning_efficient.activations.planner.failures import keeping_interrupts
from lightning_efficient.activations.planner.plan import Plan
from lightning_efficient.activations.planner.planning import Planner
from lightning_efficient.activations.planner.predict import Cleared
from lightning_efficient.activations.planner.rehearse import referred_batches, rehearse_step
from lightning_efficient.activations.planner.tracker import Tracker
from lightning_efficient.activations.verify import check_arrived
from lightning_efficient.activations.wrap import CheckpointedForward, warn_unwrapped

_PIECE = "Activation checkpointing"
_SETTLING_STEPS = 3


class CheckpointHandle:
    """What ``checkpoint_modules`` returns.

    Attributes:
        forwards: The wrapped blocks' forward methods, by the names of the blocks.
    """

    def __init__(
        self,
        model: nn.Module,
        selectors: Sequence[Selector] | None,
        budget: Budget | AutoBudget | None,
        verify: bool,
    ) -> None:
        context_of(model).require("Activation checkpointing")
        self._model, self._verify = unwrap(model).module, verify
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
        self._blocks, self._accounting = blocks, MemoryAccounting(model, budget)
        self._planner: Planner | None = None
        self._plan: Plan | None = None
        self._parameters: list[Tensor] = []
        self._conditions: Hashable = None

    @property
    def plan(self) -> Plan:
        """The plan in force, which prints as a table."""
        plan = self._plan or Plan({name: each.choice for name, each in self.forwards.items()})
        idle = frozenset(
            name for name, each in self.forwards.items() if each.has_gradients is False
        )
        # If no block has had gradients, the model has only been evaluated so far.
        if idle and any(each.has_gradients for each in self.forwards.values()):
            return replace(plan, without_gradients=idle)
        return plan

    @property
    def times_planned(self) -> int:
        """How often the step has been rehearsed for a new plan."""
        return 0 if self._planner is None else self._planner.times_planned

    @property
    def can_spare_gradients(self) -> bool:
        """Whether rehearsals have shown that the step does not look at the last step's."""
        return self._planner is not None and self._planner.reads_gradients is False

    @keeping_interrupts()
    def plan_for(
        self, step: Callable[..., Any], *batch: Any, loop: TrainingLoop | None = None
    ) -> bool:
        """Follow a plan that fits ``step(*batch)``, and return whether it had to be rehearsed.

        A step that returns no loss with gradients tells nothing: every block then recomputes.
        """
        context, is_first = context_of(self._model), self._planner is None
        if batch and context.splitter is not None:
            if is_first:
                self.check_can_plan()
            context.splitter.examine(step, *batch)
        planner = self._planner_under(loop or TrainingLoop(), context.splitter)

        def rehearse(tracker: Tracker, arguments: tuple[Any, ...]) -> None:
            # A forward pass opens a loss scaler's window, so the scaler is rewound too.
            rehearse_step(
                self._model, step, tracker, arguments, [context.scaler, *referred_batches(step)]
            )

        before, parts = planner.times_planned, SplittableBatch(batch, context.splitter)
        is_joint = is_first and context.sharding is not None
        with _failing_together(context, self._parameters) if is_joint else nullcontext():
            self._plan = planner.plan_for(rehearse, parts)
        if self._plan is not None:
            self._plan.apply(self.forwards)
            if parts.is_open_to_choice:
                context.planned_part_size = self._plan.micro_batch_size
        return planner.times_planned > before

    def _planner_under(self, loop: TrainingLoop, splitter: SplitsBatches | None) -> Planner:
        self._parameters = self._parameters or list(named_parameters(self._model).values())
        way = None if splitter is None else (splitter.cuts_inside, splitter.obstacle)
        trained = frozenset(id(each) for each in self._parameters if each.requires_grad), way
        size = None if splitter is None else splitter.size
        # Optimizers and other pieces settle in their first steps, and are not asked after those.
        conditions = trained, size, loop.cleared, min(loop.steps, _SETTLING_STEPS)
        if self._planner is None or conditions != self._conditions:
            self.check_can_plan()
            device = accelerator_of(self._parameters)
            if self._planner is None:
                is_sharded = context_of(self._model).sharding is not None
                self._planner = Planner(
                    self._blocks, self.forwards, self._accounting, device, is_sharded
                )
            self._planner.note_conditions(trained, (size, self._accounting.update(loop, device)))
            self._conditions = conditions
        return self._planner

    def check_can_plan(self) -> None:
        """Refuse a model whose first step cannot be undone."""
        context_of(self._model).require("Planning for a memory budget")
        context_of(self._model).look_for_sharding(_PIECE)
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
        if self._planner is not None:
            context_of(self._model).planned_part_size = None
        self.forwards, self._blocks, self._planner, self._parameters = {}, {}, None, []
        check_arrived(wait=True)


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
        if step is not None and not handle.plan_for(step, loop=loop):
            raise ValueError(f"`step` must return a loss with gradients for `model`, {example}.")
    except BaseException:
        handle.remove()
        raise
    return handle


@contextmanager
def _failing_together(context: StepContext, parameters: Sequence[Tensor]) -> Iterator[None]:
    """For the first plan, which all ranks make at once. Only one's batch may be too large."""

    def failures_given(has_failed: bool) -> list[float]:
        with context.together():
            return context.peers(accelerator_of(parameters)).gather([has_failed])[0]

    try:
        yield
    except Exception:
        failures_given(True)
        raise
    if any(failures := failures_given(False)):
        raise RuntimeError(
            f"{_PIECE} could not plan the first batch of rank {failures.index(True)}. "
            "That rank's error gives the cause."
        )


def _optimizers_of(model: nn.Module, given: object) -> list[Optimizer]:
    if given is None:
        return list(getattr(torch_wrappers.trainer_of(unwrap(model).module), "optimizers", ()))
    optimizers: list[Any] = list(given) if isinstance(given, Sequence) else [given]
    if not all(hasattr(each, "param_groups") for each in optimizers):
        raise TypeError(f"`optimizer` must be an optimizer, a list of them or None, got {given!r}.")
    return optimizers
