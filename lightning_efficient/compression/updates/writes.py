"""Writes to the weights that no optimizer made: a clamp, a mask, a reset, a loaded state.

As under dense DDP, a write acts once, on the rank that made it. So it moves that rank's copy of the
shared weights too, and is never sent as an update, which the outer rate would multiply.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_efficient._shared.tensors import bits_of


def differing(weights: Sequence[Tensor], copies: Sequence[Tensor]) -> list[int]:
    """Which weights differ from their copies. Only values show a write through ``.data``."""
    pairs = zip(weights, copies, strict=True)
    if weights[0].is_cpu:  # where `torch.equal` is not vectorised
        differs = [not np.array_equal(bits_of(one), bits_of(other)) for one, other in pairs]
    else:  # one wait for all
        differs = torch.stack([weight.ne(copy).any() for weight, copy in pairs]).tolist()
    return [index for index, is_different in enumerate(differs) if is_different]


class PendingFlag:
    """A flag that travels to the host while an accelerator goes on with its work."""

    def __init__(self, flag: Tensor) -> None:
        has_streams = flag.device.type in ("cuda", "xpu")
        self._on_host = torch.empty_like(flag, device="cpu", pin_memory=has_streams)
        self._on_host.copy_(flag, non_blocking=True)
        # An event waits for the copy alone, and a device for all that has been queued since.
        device = torch.get_device_module(flag.device)
        self._copied = device.current_stream(flag.device).record_event() if has_streams else device

    def __bool__(self) -> bool:
        self._copied.synchronize()
        return bool(self._on_host)


class Write(NamedTuple):
    """What a write did to one tensor.

    Attributes:
        is_clamped: The entries that it put back on a bound, which undoes their step.
        is_replaced: Those that it set anew, so that the updates that wait for them are obsolete.
    """

    weight: Tensor
    change: Tensor
    is_clamped: Tensor
    is_replaced: Tensor

    def applied_to(self, values: Tensor) -> Tensor:
        """What it would have made of values near the weight."""
        bounded = values.where((values - self.weight) * self.change >= 0, self.weight)
        moved = bounded.where(self.is_clamped, values + self.change)
        return self.weight.where(self.is_replaced, moved)


class WriteLog:
    """The writes to the tensors of one array, by index, since the ranks last agreed on them.

    Attributes:
        constrained: The tensors that have ever been written twice in such a stretch. A clamp need
            not bite in every one.
        is_loading: ``load_state_dict`` has run, so any change is a replacement.
    """

    def __init__(self) -> None:
        self.constrained: set[int] = set()
        self.is_loading = False
        self._counts = Counter[int]()
        self._latest: dict[int, tuple[float, float, float]] = {}  # its size, and the range it left

    def __contains__(self, index: int) -> bool:
        return index in self._counts or index in self.constrained

    def forget(self) -> None:
        """Begin a new stretch."""
        self._counts.clear()
        self._latest.clear()

    def mark(self, index: int, *, is_constrained: bool) -> None:
        """Note another rank's write."""
        self._counts.setdefault(index, 0)
        if is_constrained:
            self.constrained.add(index)

    def count(self, index: int) -> None:
        """Note a write, even if it changed nothing."""
        self._counts[index] += 1
        if self._counts[index] > 1:
            self.constrained.add(index)

    def examine(
        self, index: int, weight: Tensor, before: Tensor, residual: Tensor, rounding: float
    ) -> Write | None:
        """None if no change exceeds ``rounding`` times the largest weight.

        A write replaces an entry if it zeroes it, or suddenly exceeds all that waits.
        """
        is_changed = weight.ne(before) & weight.isfinite()  # the next exchange reports the others
        change = (weight - before).where(is_changed, 0).nan_to_num(torch.inf)
        figures = [each.abs().max() for each in (change, residual.nan_to_num(0), weight)]
        size, waiting, largest, low, high = torch.stack([*figures, *weight.aminmax()]).tolist()
        if not size or size <= rounding * largest:
            return None
        last_size, last_low, last_high = self._latest.get(index, (0, torch.nan, torch.nan))
        self._latest[index] = size, low, high
        is_clamped = (weight == last_high).where(change < 0, weight == last_low) & is_changed
        if self.is_loading:
            is_replaced = is_changed
        elif size > max(waiting, 2 * last_size):
            is_replaced = is_changed & ~is_clamped
        else:
            is_replaced = is_changed & ~is_clamped & (weight == 0)
        return Write(weight, change, is_clamped, is_replaced)
