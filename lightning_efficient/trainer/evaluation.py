"""Keeping validation and testing within a memory budget."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from lightning_efficient._compat.patches import Patches
from lightning_efficient._compat.requirements import require
from lightning_efficient._shared.context import context_of
from lightning_efficient._shared.sharding import named_parameters
from lightning_efficient.accumulation.splitting.cutting import samples_in
from lightning_efficient.accumulation.splitting.held_logs import HeldLogs
from lightning_efficient.accumulation.splitting.without_graph import PartsWithoutGraph
from lightning_efficient.activations.logits.head import Head
from lightning_efficient.activations.planner.budget import (
    AutoBudget,
    Budget,
    MemoryAccounting,
    TrainingLoop,
)
from lightning_efficient.activations.planner.capacity import bytes_on
from lightning_efficient.activations.planner.rehearse import measure_call


class Evaluation:
    """Runs the logits in chunks, and the modules in parts if they would not fit whole.

    Args:
        share_in_bytes: What a budget that is a share came to in training, if that is known.
        fits: Whether a batch is known to fit as it is.
    """

    def __init__(
        self,
        trainer: Trainer,
        blocks: Collection[nn.Module],
        budget: Budget | AutoBudget,
        share_in_bytes: Callable[[], int | None],
        fits: Callable[[Any], bool],
    ) -> None:
        self._fits = fits
        self._trainer, self._module = trainer, trainer.lightning_module
        self._device = trainer.strategy.root_device
        self._is_share = isinstance(budget, Budget) and budget.is_share
        self._accounting, self._share = MemoryAccounting(self._module, budget), share_in_bytes
        self._head = Head(self._module, blocks)
        self._head.is_on = True
        record, measure = (
            HeldLogs(self._module).recording,
            partial(measure_call, device=self._device),
        )
        self._parts = PartsWithoutGraph(self._module, record, measure)

    def begin(self, patches: Patches) -> None:
        """Surround the steps of the loop that is starting, until the patches are restored."""
        trainer = self._trainer
        for feature in "Planning for a memory budget", "Exact splitting":
            require(feature)
        self._is_sharded = context_of(self._module).look_for_sharding("A memory budget") is not None
        trains = trainer.state.fn == "fit"
        optimizers = trainer.optimizers if trains else ()
        loop = TrainingLoop(optimizers=optimizers, local_ranks=trainer.num_devices, trains=trains)
        self._accounting.update(loop, self._device)
        gradients = [each.grad for each in named_parameters(self._module).values()]
        self._gradients = bytes_on(self._device, [gradients])
        patches.wrap(
            trainer.strategy, "test_step" if trainer.testing else "validation_step", self._step
        )

    def end(self) -> None:
        """Training may go on, and change the weights behind logits that the steps have kept."""
        self._head.release()

    def _step(self, original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self._fits(batch):
            return original(batch, *args, **kwargs)
        budget = (
            self._share() if self._is_share else self._accounting.blank_plan(0, (batch,)).budget
        )
        if budget is None and not self._trainer.sanity_checking:
            return original(batch, *args, **kwargs)
        samples = samples_in(batch) or 1
        # Under FSDP2 each part would communicate, and ranks would need the same number.
        is_cut = samples > 1 and not self._is_sharded
        with (
            self._parts.fitting(samples, (budget or 0) - self._gradients)
            if is_cut
            else nullcontext(),
            self._head.on_trial(keeps_reduced=True),
            self._head.deferring(weights_stay=True),
        ):
            return original(batch, *args, **kwargs)
