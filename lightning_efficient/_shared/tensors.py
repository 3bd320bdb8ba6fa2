"""Questions about a tensor's storage and its bits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is a view of one storage, as sparse and wrapped tensors are not."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)
    )


def is_freed(tensor: Tensor) -> bool:
    """Sharding and offloading free a plain tensor's storage and keep its shape."""
    return is_plain(tensor) and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors among an operator's arguments or results, which nest in sequences only.

    This runs for every operator, and pytree's ``tree_leaves`` takes several times as long.
    """
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def checksum(tensor: Tensor) -> Tensor:
    """The sum of a plain tensor's bits, which a NaN or an overflow cannot disturb."""
    bits = bits_of(tensor)
    return bits.sum(dtype=bits.dtype)


def bits_of(tensor: Tensor) -> Tensor:
    """A plain tensor's entries as integers of the same size."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.view(INTEGERS[tensor.element_size()])
