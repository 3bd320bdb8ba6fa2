"""Giving all parts the random numbers that a step draws once for its batch, such as a scale."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_efficient._compat import torch_ops
from lightning_efficient._shared.generators import Accessor

SCALARS = "scalars"
"""Stands for torch's draws of one number, beside the places of whole generators."""

_DRAWS = frozenset(
    {torch.rand, torch.randn, torch.randint, torch.bernoulli, torch.multinomial, torch.normal}
    | {Tensor.uniform_, Tensor.normal_, Tensor.random_, Tensor.bernoulli_, Tensor.multinomial}
)


class SharedDraws(TorchFunctionMode):
    """Surrounds each part's forward pass, after ``begin_part``.

    Python's and NumPy's generators are put back for each part. torch's also serves dropout, so its
    draws of one number are noted in the first part, and repeated in the others.
    """

    def begin_part(
        self, index: int, least: int, generators: list[Accessor], shared: Collection[int | str]
    ) -> None:
        """``least`` is the samples in the smallest part, and ``shared`` what a check has found."""
        if not index:
            self._states = {at: each.get() for at, each in enumerate(generators) if at in shared}
            self._drawn: list[tuple[Any, Tensor]] = []
        for at, state in self._states.items():
            generators[at].set(state)
        self._left, self._least = None if not index else self._drawn[::-1], least

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _DRAWS or torch.compiler.is_compiling():
            return result
        # A recomputed block would draw anew, and a lone sample's own number looks the same.
        is_one = result.numel() == 1 and (not result.ndim or self._least > 1)
        if not is_one or result.requires_grad or torch_ops.has_saved_tensor_hooks():
            return result
        if self._left is None:
            self._drawn.append((func, result.clone()))
        elif self._left and self._left[-1][0] == func:
            result.copy_(self._left.pop()[1].reshape(result.shape))
        return result
