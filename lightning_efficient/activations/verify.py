"""Checking that a block's second run saves for backward what its first run did."""

import functools
import math
import random
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_efficient.activations.tensors import is_plain

_SAMPLES = 256
# Kernels that add in an arbitrary order differ by some units in the last place, and may tip a few
# comparisons, and so a few entries of a mask or of a list of indices.
_TOLERANCE, _UNITS_IN_LAST_PLACE, _TIPPED_SHARE = 1e-3, 12, 0.02


class Fingerprint(NamedTuple):
    """A tensor's norm and a fixed sample of its entries, kept on the host."""

    sample: list[float]
    norm: float
    dtype: torch.dtype
    requires_grad: bool


def fingerprint(tensor: Tensor) -> Fingerprint | None:
    """None for a tensor without entries, or whose entries cannot simply be read."""
    if not (is_plain(tensor) and tensor.numel()):
        return None
    requires_grad, tensor = tensor.requires_grad, torch.atleast_1d(tensor.detach())
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch cannot index these
        return None
    if tensor.element_size() == 1:  # nor can it compute with the 8-bit floats
        tensor = tensor.view(torch.uint8)
    indices = torch.tensor(_sampled_indices(tensor.shape), device="cpu")
    norm = torch.linalg.vector_norm(tensor).item() if tensor.is_floating_point() else 0.0
    return Fingerprint(tensor[indices.unbind()].tolist(), norm, tensor.dtype, requires_grad)


def largest_difference(
    first: Mapping[int, Fingerprint], second: Mapping[int, Fingerprint], operators: list[int]
) -> float:
    """The largest relative difference that rounding cannot explain, or zero.

    The keys are positions among the saved tensors. ``operators`` tells which saved each one.
    """
    floats = {each.dtype for each in first.values() if each.dtype.is_floating_point}
    tolerance = max([_TOLERANCE, *(_UNITS_IN_LAST_PLACE * torch.finfo(d).eps for d in floats)])
    # A kernel's seeds and workspace may be uninitialized. Its inputs and results speak for them.
    vouched = {operators[index] for index, each in first.items() if each.requires_grad}
    largest = 0.0
    for index in first.keys() & second.keys():
        one, other = first[index], second[index]
        if one.requires_grad or operators[index] not in vouched:
            difference = _difference(one, other)
            if difference > (tolerance if one.dtype.is_floating_point else _TIPPED_SHARE):
                largest = max(largest, difference)
    return largest


def _difference(one: Fingerprint, other: Fingerprint) -> float:
    pairs = list(zip(one.sample, other.sample, strict=True))
    if not one.dtype.is_floating_point:
        return sum(a != b for a, b in pairs) / len(pairs)
    return max(_relative_distance(pairs), _relative_distance([(one.norm, other.norm)]))


def _relative_distance(pairs: list[tuple[float, float]]) -> float:
    # An overflow in half precision is the loss scaler's business.
    finite = [pair for pair in pairs if math.isfinite(pair[0] - pair[1])]
    one, other = [a for a, _ in finite], [b for _, b in finite]
    size = max(math.hypot(*one), math.hypot(*other))
    return math.dist(one, other) / size if size else 0.0


@functools.lru_cache(maxsize=256)
def _sampled_indices(shape: torch.Size) -> list[list[int]]:
    count = math.prod(shape)
    positions = random.Random(0).sample(range(count), min(count, _SAMPLES))
    strides = [math.prod(shape[dimension + 1 :]) for dimension in range(len(shape))]
    return [
        [position // stride % size for position in positions]
        for size, stride in zip(shape, strides, strict=True)
    ]
