"""Seeing the terms of a loss that is compiled, fused or recomputed, in the calls that make it."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_efficient.accumulation.weights.scalars import as_count
from lightning_efficient.accumulation.weights.terms import IGNORED_LABEL, LabelCounting, Term

_DIVISIONS = torch.div, torch.true_divide, Tensor.div, Tensor.true_divide, Tensor.__truediv__
_DIVISIONS_IN_PLACE = Tensor.div_, Tensor.__itruediv__
_LOSSES = [
    each
    for each in vars(F).values()
    if inspect.isfunction(each) and "reduction" in inspect.signature(each).parameters
]
_DEFAULT_REDUCTIONS: dict[Callable[..., Any], str] = {
    **dict.fromkeys([torch.mean, Tensor.mean, *_LOSSES], "mean"),
    **dict.fromkeys([torch.sum, Tensor.sum], "sum"),
}
_TARGET_POSITIONS: dict[Callable[..., Any], int] = {F.cross_entropy: 1, F.nll_loss: 1}
if hasattr(F, "linear_cross_entropy"):
    _TARGET_POSITIONS[F.linear_cross_entropy] = 2


class CallWatcher(TorchFunctionMode):
    """Notes the reductions and divisions that give a scalar. It slows each eager operator.

    The compiler traces this class, and makes what it notes an output of the compiled graph.

    Attributes:
        saw_compiler: Some code was compiled inside the mode, and would be again outside it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.saw_compiler = False
        self._calls: list[tuple[str, Any]] = []
        self._without_graph: list[tuple[str, Any]] = []  # as inside a reentrant checkpoint

    def terms(self) -> list[Term]:
        """Those of the calls inside the mode. Their factors do not show."""
        terms: list[Term] = []
        for call, value in self._calls or self._without_graph:
            if call == "labels":
                target, ignored, weights = value
                ignored = IGNORED_LABEL if ignored is None else ignored
                labels = LabelCounting(False, ignored, weights)
                terms.append(Term("mean", as_count(labels.total(target)), labels=labels))
            elif call in ("mean", "sum"):
                terms.append(Term("mean", float(value)) if call == "mean" else Term("sum"))
            else:  # a division is of the sums that await one, or else of the latest term
                terms = terms or [Term()]
                open_sums = [at for at, term in enumerate(terms) if term.is_plain_sum]
                for at in open_sums or [-1]:
                    terms[at] = terms[at].divided(value)
        return terms

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            self.saw_compiler = True
        if func in _DEFAULT_REDUCTIONS:
            if args and isinstance(result, Tensor) and result.ndim == 0:
                self._note_reduction(func, args, kwargs, result.requires_grad)
        elif func in _DIVISIONS or func in _DIVISIONS_IN_PLACE:
            is_of_loss = isinstance(result, Tensor) and result.ndim == 0 and result.requires_grad
            if is_of_loss and len(args) > 1 and isinstance(args[0], Tensor):
                return self._note_division(func, args, result)
        return result

    def _note_reduction(
        self, func: Callable[..., Any], args: Any, kwargs: Any, has_graph: bool
    ) -> None:
        reduction = kwargs.get("reduction", _DEFAULT_REDUCTIONS[func])
        if func in _TARGET_POSITIONS and reduction == "mean":
            target = kwargs["target"] if "target" in kwargs else args[_TARGET_POSITIONS[func]]
            if not target.is_floating_point():
                calls = self._calls if has_graph else self._without_graph
                calls.append(("labels", (target, kwargs.get("ignore_index"), kwargs.get("weight"))))
                return
        if has_graph and args[0].ndim:
            if reduction == "batchmean" or (func is F.ctc_loss and reduction == "mean"):
                self._calls.append(("mean", args[0].shape[int(func is F.ctc_loss)]))
            else:
                self._calls.append((reduction, args[0].numel()))

    def _note_division(self, func: Callable[..., Any], args: Any, result: Tensor) -> Tensor:
        divisor = args[1]
        is_tensor = isinstance(divisor, Tensor)
        is_trained = is_tensor and divisor.requires_grad
        self._calls.append(("division", None if is_trained else divisor))
        if not is_tensor or is_trained or divisor.is_cpu or func in _DIVISIONS_IN_PLACE:
            return result
        # The same value, but an empty mask gets a gradient of 0 rather than NaN.
        guarded: Tensor = func(torch.where(divisor == 0, args[0].detach(), args[0]), divisor)
        return guarded
