"""The accumulator at work in one ``fit``."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import MeanMetric

from lightning_efficient import _private, _step
from lightning_efficient._gradients import gradient_values, optimized_parameters
from lightning_efficient.accumulation.saving import put_gradients, take_gradients
from lightning_efficient.accumulation.weights import Weigher, Weight
from lightning_efficient.accumulation.window import Window


class AccumulatorRun:
    """Wraps three public methods of the Trainer's strategy, because callback hooks cannot do this.

    No hook can keep a window whose last loss is None, none is sure to run before other callbacks
    read the gradient, and the learning-rate finder runs with all callbacks removed.
    """

    def __init__(self, trainer: Trainer, normalize: bool, weight: Weight) -> None:
        self.trainer = trainer
        self.window = Window()
        # The window's gradients, while Lightning may clear `.grad`: after a resume, or past a
        # window's end that was never reached.
        self.carried: dict[str, Tensor] | None = None
        self.in_backward = False
        self._normalize = normalize
        self._weighted = weight is not None
        self._weigher = Weigher(weight)
        self._loss, self._weight = torch.zeros(()), 1.0
        self._total_weight: float | None = None
        self._wrappers = ExitStack()
        for name in ("training_step", "backward", "optimizer_step"):
            self._wrappers.enter_context(
                _wrapped(trainer.strategy, name, getattr(self, f"_{name}"))
            )

    def close(self) -> None:
        self._wrappers.close()

    def set_aside(self) -> None:
        """Keep an open window's gradients safe from ``zero_grad``."""
        if self._total_weight is not None:  # ended by an `optimizer_step` that skips the strategy
            self.window, self._total_weight = Window(), None
        if self.window.micro_batches and self.carried is None:
            scale = _step.gradient_scale(self.trainer)
            self.carried = take_gradients(self.trainer.lightning_module, scale)

    def bring_back(self) -> None:
        if self.carried is not None:
            scale = _step.gradient_scale(self.trainer)
            put_gradients(self.trainer.lightning_module, self.carried, scale)
            self.carried = None

    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        if trainer.fit_loop.batch_idx % trainer.accumulate_grad_batches == 0:
            self.set_aside()
        elif not self.window.micro_batches:
            # Lightning clears the last step's gradients on a window's first batch, if it has one.
            trainer.optimizers[0].zero_grad()
        step = partial(original, *args, **kwargs)
        output, self._weight = self._weigher.run(step, args[0], trainer.lightning_module)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, Tensor):
            return output
        # In half precision, the factors that follow would round, or overflow with the loss scale.
        loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
        self._loss = loss.detach()
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    def _backward(self, original: Callable[..., Tensor], loss: Tensor, *args: Any) -> Tensor:
        length, weight = self.trainer.accumulate_grad_batches, self._weight
        self.bring_back()
        self.in_backward = True
        self.window.add(self._loss, weight)
        if _private.ends_window(self.trainer):
            self._make_divisor_exact()  # before backward, so that DDP reduces the final gradient
        else:
            self._set_divisor(self.window.guess_divisor(weight, length))

        # Lightning has divided the loss by `length`. Hooks leave the value that others see alone.
        with ExitStack() as hooks:
            if weight == 0 or (weight != 1 and not self._normalize):
                # Applied to fp32 gradients: the loss may be NaN, or the weight beyond fp16's range.
                # Backward still runs, because DDP waits for it.
                for parameter in self.trainer.lightning_module.parameters():
                    if parameter.requires_grad:
                        hooks.enter_context(parameter.register_hook(partial(_times, weight)))
            factor = length * (weight / self.window.divisor if weight and self._normalize else 1)
            if factor != 1:
                loss.register_hook(partial(_times, factor))
            result = original(loss, *args)
        self.in_backward = False
        return result

    def _optimizer_step(
        self,
        original: Callable[..., Any],
        optimizer: Optimizer,
        closure: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        return original(optimizer, partial(self._end_window, optimizer, closure), *args, **kwargs)

    def _end_window(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        loss = closure()
        if self.window.micro_batches:
            if self._total_weight is None:  # the last micro-batch returned None
                self.bring_back()
                self._make_divisor_exact()
                loss = self._loss  # Lightning's scaler drops the whole window on seeing None
            if _step.is_reported(self.trainer):
                self._report(optimizer)
            scaler = getattr(self.trainer.precision_plugin, "scaler", None)
            if scaler is not None and _private.unscales_in_step(optimizer):
                scaler.unscale_(optimizer)  # or `on_before_optimizer_step` would see the scale
        self.window, self._total_weight = Window(), None
        return loss

    def _make_divisor_exact(self) -> None:
        world_size = self.trainer.world_size
        self._total_weight = self.window.weight * world_size
        if self._weighted and world_size > 1:
            strategy = self.trainer.strategy
            own = torch.tensor(self.window.weight, dtype=torch.float64, device=strategy.root_device)
            self._total_weight = float(strategy.reduce(own, reduce_op="sum"))
        self._set_divisor(self._total_weight / world_size)  # DDP divides by the number of ranks

    def _set_divisor(self, divisor: float) -> None:
        if self._normalize and (factor := self.window.set_divisor(divisor)) != 1:
            parameters = optimized_parameters(self.trainer.optimizers[0])
            _private.multiply_all(gradient_values(parameters), factor)

    def _report(self, optimizer: Optimizer) -> None:
        device = self.trainer.strategy.root_device
        mean = MeanMetric(nan_strategy="ignore").to(device).set_dtype(self._loss.dtype)
        # Every rank must update the metric, even with no weight of its own.
        losses, weights = zip((torch.zeros(()), 0.0), *self.window.losses, strict=True)
        values = torch.stack([loss.reshape(()).to(device, self._loss.dtype) for loss in losses])
        mean.update(values, values.new_tensor(weights))
        gradients = gradient_values(optimized_parameters(optimizer))
        norm = torch.nn.utils.get_total_norm(gradients) / _step.gradient_scale(self.trainer)
        scalars = {
            "accumulation/micro_batches": self.window.micro_batches,
            "accumulation/weight": self._total_weight or 0.0,
        }
        loss = float(mean.compute())
        if norm.isfinite():  # an overflowed step is skipped, and should draw no spike
            scalars["accumulation/grad_norm"] = float(norm)
            if self._total_weight:
                scalars["accumulation/loss"] = loss
        _step.report(self.trainer, scalars)


def _times(factor: float, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    return gradient * factor if factor else torch.zeros_like(gradient)


@contextmanager
def _wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    was_shadowed, original = name in vars(owner), getattr(owner, name)
    setattr(owner, name, partial(wrapper, original))
    try:
        yield
    finally:
        if was_shadowed:
            setattr(owner, name, original)
        else:
            delattr(owner, name)
