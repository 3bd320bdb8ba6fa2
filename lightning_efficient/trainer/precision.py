"""The precision plugin: a ``LossScaler`` at a Trainer's hooks."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer, plugins
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_efficient._compat import lightning_loops
from lightning_efficient._compat.patches import Patches
from lightning_efficient._compat.requirements import require
from lightning_efficient._shared.arguments import check_flag
from lightning_efficient._shared.context import context_of
from lightning_efficient._shared.selectors import Selectors
from lightning_efficient.precision.accounting import LossScaleStatistics, StatisticsMixin
from lightning_efficient.precision.fp32 import check_fp32_modules, keep_in_fp32
from lightning_efficient.precision.scaler import DTYPES, LossScaler, PrecisionName
from lightning_efficient.trainer import reporting
from lightning_efficient.trainer.namespaces import Charts, Precision, is_instance, is_overridden
from lightning_efficient.trainer.run import refuse_strategy, step_context
from lightning_efficient.trainer.signals import defer_signals


class LossScalingPrecision(Precision, StatisticsMixin):
    """Mixed precision that skips overflowed steps without a trace, and counts them.

    Args:
        precision: "16-mixed", or "bf16-mixed" for the same guard and counts with no scaling.
            "bf16-true" is that for weights and inputs in bfloat16, as Lightning converts them.
        init_scale: The first loss scale, and the only one if ``dynamic`` is False.
        growth_factor: Multiplies the scale after ``growth_interval`` clean steps in a row.
        backoff_factor: Multiplies the scale on an overflow.
        growth_interval: See ``growth_factor``.
        hysteresis: How many overflows it takes to lower the scale. After that each one lowers it,
            until the scale grows again.
        min_scale: The scale's floor.
        max_scale: The scale's ceiling.
        dynamic: False keeps the scale fixed. Overflowed steps are still skipped and counted.
        max_consecutive_skips: One more skip in a row raises ``LossScaleError``.
        fp32_modules: Module classes or name globs that run outside autocast.
        enable_summary: False, on any piece, neither prints nor logs the summary of ``fit``.
    """

    _charts: ClassVar[Charts] = {
        "Precision": {
            "Loss scale": ["precision/loss_scale"],
            "Skipped steps": ["precision/skipped_steps", "precision/consecutive_skips"],
        }
    }

    def __init__(
        self,
        precision: PrecisionName = "16-mixed",
        *,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        hysteresis: int = 1,
        min_scale: float = 1.0,
        max_scale: float = 2.0**24,
        dynamic: bool = True,
        max_consecutive_skips: int = 100,
        fp32_modules: Selectors = (),
        enable_summary: bool = True,
    ) -> None:
        super().__init__()
        self._enable_summary = check_flag("enable_summary", enable_summary)
        self.precision = precision
        self._make_scaler = partial(
            LossScaler,
            precision=precision,
            init_scale=init_scale,
            growth_factor=growth_factor,
            backoff_factor=backoff_factor,
            growth_interval=growth_interval,
            hysteresis=hysteresis,
            min_scale=min_scale,
            max_scale=max_scale,
            dynamic=dynamic,
            max_consecutive_skips=max_consecutive_skips,
        )
        # Outside `fit`, a scaler without a model keeps the scale and the counts.
        self._scaler = self._make_scaler(nn.Module())
        self._fp32_modules = check_fp32_modules(fp32_modules, precision)
        self._is_true = precision == "bf16-true"
        self._converter = (
            plugins.HalfPrecision("bf16-true") if self._is_true else plugins.Precision()
        )
        self._fp32_hooks: list[RemovableHandle] = []
        self._held_schedulers = Patches()
        self._trainer: Trainer | None = None
        self._device_type = "cpu"
        self._in_training_step = self._has_stepped = False
        self._missing_backward_passes = 0  # in this window, because `training_step` returned None

    @property
    def gradient_scale(self) -> float:
        """The factor on ``.grad`` now: 1, except between the micro-batches of a window."""
        return self._scaler.gradient_scale

    def statistics(self) -> LossScaleStatistics:
        """All the counts, and the parameters that overflowed most."""
        return self._scaler.statistics()

    def convert_module(self, module: nn.Module) -> nn.Module:
        """Under "bf16-true", convert the weights."""
        return self._converter.convert_module(module)

    def convert_input(self, data: Any) -> Any:
        """Under "bf16-true", convert a batch."""
        return self._converter.convert_input(data)

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        """Under "bf16-true", new tensors are bfloat16."""
        return self._converter.tensor_init_context()

    def module_init_context(self) -> AbstractContextManager[Any]:
        """Under "bf16-true", new weights are bfloat16."""
        return self._converter.module_init_context()

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        """Attach to the module for one run."""
        self._disconnect()
        module = next(each for each in model.modules() if is_instance(each, LightningModule))
        self._trainer = trainer = module.trainer
        refuse_strategy(trainer, "LossScalingPrecision")
        require("Loss scaling", trainer=trainer)
        self._device_type = trainer.strategy.root_device.type
        self._fp32_hooks = keep_in_fp32(module, self._fp32_modules)
        if trainer.state.fn == "fit":
            step_context(trainer).look_for_sharding("LossScalingPrecision")
            self._move_scaler_to(module)
            readers = [module, *trainer.callbacks]  # type: ignore[attr-defined]
            watched = any(is_overridden("on_after_backward", reader) for reader in readers)
            self._scaler.manage(
                lambda: trainer.optimizers, watched=watched or not module.automatic_optimization
            )
            reporting.begin_fit(trainer, self)
            defer_signals(trainer)
        return model, optimizers, lr_schedulers

    def teardown(self) -> None:
        """Report the closing statistics, and leave the module as it was found."""
        trainer = self._trainer
        if trainer and trainer.state.fn == "fit" and not trainer.interrupted and self.total_steps:
            reporting.report_text(trainer, "precision/summary", str(self.statistics()))
            reporting.end_fit(trainer)  # a plugin has no `on_fit_end`
        self._disconnect()

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        """Autocast or the default dtype, for any forward pass but a training step's."""
        dtype, is_mixed = DTYPES[self.precision], not self._is_true
        with (
            torch.autocast(self._device_type, dtype, is_mixed, cache_enabled=False),
            self._converter.forward_context(),
        ):
            yield

    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        """Autocast. In manual optimization, all the steps inside share one scale."""
        self._held_schedulers.restore()
        self._in_training_step = True
        self._missing_backward_passes += 1
        try:
            with self._scaler.autocast(), self._converter.forward_context():
                yield
        finally:
            self._in_training_step = False
            self._end_window()

    def pre_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        """Scale the loss, after ``on_before_backward`` has seen it."""
        self._missing_backward_passes -= 1
        length = module.trainer.accumulate_grad_batches if module.automatic_optimization else 1
        return self._scaler.scale(super().pre_backward(tensor, module), divided_by=length)

    def backward(  # type: ignore[override]
        self, tensor: Tensor, model: LightningModule, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Leave autocast, inside which manual optimization calls this."""
        with torch.autocast(self._device_type, enabled=False):
            super().backward(tensor, model, optimizer, *args, **kwargs)

    def post_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        """Unscale, before ``on_after_backward`` sees the gradients."""
        self._scaler.after_backward(ends_window=lightning_loops.ends_window(module.trainer))
        return super().post_backward(tensor, module)

    def clip_gradients(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        """Check for an overflow first: clipping would hide it, or spread it to every parameter."""
        inner = optimizer.optimizer if is_instance(optimizer, LightningOptimizer) else optimizer
        if not self._scaler.has_overflowed(inner):
            super().clip_gradients(optimizer, *args, **kwargs)

    def optimizer_step(  # type: ignore[override]
        self,
        optimizer: Optimizer,
        model: LightningModule,
        closure: Callable[[], Any],
        **kwargs: Any,
    ) -> Any:
        """Step or skip, and return what the optimizer returns."""
        hooks = partial(lightning_loops.run_step_hooks, self, model, optimizer)
        result = self._scaler.step(optimizer, closure, before_step=hooks, **kwargs)
        self._has_stepped = True
        if not self._in_training_step:
            self._end_window()
        return result

    def state_dict(self) -> dict[str, Any]:
        """The scale and the counts."""
        return self._scaler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a saved state, or refuse a damaged one and change nothing."""
        self._scaler.load_state_dict(state_dict, owner="LossScalingPrecision")

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Find the state of a parent class or the stock plugin, which Lightning would not."""
        if type(self).__qualname__ not in checkpoint and (
            state := checkpoint.get("LossScalingPrecision") or checkpoint.get("MixedPrecision")
        ):
            self.load_state_dict(state)

    def _figures(self, trainer: Trainer) -> dict[str, float]:
        counts = self.statistics()
        figures = {"steps": counts.total_steps, "skipped_steps": counts.skipped_steps}
        scale = {"loss_scale": counts.loss_scale} if self.precision == "16-mixed" else {}
        return {**figures, **scale} if counts.total_steps else {}

    def _move_scaler_to(self, module: nn.Module) -> None:
        state = self._scaler.state_dict() | {"buffers": None}  # a new run starts a new window
        self._scaler = self._make_scaler(module)
        self._scaler.load_state_dict(state)

    def _disconnect(self) -> None:
        self._scaler.close()
        self._held_schedulers.restore()
        while self._fp32_hooks:
            self._fp32_hooks.pop().remove()
        self._trainer, self._has_stepped, self._missing_backward_passes = None, False, 0

    def _end_window(self) -> None:
        trainer = self._trainer
        if trainer is None or not self._has_stepped:
            return
        module = trainer.lightning_module
        context_of(module).dropped_batch |= self._missing_backward_passes > 0
        self._has_stepped, self._missing_backward_passes = False, 0
        try:
            self._scaler.update()
        finally:  # the step that ends the run is logged too
            if reporting.is_reported(trainer):
                tags = "loss_scale", "skipped_steps", "consecutive_skips", "skip_rate"
                counts = self.statistics()
                reporting.report(
                    trainer, {f"precision/{tag}": getattr(counts, tag) for tag in tags}
                )
        for config in trainer.lr_scheduler_configs if module.automatic_optimization else ():
            if config.interval == "step" and self.last_step_skipped:
                # Lightning steps a scheduler on batches that its frequency divides: make that none.
                self._held_schedulers.replace(config, "frequency", sys.maxsize)
