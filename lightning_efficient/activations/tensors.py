"""Questions about tensors, and keeping one's value for later."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lightning_efficient._compat import torch_ops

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
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    bits = tensor.view(INTEGERS[tensor.element_size()])
    return bits.sum(dtype=bits.dtype)


class HeldTensor:
    """A tensor's value at one moment. With ``copied``, it survives changes to the original."""

    __slots__ = ("_description", "_parameter", "_requires_grad", "copied", "value", "version")

    def __init__(self, tensor: Tensor, description: str, *, copied: bool) -> None:
        self._description = description
        self._requires_grad = tensor.requires_grad
        self._parameter = tensor if type(tensor) is nn.Parameter else None
        self.share(tensor.detach().clone() if copied else tensor)
        self.copied = copied

    def share(self, tensor: Tensor) -> None:
        """Refer to ``tensor``, which has the same value, in place of a copy."""
        # Detached, because a graph that held on to itself could never be freed.
        self.value: Tensor = tensor if tensor is self._parameter else tensor.detach()
        self.version, self.copied = torch_ops.version(tensor), False

    def restore(self, block: str) -> Tensor:
        """A stand-in for the original, which the named block may change if it was copied."""
        if self.copied:
            if self._parameter is not None:
                stand_in = nn.Parameter(self.value.clone(), requires_grad=False)
                vars(stand_in).update(vars(self._parameter))
                return stand_in
            return self.value.detach().requires_grad_(self._requires_grad).clone()
        if torch_ops.version(self.value) != self.version:
            lost = self.value.detach().to("meta").as_subclass(_Overwritten)
            vars(lost)["message"] = (
                f"{self._description} was changed in place after the forward pass read it, so "
                f"`{block}` cannot be recomputed. Make that change out of place (`x = x + y` for "
                "`x += y`, `use_cache=False` for a static cache), or leave the block out of "
                "`modules`."
            )
            return lost
        if self._parameter is not None:
            return self.value
        return self.value.detach().requires_grad_(self._requires_grad)


class _Overwritten(Tensor):
    """Stands for a value that is lost. That is an error only if the block uses it."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        tensors = tensors_in((args, *(kwargs or {}).values()))
        raise RuntimeError(next(vars(t)["message"] for t in tensors if isinstance(t, cls)))
