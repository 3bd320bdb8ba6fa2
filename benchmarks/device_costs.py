"""What a step costs a device: launches, waits, and bytes of memory traffic.

Tensor operators are counted by what they are given. Triton kernels are counted by the distinct
addresses that they read and write in Triton's interpreter, so only on a CPU.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_HOST_READS = {"item", "tolist", "cpu", "nonzero", "bincount", "__bool__", "__int__", "__float__"}
_GATHERS = {"index", "index_select", "searchsorted"}
_SCATTERS = {"index_add_", "index_put_", "index_copy_"}
_OVERWRITES = {"copy_", "fill_", "zero_"}


@dataclass
class Costs:
    launches: int = 0
    waits: int = 0
    moved_bytes: int = 0


@contextmanager
def counting(costs: Costs, with_triton: bool = False) -> Iterator[None]:
    with ExitStack() as stack:
        if with_triton:
            stack.enter_context(_counting_triton(costs))
        with _Waits(costs), _Operators(costs):
            yield


class _Waits(TorchFunctionMode):
    def __init__(self, costs: Costs) -> None:
        super().__init__()
        self.costs = costs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.costs.waits += getattr(func, "__name__", "") in _HOST_READS
        return func(*args, **(kwargs or {}))


class _Operators(TorchDispatchMode):
    def __init__(self, costs: Costs) -> None:
        super().__init__()
        self.costs = costs

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        given, made = _sizes((args, kwargs)), _sizes(result)
        if func.is_view or "empty" in name or "pin" in name or not any(made):
            return result
        if name in _GATHERS:
            given[0] = min(given[0], sum(made))
        elif name in _SCATTERS:
            given[0] = made[0] = given[-1]
        elif name in _OVERWRITES or name.startswith("new_") or name.endswith("_like"):
            given[0] = 0
        self.costs.launches += 1
        self.costs.moved_bytes += sum(given) + sum(made)
        return result


def _sizes(values: Any) -> list[int]:
    return [leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


@contextmanager
def _counting_triton(costs: Costs) -> Iterator[None]:
    from triton.runtime import interpreter

    from lightning_efficient.compression.kernels import (
        triton_codec,
        triton_commit,
        triton_launch,
        triton_select,
    )

    reads: list[np.ndarray] = []
    writes: list[np.ndarray] = []

    def watch(name: str, pointers: int, mask: int, *logs: list[np.ndarray]) -> Any:
        original: Callable[..., Any] = getattr(interpreter.InterpreterBuilder, name)

        def watched(*args: Any) -> Any:
            size = max(args[pointers].get_element_ty().primitive_bitwidth // 8, 1)
            addresses = args[pointers].data[args[mask].data.astype(bool)].astype(np.int64)
            for log in logs:
                log.append(16 * addresses + size)
            return original(*args)

        return mock.patch.object(interpreter.InterpreterBuilder, name, watched)

    def launch(function: Any, programs: int, **arguments: Any) -> None:
        with _disable_current_modes(), torch._C.DisableTorchFunction(), np.errstate(all="ignore"):
            triton_launch.launch(function, programs, **arguments)
        costs.launches += programs > 0
        for log in filter(None, (reads, writes)):
            costs.moved_bytes += int((np.unique(np.concatenate(log)) % 16).sum())
            log.clear()

    with (
        watch("create_masked_load", 1, 2, reads),
        watch("create_masked_store", 1, 3, writes),
        watch("create_atomic_rmw", 2, 4, reads, writes),
        mock.patch.object(triton_select, "launch", launch),
        mock.patch.object(triton_commit, "launch", launch),
        mock.patch.object(triton_codec, "launch", launch),
    ):
        yield
