"""Joining what the parts of a batch returned into what the whole would have."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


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
