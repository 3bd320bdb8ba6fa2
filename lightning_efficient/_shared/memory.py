"""Recognising that a device has run out of memory, and making room afterwards."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_SIGNS = (
    *("can't allocate memory", "not enough memory", "out of memory"),
    *("_ALLOC_FAILED", "_ALLOCATION_FAILED"),  # cuBLAS and cuDNN 8, and cuDNN 9
    # torch catches the failed allocation of each algorithm's workspace, and ends with these.
    *("unable to find an engine to execute", "Unable to find a valid cuDNN algorithm"),
)


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's and Apple's allocators, cuBLAS and cuDNN raise a plain ``RuntimeError``."""
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    )


def unless_out_of_memory(function: Callable[..., T], *args: Any) -> T | None:
    """None if memory runs out."""
    try:
        return function(*args)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    free_memory()
    return None


def free_memory() -> None:
    """Free what a failed pass left behind. Its exception must be gone: that holds its frames."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
