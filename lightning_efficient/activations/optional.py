"""A budget that nobody insists on: it does the least that will do, and ends no run."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_efficient._compat import fsdp
from lightning_efficient._shared.context import StartOver
from lightning_efficient.activations.handle import CheckpointHandle, Examined
from lightning_efficient.activations.planner.batches import SplittableBatch
from lightning_efficient.activations.planner.budget import AutoBudget
from lightning_efficient.activations.planner.plan import Plan
from lightning_efficient.activations.planner.planning import Planner, Rehearse
from lightning_efficient.activations.verify import OnFailure
from lightning_efficient.activations.wrap import KEEP

_SKIPPED_BATCHES = 8
_DROPPED = "the layers that the backward pass had yet to reach get no gradient from this batch"
_TOO_LATE = "the device showed that too late to keep the latest gradient exact"
_READS_GRADIENTS = "The step reads the gradients of the step before it, which parts would replace."


class OptionalHandle(CheckpointHandle):
    """Recomputes only what a rehearsal has shown to repeat. If a block fails, it does without.

    Args:
        trained: Lists the tensors that an optimizer steps.
        on_failure: Is told why nothing is recomputed from now on.
    """

    def __init__(
        self,
        model: nn.Module,
        budget: AutoBudget,
        trained: Callable[[], Iterable[Tensor]],
        on_failure: Callable[[Exception], None],
    ) -> None:
        super().__init__(model, None, budget, verify=True)
        self._trained, self._on_failure = trained, on_failure
        self._proved: set[str] = set()  # the blocks whose recomputation a rehearsal has verified
        self._skipped = 0  # batches in a row
        self._has_examined = self._is_dropping = self._has_warned = False
        self._dropping = ExitStack()
        self.rest()
        self.after_batch()

    def before_batch(self) -> None:
        """Wrap the blocks. Between batches they are as they were, for copies and exports."""
        for forward in self.forwards.values():
            forward.show()

    def after_batch(self) -> None:
        """Undo that. Whatever befell this batch's gradients, the next one's count."""
        for forward in self.forwards.values():
            forward.hide()
        self._dropping.close()
        self._is_dropping = False

    def plan_for(self, *args: Any, **kwargs: Any) -> bool:
        """A batch that the step skips runs as it is. It raises if no rehearsal ever works."""
        self._on_failure_call(None)
        is_new = super().plan_for(*args, **kwargs)
        self._skipped = self._skipped + 1 if self._plan is None else 0
        if self._skipped > _SKIPPED_BATCHES and not self.times_planned:
            raise ValueError("No rehearsal of the step has reached a parameter's gradient.")
        if self._plan is None:
            self.rest()
        self._on_failure_call(self._recover)
        return is_new

    def follow_again(self, plan: Plan, batch: Any) -> None:
        """Spare ``plan_for`` its checks, if the caller knows that it would give this plan."""
        self._follow(plan, SplittableBatch((batch,), self._context.splitter))

    def rest(self) -> None:
        """Have the step run as it would without this handle, until the next plan."""
        Plan(dict.fromkeys(self.forwards, KEEP)).apply(self.forwards)
        self._plan, self.head.is_on = None, False
        self._context.planned_part_size = None

    def keep_logits_whole(self) -> None:
        """For a step that has begun to ask for their gradient."""
        self.head.give_up("the step asks for their gradient")
        self._plan_anew()

    def remove(self) -> None:
        """Also let go of the parameters."""
        self._on_failure_call(None)
        self.after_batch()
        super().remove()

    def _choose(
        self, planner: Planner, rehearse: Rehearse, batch: tuple[Any, ...], examined: Examined
    ) -> tuple[Plan | None, SplittableBatch]:
        parts, plan = SplittableBatch(batch, splitter := self._context.splitter), None
        if splitter is not None and not self._has_examined:
            plan = planner.plan_with_room(rehearse, parts)
        if plan is None:
            self._has_examined = True
            plan, parts = super()._choose(planner, rehearse, batch, examined)
        if splitter is not None and planner.candidates.reads_gradients and not splitter.obstacle:
            splitter.rule_out(_READS_GRADIENTS)
            plan, parts = super()._choose(planner, rehearse, batch, examined)
        if plan is None or self._proved.issuperset(plan.checkpointed_modules):
            return plan, parts
        try:
            planner.verify(plan, rehearse, parts)
        except torch.AcceleratorError:
            raise
        except Exception as error:
            self._stop_recomputing(error)
            return planner.plan_for(rehearse, parts), parts
        self._proved.update(plan.checkpointed_modules)
        return plan, parts

    def _on_failure_call(self, on_failure: OnFailure | None) -> None:
        for forward in self.forwards.values():
            forward.on_failure = on_failure

    def _stop_recomputing(self, error: Exception) -> None:
        if all(each.is_excluded for each in self.forwards.values()):
            return
        for forward in self.forwards.values():
            forward.exclude()
        self._plan_anew()
        self._on_failure(error)

    def _plan_anew(self) -> None:
        if self._planner is not None:
            self._planner.forget()

    def _recover(self, error: Exception, is_late: bool) -> None:
        """The step has changed since its rehearsal, and what its forward pass saved is lost."""
        self._stop_recomputing(error)
        splitter = self._context.splitter
        if not is_late and splitter is not None and splitter.can_start_over():
            raise StartOver
        if not (is_late or self._is_dropping):  # other ranks wait for this pass, so it must go on
            self._is_dropping = True
            for leaf in {*self._trained(), *fsdp.sharded_by_gathered(self._model)}:
                if leaf.requires_grad:
                    self._dropping.enter_context(leaf.register_hook(_zeros))
        if not self._has_warned:
            self._has_warned, cause = True, str(error).split(". ")[0]
            loss = _TOO_LATE if is_late else _DROPPED
            warnings.warn(f"{cause}. Nothing is recomputed from now on, but {loss}.", stacklevel=1)


def _zeros(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)
