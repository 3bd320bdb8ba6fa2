"""Joining what the parts of a batch returned into what the whole would have."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_efficient.accumulation.losses import loss_in
from lightning_efficient.accumulation.passes import Pass
from lightning_efficient.accumulation.splitting.logged import Logged, LoggedPart, LogKey, Logs
from lightning_efficient.accumulation.splitting.shares import Shares, Totals
from lightning_efficient.accumulation.weights.scalars import Scalar
from lightning_efficient.accumulation.weights.weigher import Count


class PartResult(NamedTuple):
    """A part's output without its graph, what its loss was divided by, its samples and logs."""

    output: Any
    divisor: float
    samples: int
    logs: Logs


class BatchResult(NamedTuple):
    """What the step would have returned for the whole batch, and the batch's weight.

    Attributes:
        has_gaps: Whether the step returned None for any of it.
        logs: What the step has logged, if that was held back.
    """

    output: Any
    weight: Scalar
    last_pass: Pass
    has_gaps: bool
    logs: Logs


def detached(output: Any) -> Any:
    """A step's output, without the graph that would keep its part's memory."""
    output = dict(output) if isinstance(output, Mapping) else output
    return apply_to_collection(output, Tensor, Tensor.detach, allow_frozen=True)


def numbers_in(output: Any) -> Logs:
    """The single numbers that a step has returned beside its loss."""
    logs = Logs()
    for name, value in output.items() if isinstance(output, Mapping) else ():
        if isinstance(value, Tensor) and not value.ndim and value.dtype is not torch.bool:
            value, is_count = value.detach().clone(), not value.is_floating_point()
            is_number = not value.is_complex()
        else:
            is_count = isinstance(value, Integral)
            is_number = isinstance(value, Real) and not isinstance(value, bool)
        if is_number and name != "loss":
            logs[LogKey(name, 0, is_output=True)] = Logged(value, "sum" if is_count else None)
    return logs


def with_loss(output: Any, loss: Tensor | None) -> Any:
    """A step's output with another loss."""
    return {**output, "loss": loss} if isinstance(output, Mapping) else loss


def joined(parts: list[PartResult], shares: Shares) -> tuple[Any, Tensor | None, Totals]:
    """The whole batch's output, its loss's value, and its totals."""
    if not (kept := [each for each in parts if each.output is not None]):
        return None, None, Totals(0.0, Count(0.0))
    outputs, divisors, samples, _ = zip(*kept, strict=True)
    totals = shares.totals(divisors, sum(samples), sum(each.samples for each in parts))
    value = weighted_mean(list(map(loss_in, outputs)), divisors)
    value = value * (sum(divisors) / totals.divisor) if totals.divisor else value
    # Beside a loss that is a sum, other numbers are still taken for means over samples.
    return merged(outputs, samples if shares.are_sums else divisors), value, totals


def with_factors(parts: Sequence[PartResult], totals: Totals) -> list[LoggedPart]:
    """Each part's logs and loss, and the factor of that loss in the whole's."""
    return [
        LoggedPart(x.logs, loss_in(x.output), x.divisor / (totals.divisor or 1), x.samples)
        for x in parts
    ]


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """Of numbers or tensors. One without weight may be NaN, so it is left out, unless all are."""
    total = sum(weights)
    if len(values) == 1 or not total:
        return values[-1]
    pairs = zip(values, weights, strict=True)
    return sum(_widened(value) * (weight / total) for value, weight in pairs if weight)


def merged(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """Concatenate rows, average floats and add up integer tensors. Of all else, take the last."""
    last = values[-1]
    if len(values) == 1 or any(type(value) is not type(last) for value in values):
        return last
    if isinstance(last, Mapping):
        keys = dict.fromkeys(key for value in values for key in value)
        return {
            key: merged(
                [value[key] for value in values if key in value],
                [weight for value, weight in zip(values, weights, strict=True) if key in value],
            )
            for key in keys
        }
    if type(last) is list:
        return [item for value in values for item in value]
    if type(last) is tuple and len(set(map(len, values))) == 1:
        return tuple(merged(column, weights) for column in zip(*values, strict=True))
    if isinstance(last, Tensor):
        return _merged_tensors(values, weights)
    if isinstance(last, np.ndarray) and last.ndim:
        is_alike = len({value.shape[1:] for value in values}) == 1
        return np.concatenate(values) if is_alike else list(values)
    return weighted_mean(values, weights) if isinstance(last, float) else last


def _merged_tensors(values: Sequence[Tensor], weights: Sequence[float]) -> Any:
    if len({(value.ndim, value.shape[1:]) for value in values}) > 1:
        return list(values)
    if values[0].ndim:
        return torch.cat(list(values))
    return weighted_mean(values, weights) if values[0].is_floating_point() else sum(values)


def _widened(value: Any) -> Any:
    is_tensor = isinstance(value, Tensor)
    return value.to(torch.promote_types(value.dtype, torch.float32)) if is_tensor else value
