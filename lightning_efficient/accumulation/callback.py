"""The Lightning callback: its checks, its schedule and its saved state."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, ClassVar

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import LBFGS
from torch.utils.data import DataLoader, IterableDataset

from lightning_efficient import _private, _step
from lightning_efficient._arguments import check_flag
from lightning_efficient._format import check_format
from lightning_efficient.accumulation.run import AccumulatorRun
from lightning_efficient.accumulation.saving import adopt_mean_window, take_gradients
from lightning_efficient.accumulation.schedule import check_schedule, count_windows, steps_in_epoch
from lightning_efficient.accumulation.weights import Weight, check_weight
from lightning_efficient.accumulation.window import Window

FORMAT_VERSION = 1


class GradientAccumulator(Callback):
    """Accumulate micro-batches into the gradient of the one big batch that they make up.

    Args:
        accumulation_steps: Micro-batches in a window, or ``{first epoch: steps}``. None adopts the
            Trainer's ``accumulate_grad_batches``.
        normalize: True takes the mean over the micro-batches that really ran, False their sum.
        weight: How many items each micro-batch's loss averages: None (all alike), "samples",
            "tokens" (labels that are not -100), or a function of the batch.
    """

    _charts: ClassVar[_step.Charts] = {
        "Accumulation": {
            "Window loss": ["accumulation/loss"],
            "Gradient norm": ["accumulation/grad_norm"],
            "Window weight": ["accumulation/weight"],
        }
    }

    def __init__(
        self,
        accumulation_steps: int | dict[int, int] | None = None,
        *,
        normalize: bool = True,
        weight: Weight = None,
    ) -> None:
        self._schedule = None if accumulation_steps is None else check_schedule(accumulation_steps)
        self._normalize = check_flag("normalize", normalize)
        self._weight = check_weight(weight)
        self._run: AccumulatorRun | None = None

    def estimated_stepping_batches(self, trainer: Trainer) -> float:
        """The Trainer's property of this name, which knows of no schedule, corrected for it."""
        estimate = trainer.estimated_stepping_batches
        batches, epochs = trainer.num_training_batches, trainer.max_epochs
        if self._schedule is None or epochs is None or epochs < 0 or math.isinf(batches):
            return estimate
        windows = count_windows(self._schedule, int(batches), max(epochs, 1))
        return windows if trainer.max_steps < 0 else min(windows, trainer.max_steps)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._refuse_conflicts(trainer, pl_module)
        if self._schedule is not None:  # now, so that `configure_optimizers` can count steps
            trainer.accumulate_grad_batches = self._schedule[0]
        self._run = AccumulatorRun(trainer, self._normalize, self._weight)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        longest = max((self._schedule or {0: trainer.accumulate_grad_batches}).values())
        if longest > 1 and getattr(trainer.strategy.model, "static_graph", False):
            raise ValueError(
                f"GradientAccumulator({longest}) cannot run with `static_graph=True`: DDP learns "
                "the graph from a first backward pass that it must reduce, and crashes when "
                "accumulation holds that back. Remove `static_graph=True`."
            )
        if isinstance(trainer.optimizers[0], LBFGS):
            raise ValueError(
                "GradientAccumulator does not support LBFGS, which would repeat only a window's "
                "last micro-batch. Use another optimizer, or remove the callback."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _step.report_layout(trainer, self)
        if self._schedule is not None:  # a run resumed inside an epoch gets no epoch start
            trainer.accumulate_grad_batches = steps_in_epoch(self._schedule, trainer.current_epoch)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only on a change: StochasticWeightAveraging sets its own value for its last epoch.
        if self._schedule is not None and trainer.current_epoch in self._schedule:
            trainer.accumulate_grad_batches = self._schedule[trainer.current_epoch]

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        loaders = _private.training_loaders(trainer)
        # A resumable loader would save its place one batch too far on.
        resumable = any(hasattr(loader, "state_dict") for loader in loaders)
        if (
            trainer.accumulate_grad_batches > 1
            and not resumable
            and any(map(_may_end_early, loaders))
        ):
            _private.distrust_length(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._run is not None and _private.ends_window(trainer):
            self._run.set_aside()  # if there was no step, validation is about to clear gradients

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is None:
            return
        self._run.set_aside()  # a later `validate` clears gradients, but a save must find them
        if (left := self._run.window.micro_batches) and not trainer.should_stop:
            rank_zero_warn(
                f"Training ended inside a window, without notice, so its {left} micro-batches were "
                "not applied. A checkpoint holds them, and applies them when it is resumed."
            )

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._run is not None:
            self._run.close()

    def state_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "window": self._run and self._save_window(self._run)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_format("GradientAccumulator", state_dict, FORMAT_VERSION)
        run, saved = self._run, state_dict["window"]
        if run is None or run.trainer.state.fn != "fit":
            return
        run.window, run.carried = Window(), None
        if saved is not None:
            if saved["arithmetic"] != self._arithmetic():
                raise ValueError(
                    f"The checkpoint was saved inside a window with {saved['arithmetic']}, which "
                    f"{self._arithmetic()} cannot continue. Resume with the same settings, or from "
                    "a checkpoint saved at a window's end."
                )
            # The saved ranks' share is spread over however many there are now.
            share = saved["world_size"] / run.trainer.world_size
            run.window = Window(saved["micro_batches"], divisor=saved["divisor"] * share)
            run.window.set_totals(saved["weight"] * share, saved["loss_sum"] * share)
            run.window.is_shared, run.carried = True, saved["gradients"]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_run": None}

    def _save_window(self, run: AccumulatorRun) -> dict[str, Any] | None:
        trainer, window = run.trainer, run.window
        if not window.micro_batches:
            return None
        alone = not _step.all_ranks_are_saving(trainer)
        if run.in_backward or (alone and trainer.world_size > 1):
            lacking = "the unfinished window" if run.in_backward else "the other ranks' part of it"
            rank_zero_warn(
                f"This checkpoint is written after an interruption inside an accumulation window. "
                f"It lacks the gradients of {lacking}."
            )
            if run.in_backward:
                return None
        was_carried = run.carried is not None
        run.bring_back()
        if trainer.world_size > 1 and not alone and not window.is_shared:
            adopt_mean_window(window, trainer.lightning_module, trainer.strategy.root_device)
        gradients = take_gradients(trainer.lightning_module, _step.gradient_scale(trainer))
        if was_carried:
            run.carried = gradients
        return {
            "arithmetic": self._arithmetic(),
            "world_size": 1 if alone else trainer.world_size,
            "micro_batches": window.micro_batches,
            "weight": float(window.weight),
            "divisor": float(window.divisor),
            "loss_sum": window.loss_sum(),
            "gradients": {name: gradient.cpu() for name, gradient in gradients.items()},
        }

    def _arithmetic(self) -> dict[str, Any]:
        weight = "a function" if callable(self._weight) else self._weight
        return {"normalize": self._normalize, "weight": weight}

    def _refuse_conflicts(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _step.refuse_duplicate(trainer, self)
        _step.refuse_sharding(trainer, "GradientAccumulator")
        if not pl_module.automatic_optimization:
            raise ValueError(
                "GradientAccumulator needs automatic optimization, but the module sets "
                "`automatic_optimization = False`. Accumulate in `training_step`, and remove the "
                "callback."
            )
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if any(isinstance(other, GradientAccumulationScheduler) for other in callbacks):
            raise ValueError(
                "GradientAccumulator and GradientAccumulationScheduler both set the window. Remove "
                "the scheduler, and give its `{epoch: steps}` to GradientAccumulator."
            )
        if "dataloader_iter" in inspect.signature(pl_module.training_step).parameters:
            raise ValueError(
                "GradientAccumulator refuses a `training_step` that takes a `dataloader_iter`: "
                "Lightning then clears gradients in the middle of a window. Take a `batch` instead."
            )
        theirs = trainer.accumulate_grad_batches
        second_fit = self._run is not None and self._run.trainer is trainer
        if (
            self._schedule
            and not second_fit
            and theirs != 1
            and {theirs} != {*self._schedule.values()}
        ):
            ours = self._schedule if len(self._schedule) > 1 else self._schedule[0]
            raise ValueError(
                f"GradientAccumulator({ours}) conflicts with "
                f"`Trainer(accumulate_grad_batches={theirs})`. Set the window in one place only."
            )


def _may_end_early(loader: Any) -> bool:
    if isinstance(loader, DataLoader):
        return isinstance(loader.dataset, IterableDataset)
    return not isinstance(loader, Sequence)
