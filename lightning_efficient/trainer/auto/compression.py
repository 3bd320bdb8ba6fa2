"""The gradient compression of ``auto_callbacks``."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_efficient._compat import lightning_loops
from lightning_efficient._shared.hooks import weakly
from lightning_efficient.compression.gradients.state import CompressionState
from lightning_efficient.compression.step_hooks import refuse_unknown_scaler
from lightning_efficient.trainer.auto.piece import OptionalPiece
from lightning_efficient.trainer.compression import CompressionCallback
from lightning_efficient.trainer.gradients import GradientCompression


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

    def _open(self, trainer: Trainer, pl_module: LightningModule) -> CompressionState:
        state = super()._open(trainer, pl_module)
        state.turn_dense_on_refusal(weakly(self._say_error))
        return state

    def _reason_to_idle(self, trainer: Trainer) -> None:
        if reason := super()._reason_to_idle(trainer):
            raise ValueError(f"It {reason}")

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
            self._say_error(error, "saved state of compression")
