"""The checkpointed blocks of one model, and the plans that they follow."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_efficient._compat import torch_ops
from lightning_efficient._shared.context import (
    SplitsBatches,
    StartOver,
    StepContext,
    context_of,
    unwrap,
)
from lightning_efficient._shared.gradients import accelerator_of
from lightning_efficient._shared.rehearsal import NeedsIterator
from lightning_efficient._shared.selectors import Selector
from lightning_efficient._shared.sharding import named_parameters
from lightning_efficient.activations.blocks import choose_blocks, count_layers
from lightning_efficient.activations.logits.head import Head
from lightning_efficient.activations.logits.hooks import DeferringCalls
from lightning_efficient.activations.planner.batches import SplittableBatch
from lightning_efficient.activations.planner.budget import (
    AutoBudget,
    Budget,
    MemoryAccounting,
    TrainingLoop,
)
from lightning_efficient.activations.planner.failures import keeping_interrupts
from lightning_efficient.activations.planner.manual import ManualStep
from lightning_efficient.activations.planner.plan import Plan
from lightning_efficient.activations.planner.planning import Planner, Rehearse
from lightning_efficient.activations.planner.rehearse import referred_batches, rehearse_step
from lightning_efficient.activations.planner.tracker import Tracker
from lightning_efficient.activations.verify import check_arrived
from lightning_efficient.activations.wrap import CheckpointedForward, warn_unwrapped

Examined: TypeAlias = Callable[[], SplittableBatch]
"""Finds out how the step can be split, which is slow, and gives its batch."""

_PIECE = "Activation checkpointing"
SETTLING_STEPS = 3
_SLACK = 1.01  # an estimated plan knows its blocks' inputs only roughly
_KEPT_ENLARGEMENTS = 256


class CheckpointHandle:
    """What ``checkpoint_modules`` returns.

    Attributes:
        forwards: The wrapped blocks' forward methods, by the names of the blocks.
        head: Its ``deferring`` must surround each step, or ``hook_calls`` be called.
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
            blocks = choose_blocks(self._model, selectors, may_lack=budget is not None)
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
        self.head = Head(self._model, blocks.values())
        if budget is None:
            self.head.give_up("there is no budget")
        self._calls: DeferringCalls | None = None
        self._enlarged: dict[Hashable, tuple[Plan, Plan]] = {}
        self._planner: Planner | None = None
        self._plan: Plan | None = None
        self._parameters: list[Tensor] = []
        self._conditions: Hashable = None
        self._looked_for_reads: set[bool] = set()

    @property
    def _context(self) -> StepContext:
        return context_of(self._model)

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

    @keeping_interrupts()
    def can_spare_gradients(
        self, step: Callable[[Any], Any], batch: Any, *, has_stepped: bool
    ) -> bool:
        """Whether the step leaves ``.grad`` alone, also once a batch or a step has filled that."""
        planner, plan = self._planner, self._plan
        if planner is None or planner.candidates.reads_gradients is not False:
            return False

        def forward(tracker: Tracker, arguments: tuple[Any, ...]) -> None:
            with suppress(Exception, NeedsIterator):  # it may need its graph
                self._rehearse(torch.no_grad()(step), None, tracker, arguments)
            if tracker.trace.reads_gradients:
                planner.candidates.reads_gradients = True
                planner.forget()

        if plan is not None and has_stepped not in self._looked_for_reads:
            self._looked_for_reads.add(has_stepped)
            planner.verify(plan, forward, SplittableBatch((batch,), self._context.splitter))
        return has_stepped in self._looked_for_reads and not planner.candidates.reads_gradients

    @keeping_interrupts()
    def plan_for(
        self,
        step: Callable[..., Any],
        *batch: Any,
        loop: TrainingLoop | None = None,
        manual: ManualStep | None = None,
    ) -> bool:
        """Follow a plan that fits ``step(*batch)``, and return whether it had to be rehearsed.

        A step that returns no loss with gradients tells nothing: every block then recomputes.
        A ``manual`` one runs its own backward passes.
        """
        context, is_first = self._context, self._planner is None
        splitter, loop = context.splitter if batch else None, loop or TrainingLoop()
        planner, before = self._planner_under(loop, context.splitter), self.times_planned

        def examined() -> SplittableBatch:
            if splitter is not None:
                self.head.is_on = True
                splitter.examine(step, *batch)
                self._planner_under(loop, splitter)
            return SplittableBatch(batch, splitter)

        self._plan, is_joint = None, is_first and context.sharding is not None
        if splitter is not None:
            context.forward_context = self.head.deferring
        with _failing_together(context, self._parameters) if is_joint else nullcontext():
            rehearse = partial(self._rehearse, step, manual)
            plan, parts = self._choose(planner, rehearse, batch, examined)
        self.head.is_on = self.head.is_found
        if plan is not None:
            self._follow(plan, parts)
        return planner.times_planned > before

    def _rehearse(
        self,
        step: Callable[..., Any],
        manual: ManualStep | None,
        tracker: Tracker,
        arguments: tuple[Any, ...],
    ) -> None:
        # A forward pass opens a loss scaler's window, so the scaler is rewound too.
        others = [self._context.scaler, *referred_batches(step)]
        tracker.trace.layers_outside_blocks = count_layers(self._model, self._blocks.values())
        rehearse_step(self._model, step, tracker, arguments, others, manual)

    def _choose(
        self, planner: Planner, rehearse: Rehearse, batch: tuple[Any, ...], examined: Examined
    ) -> tuple[Plan | None, SplittableBatch]:
        return planner.plan_for(rehearse, parts := examined()), parts

    def hook_calls(self) -> None:
        """Find the head in the model's calls, for a loop whose steps cannot be surrounded."""
        self._calls = DeferringCalls(self.head, self._model, self._blocks.values())

    def unhook_calls(self) -> None:
        """Undo that."""
        if self._calls is not None:
            self._calls.remove()

    def end_batch(self) -> None:
        """Stop watching the step's inputs, and let go of its batch."""
        for forward in self.forwards.values():
            forward.watch_input = None
        self.unhook_calls()
        if self.head.saw_compiler and self.head.classes:  # so the next batch is planned without
            self.head.give_up("their head is compiled")

    def _follow(self, plan: Plan, batch: SplittableBatch) -> None:
        self._plan, self.head.is_on = plan, plan.chunks_logits
        plan.apply(self.forwards)
        if batch.is_open_to_choice:
            self._context.planned_part_size = plan.micro_batch_size
        if batch.arguments and plan.budget is not None and plan.first_input is not None:
            self.forwards[plan.first_input[0]].watch_input = partial(self._see_input, plan, batch)

    def _see_input(self, plan: Plan, batch: SplittableBatch, shape: tuple[int, ...]) -> None:
        """A step may enlarge its batch itself, which shows only once it is under way."""
        assert plan.first_input is not None
        if torch_ops.has_dispatch_mode():  # a check of the split, on other samples
            return
        if math.prod(shape) > _SLACK * plan.first_input[1]:
            self._follow_enlarged(plan, batch, shape)
        if self.head.is_on and not self.head.is_entered:  # it is too late to surround the step
            self.unhook_calls()
            self.hook_calls()

    def _follow_enlarged(self, plan: Plan, batch: SplittableBatch, shape: tuple[int, ...]) -> None:
        assert self._planner is not None
        splitter = self._context.splitter
        may_shrink = batch.is_open_to_choice and splitter is not None and splitter.can_start_over()
        extent = batch.in_parts(plan.micro_batch_size).extent
        if (key := (id(plan), shape, may_shrink, *extent.values())) not in self._enlarged:
            if len(self._enlarged) >= _KEPT_ENLARGEMENTS:
                self._enlarged.clear()
            with torch.no_grad():
                larger = self._planner.enlarged(plan, batch, shape, may_shrink=may_shrink)
            self._enlarged[key] = plan, larger  # the first, so that its id stays its own
        self._follow(larger := self._enlarged[key][1], batch)
        if larger.micro_batch_size != plan.micro_batch_size:
            raise StartOver

    def _planner_under(self, loop: TrainingLoop, splitter: SplitsBatches | None) -> Planner:
        self._parameters = self._parameters or list(named_parameters(self._model).values())
        way = None if splitter is None else (splitter.cuts_inside, splitter.obstacle)
        thawed = frozenset(id(each) for each in self._parameters if each.requires_grad)
        trained = thawed, way, self.head.saw_compiler
        size = None if splitter is None else splitter.size
        # Optimizers and other pieces settle in their first steps, and are not asked after those.
        conditions = trained, size, loop.cleared, min(loop.steps, SETTLING_STEPS)
        if self._planner is None or conditions != self._conditions:
            self.check_can_plan()
            device = accelerator_of(self._parameters)
            if self._planner is None:
                is_sharded = self._context.sharding is not None
                self._planner = Planner(
                    self._blocks, self.forwards, self.head, self._accounting, device, is_sharded
                )
            self._planner.note_conditions(trained, (size, self._accounting.update(loop, device)))
            self._conditions = conditions
        return self._planner

    def check_can_plan(self) -> None:
        """Refuse a model whose first step cannot be undone."""
        self._context.require("Planning for a memory budget")
        self._context.look_for_sharding(_PIECE)
        if any(map(is_lazy, self._model.parameters())):
            raise ValueError(
                "Activation checkpointing cannot plan for lazy modules that are not initialized. "
                "Run one forward pass first."
            )

    def remove(self) -> None:
        """Restore the modules, except those that another handle still checkpoints."""
        self._plan, self.head.is_on = self.plan, False
        self.end_batch()
        for forward in self.forwards.values():
            forward.detach(self._verify)
        if self._planner is not None:
            self._context.planned_part_size = None
        self._context.forward_context = nullcontext
        self.forwards, self._blocks, self._planner, self._parameters = {}, {}, None, []
        check_arrived(wait=True)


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
