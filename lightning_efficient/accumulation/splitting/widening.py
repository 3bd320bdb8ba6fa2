"""Computing a trial in float32, since the rounding of half precision would hide a faint term.

Turning autocast off is not enough: the weights may be half, or the step may turn it on itself.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_efficient._compat import torch_ops
from lightning_efficient._shared.tensors import is_plain

HALVES = torch.float16, torch.bfloat16

_CONVOLUTIONS = frozenset(
    getattr(torch, f"conv{kind}{ndim}d") for kind in ("", "_transpose") for ndim in (1, 2, 3)
)


class WideConvolutions(TorchFunctionMode):
    """They compare the dtypes of their input and bias before any operator runs."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*(_wide(args) if func in _CONVOLUTIONS else args), **kwargs or {})


def widened(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """An operator's arguments, such that it makes no new tensor in half precision."""
    if getattr(func, "is_view", True) or torch_ops.written_arguments(func, args, kwargs):
        return args, kwargs
    if kwargs.get("dtype") in HALVES:
        kwargs = kwargs | {"dtype": torch.float32}
    return list(map(_wide, args)), {name: _wide(each) for name, each in kwargs.items()}


def _wide(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_wide, value))
    is_half = isinstance(value, Tensor) and value.dtype in HALVES and is_plain(value)
    return value.float() if is_half else value
