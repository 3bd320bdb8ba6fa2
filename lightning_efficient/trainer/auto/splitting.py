"""Splitting batches inside a Trainer that goes on accumulating them in its own way."""

from collections.abc import Callable
from typing import Any, ClassVar

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_efficient._compat import lightning_loops
from lightning_efficient._compat.patches import Patches
from lightning_efficient._compat.requirements import require
from lightning_efficient._shared.context import Footprint, StartOver, context_of, unwrap
from lightning_efficient._shared.gradients import optimized_parameters
from lightning_efficient.accumulation.passes import (
    Pass,
    ShardedPasses,
    passes_of,
    refuse_static_graph,
)
from lightning_efficient.accumulation.splitting.held_logs import HeldLogs
from lightning_efficient.accumulation.splitting.optional import SETTINGS, OptionalSplitter
from lightning_efficient.accumulation.window import Window
from lightning_efficient.activations.logits.deferred import GradientPassedBy
from lightning_efficient.activations.planner.budget import IF_SPLIT
from lightning_efficient.trainer import reporting
from lightning_efficient.trainer.accumulation import GradientAccumulator
from lightning_efficient.trainer.auto.budget import AutoMemoryBudget
from lightning_efficient.trainer.auto.piece import OptionalPiece
from lightning_efficient.trainer.namespaces import Charts, is_overridden
from lightning_efficient.trainer.run import refuse_strategy, step_context, takes_iterator
from lightning_efficient.trainer.signals import defer_signals
from lightning_efficient.trainer.windows import footprint_of_parts, inside_strategy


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
            self._run = TrainerSplits(trainer, self._say, self._budget)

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


class TrainerSplits:
    """Wraps the training step for one ``fit``. A split batch returns the loss of the whole."""

    def __init__(
        self, trainer: Trainer, on_obstacle: Callable[[str], None], budget: AutoMemoryBudget
    ) -> None:
        self._budget, self._has_split = budget, False
        self._trainer, self._module = trainer, trainer.lightning_module
        self._context, self._logs = context_of(self._module), HeldLogs(self._module)
        self.splitter = OptionalSplitter(
            self._module, self._parameters, self._logs.recording, self._make_room, on_obstacle
        )
        window = Window(self._module, self._parameters, SETTINGS)
        self._passes = passes_of(self._module, window, trainer.strategy.root_device)
        self._last_part: Pass | None = None  # of a sharded model, whose backward pass is to come
        self._context.splitter = self.splitter
        self._context.declare_memory(IF_SPLIT, self._footprint)
        self._patches = Patches()
        self._patches.wrap(trainer.strategy, "training_step", self._training_step)
        self._patches.wrap(trainer.strategy, "backward", self._backward)

    def close(self) -> None:
        """Undo the patches."""
        self._patches.restore()
        self._context.declare_memory(IF_SPLIT, None)
        if self._context.splitter is self.splitter:
            self._context.splitter = None

    def _parameters(self) -> list[Tensor]:
        optimized = optimized_parameters(self._trainer.optimizers[0])
        return list(dict.fromkeys([*self._module.parameters(), *optimized]))

    def _footprint(self) -> Footprint:
        return footprint_of_parts(self._trainer)

    def _make_room(self) -> None:
        """Lightning would clear the last window's gradients only after the parts have run."""
        trainer, index = self._trainer, self._trainer.fit_loop.batch_idx
        is_first = index % trainer.accumulate_grad_batches == 0
        if is_first and not lightning_loops.skips_backward(trainer):
            self._module.optimizer_zero_grad(trainer.current_epoch, index, trainer.optimizers[0])

    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return inside_strategy(self._module, self._module_step, original, *args, **kwargs)

    def _module_step(self, step: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        def run(part: Any) -> Any:
            try:
                return step(part, *args, **kwargs)
            except GradientPassedBy as error:
                if not (self.splitter.can_start_over() and self._budget.keep_logits_whole(error)):
                    raise
                raise StartOver from None

        self.splitter.has_room = self._budget.has_room
        result = self.splitter.run(run, batch, self._trainer.accumulate_grad_batches, self._passes)
        self._logs.replay(result.logs)
        self._context.dropped_batch |= result.has_gaps
        if self.splitter.is_split and isinstance(self._passes, ShardedPasses):
            self._last_part = result.last_pass._replace(loss=None)
        return result.output

    def _backward(self, original: Callable[..., Tensor], loss: Tensor, *args: Any) -> Tensor:
        last_part, self._last_part = self._last_part, None
        self._has_split |= self.splitter.is_split
        if self._has_split and lightning_loops.ends_window(self._trainer):
            self.splitter.before_reduction(self._passes)
        if last_part is None:
            return original(loss, *args)
        self._passes.window.bring_back()
        length = self._trainer.accumulate_grad_batches
        with self._passes.backward(last_part, loss, is_last=True, divided_by=length):
            return original(loss, *args)
