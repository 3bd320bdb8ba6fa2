"""What an operator costs: its time, estimated from shapes and dtypes, and its hidden memory.

Only the ratios between the times matter: they rank the ways to save a byte.
"""

import gc
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_efficient._compat import torch_ops
from lightning_efficient._compat.torch_ops import cpu_allocations, name_of
from lightning_efficient._shared.generators import generator_of
from lightning_efficient._shared.tensors import is_plain, tensors_in
from lightning_efficient.activations.planner.failures import unless_it_always_fails

MIB = 2**20


@dataclass(frozen=True)
class DeviceSpeeds:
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
_CPU = DeviceSpeeds(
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
_ACCELERATOR = DeviceSpeeds(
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


def speeds_of(device_type: str) -> DeviceSpeeds:
    """The nominal device that stands for this type."""
    return _CPU if device_type == "cpu" else _ACCELERATOR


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


def estimate_seconds(
    name: str, flops: int, args: Sequence[Any], result: Any, on: DeviceSpeeds
) -> float:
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


def _flops_a_second(name: str, operand: Tensor, on: DeviceSpeeds) -> float:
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


def allocated_size(size: int, device_type: str) -> int:
    """The bytes that the device's allocator sets aside for a storage of this size."""
    if device_type != "cuda":
        return size
    size += -size % 512
    # A large block has a segment of its own, whose remainder is split off only if it is large too.
    remainder = -size % (2 * MIB)
    return size + remainder if size >= 10 * MIB and remainder <= MIB else size


class ScratchSpace:
    """What kernels allocate and free within one call, measured once for each set of shapes.

    It depends on the processor and on the libraries' choice of algorithm, so no formula holds.
    """

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type
        self._sizes: dict[Hashable, int] = {}

    def known(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
        """The bytes of a call like one that has been measured, or else zero."""
        return self._sizes.get(_signature((func, args, *kwargs.items())), 0)

    def measure(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
        """The bytes of this call. The first of its kind is run, and its result thrown away."""
        key = _signature((func, args, *kwargs.items()))
        if key not in self._sizes:
            # An operator that fails here fails again in the step itself, where that is clearer.
            with torch_ops.without_dispatch_modes():
                size = unless_it_always_fails(
                    lambda: _measure(func, args, kwargs, self._device_type)
                )
            self._sizes[key] = size or 0
        return self._sizes[key]


def _signature(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return (value.shape, value.stride(), value.dtype) if is_plain(value) else None
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return value if isinstance(value, int | str | torch.dtype | torch_ops.Operator) else None


def _measure(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], device_type: str) -> int:
    tensors = list(tensors_in((args, *kwargs.values())))
    if not (isinstance(func, torch_ops.Operator) and tensors and all(map(is_plain, tensors))):
        return 0
    written = set(map(id, tensors_in(torch_ops.written_arguments(func, args, kwargs))))
    name, device = name_of(func), max(tensors, key=Tensor.numel).device
    if device.type != device_type or device_type not in ("cpu", "cuda"):
        return 0
    if func.is_view or "c10d" in name or (written and func.namespace == "aten"):
        return 0
    if "batch_norm" in name:  # its schema omits that it writes the running statistics
        written |= {id(tensor) for tensor in tensors if tensor.ndim == 1}
    args, kwargs = torch_ops.map_tensors(
        lambda tensor: tensor.detach().clone() if id(tensor) in written else tensor.detach(),
        (args, kwargs),
    )
    generator, grad_mode = generator_of(device), torch.is_grad_enabled()
    state, collects = generator.get(), gc.isenabled()

    def run() -> Any:
        with torch.set_grad_enabled(grad_mode):
            return func(*args, **kwargs)

    try:
        gc.disable()  # older tensors that it freed meanwhile would pass for scratch space
        if device.type == "cuda":
            run()  # the first call may try out algorithms, or make a workspace that lasts
            torch.cuda.reset_peak_memory_stats(device)
            result = run()  # noqa: F841  (it must be alive for the next line)
            return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
        # A thread has one profiler at most, and the user's may be running on this one.
        # A new one must be told the user's number of threads, each of which may take a buffer.
        with ThreadPoolExecutor(1, initializer=torch.init_num_threads) as pool:
            changes = pool.submit(cpu_allocations, run).result()
        return max(itertools.accumulate(changes, initial=0)) - sum(changes)
    finally:
        if collects:
            gc.enable()
        if not state.equal(generator.get()):
            generator.set(state)
