"""Noticing that a step has begun to compute something else, without the cost of a check."""

import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_efficient._shared.tensors import is_plain
from lightning_efficient.accumulation.splitting.cutting import CannotSplit, columns_of

_NUMBERS = frozenset({bool, int, float})


class CallSigns(TorchFunctionMode):
    """Notes where each of torch's functions is called, after which other, and with which zeros.

    So a new branch shows, and a factor that is no longer 0, but one more turn of a loop does not.

    Attributes:
        saw_compiler: Some code was compiled inside the mode. Its calls do not show.
    """

    def __init__(self) -> None:
        super().__init__()
        self.signs: set[Hashable] = set()
        self.saw_compiler = False
        self._last: Any = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        if torch.compiler.is_compiling():
            self.saw_compiler = True
        elif isinstance(result, Tensor):
            self._note(func, (*args, *kwargs.values()) if kwargs else args, result)
        return result

    def _note(self, func: Any, args: Any, result: Tensor) -> None:
        caller = sys._getframe(2)
        if caller.f_globals.get("__name__", "").startswith("lightning_efficient."):
            return  # recomputation's own calls vary from step to step
        zeros = [not each for each in args if type(each) in _NUMBERS or _is_factor(each)]
        self.signs.add((self._last, func, caller.f_lasti, result.requires_grad, *zeros))
        self._last = func


def signs_of_batch(batch: Any) -> Iterator[Hashable]:
    """Each column, and whether its rows differ in their padding, on which a divisor may depend."""
    try:
        columns = columns_of(batch)
    except CannotSplit:
        return
    for path, column in columns.items():
        yield path
        if (counts := padding_of(column)) is not None and (counts != counts[0]).any():
            yield path, "uneven"


def padding_of(column: Any) -> Tensor | None:
    """A number for each row of a mask or of labels, which grows with its zeros and negatives."""
    if not (isinstance(column, Tensor) and is_plain(column) and column.numel()):
        return None
    if column.is_complex() or (column.is_floating_point() and column.ndim > 2):
        return None
    rows = column.detach().reshape(len(column), -1)
    if rows.is_floating_point():  # whose negative numbers are ordinary
        return (rows == 0).sum(1)
    is_mask = column.ndim > 1 or rows.max() <= 1  # or else 0 is one of several classes
    return (rows == 0).sum(1) * is_mask + (rows < 0).sum(1) * (rows.shape[1] + 1)


def _is_factor(value: Any) -> bool:
    """A tensor of one number, which can be read without waiting for a device."""
    return type(value) is Tensor and not value.ndim and value.is_cpu and not value.requires_grad
