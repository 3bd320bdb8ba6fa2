"""Numbers that stay on the device where they were computed, since reading one would wait for it."""

import math
from typing import TypeAlias

import torch
from torch import Tensor

Scalar: TypeAlias = float | Tensor


def as_count(value: Scalar) -> Scalar:
    """A finite number of at least 0: a float, unless it is on an accelerator."""
    if isinstance(value, Tensor):
        value = value.detach().abs() if value.is_complex() else value.detach()
        if not value.is_cpu:
            widened = value.to(torch.promote_types(value.dtype, torch.float32))
            return widened.reshape(()).abs().nan_to_num(1.0, 1.0)
    return abs(number) if math.isfinite(number := float(value)) else 1.0


def where(condition: bool | Tensor, chosen: Scalar, otherwise: Scalar) -> Scalar:
    """``chosen if condition else otherwise``."""
    if not isinstance(condition, Tensor):
        return chosen if condition else otherwise
    if not (isinstance(chosen, Tensor) or isinstance(otherwise, Tensor)):
        chosen = condition.new_full((), chosen, dtype=torch.float32)  # the default may be bfloat16
    return torch.where(condition, chosen, otherwise)


def nonzero_or(value: Scalar, otherwise: Scalar) -> Scalar:
    """``value or otherwise``."""
    return where(value != 0, value, otherwise)


def is_zero(value: Scalar) -> bool:
    """Whether the host knows it to be 0."""
    return not isinstance(value, Tensor) and value == 0
