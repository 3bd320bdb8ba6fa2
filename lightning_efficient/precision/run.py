"""The plugin's ties to one Trainer, from set-up to teardown."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.optim import Optimizer

from lightning_efficient import _private, _step
from lightning_efficient._selectors import Selector
from lightning_efficient.precision.accounting import Verdict
from lightning_efficient.precision.fp32 import keep_in_fp32
from lightning_efficient.precision.gradients import ScaledGradients


class PrecisionRun:
    def __init__(self, module: LightningModule, fp32_modules: Sequence[Selector]) -> None:
        self.module = module
        self.trainer = trainer = module.trainer
        self.device_type = trainer.strategy.root_device.type
        self.verdicts: dict[Optimizer, Verdict] = {}  # valid until the next backward pass
        self.unfinished: list[Verdict] = []  # steps that the scale has not yet heard of
        self.in_training_step = False
        self.missing_backward_passes = 0  # in this window, because `training_step` returned None
        self._stepping = False
        # Unscaling after every micro-batch costs two passes, so do it only if somebody looks.
        watched = (
            not module.automatic_optimization
            or is_overridden("on_after_backward", module)
            or any(
                is_overridden("on_after_backward", callback, Callback)
                for callback in trainer.callbacks  # type: ignore[attr-defined]
            )
        )
        self.gradients = ScaledGradients(trainer.strategy.root_device, watched)
        self._handles = keep_in_fp32(module, fp32_modules, self.device_type)
        self._handles += [
            optimizer.register_step_pre_hook(self._refuse_unguarded_step)
            for optimizer in trainer.optimizers
            if trainer.state.fn == "fit" and _private.takes_step_hooks(optimizer)
        ]
        self._held: list[tuple[LRSchedulerConfig, int]] = []

    def close(self) -> None:
        self.release_schedulers()
        for handle in self._handles:
            handle.remove()

    def without_autocast(self) -> torch.autocast:
        """Manual optimization calls backward and step from inside the forward pass's autocast."""
        return torch.autocast(self.device_type, enabled=False)

    def index(self, optimizer: Optimizer) -> int:
        optimizers = self.trainer.optimizers
        return optimizers.index(optimizer) if optimizer in optimizers else -1

    def verdict(self, optimizer: Optimizer) -> Verdict:
        if isinstance(optimizer, LightningOptimizer):
            optimizer = optimizer.optimizer
        if optimizer not in self.verdicts:
            if self.gradients.scale != 1:  # the window ended without a backward pass
                self.gradients.unscale(self.trainer.optimizers)
            verdict = self.gradients.judge(optimizer, self.module, self._mean_over_ranks)
            if verdict.overflowed and (sources := _step.overflow_sources(self.trainer)):
                verdict = verdict._replace(parameters=sources)
            self.verdicts[optimizer] = verdict
        return self.verdicts[optimizer]

    def step(self, optimizer: Optimizer, **kwargs: Any) -> None:
        self._stepping = True
        try:
            optimizer.step(**kwargs)
        finally:
            self._stepping = False

    def hold_schedulers(self) -> None:
        """Lightning steps a scheduler on batches that its frequency divides: make that none."""
        for config in self.trainer.lr_scheduler_configs:
            if config.interval == "step" and config.frequency != sys.maxsize:
                self._held.append((config, config.frequency))
                config.frequency = sys.maxsize

    def release_schedulers(self) -> None:
        for config, frequency in self._held:
            config.frequency = frequency
        self._held.clear()

    def _refuse_unguarded_step(self, optimizer: Optimizer, *_: object) -> None:
        if not self._stepping:
            raise RuntimeError(
                f"{type(optimizer).__name__}.step() was called directly, so LossScalingPrecision "
                "could not skip an overflow. Step the optimizer that `self.optimizers()` returns, "
                "or that `optimizer_step` is given, rather than the one inside it."
            )

    def _mean_over_ranks(self, figures: Tensor) -> Tensor:
        total: Tensor = self.trainer.strategy.reduce(figures, reduce_op="sum")
        return total / self.trainer.world_size
