"""Memory that no operator's result shows: scratch space and the allocator's rounding."""

import gc
import itertools
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from lightning_efficient._compat import torch_ops
from lightning_efficient._compat.torch_ops import cpu_allocations
from lightning_efficient._shared.generators import generator_of
from lightning_efficient._shared.tensors import is_plain, tensors_in
from lightning_efficient.activations.failures import unless_it_always_fails
from lightning_efficient.activations.operators import name_of
from lightning_efficient.activations.planner.budget import MIB


def allocated_size(size: int, device_type: str) -> int:
    """The bytes that the device's allocator sets aside for a storage of this size."""
    if device_type != "cuda":
        return size
    size += -size % 512
    # A large block has a segment of its own, whose remainder is split off only if it is large too.
    remainder = -size % (2 * MIB)
    return size + remainder if size >= 10 * MIB and remainder <= MIB else size


class Scratch:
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
