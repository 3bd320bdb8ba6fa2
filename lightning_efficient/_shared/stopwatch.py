"""Timing work on a device, and the waits for other ranks in it, without stalling that device."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Protocol

import torch


class Moment(Protocol):
    """A point in a device's queue of work, such as a CUDA event."""

    def query(self) -> bool:
        """Whether the device has got there."""

    def elapsed_time(self, later: "Moment", /) -> float:
        """Milliseconds, once the device has got to both."""


class Reading(NamedTuple):
    """The seconds of one lap.

    Attributes:
        waits: How many times it waited.
        buckets: When each of dense DDP's buckets was ready, in order, and its bytes. These times
            leave out all that was measured, which dense DDP would not have done.
    """

    compute: float
    wait: float
    waits: int
    buckets: list[tuple[float, int]]


class Lap:
    """Moments, which can be read once the device has passed them."""

    def __init__(self) -> None:
        self.work: list[tuple[Moment, Moment]] = []  # which includes the waits
        self.waits: list[tuple[Moment, Moment]] = []
        self.buckets: dict[int, tuple[Moment, int, int]] = {}  # spans of work before it; bytes

    @property
    def is_over(self) -> bool:
        """Whether ``read`` may be called."""
        ends = [end for _, end in self.work] + [each[0] for each in self.buckets.values()]
        return all(end.query() for end in reversed(ends))

    def read(self) -> Reading:
        """Turn the moments into seconds."""
        worked = [0.0]
        for span in self.work:
            worked.append(worked[-1] + _seconds(*span))
        wait = sum(_seconds(*span) for span in self.waits)
        ready = list(self.buckets.values())
        buckets = [(_seconds(ready[0][0], at) - worked[spans], size) for at, spans, size in ready]
        return Reading(max(worked[-1] - wait, 0.0), wait, len(self.waits), sorted(buckets))


class Stopwatch:
    """Collects laps. ``now`` returns the present ``Moment``: see ``clock_of``."""

    def __init__(self, now: Callable[[], Moment]) -> None:
        self._now, self._lap, self._is_working = now, Lap(), False

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around all that compression does in a step."""
        start, self._is_working = self._now(), True
        try:
            yield
        finally:
            self._is_working = False
            self._lap.work.append((start, self._now()))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a wait for other ranks. One outside ``working``, as in a save, is not counted."""
        start = self._now() if self._is_working else None
        yield
        if start is not None:
            self._lap.waits.append((start, self._now()))

    def bucket_is_ready(self, key: int, dense_bytes: int) -> None:
        """Dense DDP could send this now. Of several backward passes, the last counts."""
        self._lap.buckets[key] = self._now(), len(self._lap.work), dense_bytes

    def end_lap(self) -> Lap:
        """Return the lap so far, and begin the next."""
        lap, self._lap = self._lap, Lap()
        return lap


def clock_of(device: torch.device) -> Callable[[], Moment]:
    """The device's timing events if it has any, and otherwise the host's clock.

    The host runs ahead of a GPU, and an NCCL wait holds up only the stream.
    """
    has_events = device.type != "cpu" and hasattr(torch.get_device_module(device), "Event")
    return partial(_recorded_event, device) if has_events else _HostMoment


class _HostMoment:
    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: Moment, /) -> float:
        assert isinstance(later, _HostMoment)
        return 1e3 * (later._seconds - self._seconds)


def _recorded_event(device: torch.device) -> Moment:
    module = torch.get_device_module(device)
    event = module.Event(enable_timing=True)
    event.record(module.current_stream(device))
    moment: Moment = event
    return moment


def _seconds(start: Moment, end: Moment) -> float:
    return start.elapsed_time(end) / 1e3
