"""Timing rivals in turn, so that a change in the machine's speed falls on all alike."""

import time
from collections.abc import Callable, Mapping
from statistics import median

import torch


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
