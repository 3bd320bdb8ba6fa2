"""What an operator costs in time, estimated from its shapes and dtypes alone.

Only the ratios between these figures matter: they rank the ways to save a byte.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_efficient._compat import torch_ops
from lightning_efficient._shared.tensors import is_plain, tensors_in


@dataclass(frozen=True)
class Speeds:
    """A nominal device, with rates per second. Being fixed, it gives every run the same plan."""

    flops: Mapping[int | str, float]
    """By the bytes of one operand's entry, and for TensorFloat-32."""
    bytes_moved: float
    bytes_communicated: float
    random_numbers: float
    seconds_per_operator: float
    least_work: float
    """The seconds that a kernel takes however little it does, since it cannot fill the device."""
    seconds_per_interception: float
    """What selective recomputation adds to every operator of the block, in Python."""
    seconds_per_block: float
    """The host's time to record and rewind a block, which `benchmarks.planning` measures."""


# Processors differ too widely in half precision for any other ratio to be right.
_CPU = Speeds(
    flops={1: 6e10, 2: 6e10, 4: 6e10, 8: 3e10},
    bytes_moved=8e9,
    bytes_communicated=1e9,
    random_numbers=2e8,
    seconds_per_operator=5e-6,
    least_work=0.0,
    seconds_per_interception=3e-5,
    seconds_per_block=4e-4,
)
# An H100, at about four fifths of its peak rates. Its queue of kernels hides part of the Python.
_ACCELERATOR = Speeds(
    flops={1: 1.6e15, 2: 8e14, "tf32": 4e14, 4: 5e13, 8: 5e13},
    bytes_moved=3e12,
    bytes_communicated=1e11,
    random_numbers=4e11,
    seconds_per_operator=5e-6,
    least_work=2e-5,
    seconds_per_interception=5e-6,
    seconds_per_block=4e-4,
)

# Fused attention also runs a softmax, and its tiles are smaller than a plain product's.
_ATTENTION_SLOWDOWN = 1.5

_RANDOM = frozenset({"bernoulli", "bernoulli_", "native_dropout", "normal_", "uniform_"})


def speeds_of(device_type: str) -> Speeds:
    """The nominal device that stands for this type."""
    return _CPU if device_type == "cpu" else _ACCELERATOR


@functools.cache
def name_of(operator: torch_ops.Operator) -> str:
    """``aten::add.Tensor`` is ``add``. Other libraries keep their prefix."""
    return str(operator.name()).removeprefix("aten::").partition(".")[0]


def kind_of(name: str) -> str:
    """What a plan calls a costly operator."""
    if "attention" in name or "attn" in name:
        return "attention"
    if "rnn" in name:
        return "recurrent layer"
    return "convolution" if "conv" in name else "matmul"


def count_flops(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int:
    """Count what torch's registry counts, and the products that it leaves out.

    For all else, moving the bytes takes longer.
    """
    name = name_of(operator)
    if (formula := _FORMULAS.get(name)) is not None:
        return int(formula(args, result))
    if "backward" in name or any(tensor.is_nested for tensor in tensors_in(args)):
        return 0
    if name.startswith("_scaled_dot_product"):  # the registry lacks some, the CPU's among them
        return _attention(*args[:3])
    if name.startswith("flash_attn") and "forward" in name:
        return _flash_attn(args)
    if (registered := torch_ops.flop_formula(operator)) is not None:
        return int(registered(*args, **kwargs, out_val=result))
    return 0


def estimate_seconds(name: str, flops: int, args: Sequence[Any], result: Any, on: Speeds) -> float:
    """The time of an operator that writes memory, rather than only making a view."""
    tensors = [tensor for tensor in tensors_in((args, result)) if is_plain(tensor)]
    if name.startswith("empty") or not tensors:
        return on.seconds_per_operator
    seconds = on.seconds_per_operator + sum(tensor.nbytes for tensor in tensors) / on.bytes_moved
    if name in _RANDOM:
        seconds += tensors[0].numel() / on.random_numbers
    if flops:
        slowdown = _ATTENTION_SLOWDOWN if kind_of(name) == "attention" else 1
        seconds += slowdown * flops / _flops_a_second(name, tensors[0], on)
    return seconds


def _flops_a_second(name: str, operand: Tensor, on: Speeds) -> float:
    if operand.dtype is torch.float32 and "tf32" in on.flops:
        cudnn: Any = torch.backends.cudnn
        backends = {"convolution": cudnn.conv, "recurrent layer": cudnn.rnn}
        if backends.get(kind_of(name), torch.backends.cuda.matmul).fp32_precision == "tf32":
            return on.flops["tf32"]
    return on.flops[min(operand.element_size(), 8)]


def _attention(query: Tensor, key: Tensor, value: Tensor) -> int:
    pairs = math.prod(query.shape[:-1]) * key.shape[-2]
    return 2 * pairs * (query.shape[-1] + value.shape[-1])


def _flash_attn(args: Sequence[Any]) -> int:
    """The flash-attn package puts heads after tokens, and may pack sequences end to end."""
    query, key, value = args[:3]
    keys = key.shape[-3]
    if query.ndim == 3:
        offsets = next(t for t in tensors_in(args[3:]) if t.dtype is torch.int32)
        keys //= len(offsets) - 1
    return int(2 * math.prod(query.shape[:-1]) * keys * (query.shape[-1] + value.shape[-1]))


def _product(args: Sequence[Any], result: Any) -> Any:
    return 2 * result.numel() * args[0].size(-1)


def _grouped_product(args: Sequence[Any], result: Any) -> Any:
    # The groups of two matrices divide the inner dimension among themselves.
    groups = len(result) if args[0].ndim == args[1].ndim == 2 else 1
    return _product(args, result) // groups


def _recurrence(inputs: Tensor, weights: Sequence[Tensor]) -> int:
    tokens = math.prod(inputs.shape[:-1])
    return 2 * tokens * sum(weight.numel() for weight in weights if weight.ndim == 2)


_FORMULAS: dict[str, Callable[[Sequence[Any], Any], Any]] = {
    **dict.fromkeys(("linear", "matmul", "_int_mm", "_scaled_mm", "_scaled_mm_v2"), _product),
    **dict.fromkeys(
        ("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"), _grouped_product
    ),
    **dict.fromkeys(("_cudnn_rnn", "miopen_rnn"), lambda args, _: _recurrence(*args[:2])),
    "mkldnn_rnn_layer": lambda args, _: _recurrence(args[0], args[1:3]),
}
