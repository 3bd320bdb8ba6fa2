"""The Lightning precision plugin."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import Precision
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from lightning_efficient import _private, _step
from lightning_efficient._arguments import check_choice, check_integer
from lightning_efficient._format import check_format
from lightning_efficient._selectors import Selectors, check_selectors
from lightning_efficient.precision.accounting import (
    LossScaleError,
    LossScaleStatistics,
    SkipAccount,
    explain_failure,
)
from lightning_efficient.precision.buffers import BufferSnapshot
from lightning_efficient.precision.fp32 import refuse_reduced_weights
from lightning_efficient.precision.run import PrecisionRun
from lightning_efficient.precision.scale import ScaleRule, ScaleState

FORMAT_VERSION = 2
_DTYPES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


class LossScalingPrecision(Precision):
    """Mixed precision that skips overflowed steps without a trace, and counts them.

    Args:
        precision: "16-mixed", or "bf16-mixed" for the same guard and counts with no scaling.
        init_scale: The first loss scale, and the only one if ``dynamic`` is False.
        growth_factor: Multiplies the scale after ``growth_interval`` clean steps in a row.
        backoff_factor: Multiplies the scale on an overflow.
        growth_interval: See ``growth_factor``.
        hysteresis: The scale first falls at this overflow since it last grew.
        min_scale: The scale's floor.
        max_scale: The scale's ceiling.
        dynamic: False keeps the scale fixed. Overflowed steps are still skipped and counted.
        max_consecutive_skips: One more skip in a row raises ``LossScaleError``.
        fp32_modules: Module classes or name globs that run outside autocast.
    """

    _charts: ClassVar[_step.Charts] = {
        "Precision": {
            "Loss scale": ["precision/loss_scale"],
            "Skipped steps": ["precision/skipped_steps", "precision/consecutive_skips"],
        }
    }

    def __init__(
        self,
        precision: Literal["16-mixed", "bf16-mixed"] = "16-mixed",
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
    ) -> None:
        super().__init__()
        self.precision = check_choice("precision", precision, ("16-mixed", "bf16-mixed"))
        self._rule = ScaleRule(
            init_scale,
            growth_factor,
            backoff_factor,
            growth_interval,
            hysteresis,
            min_scale,
            max_scale,
            dynamic,
        )
        if precision == "bf16-mixed":
            self._rule = replace(self._rule, init_scale=1, min_scale=1, max_scale=1, dynamic=False)
        self._max_skips = check_integer("max_consecutive_skips", max_consecutive_skips, 0)
        self._fp32_modules = check_selectors("fp32_modules", fp32_modules)
        self._scale = self._rule.start()
        self._account = SkipAccount()
        self._buffers = BufferSnapshot()
        self._window_open = False
        self._device_type = "cpu"
        self._run: PrecisionRun | None = None

    @property
    def loss_scale(self) -> float:
        """The factor on the loss in the next backward pass."""
        return self._scale.scale

    @property
    def gradient_scale(self) -> float:
        """The factor on ``.grad`` now: 1, except between the micro-batches of a window."""
        return 1.0 if self._run is None else self._run.gradients.scale

    @property
    def total_steps(self) -> int:
        """Optimizer steps, skipped ones included."""
        return self._account.total_steps

    @property
    def skipped_steps(self) -> int:
        return self._account.skipped_steps

    @property
    def consecutive_skips(self) -> int:
        """The current run of skips; with several optimizers, the longest."""
        return self._account.consecutive_skips

    @property
    def last_step_skipped(self) -> bool:
        return self._account.last_step_skipped

    @property
    def last_loss(self) -> float | None:
        """The unscaled loss of the latest step's last backward pass, averaged over ranks."""
        return self._account.last_loss

    def statistics(self) -> LossScaleStatistics:
        return self._account.statistics(self.loss_scale)

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        self._disconnect()
        module = next(each for each in model.modules() if isinstance(each, LightningModule))
        trainer = module.trainer
        _step.refuse_sharding(trainer, "LossScalingPrecision")
        if trainer.state.fn == "fit":
            refuse_reduced_weights(module)
            if any(isinstance(optimizer, LBFGS) for optimizer in optimizers):
                raise ValueError(
                    "LossScalingPrecision does not support LBFGS, which runs backward many times "
                    "in a step. Use another optimizer, or `precision='32-true'` without the plugin."
                )
            _step.report_layout(trainer, self)
        self._run = PrecisionRun(module, self._fp32_modules)
        self._device_type, self._window_open = self._run.device_type, False
        return model, optimizers, lr_schedulers

    def teardown(self) -> None:
        if self._run is not None:
            trainer = self._run.trainer
            if trainer.state.fn == "fit" and self.total_steps and not trainer.interrupted:
                _step.report_text(trainer, "precision/summary", str(self.statistics()))
        self._disconnect()

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        # Without the cache, which would serve stale weights after a step in manual optimization.
        with torch.autocast(self._device_type, _DTYPES[self.precision], cache_enabled=False):
            yield

    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        run = self._connected
        run.release_schedulers()
        if not self._window_open:
            self._buffers.take(run.module)
            self._window_open = True
        run.in_training_step = True
        run.missing_backward_passes += 1
        try:
            with self.forward_context():
                yield
        finally:
            run.in_training_step = False
            self._finish_steps()

    def pre_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        run = self._connected
        loss = super().pre_backward(tensor, module).float()
        reported = loss.detach().sum()
        if module.automatic_optimization:  # Lightning has divided it
            reported *= run.trainer.accumulate_grad_batches
        run.verdicts.clear()
        run.missing_backward_passes -= 1
        run.gradients.before_backward(run.trainer.optimizers, self.loss_scale, reported)
        return loss * self.loss_scale

    def backward(  # type: ignore[override]
        self, tensor: Tensor, model: LightningModule, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._connected.without_autocast():
            super().backward(tensor, model, optimizer, *args, **kwargs)

    def post_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        run = self._connected
        if run.gradients.watched or _private.ends_window(run.trainer):
            run.gradients.unscale(run.trainer.optimizers)
        return super().post_backward(tensor, module)

    def clip_gradients(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        # Clipping would hide an infinity, or spread it to every parameter.
        if not self._connected.verdict(optimizer).overflowed:
            super().clip_gradients(optimizer, *args, **kwargs)

    def optimizer_step(  # type: ignore[override]
        self,
        optimizer: Optimizer,
        model: LightningModule,
        closure: Callable[[], Any],
        **kwargs: Any,
    ) -> Any:
        run = self._connected
        result = closure()
        verdict = run.verdict(optimizer)
        self._account.record(run.index(optimizer), verdict)
        with run.without_autocast():
            _private.run_step_hooks(self, model, optimizer)
            if not verdict.overflowed:
                run.step(optimizer, **kwargs)
        run.verdicts.pop(optimizer, None)
        run.unfinished.append(verdict)
        if not run.in_training_step:
            self._finish_steps()
        return result

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "precision": self.precision,
            "scale": self._scale.scale,
            "clean_steps": self._scale.clean_steps,
            "overflows_since_growth": self._scale.overflows,
            **self._account.state_dict(),
            # Inside a window, a skip after resuming must still be able to restore the buffers.
            "buffers": dict(self._buffers.saved) if self._window_open else None,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_format("LossScalingPrecision", state_dict, FORMAT_VERSION)
        self._account.load_state_dict(state_dict)
        if state_dict["precision"] == self.precision:
            # Version 1 did not save this count.
            overflows = state_dict["overflows_since_growth"] if state_dict["version"] > 1 else 0
            saved = ScaleState(state_dict["scale"], state_dict["clean_steps"], overflows)
            self._scale = self._rule.resume(saved)
        self._window_open = state_dict["buffers"] is not None
        self._buffers.saved = dict(state_dict["buffers"] or {})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Lightning looks for this plugin's state under the name of its exact class only.
        if type(self).__qualname__ in checkpoint:
            return
        if ours := checkpoint.get("LossScalingPrecision"):
            self.load_state_dict(ours)
        elif stock := checkpoint.get("MixedPrecision"):
            clean_steps = _private.clean_steps_of_grad_scaler(stock)
            self._scale = self._rule.resume(ScaleState(stock["scale"], clean_steps, 0))

    @property
    def _connected(self) -> PrecisionRun:
        if self._run is None:
            raise RuntimeError("LossScalingPrecision is in use outside a Trainer's run.")
        return self._run

    def _disconnect(self) -> None:
        if self._run is not None:
            self._run.close()
        self._run = None

    def _finish_steps(self) -> None:
        """Act once on all the steps of a batch, so that its optimizers share one scale."""
        run = self._connected
        verdicts, run.unfinished = run.unfinished, []
        if not verdicts:
            return
        skips = [verdict for verdict in verdicts if verdict.overflowed]
        used_scale = self.loss_scale
        if any(verdict.has_gradients for verdict in verdicts):
            self._scale = self._rule.advance(self._scale, overflowed=bool(skips))
        self._window_open = False
        if skips:
            self._buffers.restore(run.module)
            run.hold_schedulers()
        elif (
            run.missing_backward_passes > 0
        ):  # often for a non-finite loss, which no gradient shows
            self._buffers.repair(run.module)
        run.missing_backward_passes = 0
        if _step.is_reported(run.trainer):
            scalars = {
                "precision/loss_scale": self.loss_scale,
                "precision/skipped_steps": self.skipped_steps,
                "precision/consecutive_skips": self.consecutive_skips,
                "precision/skip_rate": self.statistics().skip_rate,
            }
            _step.report(run.trainer, scalars)
        if skips and self.consecutive_skips > self._max_skips:
            floor = self._rule.min_scale if self._rule.dynamic else used_scale
            fp16 = self.precision == "16-mixed"
            raise LossScaleError(
                explain_failure(skips[-1], self.consecutive_skips, used_scale, floor, fp16)
            )
