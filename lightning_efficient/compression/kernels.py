"""The passes over whole gradients and bit streams, and the choice of who runs them."""

import functools
import importlib
import importlib.util
from collections.abc import Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

from lightning_efficient.compression import torch_kernels
from lightning_efficient.compression.spans import Entries, Parcel, Posting


class Kernels(Protocol):
    """``torch_kernels`` and ``numba_kernels`` give identical results, bit for bit."""

    def select(self, parcel: Parcel, threshold: float, ceiling: float) -> Entries | None:
        """The entries of residual + unscaled gradient that reach the threshold.

        None if any is not finite or exceeds ``ceiling``. Nothing is written, so a step that some
        rank finds non-finite has nothing to undo.
        """

    def absorb(self, parcel: Parcel, postings: Sequence[Posting]) -> None:
        """Move the gradient into the residual, update its running size, then add the postings."""

    def score_histogram(self, parcel: Parcel) -> Tensor:
        """Count the thresholds that entries would just reach, by their float's upper 16 bits."""

    def rice_encode(self, numbers: Tensor, shift: int, unary_total: int) -> Tensor:
        """Bytes of each number's ``shift`` low bits, then of each rest in unary."""

    def rice_decode(self, data: Tensor, count: int, shift: int) -> Tensor: ...


def kernels_for(parcel: Parcel) -> Kernels:
    wide = all(span.gradient.dtype in (torch.float32, torch.float64) for span in parcel.spans)
    return (wide and parcel.device.type == "cpu" and _numba_kernels()) or torch_kernels


@functools.cache
def _numba_kernels() -> Kernels | None:
    if importlib.util.find_spec("numba") is None:
        return None
    return cast(Kernels, importlib.import_module(f"{__package__}.numba_kernels"))
