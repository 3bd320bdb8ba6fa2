"""Driving a ``Window`` from a Trainer's automatic optimization."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_efficient._closures import single_use
from lightning_efficient._context import context_of
from lightning_efficient._gradients import gradient_values, optimized_parameters
from lightning_efficient._patches import Patches
from lightning_efficient._private import unscales_in_step
from lightning_efficient.accumulation.divisors import loss_in
from lightning_efficient.accumulation.weights import Weigher, Weight
from lightning_efficient.accumulation.window import Window
from lightning_efficient.trainer import _private, reporting
from lightning_efficient.trainer.namespaces import rank_zero_warn
from lightning_efficient.trainer.run import all_ranks_are_saving, step_context

_LAST_MICRO_BATCH_ALONE = (
    "but under GradientAccumulator a closure repeats only the window's last micro-batch. Use "
    "`GradientAccumulator(1)`, or manual optimization with a closure that calls "
    "`lightning_efficient.accumulate(self, micro_batches, loss_fn)`."
)


class WindowDriver:
    """Wraps three public methods of the Trainer's strategy for the length of one ``fit``."""

    def __init__(self, trainer: Trainer, normalize: bool, weight: Weight) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._device = trainer.strategy.root_device
        self._new_window = partial(Window, self._module, self._parameters, normalize)
        self._window = self._new_window()
        self._weigher, self._is_weighted = Weigher(weight), weight is not None
        self._loss, self._weight = torch.zeros(()), 1.0  # of the latest micro-batch
        self._in_backward = self._has_stepped = self._is_closed = False
        self._patches = Patches()
        self._patches.wrap(trainer.strategy, "training_step", self._training_step)
        self._patches.wrap(trainer.strategy, "backward", self._backward)
        self._patches.wrap(trainer.strategy, "optimizer_step", self._optimizer_step)

    def module_in_training(self) -> LightningModule | None:
        """The module, or None once the Trainer has gone on to another stage."""
        return self._module if self._trainer.state.fn == "fit" else None

    def set_length(self, length: int) -> None:
        """Set the number of micro-batches in a window, until ``close``."""
        self._patches.replace(self._trainer, "accumulate_grad_batches", length)

    def set_aside(self) -> None:
        """Keep an open window's gradients safe from ``zero_grad``."""
        if self._window.total_weight is not None:  # its `optimizer_step` skipped the strategy
            self._window = self._new_window()
        self._window.set_aside()

    def finish(self) -> int:
        """Make the open window ready for any later save, and return its micro-batches."""
        self.set_aside()
        self._window.share(self._device)
        return self._window.micro_batches

    def close(self) -> None:
        """Undo the patches."""
        self._patches.restore()
        self._is_closed = True

    def save_window(self) -> dict[str, Any] | None:
        """As much of the open window as can be had."""
        if not self._window.micro_batches:
            return None
        if all_ranks_are_saving(self._trainer) and not (self._is_closed or self._in_backward):
            self._window.share(self._device)
        if self._in_backward or (self._trainer.world_size > 1 and not self._window.is_shared):
            lacking = (
                "the unfinished window" if self._in_backward else "the other ranks' part of it"
            )
            rank_zero_warn(
                f"This checkpoint is written after an interruption inside an accumulation window. "
                f"It lacks the gradients of {lacking}."
            )
        if self._in_backward:
            return None
        return self._window.state_dict()

    def load_window(self, state: Mapping[str, Any] | None) -> None:
        """Replace the window with a saved one, or with none."""
        self._window = self._new_window()
        if state is not None:
            self._window.load_state_dict(state, self._trainer.world_size)

    def _parameters(self) -> list[Tensor]:
        return optimized_parameters(self._trainer.optimizers[0])

    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        step_context(self._trainer)  # here, because the learning-rate finder calls no later hook
        if self._trainer.fit_loop.batch_idx % self._trainer.accumulate_grad_batches == 0:
            self.set_aside()  # Lightning clears the gradients on this batch
        elif not self._window.micro_batches:  # the loader yielded None for that batch
            self._trainer.optimizers[0].zero_grad()
        output, self._weight = self._weigher.run(partial(original, *args, **kwargs), args[0])
        if (loss := loss_in(output)) is None:
            return output
        self._loss = loss.detach()
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    def _backward(self, original: Callable[..., Tensor], loss: Tensor, *args: Any) -> Tensor:
        length, is_last = self._trainer.accumulate_grad_batches, _private.ends_window(self._trainer)
        self._window.bring_back()
        self._in_backward = True
        self._window.add(self._loss, self._weight, None if is_last else length)
        if is_last:
            self._window.close(self._device if self._is_weighted else None)
        with self._window.weighing(loss, self._weight, divided_by=length):  # by Lightning
            result = original(loss, *args)
        self._in_backward = False
        return result

    def _optimizer_step(
        self,
        original: Callable[..., Any],
        optimizer: Optimizer,
        closure: Callable[[], Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        closure = partial(self._end_window, optimizer, closure)
        if self._window.micro_batches:  # otherwise the closure is the whole window, and may repeat
            first = not self._has_stepped
            closure = single_use(optimizer, closure, _LAST_MICRO_BATCH_ALONE, first_step=first)
            self._has_stepped = True
        return original(optimizer, closure, *args, **kwargs)

    def _end_window(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        loss = closure()
        if self._window.micro_batches:
            if self._window.total_weight is None:  # the last micro-batch returned None
                self._window.bring_back()
                self._window.close(self._device if self._is_weighted else None)
                loss = self._loss  # Lightning's scaler drops the whole window on seeing None
            if reporting.is_reported(self._trainer):
                self._report()
            scaler = getattr(self._trainer.precision_plugin, "scaler", None)
            if scaler is not None and unscales_in_step(optimizer):
                scaler.unscale_(optimizer)  # or `on_before_optimizer_step` would see the scale
        self._window = self._new_window()
        return loss

    def _report(self) -> None:
        window = self._window
        loss = float(window.mean_loss(self._device))
        norm = torch.nn.utils.get_total_norm(gradient_values(self._parameters()))
        scalars = {"micro_batches": window.micro_batches, "weight": window.total_weight or 0.0}
        if norm.isfinite():  # an overflowed step is skipped, and should draw no spike
            scalars["grad_norm"] = float(norm) / context_of(self._module).gradient_scale()
            if window.total_weight:
                scalars["loss"] = loss
        reporting.report(self._trainer, {f"accumulation/{tag}": x for tag, x in scalars.items()})
