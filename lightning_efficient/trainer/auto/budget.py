"""The memory budget of ``auto_callbacks``."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_efficient._shared.generators import is_array
from lightning_efficient._shared.gradients import optimized_parameters
from lightning_efficient._shared.trees import leaves
from lightning_efficient.activations.handle import SETTLING_STEPS, CheckpointHandle
from lightning_efficient.activations.optional import OptionalHandle
from lightning_efficient.activations.planner.budget import AutoBudget
from lightning_efficient.activations.planner.plan import Plan
from lightning_efficient.trainer.activations import ActivationCheckpointing
from lightning_efficient.trainer.auto.piece import OptionalPiece

_IS_TRAINED = attrgetter("requires_grad")
_KEPT_KINDS = 1024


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

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Unwrap the blocks, and report."""
        if isinstance(self._handle, OptionalHandle):
            self._handle.after_batch()
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def keep_logits_whole(self, error: Exception) -> bool:
        """For a step that has begun to need them. False if they are not this piece's to keep."""
        if not (isinstance(handle := self._handle, OptionalHandle) and handle.head.classes):
            return False
        handle.keep_logits_whole()
        self._say_error(error, "logits in chunks")
        return True

    def _open(self, pl_module: LightningModule) -> CheckpointHandle:
        def trained() -> list[torch.Tensor]:
            return [x for each in pl_module.trainer.optimizers for x in optimized_parameters(each)]

        assert isinstance(self._budget, AutoBudget)
        say = partial(self._say_error, what="recomputation")
        return OptionalHandle(pl_module, self._budget, trained, say)

    def _plan(self, trainer: Trainer, handle: CheckpointHandle, batch: Any, batch_idx: int) -> None:
        assert isinstance(handle, OptionalHandle)
        handle.before_batch()
        if self._is_aside:
            return
        # Most batches are like one that had room to spare, and then no detail matters.
        kind = *map(_size_of, leaves(batch)), *map(_IS_TRAINED, self._parameters)
        if batch_idx and (plan := self._roomy.get(kind)) is not None:
            handle.follow_again(plan, batch)
            self.plan = plan
            return
        with self._unless_refused():
            had_room = self.has_room
            super()._plan(trainer, handle, batch, batch_idx)
            if had_room and not self.has_room:
                super()._plan(trainer, handle, batch, batch_idx)  # without the last gradients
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

    def _spare_gradients(
        self, trainer: Trainer, handle: CheckpointHandle, batch: Any, batch_idx: int
    ) -> None:
        if not self.has_room:
            super()._spare_gradients(trainer, handle, batch, batch_idx)

    def _fits(self, batch: Any) -> bool:
        return 0 < _bytes_of(batch) <= self._fitting_bytes

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """The next module may be another."""
        super().teardown(trainer, pl_module, stage)
        self._fitting_bytes, self._roomy, self._parameters = 0.0, {}, []


def _size_of(leaf: Any) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        return leaf.numel() if leaf.is_nested else leaf.shape
    return len(leaf) if isinstance(leaf, str) else is_array(leaf) and leaf.shape


def _bytes_of(batch: Any) -> int:
    tensors = (each for each in leaves(batch) if isinstance(each, torch.Tensor))
    return sum(each.numel() * each.element_size() for each in tensors)
