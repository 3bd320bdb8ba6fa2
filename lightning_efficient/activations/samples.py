"""Reading a few entries of many tensors, in a few kernels and without waiting for the device."""

import ctypes
import functools
import itertools
import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_efficient.activations.tensors import INTEGERS, is_plain

_ENTRIES = 128
_LEAP = 2_654_435_761  # a prime, by which each call moves on to other entries
_C_INTEGERS = ctypes.c_int8, ctypes.c_int16, ctypes.c_int32, ctypes.c_int64
_POINTERS = {ctypes.sizeof(kind): ctypes.POINTER(kind) for kind in _C_INTEGERS}


class _Spacing(NamedTuple):
    """Evenly spaced positions in a tensor whose dimensions are put in the order of its memory."""

    shape: torch.Size
    order: tuple[int, ...]
    is_dense: bool
    length: int
    step: int
    starts: int


class Samples:
    """About 128 entries of each tensor. From an accelerator, they take a while to arrive.

    Args:
        tensors: Those without entries, or whose entries cannot simply be read, are left out.
        call: Chooses the entries, so that a run comes to see them all.
        like: Earlier samples, whose entries to choose whatever the strides.

    Attributes:
        is_remote: Whether any of the tensors is on an accelerator.
    """

    def __init__(
        self, tensors: Mapping[int, Tensor], call: int, like: "Samples | None" = None
    ) -> None:
        self.call = call
        self.spacings: dict[int, _Spacing] = {}
        self._entries: dict[int, tuple[torch.dtype, list[int]]] = {}  # the bits of each
        self._under_way: list[tuple[torch.Event, Tensor, list[tuple[list[int], int]]]] = []
        remote: dict[tuple[torch.device, int], list[tuple[list[int], Tensor]]] = {}
        seen: dict[Hashable, list[int]] = {}
        for key, tensor in tensors.items():
            if not (is_plain(tensor) and tensor.untyped_storage().data_ptr() and tensor.numel()):
                continue
            if tensor.dtype.is_complex:
                tensor = torch.view_as_real(tensor.detach().resolve_conj())
            dtype, layout = tensor.dtype, (tensor.shape, tensor.stride())
            own = _spacing(*layout)
            spacing = own if like is None else like.spacings[key]
            shape, order, _, length, step, starts = spacing
            if shape != own.shape:
                continue
            place = tensor.data_ptr(), dtype, layout, order
            if (bits := seen.get(place)) is None:
                bits = seen[place] = []
                start = call * _LEAP % starts
                if not (own.is_dense and own.order == order):
                    tensor = _gather(_as_bits(tensor).permute(order), start, step, length)
                    start, step = 0, 1
                if tensor.is_cpu:  # with cold caches, any of torch's operators takes far longer
                    memory = ctypes.cast(tensor.data_ptr(), _POINTERS[dtype.itemsize])
                    bits += memory[start : start + length * step : step]
                else:
                    offset = tensor.storage_offset() + start
                    view = _as_bits(tensor).as_strided((length,), (step,), offset)
                    remote.setdefault((tensor.device, dtype.itemsize), []).append((bits, view))
            self.spacings[key], self._entries[key] = spacing, (dtype, bits)
        self.is_remote = bool(remote)
        for views in remote.values():
            self._send(views)

    def has_arrived(self, wait: bool) -> bool:
        """Whether the entries may be compared."""
        while self._under_way:
            event, host, parts = self._under_way[-1]
            if not event.query():
                if not wait:
                    return False
                event.synchronize()
            arrived = iter(host.tolist())
            for bits, length in parts:
                bits += itertools.islice(arrived, length)
            self._under_way.pop()
        return True

    def differences(self, other: "Samples") -> dict[int, tuple[Tensor, Tensor]]:
        """The entries of each tensor that both have and that differs, in the order of the keys."""
        own, theirs = self._entries, other._entries
        keys = () if own == theirs else sorted(own.keys() & theirs.keys())
        return {k: (_values(*own[k]), _values(*theirs[k])) for k in keys if own[k] != theirs[k]}

    def dtypes(self) -> set[torch.dtype]:
        """Those of the tensors."""
        return {dtype for dtype, _ in self._entries.values()}

    def _send(self, views: list[tuple[list[int], Tensor]]) -> None:
        entries = torch.cat([view for _, view in views])
        is_pinned = entries.device.type in ("cuda", "xpu")  # a copy to other memory would wait
        host = torch.empty_like(entries, device="cpu", pin_memory=is_pinned)
        host.copy_(entries, non_blocking=True)
        event = torch.accelerator.current_stream(entries.device).record_event()
        self._under_way.append((event, host, [(bits, len(view)) for bits, view in views]))


def _as_bits(tensor: Tensor) -> Tensor:
    """Integers have every operator, and both autograd and autocast leave them alone."""
    return tensor.resolve_neg().view(INTEGERS[tensor.dtype.itemsize])


def _gather(tensor: Tensor, start: int, step: int, length: int) -> Tensor:
    positions = torch.arange(start, start + length * step, step, device=tensor.device)
    return tensor.flatten()[positions] if tensor.is_mps else tensor.take(positions)  # it lacks this


def _values(dtype: torch.dtype, bits: list[int]) -> Tensor:
    integers = torch.tensor(bits, dtype=INTEGERS[dtype.itemsize], device="cpu")
    # torch cannot compute with the 8-bit floats.
    return integers.view(dtype) if dtype.is_floating_point and dtype.itemsize > 1 else integers


@functools.lru_cache(maxsize=1024)
def _spacing(shape: torch.Size, strides: tuple[int, ...]) -> _Spacing:
    order = tuple(sorted(range(len(shape)), key=lambda dimension: -strides[dimension]))
    is_dense, size = True, 1
    for dimension in reversed(order):
        is_dense &= shape[dimension] == 1 or strides[dimension] == size
        size *= shape[dimension]
    step = max(size // _ENTRIES, 1)
    while math.gcd(step, size) > 1:  # or it would meet only some of the columns
        step -= 1
    length = size // step
    return _Spacing(shape, order, is_dense, length, step, size - (length - 1) * step)
