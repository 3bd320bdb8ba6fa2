"""Checking that a block's second run saves for backward what its first run did."""

import functools
import math
import random
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_efficient.activations.tensors import is_freed, is_plain

_SAMPLES = 256
# Kernels that add in an arbitrary order differ by some units in the last place, and may tip a few
# comparisons, and so a few entries of a mask or of a list of indices.
_TOLERANCE, _UNITS_IN_LAST_PLACE, _TIPPED_SHARE = 1e-3, 12, 0.02


class Fingerprint(NamedTuple):
    """A tensor's norm and a fixed sample of its entries, kept on the host."""

    sample: list[float]
    norm: float
    epsilon: float
    """The relative precision of its arithmetic. Zero for integers and masks."""
    requires_grad: bool


def fingerprints(saved: Sequence[Tensor], leave_out: Container[int]) -> dict[int, Fingerprint]:
    """The fingerprints of a run's saved tensors, by position."""
    marks = {i: _fingerprint(tensor) for i, tensor in enumerate(saved) if i not in leave_out}
    return {index: mark for index, mark in marks.items() if mark is not None}


def _fingerprint(tensor: Tensor) -> Fingerprint | None:
    """None for a tensor without entries, or whose entries cannot simply be read."""
    if not (is_plain(tensor) and tensor.numel()) or is_freed(tensor):
        return None
    requires_grad, tensor = tensor.requires_grad, torch.atleast_1d(tensor.detach())
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch cannot index these
        return None
    if tensor.element_size() == 1:  # nor can it compute with the 8-bit floats
        tensor = tensor.view(torch.uint8)
    indices = torch.tensor(_sampled_indices(tensor.shape), device="cpu")
    norm = epsilon = 0.0
    if tensor.is_floating_point():
        # A GPU may multiply single precision as TensorFloat-32, with the mantissa of a half.
        is_rounded = tensor.dtype is torch.float32 and not tensor.is_cpu
        epsilon = torch.finfo(torch.float16 if is_rounded else tensor.dtype).eps
        norm = torch.linalg.vector_norm(tensor).item()
    return Fingerprint(tensor[indices.unbind()].tolist(), norm, epsilon, requires_grad)


def largest_difference(
    first: Mapping[int, Fingerprint], second: Mapping[int, Fingerprint], operators: list[int]
) -> float:
    """The largest relative difference that rounding cannot explain, or zero.

    The keys are positions among the saved tensors. ``operators`` tells which saved each one.
    """
    tolerance = max([_TOLERANCE, *(_UNITS_IN_LAST_PLACE * f.epsilon for f in first.values())])
    # A kernel's seeds and workspace may be uninitialized. Its inputs and results speak for them.
    vouched = {operators[index] for index, each in first.items() if each.requires_grad}
    largest = 0.0
    for index in first.keys() & second.keys():
        one, other = first[index], second[index]
        if one.requires_grad or operators[index] not in vouched:
            difference = _difference(one, other)
            if difference > (tolerance if one.epsilon else _TIPPED_SHARE):
                largest = max(largest, difference)
    return largest


def _difference(one: Fingerprint, other: Fingerprint) -> float:
    pairs = list(zip(one.sample, other.sample, strict=True))
    if not one.epsilon:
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
    positions = random.Random(0).sample(range(shape.numel()), min(shape.numel(), _SAMPLES))
    return [each.tolist() for each in np.unravel_index(positions, shape)]
