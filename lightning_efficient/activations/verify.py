"""Checking that a block's second run saves for backward what its first run did.

Samples of both runs are compared on the host once they have arrived: on a CPU at once, and
otherwise at the first ``check_arrived`` after the device has got that far.
"""

import functools
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Container, Iterable, Sequence
from operator import attrgetter
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_efficient.activations.samples import Samples

Differences: TypeAlias = dict[int, tuple[Tensor, Tensor]]
Judge: TypeAlias = Callable[[Samples, Differences], None]
"""Takes the first samples and the entries that differ, and raises if that is a fault."""

# How many tensors a call compares. A difference flows on, so the last show nearly any of them.
_LAST, _IN_TURN, _WEIGHTS_IN_TURN = 4, 3, 1
# Kernels that add in an arbitrary order differ by some units in the last place, and may tip a few
# comparisons. That changes a few entries entirely: of a mask, of indices, or of what those select.
_TOLERANCE, _UNITS_IN_LAST_PLACE, _TIPPED_SHARE, _TIPPED_ENTRIES = 1e-3, 12, 0.02, 2

_requires_grad = attrgetter("requires_grad")

# One queue for all blocks, so that any of them reports for the others.
_pending: deque[tuple[Samples, Samples, Judge]] = deque()
_lock = threading.RLock()  # each device runs its backward pass on a thread of its own


def compare_later(first: Samples, second: Samples, judge: Judge) -> None:
    """Have ``check_arrived`` call ``judge``, unless the samples are the same."""
    _pending.append((first, second, judge))
    if first.is_remote:
        _check_before_steps()


@functools.cache
def _check_before_steps() -> None:
    """The last moment before weights move. A loss scaler has just waited for the device by then."""
    register_optimizer_step_pre_hook(lambda *_: check_arrived() if _pending else None)


def check_arrived(*, wait: bool = False) -> None:
    """Raise for the first failed comparison among those that the device has got to."""
    with _lock:
        try:
            while _pending and all(each.has_arrived(wait) for each in _pending[0][:2]):
                first, second, judge = _pending.popleft()
                if differences := first.differences(second):
                    judge(first, differences)
        except Exception:
            _pending.clear()  # one fault, of a block or of the device, is reported once
            raise


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, in which nothing runs and no event may be asked."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def worth_comparing(
    saved: Sequence[Tensor], operators: Sequence[int], leave_out: Container[int], turn: int | None
) -> list[int]:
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
    return [*_spread(positions[:-_LAST], _IN_TURN, turn), *positions[-_LAST:]]


def worth_watching(weights: Sequence[Tensor], turn: int | None) -> Sequence[int]:
    """The same among a block's weights."""
    return _spread(range(len(weights)), _WEIGHTS_IN_TURN, turn)


def _spread(positions: Sequence[int], count: int, turn: int | None) -> Sequence[int]:
    if turn is None or len(positions) <= count:
        return positions
    step = math.ceil(len(positions) / count)
    return positions[turn % step :: step]


def has_moved(one: Tensor, other: Tensor) -> bool:
    """Whether a weight's entries differ by more than enforcing a limit on it twice explains."""
    slack = 4 * torch.finfo(one.dtype).eps if one.is_floating_point() else 0
    return not one.double().allclose(other.double(), rtol=slack, atol=0, equal_nan=True)


def unexplained_difference(first: Samples, differences: Iterable[tuple[Tensor, Tensor]]) -> float:
    """The first relative difference that rounding cannot explain, or zero."""
    dtypes = {dtype for dtype in first.dtypes() if dtype.is_floating_point and dtype.itemsize > 1}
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
