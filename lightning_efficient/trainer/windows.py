"""Driving a ``Window`` from a Trainer's automatic optimization."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_efficient._compat import lightning_loops
from lightning_efficient._compat.patches import Patches
from lightning_efficient._compat.torch_wrappers import unscales_in_step
from lightning_efficient._shared.closures import single_use
from lightning_efficient._shared.context import Footprint, context_of, unwrap
from lightning_efficient._shared.gradients import optimized_parameters
from lightning_efficient.accumulation.graph import loss_in
from lightning_efficient.accumulation.handover import loss_without_gradients
from lightning_efficient.accumulation.lockstep import Lockstep, Pass
from lightning_efficient.accumulation.parts import AutomaticSplitter, BatchSplitter, Splitter
from lightning_efficient.accumulation.reduction import ReduceScatter
from lightning_efficient.accumulation.scalars import Scalar
from lightning_efficient.accumulation.sharded_parts import ShardedSplitter
from lightning_efficient.accumulation.splitting import Split
from lightning_efficient.accumulation.weights import Weigher, Weight
from lightning_efficient.accumulation.window import Window
from lightning_efficient.trainer import reporting
from lightning_efficient.trainer.logs import logging_once
from lightning_efficient.trainer.run import all_ranks_are_saving, step_context
from lightning_efficient.trainer.window_report import report_window
from lightning_efficient.trainer.window_saving import WindowSaver

_LAST_MICRO_BATCH_ALONE = (
    "but under GradientAccumulator a closure repeats only the window's last micro-batch. Use "
    "`GradientAccumulator(1)`, or manual optimization with a closure that calls "
    "`lightning_efficient.accumulate(self, micro_batches, loss_fn)`."
)
_PARTS, _WHOLE = "Gradients of a split batch", "Whole gradients of a window"


class WindowDriver:
    """Wraps the Trainer's training step, backward pass and optimizer step for one ``fit``."""

    def __init__(
        self,
        trainer: Trainer,
        normalize: bool,
        weight: Weight,
        micro_batch_size: int | Literal["auto"] | None,
        split: Split | None,
        reduce_scatter: ReduceScatter,
    ) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._device, self._context = trainer.strategy.root_device, context_of(self._module)
        self._window = Window(self._module, self._parameters, normalize, reduce_scatter)
        self._saver = WindowSaver(trainer, self._window)
        self._weigher, self._weight_setting = Weigher(weight), weight
        self._splitter: Splitter | None = None
        self._lockstep: Lockstep | None = None  # under FSDP2
        self._pass: Pass | None = None  # on which it has agreed, until that has run
        model = self._module, self._all_parameters
        if micro_batch_size == "auto":
            self._splitter = AutomaticSplitter(*model, split, weight)
        elif micro_batch_size is not None:
            self._splitter = BatchSplitter(*model, micro_batch_size, split, weight)
        if self._splitter is not None:
            self._context.splitter = self._splitter
            self._context.declare_memory(_PARTS, self._footprint)
        self._loss = torch.zeros(())  # of the latest micro-batch
        self._weight: Scalar = 1.0
        self._is_left_out = self._is_empty = False  # the latest batch; its window, on all ranks
        self._is_last: bool | None = None  # whether this batch ends its window, once it has run
        self._needs_batch = weight not in (None, "auto") or micro_batch_size is not None
        self._in_backward = self._has_stepped = self._is_closed = False
        self._model: nn.Module | None = None  # the strategy's, when it was last looked at
        self._ddp: DistributedDataParallel | None = None
        self._patches, self._held_schedulers = Patches(), Patches()
        self._without_reduction = ExitStack()  # open until DDP's forward pass has returned
        self._patches.wrap(trainer.strategy, "training_step", self._training_step)
        self._patches.wrap(trainer.strategy, "backward", self._backward)
        self._patches.wrap(trainer.strategy, "optimizer_step", self._optimizer_step)
        self._patches.wrap(
            lightning_loops.optimization_loop(trainer), lightning_loops.STEP_RESULT, self._result
        )

    @property
    def splitter(self) -> Splitter | None:
        """What cuts batches into parts, if anything does."""
        return self._splitter

    def module_in_training(self) -> LightningModule | None:
        """The module, or None once the Trainer has gone on to another stage."""
        return self._module if self._trainer.state.fn == "fit" else None

    def look_at_strategy(self) -> None:
        """A step does this too, because the learning-rate finder calls no hook before its own."""
        self._model, self._ddp = self._trainer.strategy.model, unwrap(self._module).ddp
        self._context.require("Gradient accumulation")
        is_sharded = self._context.look_for_sharding("GradientAccumulator") is not None
        with (context := step_context(self._trainer)).together():
            self._saver.has_peers = context.world_size > 1  # a save may come once DDP is gone
        if not is_sharded or self._lockstep is not None:
            return
        self._lockstep = Lockstep(self._module, self._window, self._device)
        self._saver.is_sharded = True
        self._context.declare_memory(_WHOLE, self._sharded_footprint)
        if self._splitter is not None:
            self._context.declare_memory(_PARTS, None)
            self._context.splitter = self._splitter = ShardedSplitter(
                self._module, self._window, self._lockstep, self._splitter, self._weight_setting
            )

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
            self._saver.share_size(self._splitter)
        return self._window.micro_batches

    def close(self) -> None:
        """Undo the patches."""
        self._held_schedulers.restore()
        self._patches.restore()
        if self._splitter is not None and self._context.splitter is self._splitter:
            self._context.splitter = None
            self._context.declare_memory(_PARTS, None)
        if self._lockstep is not None and not self._is_closed:
            self._context.declare_memory(_WHOLE, None)
            self._window.reduction.discard()  # or an interrupted window would join the next run's
        self._model = self._ddp = None  # or DDP's buckets and hooks would outlive the run
        self._is_closed = True

    def save_window(self) -> dict[str, Any] | None:
        """As much of the open window as can be had."""
        may_communicate = self._may_communicate()
        return self._saver.save(may_communicate=may_communicate, in_backward=self._in_backward)

    def load_window(self, state: Mapping[str, Any] | None) -> None:
        """Replace the window with a saved one, or with none."""
        self._saver.load(state)

    def save_size(self) -> int | None:
        """The size that "auto" has come down to on any rank, if it has."""
        if self._may_communicate():
            self._saver.share_size(self._splitter)
        return self._splitter.size if self._splitter and self._splitter.is_automatic else None

    def load_size(self, size: int | None) -> None:
        """Let "auto" go on from a saved size."""
        if self._splitter is not None:
            self._splitter.limit(size)

    def _may_communicate(self) -> bool:
        return all_ranks_are_saving(self._trainer) and not (self._is_closed or self._in_backward)

    def _parameters(self) -> list[Tensor]:
        return optimized_parameters(self._trainer.optimizers[0])

    def _all_parameters(self) -> list[Tensor]:
        return list(dict.fromkeys([*self._module.parameters(), *self._parameters()]))

    def _reducing_ddp(self) -> DistributedDataParallel | None:
        return None if self._context.group is None else self._ddp

    def _footprint(self) -> Footprint:
        """From a window's second batch on, the parts' gradients lie beside the window's."""
        trained = (each for each in self._module.parameters() if each.requires_grad)
        is_long = self._trainer.accumulate_grad_batches > 1
        size = sum(each.nbytes for each in trained) if is_long else 0
        return Footprint(in_forward=size, in_backward=size)

    def _sharded_footprint(self) -> Footprint:
        is_long = self._trainer.accumulate_grad_batches > 1 or self._splitter is not None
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
        if is_first and self._splitter is not None:
            self._trainer.optimizers[0].zero_grad()  # early, because the parts need that memory
        elif not (is_first or self._window.is_open):  # the loader yielded None for the first
            self._trainer.optimizers[0].zero_grad()
        self._is_last = lightning_loops.ends_window(self._trainer)

        if self._ddp is None and not self._needs_batch:  # which spares each batch a patch
            output = self._module_step(original, *args, **kwargs)
        else:
            output = self._through_module(original, *args, **kwargs)
        if self._is_left_out:
            is_refused = output is None and (self._ddp or self._lockstep) is not None
            return torch.zeros(()) if is_refused else output  # until `_result`
        if (loss := loss_in(output)) is None:
            return output
        self._loss = loss.detach()
        return loss if isinstance(output, Tensor) else {**output, "loss": loss}

    def _through_module(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call the strategy's step, with ``_module_step`` around that of the module."""
        patches = Patches()

        def inside(*args: Any, **kwargs: Any) -> Any:
            patches.restore()
            return self._module_step(*args, **kwargs)

        patches.wrap(self._module, "training_step", inside)
        try:
            return original(*args, **kwargs)
        finally:
            patches.restore()
            if self._is_empty:
                self._without_reduction.close()

    def _module_step(self, step: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Under DDP this runs inside its forward pass, whose result decides what DDP waits for."""
        output, self._weight = self._weigh(lambda part: step(part, *args, **kwargs), batch)
        self._is_left_out, self._is_empty = output is None, False
        ddp = self._reducing_ddp() if self._is_left_out else None
        if self._is_left_out:
            if ddp is not None and ddp.static_graph:
                raise ValueError(
                    "`training_step` returned None, but with `static_graph=True` DDP needs the "
                    "same backward pass on every batch. Remove `static_graph=True`."
                )
            if self._ddp is None and self._lockstep is None and self._saver.has_peers:
                return None  # Lightning refuses that: an unknown reduction cannot be stood in for
            self._window.leave_out()
            self._context.dropped_batch = True
        if self._is_last:
            coming = None if self._is_left_out else self._weight
            self._is_empty = not self._window.count_ranks(self._device, coming)
        if self._is_left_out and self._lockstep is not None:
            return self._stand_in()
        if ddp is None or not self._is_last:
            return output
        if self._is_empty:
            self._without_reduction.enter_context(ddp.no_sync())
            return None
        return loss_without_gradients(ddp, self._device)

    def _stand_in(self) -> Tensor | None:
        """The loss that takes a rank without one through FSDP2's backward pass, if any runs it."""
        assert self._pass is not None
        # Another rank may have kept an earlier part of a split batch, and so have a loss.
        is_needed = self._is_last or self._pass.has_loss or self._splitter is not None
        if is_needed and not self._is_empty:
            return self._pass.loss
        self._pass, self._in_backward = None, False
        return None

    def _weigh(self, step: Callable[[Any], Any], batch: Any) -> tuple[Any, Scalar]:
        """The step's output for the whole batch, and the batch's weight."""
        length = self._trainer.accumulate_grad_batches
        if self._splitter is not None:
            self._in_backward = self._lockstep is not None  # its parts go straight to the window
            whole = logging_once(self._module, step, partial(self._splitter.run, batch, length))
            self._pass = whole.last_pass
            if self._lockstep is not None:  # which has converted it
                return whole.output, whole.weight.value
            return whole.output, self._window.unit.convert(whole.weight)
        if self._lockstep is None:
            output, count = self._weigher.run(partial(step, batch), batch)
            return output, 0.0 if output is None else self._window.unit.convert(count)
        weighed = partial(self._weigher.run, partial(step, batch), batch)
        output, self._pass = self._lockstep.forward(weighed, length)
        return output, self._pass.weight

    def _result(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._is_left_out and result.closure_loss is not None:
            lightning_loops.hide_loss(result, keep_backward=result.closure_loss.requires_grad)
        return result

    def _backward(self, original: Callable[..., Tensor], loss: Tensor, *args: Any) -> Tensor:
        length, is_last = self._trainer.accumulate_grad_batches, self._is_last
        self._window.bring_back()
        self._in_backward = True
        if not self._is_left_out:
            guesses_alone = not is_last and self._lockstep is None
            self._window.add(self._loss, self._weight, length if guesses_alone else None)
        if is_last:
            self._window.close()
            if isinstance(self._splitter, AutomaticSplitter):
                ddp = self._reducing_ddp()
                if ddp is not None and ddp.find_unused_parameters:
                    self._splitter.cover_abandoned()
        # Lightning has divided the loss by the length.
        with self._weighing(loss, divided_by=length):
            result = original(loss, *args)
        self._in_backward = False
        return result

    def _weighing(self, loss: Tensor, divided_by: int) -> AbstractContextManager[object]:
        agreed, self._pass = self._pass, None
        if agreed is not None and self._lockstep is not None:
            is_last = bool(self._is_last)
            return self._lockstep.backward(agreed, loss, is_last=is_last, divided_by=divided_by)
        if self._is_left_out:
            return nullcontext()
        return self._window.weighing(loss, self._weight, divided_by)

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
        for config in self._trainer.lr_scheduler_configs if self._is_empty else ():
            if config.interval == "step":  # Lightning steps it on batches that this divides
                self._held_schedulers.replace(config, "frequency", sys.maxsize)
        return result

    def _end_window(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        loss = closure()
        if self._is_empty:
            optimizer.zero_grad()  # to None: an optimizer would still step on zeros
        elif self._window.is_open:  # weight averaging runs an epoch without backward passes
            if not self._window.is_closed:  # the last micro-batch returned None
                self._window.bring_back()
                self._window.close()
            if loss is None:  # on which Lightning's scaler would drop the whole window
                loss = self._loss
            if reporting.is_reported(self._trainer):
                report_window(self._trainer, self._window, self._splitter)
            scaler = getattr(self._trainer.precision_plugin, "scaler", None)
            if scaler is not None and unscales_in_step(optimizer):
                scaler.unscale_(optimizer)  # or `on_before_optimizer_step` would see the scale
        self._window.clear()
        return loss
