"""Comparing a step's trial on a group of samples with its trial on that group's parts."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_efficient.accumulation.splitting.logged import LogKey, candidates
from lightning_efficient.accumulation.splitting.results import PartResult, joined, with_factors
from lightning_efficient.accumulation.splitting.shares import Rule, Shares
from lightning_efficient.accumulation.splitting.trial import (
    Trial,
    changed_buffer,
    excess,
    precision_of,
)


class Run(NamedTuple):
    """One trial of one or more parts. Those without a backward pass have no gradient."""

    parts: list[PartResult]
    gradients: list[Tensor | None]
    buffers: dict[str, Tensor]
    shares: Shares
    trial: Trial


class Differs(Exception):
    """Its text says how, as the end of a sentence about the step."""


class Comparison:
    """A group's run against that of its parts."""

    def __init__(self, whole: Run, apart: Run, jittered: Callable[[], Run]) -> None:
        self._whole, self._apart, self._jittered = whole, apart, functools.cache(jittered)
        self._precision = max(whole.trial.precision, apart.trial.precision)
        self._of_gradients = max(whole.trial.gradient_precision, apart.trial.gradient_precision)
        self._totals = joined(apart.parts, apart.shares)[2]

    def check_backward(self, again: Run) -> None:
        """A gradient that joins in backward, or is clipped there, does not scale with the seed."""
        for own, other in zip(self._apart.gradients, again.gradients, strict=True):
            if own is None or other is None:
                continue
            if excess(own, [other], self._of_gradients, own.clone) > 1:
                raise Differs("has a gradient that is out of proportion to its loss")

    def strikes(self, rules: Sequence[Rule]) -> Counter[Rule]:
        """Two rule a rule out. A slight gap may be chance, as when one ReLU tips over."""
        whole, gradient = self._whole.parts[0].output, self._whole.gradients[0]
        losses, strikes = [part.output for part in self._apart.parts], Counter[Rule]()
        for rule in rules:
            if (factors := self._factors(rule)) is None:
                strikes[rule] = 2
                continue
            terms = _weighted(losses, factors)
            gap = excess(whole, terms, self._precision, self._jittered_loss)
            strikes[rule] = (gap > 1) + (gap > 16)
            if gradient is not None and strikes[rule] < 2:
                terms = _weighted(self._apart.gradients, factors)
                if excess(gradient, terms, self._of_gradients, self._jittered_gradient) > 1:
                    is_wide = excess(gradient, terms, 0.05, gradient.clone) > 1
                    strikes[rule] = 1 + is_wide
        return strikes

    def check_buffers(self) -> None:
        """The step must leave the state that it would have left on the whole batch."""
        buffers = self._whole.buffers, self._apart.buffers
        if name := changed_buffer(*buffers, self._precision, lambda: self._jittered().buffers):
            raise Differs(f"leaves the buffer `{name}` otherwise when it runs in parts")

    def log_rules(self, rule: Rule) -> dict[LogKey, set[str]]:
        """For each logged value, the rules by which those of the parts give it."""
        pairs = zip(
            with_factors(self._apart.parts, self._totals), self._factors(rule) or [], strict=True
        )
        parts = [part._replace(factor=factor) for part, factor in pairs]
        return {
            key: self._rules_for(key, value, candidates(key, parts))
            for key, (value, _, _) in self._whole.parts[0].logs.items()
            if value is not None and math.isfinite(value)
        }

    def telling_logs(self) -> dict[LogKey, bool]:
        """Whether the parts' values differ, for each log that may depend on the samples."""
        telling = {}
        for key, (whole, _, _) in self._whole.parts[0].logs.items():
            own = (part.logs[key].value for part in self._apart.parts if key in part.logs)
            values = {float(each) for each in own if each is not None}
            if isinstance(whole, Tensor) or len(values) > 1:
                telling[key] = len(values) > 1
        return telling

    def _rules_for(self, key: LogKey, value: Tensor | float, found: dict[str, float]) -> set[str]:
        whole, precision = float(value), max(self._precision, 1e-5)  # it may have been a float32
        if isinstance(value, Tensor) and value.is_floating_point():
            precision = max(precision, precision_of(value.dtype))
        allowed = precision * max(abs(whole), abs(found.get("max", 0)), abs(found.get("min", 0)))
        if not any(abs(whole - each) <= allowed for each in found.values()):
            other = self._jittered().parts[0].logs.get(key)
            noise = math.inf if other is None else abs(whole - float(other.value or 0))
            allowed += math.inf if noise > 0.01 * abs(whole) else 4 * noise  # a time, for one
        return {rule for rule, each in found.items() if abs(whole - each) <= allowed}

    def _factors(self, rule: Rule) -> list[float] | None:
        """Those of the parts' losses. A part without a divisor has nothing to add."""
        parts = self._apart.parts
        if rule == "divisors":
            return [part.factor for part in with_factors(parts, self._totals)]
        if rule == "samples":
            samples = [part.samples * bool(part.divisor) for part in parts]
            return [each / (sum(samples) or 1) for each in samples]
        if rule == "one divisor" and len({part.divisor for part in parts} - {0}) > 1:
            return None
        return [float(bool(part.divisor)) for part in parts]

    def _jittered_loss(self) -> Tensor:
        loss: Tensor | None = self._jittered().parts[0].output
        return torch.empty(0) if loss is None else loss

    def _jittered_gradient(self) -> Tensor:
        gradient = self._jittered().gradients[0]
        return torch.empty(0) if gradient is None else gradient


def _weighted(values: Sequence[Tensor | None], factors: Sequence[float]) -> list[Tensor]:
    return [
        x * factor for x, factor in zip(values, factors, strict=True) if x is not None and factor
    ]
