"""What an operator costs in time and in hidden memory, estimated from its shapes alone.

Only the ratios between these figures matter: they rank the ways to save a byte.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_efficient._private import Operator
from lightning_efficient.activations.state import is_plain
from lightning_efficient.activations.structures import tensors_in


@dataclass(frozen=True)
class Speeds:
    """A nominal device, with rates per second. Being fixed, it gives every run the same plan."""

    flops: float
    bytes_moved: float
    random_numbers: float
    seconds_per_operator: float
    seconds_per_interception: float
    """What selective recomputation adds to every operator of the block, in Python."""
    seconds_per_block: float


_CPU = Speeds(
    flops=6e10,
    bytes_moved=8e9,
    random_numbers=2e8,
    seconds_per_operator=5e-6,
    seconds_per_interception=3e-5,
    seconds_per_block=1e-3,
)
# An accelerator hides most of the Python behind its queue of kernels.
_ACCELERATOR = Speeds(
    flops=1e14,
    bytes_moved=1.5e12,
    random_numbers=2e11,
    seconds_per_operator=3e-6,
    seconds_per_interception=4e-6,
    seconds_per_block=1e-4,
)

# Fused attention also runs a softmax, and its tiles are smaller than a plain product's.
_ATTENTION_SLOWDOWN = 1.5

_LEFT_FACTOR = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
_RANDOM = frozenset({"bernoulli", "bernoulli_", "native_dropout", "normal_", "uniform_"})


def speeds_of(device_type: str) -> Speeds:
    return _CPU if device_type == "cpu" else _ACCELERATOR


@functools.cache
def name_of(operator: Operator) -> str:
    """``aten::add.Tensor`` is ``add``. Other libraries keep their prefix."""
    return str(operator.name()).removeprefix("aten::").partition(".")[0]


def is_attention(name: str) -> bool:
    return name.startswith("_scaled_dot_product") and "backward" not in name


def count_flops(name: str, args: Sequence[Any], result: Any) -> int:
    """Count products, convolutions and attention. For all else, moving the bytes takes longer."""
    if name in _LEFT_FACTOR:
        return int(2 * result.numel() * args[_LEFT_FACTOR[name]].shape[-1])
    if name == "convolution":
        image, weight, transposed = args[0], args[1], args[6]
        return int(2 * (image if transposed else result).numel() * math.prod(weight.shape[1:]))
    if is_attention(name) and is_plain(args[0]):
        query, key, value = args[:3]
        pairs = math.prod(query.shape[:-1]) * key.shape[-2]
        return int(2 * pairs * (query.shape[-1] + value.shape[-1]))
    return 0


def estimate_seconds(name: str, args: Sequence[Any], result: Any, moved: bool, on: Speeds) -> float:
    """``moved`` tells an operator that writes memory from one that only makes a view."""
    if not moved or name.startswith("empty"):
        return on.seconds_per_operator
    tensors = [tensor for tensor in tensors_in((args, result)) if is_plain(tensor)]
    flops = count_flops(name, args, result) * (_ATTENTION_SLOWDOWN if is_attention(name) else 1)
    drawn = tensors[0].numel() if name in _RANDOM and tensors else 0
    return (
        on.seconds_per_operator
        + flops / on.flops
        + sum(tensor.nbytes for tensor in tensors) / on.bytes_moved
        + drawn / on.random_numbers
    )


def estimate_scratch(name: str, args: Sequence[Any], result: Any) -> int:
    """The bytes that a CPU kernel allocates and frees within one call, unseen by a dispatch mode.

    oneDNN converts images to a blocked layout and back, unless their channels come last.
    """
    if name == "convolution" and args[0].is_cpu:
        image, weight = args[:2]
        converted = max(image.nbytes, result.nbytes) if _is_converted(image, weight) else 0
        return int(converted + weight.nbytes)
    if name == "convolution_backward" and args[0].is_cpu:
        gradient, image, weight, _, stride = args[:5]
        converted = image.nbytes + max(gradient.nbytes, image.nbytes if max(stride) > 1 else 0)
        return int((converted if _is_converted(image, weight) else 0) + weight.nbytes)
    if name == "native_batch_norm_backward" and args[0].is_cpu:
        return int(args[1].nbytes)
    if name == "_scaled_dot_product_flash_attention_for_cpu":
        return _attention_tiles(*args[:2])
    if name == "_scaled_dot_product_flash_attention_for_cpu_backward":
        copied = 0 if args[0].stride(1) == args[0].shape[-1] else args[0].nbytes
        return int(copied + 2 * _attention_tiles(*args[1:3]))
    return 0


def _attention_tiles(query: Tensor, key: Tensor) -> int:
    """Each thread holds one tile of scores in single precision."""
    queries = query.shape[-2]
    rows = 256 if queries >= 768 else 64 if queries >= 192 else min(queries, 32)
    return 4 * rows * min(key.shape[-2], 512) * torch.get_num_threads()


def _is_converted(image: Tensor, weight: Tensor) -> bool:
    return not any(
        t.ndim > 3 and t.stride(1) == 1 < t.shape[1] and t.stride(-1) > 1 for t in (image, weight)
    )
