"""Telling a trial's own errors from those that interrupt it, which must never be lost."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.rewind import run_to_the_end

T = TypeVar("T")


def unless_it_always_fails(function: Callable[[], T]) -> T | None:
    """None if a second try fails alike. An error that does not repeat came from elsewhere."""
    try:
        return function()
    except torch.AcceleratorError:  # all that follows would fail too, and hide the cause
        raise
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # they hold the first try's tensors
        try:
            function()
        except type(error):
            return None
        raise


@contextmanager
def keeping_interrupts() -> Iterator[None]:
    """Python drops what a finalizer raises, and a rehearsal runs one for each tensor."""
    dropped: list[BaseException] = []

    def keep(report: Callable[[Any], None], unraisable: Any) -> None:
        if isinstance(unraisable.exc_value, KeyboardInterrupt | SystemExit):
            dropped.append(unraisable.exc_value)
        else:
            report(unraisable)

    patches = Patches()
    try:
        patches.wrap(sys, "unraisablehook", keep)
        yield
    finally:
        run_to_the_end(patches.restore)
        if dropped:
            raise dropped[0]
