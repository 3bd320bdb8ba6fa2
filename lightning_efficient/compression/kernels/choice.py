"""Choosing kernels for each device and dtype, and trying Triton's before they are trusted."""

import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import cast

import torch

from lightning_efficient.compression.kernels import KernelName, Kernels, RowCodec, torch_kernels
from lightning_efficient.compression.kernels.sample import Case, run_sample
from lightning_efficient.compression.wire import quantization
from lightning_efficient.compression.wire.layout import Layout


class KernelChoice:
    """The kernels for a run.

    Attributes:
        fault: What went wrong when this rank tried Triton's kernels, or None.
    """

    def __init__(self, name: KernelName, cases: Iterable[Case]) -> None:
        names = {case: _resolve(name, case.device, case.dtype) for case in cases}
        faults = (_fault(case) for case, name in names.items() if name == "triton")
        self.fault = next(filter(None, faults), None)
        self._cases = list(names)
        self._names = {(case.device, case.dtype): name for case, name in names.items()}

    def fall_back_together(self, faults: Sequence[str | None], rank: int) -> None:
        """Give up Triton if any rank has a ``fault``."""
        if fault := next(filter(None, faults), None):
            self._names |= {key: "torch" for key, name in self._names.items() if name == "triton"}
            if rank == 0:
                _warn(f"On rank {faults.index(fault)}", fault, "All ranks use")

    @property
    def names(self) -> list[str]:
        """The sets of kernels in use."""
        return sorted(set(self._names.values()))

    def for_layout(self, layout: Layout) -> Kernels:
        """The kernels for a group of buckets."""
        key = layout.device, layout.dtype
        if layout.position_dtype == torch.int64 and self._names.get(key) == "triton":
            # Few runs have so large a group, so these variants are only tried now. One rank may
            # fall back alone, because the messages are the same.
            cases = (case for case in self._cases if (case.device, case.dtype) == key)
            faults = (_fault(case._replace(position_dtype=torch.int64)) for case in cases)
            if fault := next(filter(None, faults), None):
                self._names[key] = "torch"
                _warn("With 64-bit positions", fault, "This rank uses")
        return load_kernels(self._names.get(key, "torch"))


@functools.cache
def load_kernels(name: str) -> Kernels:
    """Import one set of kernels, and with it its compiler."""
    return cast(Kernels, importlib.import_module(f"{__package__}.{name}_kernels"))


@functools.cache
def row_codec(name: KernelName, device: torch.device, dtype: torch.dtype) -> RowCodec:
    """The kernels that quantize a residual of this kind."""
    if dtype == torch.float32 and _resolve(name, device, dtype) == "numba":
        return cast(RowCodec, importlib.import_module(f"{__package__}.numba_rows"))
    return quantization


def _warn(where: str, fault: str, who_uses: str) -> None:
    warnings.warn(
        f"{where}, the Triton kernels of gradient compression {fault}. {who_uses} tensor operators "
        "instead, which give the same results more slowly. `kernels='torch'` chooses those without "
        "a warning.",
        stacklevel=3,
    )


def _resolve(name: KernelName, device: torch.device, dtype: torch.dtype) -> str:
    is_cpu, is_wide = device.type == "cpu", dtype in (torch.float32, torch.float64)
    if name == "auto":
        best = "triton" if device.type == "cuda" else "numba" if is_cpu and is_wide else "torch"
        return best if importlib.util.find_spec(best) else "torch"
    if importlib.util.find_spec(name) is None:
        cause = f"needs the package {name}. Run `pip install {name}`, or use"
    elif name == "numba" and not (is_cpu and is_wide):
        cause = f"takes float32 and float64 on a CPU, but a gradient is {dtype} on {device}. Use"
    elif name == "triton" and is_cpu and os.environ.get("TRITON_INTERPRET") != "1":
        cause = "needs a GPU, but a gradient is on the CPU. Use"
    else:
        return name
    raise ValueError(f"`kernels={name!r}` {cause} `kernels='auto'`.")


@functools.cache
def _fault(case: Case) -> str | None:
    try:
        results = run_sample(load_kernels("triton"), case)
    except Exception as error:  # a compiler can fail in any way
        return f"failed to compile or run ({type(error).__name__}: {str(error)[-300:]})"
    expected = run_sample(torch_kernels, case)
    for name, tensor in expected.items():
        if not torch.equal(results[name], tensor):
            return f"differ from the tensor operators in a sample's {name}"
    return None
