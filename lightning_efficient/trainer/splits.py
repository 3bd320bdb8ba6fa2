"""Splitting batches inside a Trainer that goes on accumulating them in its own way."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_efficient._compat import lightning_loops
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.context import Footprint, context_of
from lightning_efficient._shared.gradients import optimized_parameters
from lightning_efficient.accumulation.passes import Pass, ShardedPasses, passes_of
from lightning_efficient.accumulation.splitting.held_logs import HeldLogs
from lightning_efficient.accumulation.splitting.optional import SETTINGS, OptionalSplitter
from lightning_efficient.accumulation.window import Window
from lightning_efficient.activations.planner.budget import IF_SPLIT
from lightning_efficient.trainer.windows import footprint_of_parts, inside_strategy


class TrainerSplits:
    """Wraps the training step for one ``fit``. A split batch returns the loss of the whole."""

    def __init__(
        self, trainer: Trainer, on_obstacle: Callable[[str], None], has_room: Callable[[], bool]
    ) -> None:
        self._has_room, self._has_split = has_room, False
        self._trainer, self._module = trainer, trainer.lightning_module
        self._context, self._logs = context_of(self._module), HeldLogs(self._module)
        self.splitter = OptionalSplitter(
            self._module, self._parameters, self._logs.recording, self._make_room, on_obstacle
        )
        window = Window(self._module, self._parameters, SETTINGS)
        self._passes = passes_of(self._module, window, trainer.strategy.root_device)
        self._last_part: Pass | None = None  # of a sharded model, whose backward pass is to come
        self._context.splitter = self.splitter
        if not isinstance(self._passes, ShardedPasses):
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
        if index % trainer.accumulate_grad_batches == 0:
            self._module.optimizer_zero_grad(trainer.current_epoch, index, trainer.optimizers[0])

    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return inside_strategy(self._module, self._module_step, original, *args, **kwargs)

    def _module_step(self, step: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        length, self.splitter.has_room = self._trainer.accumulate_grad_batches, self._has_room()
        result = self.splitter.run(
            lambda part: step(part, *args, **kwargs), batch, length, self._passes
        )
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
