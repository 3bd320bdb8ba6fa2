"""The callback for activation checkpointing."""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer

from lightning_efficient._compat import lightning_loops
from lightning_efficient._compat.patches import Patches
from lightning_efficient._compat.requirements import require
from lightning_efficient._shared.arguments import check_flag
from lightning_efficient.activations.blocks import check_modules, choose_blocks
from lightning_efficient.activations.handle import CheckpointHandle
from lightning_efficient.activations.planner.budget import TrainingLoop, check_budget
from lightning_efficient.activations.planner.manual import ManualStep
from lightning_efficient.activations.planner.operators import MIB
from lightning_efficient.activations.planner.plan import Plan
from lightning_efficient.activations.planner.predict import Cleared
from lightning_efficient.activations.verify import check_arrived
from lightning_efficient.trainer import reporting
from lightning_efficient.trainer.evaluation import Evaluation
from lightning_efficient.trainer.manual import past_the_trainer
from lightning_efficient.trainer.namespaces import Callback, Charts, is_overridden
from lightning_efficient.trainer.run import refuse_duplicate, refuse_strategy, takes_iterator
from lightning_efficient.trainer.signals import defer_signals

_USES_UP_BATCHES = (
    "A memory budget and `measure` rehearse `training_step`, and with `dataloader_iter` that would "
    "use up batches. In place of the callback, call `checkpoint_modules(self, memory_budget=..., "
    "step=lambda: loss_of(batch))` on the first batch. Or give no budget, and choose what to "
    "recompute with `ActivationCheckpointing(modules=...)`."
)


class ActivationCheckpointing(Callback):
    """Recompute activations during the backward pass, to train in less memory.

    Gradients, buffers, random state and checkpoints are those of the unwrapped model, which is
    restored when ``fit`` ends.

    Args:
        modules: Module classes and name globs. None finds the repeated blocks.
        memory_budget: The most that activations, gradients and temporaries may take: "auto" (what
            the device has left), a size such as "6GiB", or a share such as "50%" of the peak
            without checkpointing. The cheapest recomputation that fits is found by rehearsing
            ``training_step``, logits that do not fit run in chunks, and validation keeps to it
            too. None recomputes every block in full.
        device_memory: The total from which "auto" subtracts, such as "24GiB". It implies "auto".
        measure: Rehearse without a budget too, to fill in the plan's peaks.
        verify: Raise if a block's second run differs from its first.
        enable_summary: False, on any piece, neither prints nor logs the summary of ``fit``.
    """

    _plain_function = "checkpoint_modules(model, memory_budget=..., step=...)"
    _charts: ClassVar[Charts] = {
        "Activations": {
            "Peak (MiB)": ("activations/predicted_peak_mib", "activations/measured_peak_mib"),
            "Checkpointed modules": ("activations/checkpointed_modules",),
        }
    }

    def __init__(
        self,
        modules: str | type[nn.Module] | Sequence[str | type[nn.Module]] | None = None,
        *,
        memory_budget: int | float | str | None = None,
        device_memory: int | float | str | None = None,
        measure: bool = False,
        verify: bool = True,
        enable_summary: bool = True,
    ) -> None:
        self._enable_summary = check_flag("enable_summary", enable_summary)
        self._selectors = check_modules(modules)
        self._budget = check_budget(memory_budget, device_memory)
        self._rehearses = check_flag("measure", measure) or self._budget is not None
        self._verify = check_flag("verify", verify)
        self._handle: CheckpointHandle | None = None
        self._patches, self._evaluating = Patches(), Patches()
        self._evaluation: Evaluation | None = None
        self._first_step = 0
        self._cleared: tuple[Hashable, Cleared] = None, "never"  # with what that depends on
        self._largest: Plan | None = None  # that of the batch that needs the most memory
        self.plan: Plan | None = None
        """The plan in force, which prints as a table. None until there is one."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Refuse what cannot work, and wrap the blocks if they exist yet."""
        if stage != "fit":
            return
        refuse_strategy(trainer, "ActivationCheckpointing")
        require("Activation checkpointing", trainer=trainer)
        defer_signals(trainer)
        refuse_duplicate(trainer, self)
        if self._rehearses and takes_iterator(pl_module):
            raise ValueError(_USES_UP_BATCHES)
        # The Tuner trains before `on_fit_start`, and needs the memory no less.
        if not (self._is_optional or is_overridden("configure_model", pl_module)):
            self._wrap(pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Wrap the blocks of the finished model."""
        handle = self._wrap(pl_module)
        self.plan, self._largest = None if self._rehearses else handle.plan, None
        if self._rehearses:
            handle.check_can_plan()
            plan_batch = functools.partial(self._plan_batch, trainer, handle)
            self._patches.wrap(trainer.strategy, "on_train_batch_start", plan_batch)
            self._patches.wrap(trainer.strategy, "training_step", functools.partial(_step, handle))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Keep its steps within the budget."""
        if self._budget is None:
            return
        if self._evaluation is None:
            blocks = choose_blocks(pl_module, None, may_lack=True).values()
            self._evaluation = Evaluation(
                trainer, blocks, self._budget, self._share_in_bytes, self._fits
            )
        self._evaluation.begin(self._evaluating)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Undo that."""
        self._evaluating.restore()
        if self._evaluation is not None:
            self._evaluation.end()

    on_test_start, on_test_end = on_validation_start, on_validation_end

    def _share_in_bytes(self) -> int | None:
        return None if self._largest is None else self._largest.budget

    def _fits(self, batch: Any) -> bool:
        return False  # only its own trials can tell

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Report the charts, and a plan that needs no rehearsal."""
        reporting.begin_fit(trainer, self)
        self._first_step, self._cleared = trainer.global_step, (None, "never")
        if self.plan is not None and not self._rehearses:
            _report_plan(trainer, self.plan)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        """Stop a step whose recomputation the device has shown to be wrong by now."""
        check_arrived()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Save no weights from a step that is still unverified. Saving waits for them anyway."""
        check_arrived(wait=True)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Report the plan's figures."""
        if self._handle is None or self.plan is None or not reporting.is_reported(trainer):
            return
        plan = self.plan = self._handle.plan  # a block may have been excluded
        scalars: dict[str, float] = {"checkpointed_modules": len(plan.checkpointed_modules)}
        if plan.predicted_peak is not None and plan.measured_peak is not None:
            scalars["predicted_peak_mib"] = plan.predicted_peak / MIB
            scalars["measured_peak_mib"] = plan.measured_peak / MIB
        if self._rehearses:
            scalars["times_planned"] = self._handle.times_planned
        reporting.report(trainer, {f"activations/{tag}": value for tag, value in scalars.items()})

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Verify the last steps."""
        check_arrived(wait=True)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """Restore the model. A failed verification must not hide the exception that ends `fit`."""
        try:
            check_arrived(wait=True)
        except RuntimeError as error:
            exception.add_note(str(error))
        super().on_exception(trainer, pl_module, exception)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Report the summary."""
        reporting.end_fit(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Restore the model."""
        self.on_validation_end(trainer, pl_module)
        self._evaluation = None
        if stage == "fit":
            self._unwrap()

    def _plan_batch(
        self,
        trainer: Trainer,
        handle: CheckpointHandle,
        strategy_hook: Callable[[Any, int], None],
        batch: Any,
        batch_idx: int,
    ) -> None:
        strategy_hook(batch, batch_idx)
        self._plan(trainer, handle, batch, batch_idx)

    def _plan(self, trainer: Trainer, handle: CheckpointHandle, batch: Any, batch_idx: int) -> None:
        owners = *trainer.optimizers, *trainer.callbacks  # type: ignore[attr-defined]
        if (key := (trainer.accumulate_grad_batches, *map(id, owners))) != self._cleared[0]:
            self._cleared = key, _when_gradients_can_go(trainer)
        cleared = self._cleared[1]
        self._spare_gradients(trainer, handle, batch, batch_idx)
        loop = TrainingLoop(
            cleared,
            trainer.optimizers,
            steps=trainer.global_step - self._first_step,
            has_started=bool(trainer.global_step or batch_idx),
            local_ranks=trainer.num_devices,
        )

        def step(later: int) -> Callable[[Any], Any]:
            return functools.partial(_run_step, trainer, handle, batch_idx + later)

        is_manual = not trainer.lightning_module.automatic_optimization
        manual = ManualStep(trainer.optimizers, step) if is_manual else None
        if handle.plan_for(step(0), batch, loop=loop, manual=manual):
            _report_plan(trainer, handle.plan)
        self.plan = handle.plan if handle.times_planned else None
        self._largest = max(self.plan, self._largest, key=_unwrapped_peak)

    def _spare_gradients(
        self, trainer: Trainer, handle: CheckpointHandle, batch: Any, batch_idx: int
    ) -> None:
        """Free them before the forward pass. The plan must know if the step reads them, too."""
        if self._budget is None or not trainer.lightning_module.automatic_optimization:
            return
        step = functools.partial(_run_step, trainer, handle, batch_idx)
        has_stepped = trainer.global_step > self._first_step
        can_spare = handle.can_spare_gradients(step, batch, has_stepped=has_stepped)
        if can_spare and self._cleared[1] == "before forward":
            trainer.optimizers[0].zero_grad()

    def _figures(self, trainer: Trainer) -> dict[str, float]:
        if self._handle is None or self.plan is None:
            return {}
        plan = self._largest or self._handle.plan
        figures = {
            "blocks": float(len(plan.choices)),
            "checkpointed_modules": len(plan.checkpointed_modules),
        }
        peak = plan.predicted_peak if plan.is_estimated else plan.measured_peak
        if peak is not None and plan.unwrapped_peak:
            figures |= {"peak_mib": peak / MIB, "unwrapped_peak_mib": plan.unwrapped_peak / MIB}
        return figures

    def _wrap(self, pl_module: LightningModule) -> CheckpointHandle:
        self._unwrap()
        self._handle = self._open(pl_module)
        return self._handle

    def _open(self, pl_module: LightningModule) -> CheckpointHandle:
        return CheckpointHandle(pl_module, self._selectors, self._budget, self._verify)

    def _unwrap(self) -> None:
        self._patches.restore()
        if self._handle is not None:
            self._handle.remove()
        self._handle = None


def _report_plan(trainer: Trainer, plan: Plan) -> None:
    recomputes = dict.fromkeys(plan.choices, 0.0) | dict.fromkeys(plan.checkpointed_modules, 1.0)
    reporting.report_text(trainer, "activations/plan", str(plan), recomputes)


def _unwrapped_peak(plan: Plan | None) -> int:
    return -1 if plan is None else plan.unwrapped_peak or 0


def _when_gradients_can_go(trainer: Trainer) -> Cleared:
    """Lightning frees them after the next forward pass. Earlier is as good, if no hook can tell."""
    module, callbacks = trainer.lightning_module, trainer.callbacks  # type: ignore[attr-defined]
    is_usual = all(type(each).zero_grad is Optimizer.zero_grad for each in trainer.optimizers)
    is_usual &= not is_overridden("optimizer_zero_grad", module)
    if trainer.accumulate_grad_batches > 1 or not (is_usual and module.automatic_optimization):
        return "never"
    is_watched = any(is_overridden("on_before_zero_grad", each) for each in (module, *callbacks))
    return "before backward" if is_watched else "before forward"


def _step(handle: CheckpointHandle, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        with handle.head.deferring():
            return original(*args, **kwargs)
    finally:
        handle.end_batch()


def _run_step(trainer: Trainer, handle: CheckpointHandle, batch_idx: int, batch: Any) -> Any:
    """Run the step past the strategy, so that no hook of Lightning or of a plugin sees it."""
    arguments = lightning_loops.step_arguments(trainer, batch, batch_idx)
    with (
        nullcontext()
        if trainer.lightning_module.automatic_optimization
        else past_the_trainer(trainer),
        handle.head.deferring(),
        trainer.precision_plugin.forward_context(),
    ):
        return trainer.lightning_module.training_step(*arguments)
