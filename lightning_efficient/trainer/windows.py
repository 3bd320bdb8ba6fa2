"""Calling a ``WindowDriver`` from a Trainer's automatic optimization."""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_efficient._compat import lightning_loops
from lightning_efficient._compat.fsdp import local
from lightning_efficient._compat.patches import Patches
from lightning_efficient._compat.torch_wrappers import unscales_in_step
from lightning_efficient._shared.closures import single_use
from lightning_efficient._shared.context import Footprint, context_of
from lightning_efficient._shared.gradients import gradient_values, optimized_parameters
from lightning_efficient._shared.peers import Peers
from lightning_efficient.accumulation.driver import WindowDriver
from lightning_efficient.accumulation.losses import loss_in
from lightning_efficient.accumulation.passes import DDPPasses, Passes, ShardedPasses, passes_of
from lightning_efficient.accumulation.settings import Settings
from lightning_efficient.accumulation.splitting.held_logs import HeldLogs
from lightning_efficient.accumulation.splitting.results import with_loss
from lightning_efficient.accumulation.splitting.splitter import Splitter
from lightning_efficient.accumulation.weights.weigher import Weigher
from lightning_efficient.accumulation.window import Window
from lightning_efficient.trainer import reporting
from lightning_efficient.trainer.run import all_ranks_are_saving, step_context
from lightning_efficient.trainer.window_saving import WindowSaver

_LAST_MICRO_BATCH_ALONE = (
    "but under GradientAccumulator a closure repeats only the window's last micro-batch. Use "
    "`GradientAccumulator(1)`, or manual optimization with a closure that calls "
    "`lightning_efficient.accumulate(self, micro_batches, loss_fn)`."
)
_PARTS, _WHOLE = "Gradients of a split batch", "Whole gradients of a window"


class TrainerWindows:
    """Wraps the Trainer's training step, backward pass and optimizer step for one ``fit``."""

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._device, self._context = trainer.strategy.root_device, context_of(self._module)
        self._window = Window(self._module, self._parameters, settings)
        self._saver = WindowSaver(trainer, self._window)
        self.splitter: Splitter | None = None
        self._logs = HeldLogs(self._module)
        if (size := settings.micro_batch_size) is not None:
            self._context.splitter = self.splitter = Splitter(
                self._module, self._all_parameters, settings, self._logs.recording
            )
            self._context.declare_memory(_PARTS, self._footprint)
        self._alone = Passes(self._module, self._window, self._device)
        weigher = Weigher(settings.weight)
        self._driver = WindowDriver(self._context, self._alone, weigher, self.splitter)
        self._is_last: bool | None = None  # whether this batch ends its window, once it has run
        self._needs_batch = settings.weight not in (None, "auto") or size is not None
        self._checks_splits = size is not None and settings.exact
        self._has_stepped = self._is_closed = False
        self._model: nn.Module | None = None  # the strategy's, when it was last looked at
        self._patches, self._held_schedulers = Patches(), Patches()
        self._without_reduction = ExitStack()  # open until DDP's forward pass has returned
        self._patches.wrap(trainer.strategy, "training_step", self._training_step)
        self._patches.wrap(trainer.strategy, "backward", self._backward)
        self._patches.wrap(trainer.strategy, "optimizer_step", self._optimizer_step)
        self._patches.wrap(
            lightning_loops.optimization_loop(trainer), lightning_loops.STEP_RESULT, self._result
        )

    def module_in_training(self) -> LightningModule | None:
        """The module, or None once the Trainer has gone on to another stage."""
        return self._module if self._trainer.state.fn == "fit" else None

    def look_at_strategy(self) -> None:
        """A step does this too, because the learning-rate finder calls no hook before its own."""
        self._model = self._trainer.strategy.model
        self._context.require("Gradient accumulation")
        if self._checks_splits:
            self._context.require("Exact splitting")
        self._saver.is_sharded = self._context.look_for_sharding("GradientAccumulator") is not None
        with (context := step_context(self._trainer)).together():
            self._saver.has_peers = context.world_size > 1  # a save may come once DDP is gone
        self._driver.passes = passes_of(self._module, self._window, self._device)
        if self._saver.is_sharded:
            self._context.declare_memory(_PARTS, None)
            self._context.declare_memory(_WHOLE, self._sharded_footprint)

    def set_length(self, length: int) -> None:
        """Set the number of micro-batches in a window, until ``close``."""
        self._patches.replace(self._trainer, "accumulate_grad_batches", length)

    def set_aside(self) -> None:
        """Keep an open window's gradients safe from ``zero_grad``."""
        self._saver.resume()
        if self._window.is_closed:  # its `optimizer_step` skipped the strategy
            self._window.clear()
        self._window.set_aside()

    def end_batch(self) -> None:
        """Protect a window that missed its step, since validation is about to clear gradients."""
        is_last, self._is_last = self._is_last, None
        if is_last or (is_last is None and lightning_loops.ends_window(self._trainer)):
            self.set_aside()

    def finish(self) -> int:
        """Make the open window ready for any later save, and return its micro-batches."""
        self._held_schedulers.restore()
        self.set_aside()
        with self._context.together():
            self._saver.share_window()
            self._saver.share_size(self.splitter)
        return self._window.micro_batches

    def close(self) -> None:
        """Undo the patches."""
        self._held_schedulers.restore()
        self._patches.restore()
        if self._is_closed:
            return
        if self._context.splitter is self.splitter:
            self._context.splitter = None
        for name in _PARTS, _WHOLE:
            self._context.declare_memory(name, None)
        self._window.reduction.discard()  # or an interrupted window would join the next run's
        self._window.move_to_host()
        # Or DDP's buckets and hooks would outlive the run.
        self._model, self._driver.passes, self._is_closed = None, self._alone, True

    def save_window(self) -> dict[str, Any] | None:
        """As much of the open window as can be had."""
        may_communicate = self._may_communicate()
        return self._saver.save(
            may_communicate=may_communicate, in_backward=self._driver.is_in_backward
        )

    def load_window(self, state: Mapping[str, Any] | None) -> None:
        """Replace the window with a saved one, or with none."""
        self._saver.load(state)

    def save_size(self) -> int | None:
        """The size that "auto" has come down to on any rank, if it has."""
        if self._may_communicate():
            self._saver.share_size(self.splitter)
        return self.splitter.size if self.splitter and self.splitter.is_automatic else None

    def load_size(self, size: int | None) -> None:
        """Let "auto" go on from a saved size."""
        if self.splitter is not None:
            self.splitter.limit(size)

    def _may_communicate(self) -> bool:
        return all_ranks_are_saving(self._trainer) and not (
            self._is_closed or self._driver.is_in_backward
        )

    def _parameters(self) -> list[Tensor]:
        return optimized_parameters(self._trainer.optimizers[0])

    def _all_parameters(self) -> list[Tensor]:
        return list(dict.fromkeys([*self._module.parameters(), *self._parameters()]))

    def _footprint(self) -> Footprint:
        return footprint_of_parts(self._trainer)

    def _sharded_footprint(self) -> Footprint:
        is_long = self._trainer.accumulate_grad_batches > 1 or self.splitter is not None
        size = self._window.reduction.held_bytes() if is_long else 0
        return Footprint(in_forward=size, in_backward=size)

    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._held_schedulers.restore()
        self._saver.resume()
        is_first = self._trainer.fit_loop.batch_idx % self._trainer.accumulate_grad_batches == 0
        if is_first:
            self.set_aside()  # Lightning clears the gradients on this batch
        if self._model is not self._trainer.strategy.model:
            self.look_at_strategy()
        if is_first and self.splitter is not None:
            self._trainer.optimizers[0].zero_grad()  # early, because the parts need that memory
        elif not (is_first or self._window.is_open):  # the loader yielded None for the first
            self._trainer.optimizers[0].zero_grad()
        self._is_last = lightning_loops.ends_window(self._trainer)

        passes = self._driver.passes
        if self._needs_batch or isinstance(passes, DDPPasses):
            with self._without_reduction:
                output = inside_strategy(self._module, self._module_step, original, *args, **kwargs)
        else:  # which spares each batch a patch
            output = self._module_step(original, *args, **kwargs)
        if output is None and isinstance(passes, DDPPasses | ShardedPasses):
            return torch.zeros(())  # Lightning would refuse None. `_result` puts that back.
        if self._driver.is_left_out or (loss := loss_in(output)) is None:
            return output
        return with_loss(output, loss)

    def _module_step(self, step: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Under DDP this runs inside its forward pass, whose result decides what DDP waits for."""
        length, is_last = self._trainer.accumulate_grad_batches, bool(self._is_last)
        result = self._driver.forward(
            lambda part: step(part, *args, **kwargs), batch, length, is_last=is_last
        )
        self._logs.replay(result.logs)
        if self._driver.is_empty:
            self._without_reduction.enter_context(self._driver.passes.without_reduction())
        return result.last_pass.loss if self._driver.is_left_out else result.output

    def _result(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._driver.is_left_out and result.closure_loss is not None:
            lightning_loops.hide_loss(result, keep_backward=result.closure_loss.requires_grad)
        return result

    def _backward(self, original: Callable[..., Tensor], loss: Tensor, *args: Any) -> Tensor:
        with self._driver.backward(loss, divided_by=self._trainer.accumulate_grad_batches):
            return original(loss, *args)

    def _optimizer_step(
        self,
        original: Callable[..., Any],
        optimizer: Optimizer,
        closure: Callable[[], Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        closure = partial(self._end_window, optimizer, closure)
        self._saver.resume()
        if self._window.micro_batches:  # otherwise the closure is the whole window, and may repeat
            first = not self._has_stepped
            closure = single_use(optimizer, closure, _LAST_MICRO_BATCH_ALONE, first_step=first)
            self._has_stepped = True
        result = original(optimizer, closure, *args, **kwargs)
        for config in self._trainer.lr_scheduler_configs if self._driver.is_empty else ():
            if config.interval == "step":  # Lightning steps it on batches that this divides
                self._held_schedulers.replace(config, "frequency", sys.maxsize)
        return result

    def _end_window(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        loss = closure()
        if self._driver.is_empty:
            optimizer.zero_grad()  # to None: an optimizer would still step on zeros
        elif self._window.is_open:  # weight averaging runs an epoch without backward passes
            self._driver.close()
            if loss is None:  # on which Lightning's scaler would drop the whole window
                loss = self._driver.loss
            if reporting.is_reported(self._trainer):
                _report_window(self._trainer, self._window, self.splitter)
            scaler = getattr(self._trainer.precision_plugin, "scaler", None)
            if scaler is not None and unscales_in_step(optimizer):
                scaler.unscale_(optimizer)  # or `on_before_optimizer_step` would see the scale
        self._window.clear()
        return loss


def inside_strategy(
    module: LightningModule,
    wrapper: Callable[..., Any],
    strategy_step: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call the strategy's step, with ``wrapper`` around that of the module."""
    patches = Patches()

    def inside(*args: Any, **kwargs: Any) -> Any:
        patches.restore()
        return wrapper(*args, **kwargs)

    patches.wrap(module, "training_step", inside)
    try:
        return strategy_step(*args, **kwargs)
    finally:
        patches.restore()


def footprint_of_parts(trainer: Trainer) -> Footprint:
    """From a window's second batch on, the parts' gradients lie beside the window's."""
    trained = (each for each in trainer.lightning_module.parameters() if each.requires_grad)
    size = sum(local(each).nbytes for each in trained) * (trainer.accumulate_grad_batches > 1)
    return Footprint(in_forward=size, in_backward=size)


def _report_window(trainer: Trainer, window: Window, splitter: Splitter | None) -> None:
    """Log a closed window, before its optimizer step. Call it on all ranks."""
    context, device = context_of(trainer.lightning_module), trainer.strategy.root_device
    loss = float(window.mean_loss(device))
    gradients = gradient_values(optimized_parameters(trainer.optimizers[0]))
    norm = torch.nn.utils.get_total_norm(gradients)
    if context.sharding is not None:
        squares = norm.to(device, torch.float64).square()
        norm = Peers(context.sharding.shard_group).sum(squares).sqrt()
    scalars = {"micro_batches": window.micro_batches, "weight": window.total_weight}
    if splitter is not None:
        scalars["micro_batch_size"] = min(context.peers(device).gather([splitter.last_size])[0])
    if norm.isfinite():  # an overflowed step is skipped, and should draw no spike
        scalars["grad_norm"] = float(norm) / context.gradient_scale()
        if scalars["weight"]:
            scalars["loss"] = loss
    reporting.report(trainer, {f"accumulation/{tag}": x for tag, x in scalars.items()})
