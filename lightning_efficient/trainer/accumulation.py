"""The accumulation callback: its checks, its schedule and its saved state."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch.utils.data import DataLoader, IterableDataset

from lightning_efficient._compat import lightning_loops
from lightning_efficient._compat.requirements import require
from lightning_efficient._shared.arguments import check_flag, check_integer
from lightning_efficient._shared.context import unwrap
from lightning_efficient._shared.saved_state import Expected, OrNone, check_entries, check_format
from lightning_efficient.accumulation.passes import refuse_static_graph
from lightning_efficient.accumulation.settings import (
    Settings,
    check_schedule,
    count_windows,
    steps_in_epoch,
)
from lightning_efficient.accumulation.sharded_reduction import ReduceScatter
from lightning_efficient.accumulation.splitting.cutting import Split, samples_in
from lightning_efficient.accumulation.weights.weigher import GIVEN, Weight
from lightning_efficient.accumulation.window import Window
from lightning_efficient.trainer import reporting
from lightning_efficient.trainer.namespaces import Callback, Charts, is_instance, rank_zero_warn
from lightning_efficient.trainer.run import refuse_duplicate, refuse_strategy, takes_iterator
from lightning_efficient.trainer.signals import defer_signals
from lightning_efficient.trainer.windows import TrainerWindows

FORMAT_VERSION = 3


class GradientAccumulator(Callback):
    """Accumulate micro-batches into the gradient of the one big batch that they make up.

    Args:
        accumulation_steps: Micro-batches in a window, or ``{first epoch: steps}``. None adopts the
            Trainer's ``accumulate_grad_batches``.
        normalize: True takes the mean over the micro-batches that really ran, False their sum.
        weight: How much each micro-batch counts: "auto" (what its loss was divided by), None (all
            alike), "samples", "tokens", or a function of the batch.
        micro_batch_size: Run each of the loader's batches in parts of at most this many samples,
            for the gradient of the whole in less memory. "auto" starts with whole batches, and
            halves the size whenever memory runs out.
        split: ``split(batch, size)`` returns those parts, for a batch that is not made of tensors,
            arrays and lists with one row for each sample.
        exact: A split batch has the whole one's gradient, or is refused. False checks nothing, and
            lets each part count as a batch of its own, as with ghost batch norm.
        reduce_scatter: Under FSDP2, "micro_batch" keeps only a shard of each gradient, and "window"
            keeps them whole, to send them once.
        enable_summary: False, on any piece, neither prints nor logs the summary of ``fit``.
    """

    _plain_function = "accumulate(model, micro_batches, loss_fn)"
    _charts: ClassVar[Charts] = {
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
        weight: Weight = "auto",
        micro_batch_size: int | Literal["auto"] | None = None,
        split: Split | None = None,
        exact: bool = True,
        reduce_scatter: ReduceScatter = "micro_batch",
        enable_summary: bool = True,
    ) -> None:
        self._enable_summary = check_flag("enable_summary", enable_summary)
        self._schedule = None if accumulation_steps is None else check_schedule(accumulation_steps)
        self._settings = Settings(weight, normalize, reduce_scatter, micro_batch_size, split, exact)
        self._samples: int | None = None  # in the largest micro-batch: 0 if unknown
        self._run: TrainerWindows | None = None

    def estimated_stepping_batches(self, trainer: Trainer) -> float:
        """The Trainer's property of this name, which knows of no schedule, corrected for it."""
        estimate = trainer.estimated_stepping_batches
        batches, epochs = trainer.num_training_batches, trainer.max_epochs
        if self._schedule is None or epochs is None or epochs < 0 or math.isinf(batches):
            return estimate
        windows = count_windows(self._schedule, int(batches), max(epochs, 1))
        return windows if trainer.max_steps < 0 else min(windows, trainer.max_steps)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Set the window's length now, so that ``configure_optimizers`` can count steps."""
        if stage == "fit":
            self.teardown(trainer, pl_module, stage)
            self._refuse_conflicts(trainer, pl_module)
            self._run = TrainerWindows(trainer, self._settings)
            self._set_length(epoch=0)
            self._samples = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check the DDP wrapper or the sharding, which exist by now."""
        if self._run is not None:
            self._run.look_at_strategy()
        longest = max((self._schedule or {0: trainer.accumulate_grad_batches}).values())
        ddp = unwrap(pl_module).ddp
        refuse_static_graph(ddp, longest, f"GradientAccumulator({longest})")
        if self._settings.micro_batch_size is not None:
            refuse_static_graph(ddp, 2, "`micro_batch_size`")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Follow the schedule: a run resumed inside an epoch gets no epoch start."""
        reporting.begin_fit(trainer, self)
        self._set_length(trainer.current_epoch)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Follow the schedule, only on a change: weight averaging sets a length of its own."""
        if trainer.current_epoch in (self._schedule or ()):
            self._set_length(trainer.current_epoch)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """Make sure that the last window is applied if a loader ends before its length."""
        loaders = lightning_loops.training_loaders(trainer)
        if (
            trainer.accumulate_grad_batches > 1
            and any(map(_may_end_early, loaders))
            # A resumable loader would save its place one batch too far on.
            and not any(hasattr(loader, "state_dict") for loader in loaders)
        ):
            lightning_loops.distrust_length(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Protect a window that missed its step, and note the size of the micro-batch."""
        if self._run is None:
            return
        self._run.end_batch()
        if (splitter := self._run.splitter) is not None:
            largest = max(splitter.last_largest, self._samples or 0)
            self._samples = min(largest, splitter.size or largest)  # "auto" may have come down
        elif self._samples != 0:
            samples = samples_in(batch)
            self._samples = 0 if samples is None else max(samples, self._samples or 0)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Share an open window while all ranks are here, so that one alone can save it later."""
        if self._run is not None and (left := self._run.finish()) and not trainer.should_stop:
            rank_zero_warn(
                f"Training ended inside a window, without notice, so its {left} micro-batches were "
                "not applied. A checkpoint holds them, and applies them when it is resumed."
            )

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Report the summary."""
        reporting.end_fit(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Leave the Trainer as it was found."""
        if self._run is not None:
            self._run.close()

    def state_dict(self) -> dict[str, Any]:
        """The open window and the size that "auto" found. During ``fit``, all ranks must ask."""
        window = None if self._run is None else self._run.save_window()
        return {
            "version": FORMAT_VERSION,
            "window": window and {"arithmetic": self._arithmetic(), **window},
            "micro_batch_size": None if self._run is None else self._run.save_size(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue a saved window, or refuse a damaged one and change nothing."""
        state_dict = _migrated(state_dict)
        module = None if self._run is None else self._run.module_in_training()
        arithmetic: dict[str, Expected] = {"normalize": bool, "weight": str | None}
        entries = {"arithmetic": arithmetic, **Window.entries(module)}
        expected: dict[str, Expected] = {"window": OrNone(entries), "micro_batch_size": int | None}
        check_entries("GradientAccumulator", state_dict, expected)
        if (size := state_dict["micro_batch_size"]) is not None:
            check_integer("state['micro_batch_size']", size, 1)
        if self._run is None or module is None:
            return
        if (saved := state_dict["window"]) and not self._can_continue(saved["arithmetic"]):
            raise ValueError(
                f"The checkpoint was saved inside a window with {saved['arithmetic']}, which "
                f"{self._arithmetic()} cannot continue. Resume with the same settings, or from a "
                "checkpoint saved at a window's end."
            )
        self._run.load_window(saved)
        self._run.load_size(size)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_run": None}

    def _share_state(self, trainer: Trainer) -> None:
        if self._run is not None:
            self._run.finish()

    def _figures(self, trainer: Trainer) -> dict[str, float]:
        if self._samples is None:
            return {}
        size = {"micro_batch_size": self._samples} if self._samples else {}
        return {**size, "accumulation_steps": trainer.accumulate_grad_batches}

    def _set_length(self, epoch: int) -> None:
        if self._run is not None and self._schedule is not None:
            self._run.set_length(steps_in_epoch(self._schedule, epoch))

    def _arithmetic(self) -> dict[str, Any]:
        weight = "a function" if callable(self._settings.weight) else self._settings.weight
        return {"normalize": self._settings.normalize, "weight": weight}

    def _can_continue(self, arithmetic: dict[str, Any]) -> bool:
        """A window of equal weights ends with those under "auto" too: its unit sees to that."""
        own = self._arithmetic()
        return arithmetic == own or (
            own["weight"] == "auto" and arithmetic == own | {"weight": None}
        )

    def _refuse_conflicts(self, trainer: Trainer, pl_module: LightningModule) -> None:
        refuse_duplicate(trainer, self)
        refuse_strategy(trainer, "GradientAccumulator")
        require("Gradient accumulation", trainer=trainer)
        defer_signals(trainer)
        if not pl_module.automatic_optimization:
            raise ValueError(
                "GradientAccumulator needs automatic optimization, but the module sets "
                "`automatic_optimization = False`. Remove the callback, and call "
                "`lightning_efficient.accumulate(self, micro_batches, loss_fn)` in `training_step`."
            )
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if any(is_instance(other, GradientAccumulationScheduler) for other in callbacks):
            raise ValueError(
                "GradientAccumulator and GradientAccumulationScheduler both set the window. Remove "
                "the scheduler, and give its `{epoch: steps}` to GradientAccumulator."
            )
        if takes_iterator(pl_module):
            raise ValueError(
                "GradientAccumulator refuses a `training_step` that takes a `dataloader_iter`: "
                "Lightning then clears gradients in the middle of a window. Take a `batch` instead."
            )
        theirs = trainer.accumulate_grad_batches
        if self._schedule and theirs != 1 and {theirs} != {*self._schedule.values()}:
            ours = self._schedule if len(self._schedule) > 1 else self._schedule[0]
            raise ValueError(
                f"GradientAccumulator({ours}) conflicts with "
                f"`Trainer(accumulate_grad_batches={theirs})`. Set the window in one place only."
            )


def _migrated(state: dict[str, Any]) -> dict[str, Any]:
    """A saved state in the newest format."""
    version = check_format("GradientAccumulator", state, FORMAT_VERSION)
    if version < 2:
        state = {**state, "micro_batch_size": None}
    if version < 3 and isinstance(window := state.get("window"), dict):
        state = {**state, "window": {**window, "unit": GIVEN}}
    return state


def _may_end_early(loader: Any) -> bool:
    if isinstance(loader, DataLoader):
        return isinstance(loader.dataset, IterableDataset)
    return not isinstance(loader, Sequence)
