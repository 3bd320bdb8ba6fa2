"""The checked arguments that the callback and the hook's state have in common."""

from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple, get_args

from torch.optim import Adadelta, Adafactor, Adagrad, Optimizer, RMSprop

from lightning_efficient._arguments import check_choice, check_flag, check_integer, check_number
from lightning_efficient.compression.codec import Encoding
from lightning_efficient.compression.rules import (
    FixedThreshold,
    ThresholdRule,
    default_rule,
)


class Settings(NamedTuple):
    threshold: ThresholdRule
    relative: bool | None
    encoding: Encoding
    warmup_steps: int
    residual_clip: float | None

    def suited_to(self, optimizers: Sequence[Optimizer]) -> "Settings":
        """Settle ``relative=None``.

        An optimizer that gives every entry a step of like size needs small gradients to get their
        turn. SGD needs the largest first, and can diverge otherwise.
        """
        if self.relative is not None:
            return self
        return self._replace(relative=bool(optimizers) and all(map(_normalizes, optimizers)))

    def describe(self) -> dict[str, str]:
        """Each setting as text that is equal on ranks that agree."""
        rule = self.threshold
        described = {name: repr(value) for name, value in self._asdict().items()}
        if type(rule).__repr__ is object.__repr__:  # which would print an address
            fields = getattr(rule, "__dict__", {})
            numbers = {name: value for name, value in fields.items() if isinstance(value, Real)}
            described["threshold"] = f"{type(rule).__qualname__}({numbers})"
        return described


def check_settings(
    threshold: ThresholdRule | float | None,
    relative: bool | None,
    encoding: Encoding,
    warmup_steps: int,
    residual_clip: float | None,
) -> Settings:
    rule = _as_rule(threshold)
    initial_threshold = getattr(rule, "initial_threshold", None)
    check_choice("encoding", encoding, get_args(Encoding))
    if encoding == "sign" and initial_threshold == 0:
        raise ValueError(
            "`encoding='sign'` sends plus or minus the threshold, so a `threshold` of 0 would send "
            "nothing. Use a threshold above 0, or `encoding='float32'`."
        )
    if relative is not None:
        check_flag("relative", relative)
    elif initial_threshold is not None or encoding == "sign":
        relative = False
    if residual_clip is not None:
        residual_clip = check_number(
            "residual_clip", residual_clip, "of at least 1 threshold, or None", lambda x: x >= 1
        )
    return Settings(
        rule,
        relative,
        encoding,
        check_integer("warmup_steps", warmup_steps, 0),
        residual_clip,
    )


def _as_rule(threshold: ThresholdRule | float | None) -> ThresholdRule:
    if threshold is None:
        return default_rule()
    if isinstance(threshold, ThresholdRule) and not isinstance(threshold, type):
        return threshold
    if isinstance(threshold, Real) and not isinstance(threshold, bool):
        return FixedThreshold(float(threshold))
    raise TypeError(
        "`threshold` must be a number, None, or a rule such as `TargetDensityThreshold(0.01)` (an "
        f"instance with a `next_threshold` method), got {threshold!r}."
    )


def _normalizes(optimizer: Optimizer) -> bool:
    adam_like = "betas" in getattr(optimizer, "defaults", ())
    return adam_like or isinstance(optimizer, Adadelta | Adafactor | Adagrad | RMSprop)
