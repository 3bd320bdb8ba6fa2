"""What all Triton kernels share: how they are compiled and launched, and a count of bits."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

OPTIONS = {
    "enable_fp_fusion": False,  # a fused multiply and add would round unlike the other kernels
    "sanitize_overflow": False,  # arithmetic on bits wraps around, which TRITON_DEBUG would trap
}


def kernel(function: Callable[..., None]) -> Any:
    """``triton.jit``, without a new compilation for each size or address that looks special.

    Annotate a size that may pass 2**31 as ``tl.int64``, or that too would be a new variant.
    """
    sizes = {"first_own", "end_own", "origin", "capacity", "count", "end", "shards", "messages"}
    names = inspect.signature(function).parameters.keys()
    return triton.jit(
        function,
        do_not_specialize=sorted(names & {*sizes, "shard_length", "stride", "flags"}),
        do_not_specialize_on_alignment=sorted(names & {"tiles", "bounds", "words", "used"}),
    )


def launch(function: Any, programs: int, **arguments: Any) -> None:
    """Run a kernel on the current stream of its tensors' device."""
    if programs:
        device = next(value for value in arguments.values() if isinstance(value, Tensor)).device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            function[(programs,)](**arguments, **OPTIONS)


@triton.jit
def count_bits(words: tl.tensor) -> tl.tensor:
    """The set bits of each int32. The interpreter lacks the instruction for this."""
    bits = words.to(tl.uint32, bitcast=True)
    bits -= bits >> 1 & 0x55555555
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333)
    return ((bits + (bits >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)
