"""Checking that a block's second run saves for backward what its first run did.

Samples of both runs are compared on the host: on a CPU at once, and otherwise at the first
``check_arrived`` after the device has got that far.
"""

import ctypes
import functools
import itertools
import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_efficient._shared.tensors import INTEGERS, is_plain

OnFailure: TypeAlias = Callable[[Exception, bool], None]
"""Hears of a failed recomputation in place of an error, and whether its gradients have left."""

ADVICE = (
    "The likely causes are a global, a thread-local or a context manager that has changed by the "
    "backward pass; an iterator or a random generator that the block reaches through a closure; "
    "and arguments that share memory and are changed in place. Pass such state as an argument, or "
    "exclude the block by listing only the others in `modules`."
)

# How many tensors a call compares. A difference flows on, so the last show nearly any of them.
_LAST, _IN_TURN, _WEIGHTS_IN_TURN = 4, 2, 1
# Kernels that add in an arbitrary order differ by some units in the last place, and may tip a few
# comparisons. That changes a few entries entirely: of a mask, of indices, or of what those select.
_TOLERANCE, _UNITS_IN_LAST_PLACE, _TIPPED_SHARE, _TIPPED_ENTRIES = 1e-3, 12, 0.02, 2

_requires_grad = attrgetter("requires_grad")

_ENTRIES = 128
_LEAP = 2_654_435_761  # a prime, by which each call moves on to other entries
# By an entry's size, an array type that spans any tensor.
_ARRAYS = {
    ctypes.sizeof(kind): kind * (sys.maxsize // 8)
    for kind in (ctypes.c_int8, ctypes.c_int16, ctypes.c_int32, ctypes.c_int64)
}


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
        tensors: Saved tensors by position, and weights under negative keys. Those without
            entries, or whose entries cannot simply be read, are left out.
        call: Chooses the entries, so that a run comes to see them all.
        like: Earlier samples, whose entries to choose whatever the strides.

    Attributes:
        entries: The dtype and the bytes of each tensor's.
        is_remote: Whether any of the tensors is on an accelerator.
    """

    def __init__(
        self, tensors: Mapping[int, Tensor], call: int, like: "Samples | None" = None
    ) -> None:
        self.call = call
        self.spacings: dict[int, _Spacing] = {}
        self.entries: dict[int, tuple[torch.dtype, bytes]] = {}
        self._under_way: list[tuple[torch.Event, Tensor, dict[int, int]]] = []
        remote: dict[tuple[torch.device, int], dict[int, Tensor]] = {}
        for key, tensor in tensors.items():
            if not is_plain(tensor):
                continue
            dtype, address = tensor.dtype, tensor.data_ptr()
            if address <= tensor.storage_offset() * dtype.itemsize:  # it is empty, or freed
                continue
            if dtype.is_complex:
                tensor, dtype = torch.view_as_real(tensor.detach().resolve_conj()), dtype.to_real()
                address = tensor.data_ptr()
            own = _spacing(tensor.shape, tensor.stride())
            spacing = own if like is None else like.spacings[key]
            shape, order, _, length, step, starts = spacing
            if shape != own.shape:
                continue
            start, bits = call * _LEAP % starts, b""
            if not (own.is_dense and own.order == order):
                tensor = _gather(_as_bits(tensor).permute(order), start, step, length)
                address, start, step = tensor.data_ptr(), 0, 1
            if tensor.is_cpu:  # with cold caches, any of torch's operators takes far longer
                memory = memoryview(_ARRAYS[dtype.itemsize].from_address(address))
                bits = memory[start : start + length * step : step].tobytes()
            else:
                offset = tensor.storage_offset() + start
                view = _as_bits(tensor).as_strided((length,), (step,), offset)
                remote.setdefault((tensor.device, dtype.itemsize), {})[key] = view
            self.spacings[key], self.entries[key] = spacing, (dtype, bits)
        self.is_remote = bool(remote)
        for views in remote.values():
            self._send(views)

    def has_arrived(self, wait: bool) -> bool:
        """Whether the entries may be compared."""
        while self._under_way:
            event, host, sizes = self._under_way[-1]
            if not event.query():
                if not wait:
                    return False
                event.synchronize()
            arrived = ctypes.string_at(host.data_ptr(), host.nbytes)
            for key, size in sizes.items():
                self.entries[key], arrived = (self.entries[key][0], arrived[:size]), arrived[size:]
            self._under_way.pop()
        return True

    def _send(self, views: dict[int, Tensor]) -> None:
        entries = torch.cat(list(views.values()))
        is_pinned = entries.device.type in ("cuda", "xpu")  # a copy to other memory would wait
        host = torch.empty_like(entries, device="cpu", pin_memory=is_pinned)
        host.copy_(entries, non_blocking=True)
        event = torch.accelerator.current_stream(entries.device).record_event()
        self._under_way.append((event, host, {key: view.nbytes for key, view in views.items()}))


# One queue for all blocks, so that any of them reports for the others.
_pending: deque[tuple[str, Samples, Samples, OnFailure | None]] = deque()
_lock = threading.RLock()  # each device runs its backward pass on a thread of its own


def compare(
    block: str, first: Samples, tensors: Mapping[int, Tensor], if_late: OnFailure | None = None
) -> None:
    """Raise, now or once the samples have arrived, if the second run's tensors differ."""
    second = Samples(tensors, first.call, like=first)
    if first.is_remote or second.is_remote:
        _pending.append((block, first, second, if_late))
        _check_before_steps()
        check_arrived()
    else:
        _judge(block, first, second)


@functools.cache
def _check_before_steps() -> None:
    """The last moment before weights move. A loss scaler has just waited for the device by then."""
    register_optimizer_step_pre_hook(lambda *_: check_arrived())


def check_arrived(*, wait: bool = False) -> None:
    """Raise for the first failed comparison among those that the device has got to."""
    if not _pending:
        return
    with _lock:
        try:
            while _pending and all(each.has_arrived(wait) for each in _pending[0][1:3]):
                block, first, second, on_failure = _pending.popleft()
                try:
                    _judge(block, first, second)
                except RuntimeError as error:
                    if on_failure is None:
                        raise
                    on_failure(error, True)
        except Exception:
            _pending.clear()  # one fault, of a block or of the device, is reported once
            raise


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, in which nothing runs and no event may be asked."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def worth_comparing(
    saved: Sequence[Tensor], operators: Sequence[int], leave_out: Container[int], turn: int | None
) -> Iterable[int]:
    """Positions among a run's saved tensors. ``operators`` tells which saved each one.

    ``turn`` chooses a few, so that the cost does not grow with the block. None is for all.
    """
    # A kernel's seeds and workspace may be uninitialized. Its inputs and results speak for them.
    has_gradient = list(map(_requires_grad, saved))
    vouched = set(itertools.compress(operators, has_gradient))
    positions = [
        index
        for index, operator in enumerate(operators)
        if index not in leave_out and (has_gradient[index] or operator not in vouched)
    ]
    chosen = *_spread(positions[:-_LAST], _IN_TURN, turn), *positions[-_LAST:]
    return {id(saved[index]): index for index in chosen}.values()  # two operators may save one


def worth_watching(weights: Sequence[Tensor], turn: int | None) -> Sequence[int]:
    """The same among a block's weights."""
    return _spread(range(len(weights)), _WEIGHTS_IN_TURN, turn)


def _spread(positions: Sequence[int], count: int, turn: int | None) -> Sequence[int]:
    if turn is None or len(positions) <= count:
        return positions
    step = math.ceil(len(positions) / count)
    return positions[turn % step :: step]


def mismatch(block: str, how: str, more: str = "") -> RuntimeError:
    """The error for a block whose two runs differ."""
    return RuntimeError(
        f"Recomputing {block} did not repeat its forward pass: {how}. Its gradients would be "
        f"wrong. {ADVICE}{more}"
    )


def _judge(block: str, first: Samples, second: Samples) -> None:
    """Raise unless rounding explains the entries that differ."""
    if first.entries == second.entries:
        return
    differences = {
        key: (_values(*first.entries[key]), _values(*entries))
        for key, entries in sorted(second.entries.items())
        if entries != first.entries[key]
    }
    more = " `verify=False` turns this check off."
    if first.is_remote:
        more += " It does not wait for the device, so the latest step may have been taken."
    if any(key < 0 and _has_moved(*pair) for key, pair in differences.items()):
        raise RuntimeError(
            f"A parameter of {block} changed between the end of its forward pass and the end of "
            "its recomputation, as it does if the block writes it. Write it outside the block, "
            f"register it as a buffer, or leave the block out of `modules`.{more}"
        )
    saved = (pair for key, pair in differences.items() if key >= 0)
    if difference := _unexplained_difference(first, saved):
        raise mismatch(block, f"a tensor that it saved differs by {difference:.1%}", more)


def _has_moved(one: Tensor, other: Tensor) -> bool:
    """Whether a weight's entries differ by more than enforcing a limit on it twice explains."""
    slack = 4 * torch.finfo(one.dtype).eps if one.is_floating_point() else 0
    return not one.double().allclose(other.double(), rtol=slack, atol=0, equal_nan=True)


def _unexplained_difference(first: Samples, differences: Iterable[tuple[Tensor, Tensor]]) -> float:
    """The first relative difference that rounding cannot explain, or zero."""
    dtypes = {dtype for dtype, _ in first.entries.values() if _is_wide_float(dtype)}
    if first.is_remote and torch.float32 in dtypes:  # TensorFloat-32 has the mantissa of a half
        dtypes.add(torch.float16)
    tolerance = max([_TOLERANCE, *(_UNITS_IN_LAST_PLACE * torch.finfo(d).eps for d in dtypes)])
    unequal = [
        (one.is_floating_point(), one.double().numpy(), other.double().numpy())
        for one, other in differences
    ]
    # An overflow in only one run spreads anywhere, and is the loss scaler's business.
    if any((np.isnan(one) != np.isnan(other)).any() for _, one, other in unequal):
        return 0.0
    share, entries = _TIPPED_SHARE, 0
    for is_float, one, other in sorted(unequal, key=lambda each: not each[0]):
        if is_float:
            outliers, difference = _distance(one, other, tolerance)
        else:
            outliers = int((one != other).sum())
            difference = outliers / len(one)
        if outliers > share * len(one) + entries and difference > tolerance * is_float:
            return difference
        if is_float and difference:  # the block does round differently, so it tips more
            share, entries = _TIPPED_SHARE + tolerance, _TIPPED_ENTRIES
    return 0.0


def _distance(one: np.ndarray, other: np.ndarray, tolerance: float) -> tuple[int, float]:
    """How many finite entries are further apart than ``tolerance``, and the relative distance."""
    is_finite = np.isfinite(one) & np.isfinite(other)
    one, other = one[is_finite], other[is_finite]
    sizes = np.maximum(abs(one), abs(other))
    if not (largest := sizes.max(initial=0)):
        return 0, 0.0
    sizes, gaps = sizes / largest, abs(one / largest - other / largest)  # squares may overflow
    typical = np.sqrt(np.square(sizes).mean())
    outliers = int((gaps > tolerance * np.maximum(sizes, typical)).sum())
    return outliers, float(np.sqrt(np.square(gaps).mean()) / typical)


def _as_bits(tensor: Tensor) -> Tensor:
    """Integers have every operator, and both autograd and autocast leave them alone."""
    return tensor.resolve_neg().view(INTEGERS[tensor.dtype.itemsize])


def _gather(tensor: Tensor, start: int, step: int, length: int) -> Tensor:
    positions = torch.arange(start, start + length * step, step, device=tensor.device)
    return tensor.flatten()[positions] if tensor.is_mps else tensor.take(positions)  # it lacks this


def _values(dtype: torch.dtype, bits: bytes) -> Tensor:
    kind = dtype if _is_wide_float(dtype) else INTEGERS[dtype.itemsize]
    return torch.frombuffer(bytearray(bits), dtype=kind)


def _is_wide_float(dtype: torch.dtype) -> bool:
    """torch cannot compute with the 8-bit floats."""
    return dtype.is_floating_point and dtype.itemsize > 1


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
