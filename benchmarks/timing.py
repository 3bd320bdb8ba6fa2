"""Timing rivals in turn, so that a change in the machine's speed falls on all alike."""

import contextlib
import ctypes
import time
from collections.abc import Callable, Mapping
from statistics import median

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # of glibc's malloc.h


def keep_freed_memory() -> None:
    """Have glibc reuse memory, as a GPU's allocator does, and not return it to the system.

    Otherwise each step faults its pages in anew. That takes erratically long in a virtual machine,
    and flatters whichever rival needs less memory.
    """
    with contextlib.suppress(OSError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def clock(device: torch.device) -> float:
    """Seconds, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def interleave(
    rivals: Mapping[str, Callable[[], object]], repeats: int, device: torch.device
) -> dict[str, float]:
    """Each rival's median seconds, after one untimed round."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(repeats + 1):
        for name, run in rivals.items():
            start = clock(device)
            run()
            times[name].append(clock(device) - start)
    return {name: median(seconds[1:]) for name, seconds in times.items()}
