"""The owner of the loss scale and the counts."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeAlias, TypeVar

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_efficient._shared.arguments import check_choice, check_integer
from lightning_efficient._shared.closures import single_use
from lightning_efficient._shared.context import context_of, unwrap
from lightning_efficient._shared.optimizers import skips_on_device, takes_closure
from lightning_efficient._shared.selectors import Selectors
from lightning_efficient.precision.accounting import (
    FORMAT_VERSION,
    NO_STEPS,
    LossScaleError,
    LossScaleStatistics,
    StatisticsMixin,
    StepCounts,
    explain_failure,
    read_state,
)
from lightning_efficient.precision.buffers import BufferSnapshot
from lightning_efficient.precision.fp32 import (
    check_fp32_modules,
    keep_in_fp32,
    refuse_reduced_weights,
    warn_of_unscaled_fp16,
)
from lightning_efficient.precision.gradients import (
    OverflowCheck,
    ScaledGradients,
    checked_step,
    inner_optimizer,
)
from lightning_efficient.precision.scale import ScaleRule, ScaleState

T = TypeVar("T")

DTYPES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16, "bf16-true": torch.bfloat16}

PrecisionName: TypeAlias = Literal["16-mixed", "bf16-mixed", "bf16-true"]

# Reading a flag from these costs no wait, so skipping on the device would only add a pass.
_SYNCHRONOUS_DEVICES = ("cpu",)

_DECLARED_AS = "Loss scaling's copy of the buffers"

_ONE_GRADIENT = (
    "but loss scaling checks one gradient for each step. Drop loss scaling for this optimizer, and "
    "use plain autocast: `precision='bf16-mixed'` without the plugin."
)


class LossScaler(StatisticsMixin):
    """``GradScaler``'s methods, for steps that are skipped without a trace, and counted.

    Args:
        model: A plain, DDP, FSDP2 or Fabric module, or a LightningModule. It should hold all that
            is trained: other parameters are known only from their optimizer's first step.
        precision: "16-mixed", or "bf16-mixed" for the same guard and counts with no scaling.
            "bf16-true" is that for a model whose weights are bfloat16, and has no autocast.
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
    """

    def __init__(
        self,
        model: nn.Module,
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
    ) -> None:
        context_of(model).require("Loss scaling")
        self._model, module = model, unwrap(model).module
        self._precision = check_choice("precision", precision, tuple(DTYPES))
        pace = growth_factor, backoff_factor, growth_interval, hysteresis
        self._rule = ScaleRule(init_scale, *pace, min_scale, max_scale, dynamic)
        if precision != "16-mixed":
            self._rule = replace(self._rule, init_scale=1, min_scale=1, max_scale=1, dynamic=False)
        self._max_skips = check_integer("max_consecutive_skips", max_consecutive_skips, 0)
        self._gradients = ScaledGradients(model)
        refuse_reduced_weights(module, allows_bf16=precision == "bf16-true")
        if precision != "16-mixed":
            warn_of_unscaled_fp16(module)
        self._handles = keep_in_fp32(module, check_fp32_modules(fp32_modules, precision))

        self._scale, self._counts = self._rule.start(), NO_STEPS
        self._buffers = BufferSnapshot(module)
        self._is_managed = self._is_watched = False
        self._ever_stepped: set[int] = set()
        # The window, up to `update`.
        self._checks: dict[int, OverflowCheck] = {}  # by optimizer, until a step or backward pass
        self._steps: list[tuple[int, OverflowCheck]] = []
        # Results that the host has yet to read, for the counts and for the scale.
        self._uncounted: list[tuple[int, OverflowCheck]] = []
        self._unapplied: list[OverflowCheck] = []
        self._handles += self._buffers.watch(model)
        # A container may hold DDP models, each with a communication hook that needs the scale.
        wrappers = (each for each in module.modules() if isinstance(each, DistributedDataParallel))
        for each in (model, *wrappers):
            context_of(each).scaler = self
        context_of(model).declare_memory(_DECLARED_AS, self._buffers.footprint)

    @property
    def gradient_scale(self) -> float:
        """The factor on ``.grad`` now: 1 once the gradients are unscaled."""
        return self._gradients.scale

    @property
    def held_scale(self) -> float:
        """The factor on the gradients that FSDP2 has yet to reduce, which are never unscaled."""
        return self._gradients.scale_of_backward

    def get_scale(self) -> float:
        """The factor on the loss in the next backward pass."""
        self._read_results()
        return self._scale.scale

    def statistics(self) -> LossScaleStatistics:
        """All the counts, and the parameters that overflowed most."""
        scale = self.get_scale()
        return self._counts.statistics(scale)

    def autocast(self) -> torch.autocast:
        """The context for forward passes. A skipped step rolls buffers back to a window's first."""
        self._buffers.before_forward()
        # Without the cache, which would serve stale weights after a step inside the context.
        dtype, is_mixed = DTYPES[self._precision], self._precision != "bf16-true"
        return torch.autocast(self._gradients.device.type, dtype, is_mixed, cache_enabled=False)

    def scale(self, loss: T, *, divided_by: float = 1) -> T:
        """Multiply a loss, or a collection of them. ``divided_by`` only corrects ``last_loss``."""
        if not isinstance(loss, Tensor | list | tuple | Mapping):
            raise TypeError(f"`loss` must be a tensor or a collection of tensors, got {loss!r}.")
        (context := context_of(self._model)).refuse_join("LossScaler")
        context.scaler = self
        self._gradients.guard()
        scaled: T = apply_to_collection(loss, Tensor, self._scale_one, divided_by)
        return scaled

    def unscale_(self, optimizer: Optimizer) -> None:
        """Bring all gradients to true units, as clipping needs, and check this optimizer's."""
        self._check(inner_optimizer(optimizer))

    def step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any] | None = None,
        *,
        before_step: Callable[[], object] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Unscale, and step unless any rank's gradients overflowed.

        Args:
            closure: Computes the gradients. It runs once, first.
            before_step: Runs once the step is counted, whether or not it is then skipped.

        Returns:
            What ``optimizer.step(**kwargs)`` returns. After a skip, what the closure returned.
        """
        inner = inner_optimizer(optimizer)
        index = self._gradients.index(inner)
        if not self._is_managed and index in dict(self._steps):
            raise RuntimeError("This optimizer has already stepped. Call `scaler.update()` first.")
        result = None if closure is None else closure()
        check = self._check(inner)
        self._steps.append((index, check))
        self._uncounted.append((index, check))
        try:
            with torch.autocast(self._gradients.device.type, enabled=False):
                if before_step is not None:
                    before_step()
                if check.is_read and check.result.overflowed:
                    if local_steps := context_of(self._model).local_steps:
                        local_steps.count_skip(inner)
                    return result
                if closure is not None and takes_closure(type(inner).step):
                    first = index not in self._ever_stepped
                    replay = single_use(inner, lambda: result, _ONE_GRADIENT, first_step=first)
                    kwargs["closure"] = replay
                self._ever_stepped.add(index)
                with checked_step(inner, None if check.is_read else check.overflowed):
                    return optimizer.step(**kwargs)
        finally:
            self._checks.pop(index, None)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """End the window, once all its optimizers have stepped: move the scale, or set it.

        Raises:
            LossScaleError: On every rank, after too many skipped steps in a row. Under update
                compression, the next exchange raises it instead.
        """
        checks = [check for _, check in self._steps] + list(self._checks.values())
        if self._unapplied:
            self._read_results()
        used_scale, context = self._scale.scale, context_of(self._model)
        # The host must know now if this could be one skip too many.
        streak = max(self._counts.consecutive_skips.values(), default=0)
        may_fail = streak + len(checks) > self._max_skips
        skips, skipped = [], None
        if may_fail or all(check.is_read for check in checks):
            skips = [check.result for check in checks if check.result.overflowed]
        else:
            skipped = torch.stack([check.overflowed for check in checks]).any()
        self._buffers.end_window(bool(skips) if skipped is None else skipped, context.dropped_batch)
        self._steps, self._checks, self._unapplied, context.dropped_batch = [], {}, checks, False
        if not self._is_managed:
            self._gradients.release()
        if new_scale is not None:
            self._read_results()
            self._scale = self._rule.with_scale(self._scale, float(new_scale))
        if skips and self.consecutive_skips > self._max_skips:
            floor = self._rule.min_scale if self._rule.dynamic else used_scale
            streak = self.consecutive_skips
            reason = explain_failure(skips[-1], streak, used_scale, floor, self._precision)
            if context.local_steps is None:
                raise LossScaleError(reason)
            context.local_steps.fail_together(reason)

    def state_dict(self) -> dict[str, Any]:
        """The scale and the counts, in the same format as the plugin's."""
        return {
            "version": FORMAT_VERSION,
            "precision": self._precision,
            "scale": self.get_scale(),
            "clean_steps": self._scale.clean_steps,
            "overflows_since_growth": self._scale.overflows,
            **deepcopy(self._counts._asdict()),
            # Inside a window, a skip after resuming must still be able to restore the buffers.
            "buffers": self._buffers.state_dict(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any], *, owner: str = "LossScaler") -> None:
        """Continue from the state of a ``LossScaler``, the plugin or a ``GradScaler``.

        A damaged state changes nothing, and raises an error that names ``owner`` and the entry.
        """
        state = read_state(owner, state_dict, self._buffers.entries())
        self._read_results()
        self._buffers.load_state_dict(state["buffers"])
        self._counts = StepCounts(*(deepcopy(state[name]) for name in StepCounts._fields))
        if state["precision"] == self._precision:
            entries = state["scale"], state["clean_steps"], state["overflows_since_growth"]
            self._scale = self._rule.resume(ScaleState(*entries))

    def close(self) -> None:
        """Remove the scaler's hooks from the model. The counts stay readable."""
        self._read_results()
        for handle in self._handles:
            handle.remove()
        self._gradients.close()
        self._buffers.close()
        self._steps, self._checks = [], {}
        if (context := context_of(self._model)).scaler is self:
            context.scaler = None
            context.declare_memory(_DECLARED_AS, None)

    def manage(self, optimizers: Callable[[], Sequence[Optimizer]], *, watched: bool) -> None:
        """For a training framework, which knows all the optimizers and calls ``after_backward``.

        Args:
            optimizers: Only their gradients are unscaled, and they may never step unchecked.
            watched: The user's code sees the gradients after backward, and may change them.
        """
        self._is_managed, self._is_watched = True, watched
        self._gradients.restrict_to(optimizers)
        self._gradients.guard()

    def after_backward(self, *, ends_window: bool) -> None:
        """Unscale if anybody may look. After every micro-batch, that would cost two passes."""
        if self._is_watched or ends_window:
            self._gradients.unscale(check=self._is_watched)

    def has_overflowed(self, optimizer: Optimizer) -> bool:
        """Unscale, and say whether the step is known to overflow. This adds no wait of its own."""
        check = self._check(inner_optimizer(optimizer))
        return check.is_read and check.result.overflowed

    def _scale_one(self, loss: Tensor, divided_by: float) -> Tensor:
        scale = self.get_scale()
        scaled = loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale
        if scaled.requires_grad:
            # When backward starts, which may be after another optimizer's step has unscaled.
            reported = loss.detach().sum(dtype=torch.float32) * divided_by
            scaled.register_hook(partial(self._before_backward, scale, reported))
        return scaled

    def _before_backward(self, scale: float, loss: Tensor, _: Tensor) -> None:
        self._read_results()
        self._checks.clear()
        self._buffers.before_backward()
        self._gradients.before_backward(scale, loss)

    def _check(self, optimizer: Optimizer) -> OverflowCheck:
        index = self._gradients.index(optimizer)
        if index not in self._checks:
            is_queued = self._gradients.device.type not in _SYNCHRONOUS_DEVICES
            deferred = (
                is_queued
                and not self._gradients.is_sharded  # naming the culprits is then a collective
                and skips_on_device(optimizer)
                and self._buffers.is_small()
            )
            self._checks[index] = self._gradients.check(
                optimizer, again=self._is_watched, deferred=deferred
            )
        return self._checks[index]

    def _read_results(self) -> None:
        while self._uncounted:
            index, check = self._uncounted.pop(0)
            self._counts = self._counts.advance(index, check.result)
        results, self._unapplied = [check.result for check in self._unapplied], []
        if any(result.has_gradients for result in results):
            overflowed = any(result.overflowed for result in results)
            self._scale = self._rule.advance(self._scale, overflowed)
