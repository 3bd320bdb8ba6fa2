"""The three automatic pieces, each of which stands aside where it cannot apply.

A piece changes nothing in a step that does not need it, and it looks before it acts: at the
set-up, or at a rehearsal. So whatever it raises there leaves a run that can go on without it.
"""

import math
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_efficient._compat import lightning_loops
from lightning_efficient._compat.requirements import require
from lightning_efficient._shared.context import unwrap
from lightning_efficient._shared.generators import is_array
from lightning_efficient._shared.trees import leaves
from lightning_efficient.accumulation.passes import refuse_static_graph
from lightning_efficient.activations.handle import SETTLING_STEPS, CheckpointHandle
from lightning_efficient.activations.planner.budget import AutoBudget
from lightning_efficient.activations.planner.plan import Plan
from lightning_efficient.compression.step_hooks import refuse_unknown_scaler
from lightning_efficient.trainer import reporting
from lightning_efficient.trainer.accumulation import GradientAccumulator
from lightning_efficient.trainer.activations import ActivationCheckpointing
from lightning_efficient.trainer.compression import CompressionCallback
from lightning_efficient.trainer.gradients import GradientCompression
from lightning_efficient.trainer.namespaces import Callback, Charts, is_overridden, rank_zero_info
from lightning_efficient.trainer.run import refuse_strategy, step_context, takes_iterator
from lightning_efficient.trainer.signals import defer_signals
from lightning_efficient.trainer.splits import TrainerSplits

_IS_TRAINED = attrgetter("requires_grad")
_KEPT_KINDS = 1024


def auto_callbacks(device_memory: int | float | str | None = None) -> list[Callback]:
    """Callbacks that fit a step into memory and hide a slow link: ``Trainer(callbacks=...)``.

    They are an automatic memory budget, micro-batch size and level of gradient compression. While
    the model fits and the link is fast, training is Lightning's own, ``accumulate_grad_batches``
    included. A piece that cannot apply says so in one line, and the others go on. To configure one,
    add your own ``ActivationCheckpointing``, ``GradientAccumulator`` or compression, which takes
    its place.

    Args:
        device_memory: The memory of one device, such as "24GiB". None finds out what is free.
    """
    budget = AutoMemoryBudget(device_memory)
    return [budget, AutoMicroBatchSize(budget), AutoCompression()]


class OptionalPiece(Callback):
    """Takes a refusal for the end of its own part in a run, and not for the end of the run."""

    _is_optional = True
    _purpose: ClassVar[str]
    _replaced_by: ClassVar[type]
    _is_aside = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Give each ``fit`` a new try."""
        self._is_aside, self._lines = False, set[str]()
        with self._unless_refused():
            for other in trainer.callbacks:  # type: ignore[attr-defined]
                if isinstance(other, self._replaced_by) and not other._is_optional:  # type: ignore[attr-defined]
                    raise ValueError(f"Your {type(other).__name__} takes its place.")
            self._set_up(trainer, pl_module, stage)

    def _set_up(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)

    @contextmanager
    def _unless_refused(self) -> Iterator[None]:
        """A fault of the user's own step shows again at once, when the Trainer runs it."""
        try:
            yield
        except torch.AcceleratorError:  # all that follows would fail too, and hide the cause
            raise
        except Exception as error:
            self._is_aside = True
            self._say(
                ("" if type(error) is ValueError else f"{type(error).__name__}: ") + str(error)
            )

    def _say(self, reason: str, what: str = "") -> None:
        """Only the cause: the rest of an error's message is for those who asked for the piece."""
        cause = re.split(r"(?<=\.)\s|\n", reason.strip(), maxsplit=1)[0]
        if (line := f"auto_callbacks: no {what or self._purpose}. {cause}") not in self._lines:
            self._lines.add(line)
            rank_zero_info(line)


class AutoMemoryBudget(OptionalPiece, ActivationCheckpointing):
    """``ActivationCheckpointing(memory_budget="auto")``, as ``auto_callbacks`` uses it."""

    _purpose, _replaced_by = "automatic memory budget", ActivationCheckpointing

    def __init__(self, device_memory: int | float | str | None = None) -> None:
        super().__init__(memory_budget="auto", device_memory=device_memory)
        assert isinstance(self._budget, AutoBudget)
        self._budget = replace(self._budget, is_optional=True)
        self._fitting_bytes = 0.0  # of a batch
        self._roomy: dict[Hashable, Plan] = {}
        self._parameters: list[torch.Tensor] = []

    @property
    def has_room(self) -> bool:
        """Whether the batch that is in training needs half the budget at most, as it is."""
        return self.plan is not None and self.plan.has_room

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Wrap the blocks."""
        self.plan, self._parameters = None, list(pl_module.parameters())
        if not self._is_aside:
            with self._unless_refused():
                super().on_fit_start(trainer, pl_module)
            if self._is_aside:
                self._unwrap()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Keep its steps within the budget."""
        if not self._is_aside:
            with self._unless_refused():
                super().on_validation_start(trainer, pl_module)

    on_test_start = on_validation_start

    def _plan(self, trainer: Trainer, handle: CheckpointHandle, batch: Any, batch_idx: int) -> None:
        if self._is_aside:
            return
        # Most batches are like one that had room to spare, and then no detail matters.
        kind = *map(_size_of, leaves(batch)), *map(_IS_TRAINED, self._parameters)
        if batch_idx and (plan := self._roomy.get(kind)) is not None:
            handle.follow_again(plan, batch)
            self.plan = plan
            return
        with self._unless_refused():
            super()._plan(trainer, handle, batch, batch_idx)
        if self._is_aside:
            handle.rest()  # under FSDP2, wrapped blocks still pair with those of other ranks
            self.plan = None
        elif (plan := self.plan) is not None and plan.budget and plan.unwrapped_peak:
            # A peak grows at most with the square of a batch, and evaluation needs less.
            room = math.sqrt(plan.budget / plan.unwrapped_peak)
            self._fitting_bytes = max(room * _bytes_of(batch), self._fitting_bytes)
            if not batch_idx or len(self._roomy) >= _KEPT_KINDS:
                self._roomy.clear()
            if plan.has_room and trainer.global_step - self._first_step >= SETTLING_STEPS:
                self._roomy[kind] = plan

    def _fits(self, batch: Any) -> bool:
        return 0 < _bytes_of(batch) <= self._fitting_bytes

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """The next module may be another."""
        super().teardown(trainer, pl_module, stage)
        self._fitting_bytes, self._roomy, self._parameters = 0.0, {}, []


class AutoMicroBatchSize(OptionalPiece):
    """``micro_batch_size="auto"``, which leaves the window of batches to Lightning."""

    _purpose, _replaced_by = "automatic splitting of batches", GradientAccumulator
    _plain_function = GradientAccumulator._plain_function
    _charts: ClassVar[Charts] = {"Accumulation": {"Part": ["accumulation/micro_batch_size"]}}

    def __init__(self, budget: AutoMemoryBudget) -> None:
        self._budget = budget
        self._run: TrainerSplits | None = None
        self._smallest: int | None = None  # of the split batches' largest parts

    def _set_up(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        refuse_strategy(trainer, "`micro_batch_size`")
        require("Gradient accumulation", trainer=trainer)
        if not pl_module.automatic_optimization:
            raise ValueError("In manual optimization, only `accumulate` can split them.")
        if takes_iterator(pl_module):
            raise ValueError("`training_step` draws its own from a `dataloader_iter`.")
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        theirs = [pl_module, *(each for each in callbacks if not isinstance(each, OptionalPiece))]
        is_watched = any(is_overridden("on_before_backward", each) for each in theirs)
        if is_watched or is_overridden("backward", pl_module):
            raise ValueError("Your `backward` or `on_before_backward` may need the loss's graph.")
        defer_signals(trainer)
        self._smallest = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check the DDP wrapper or the sharding, which exist by now."""
        if self._is_aside:
            return
        with self._unless_refused():
            context = step_context(trainer)
            for feature in "Gradient accumulation", "Exact splitting":
                context.require(feature)
            context.look_for_sharding("`micro_batch_size`")
            refuse_static_graph(unwrap(pl_module).ddp, 2, "`micro_batch_size`")
            self._run = TrainerSplits(trainer, self._say, lambda: self._budget.has_room)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Report the charts."""
        reporting.begin_fit(trainer, self)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Report the size of the parts, if there were any."""
        if self._run is None or not (splitter := self._run.splitter).is_split:
            return
        size = splitter.last_largest
        self._smallest = min(size, self._smallest or size)
        if reporting.is_reported(trainer):
            reporting.report(trainer, {"accumulation/micro_batch_size": size})

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Report the summary."""
        reporting.end_fit(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Leave the Trainer as it was found."""
        if self._run is not None and stage == "fit":
            self._run.close()
            self._run = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}

    def _figures(self, trainer: Trainer) -> dict[str, float]:
        if self._smallest is None:
            return {}
        steps = trainer.accumulate_grad_batches
        return {"micro_batch_size": self._smallest, "accumulation_steps": steps}


class AutoCompression(OptionalPiece, GradientCompression):
    """``GradientCompression(level="auto")``, which first watches one step go by.

    No hook can be taken off DDP again. By then the user's code has registered its own, if it has
    one, and has shown whether compression could follow its steps.
    """

    _purpose, _replaced_by = "automatic gradient compression", CompressionCallback

    def __init__(self) -> None:
        super().__init__(level="auto")
        self._is_watching = self._is_in_place = False
        self._passes = self._step = 0  # the reduced ones of this batch, and its `global_step`

    @property
    def state_key(self) -> str:
        """That of ``GradientCompression``, so that each resumes from the other's checkpoints.

        A Trainer refuses two callbacks of one key, so it is taken only while no other can have it.
        """
        return self._name if self._is_in_place else type(self).__name__

    def _set_up(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_in_place = True
        super()._set_up(trainer, pl_module, stage)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """The next Trainer may have a compression of its own."""
        super().teardown(trainer, pl_module, stage)
        self._is_in_place = False

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Use that key after ``fit`` too."""
        if state := checkpoint["callbacks"].pop(type(self).__name__, None):
            checkpoint["callbacks"].setdefault(self._name, state)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Begin to watch."""
        self._is_watching, self._passes = not self._is_aside, 0
        self._handle, self._earlier = None, self._handle

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor
    ) -> None:
        """Count the passes that are reduced."""
        if self._is_watching and pl_module.automatic_optimization:
            self._passes += lightning_loops.ends_window(trainer)
        elif self._is_watching:
            self._passes += getattr(trainer.strategy.model, "require_backward_grad_sync", True)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        """Look for a scaler of the user's own."""
        if self._is_watching and trainer.world_size > 1:
            with self._unless_refused():
                refuse_unknown_scaler("mix gradients of different scales", "`compress_gradients`")
        super().on_before_optimizer_step(trainer, pl_module, optimizer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """Register the hook, once there is no more to see."""
        is_known = self._saved or self._earlier or trainer.world_size == 1
        if self._is_watching and not self._is_aside and (self._passes or is_known):
            self._is_watching, saved, self._saved = False, self._saved, {}
            with self._unless_refused():
                if self._passes and self._passes > trainer.global_step - self._step:
                    raise ValueError("An optimizer's step takes several reduced backward passes.")
                self._handle = self._earlier
                super().on_fit_start(trainer, pl_module)
            self._handle = None if self._is_aside else self._handle
            if saved:
                self.load_state_dict(saved)
        self._step = trainer.global_step
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Start afresh from a state that does not suit this run."""
        try:
            super().load_state_dict(state_dict)
        except (TypeError, ValueError) as error:
            self._say(str(error), "saved state of compression")


def _size_of(leaf: Any) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        return leaf.numel() if leaf.is_nested else leaf.shape
    return len(leaf) if isinstance(leaf, str) else is_array(leaf) and leaf.shape


def _bytes_of(batch: Any) -> int:
    tensors = (each for each in leaves(batch) if isinstance(each, torch.Tensor))
    return sum(each.numel() * each.element_size() for each in tensors)
