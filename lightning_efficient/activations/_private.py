"""The private names of torch that only the planner needs, each with its reason.

``tests/test_private.py`` fails when one of them moves.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch


def cpu_allocations(function: Callable[[], Any]) -> list[int]:
    """The bytes that ``function`` allocates (+) and frees (-), in order, up to its result.

    Unlike the public profiler, the legacy one leaves a profiler on another thread undisturbed.
    """
    autograd: Any = torch.autograd
    extras = torch._C._profiler._ExperimentalConfig()
    flags = False, True, False, False, False  # of shapes, memory, stacks, FLOPs and modules
    autograd._enable_profiler_legacy(
        autograd.ProfilerConfig(autograd.ProfilerState.CPU, *flags, extras)
    )
    try:
        result = function()
        with torch.profiler.record_function("result"):
            del result  # torch warns if it is freed once the profiler has stopped
    finally:
        events = [event for thread in autograd._disable_profiler_legacy() for event in thread]
    before = itertools.takewhile(lambda event: event.name() != "result", events)
    return [event.cpu_memory_usage() for event in before if event.kind() == "memory_alloc"]
