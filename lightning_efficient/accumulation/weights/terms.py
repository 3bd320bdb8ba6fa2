"""Reading from a loss's autograd graph which means and sums it adds up, and over how many items.

The walk starts at the loss, follows the operators on scalars, and stops at each first reduction.
"""

import math
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_efficient._compat import torch_ops
from lightning_efficient.accumulation.weights.scalars import Scalar, as_count, where

IGNORED_LABEL = -100

Edge: TypeAlias = tuple[Any, int]
"""A node, and which of its outputs is meant."""

_MEAN, _SUM = 1, 2  # how a node spells its `reduction`
_IDENTITIES = "_DDPSinkBackward", "BackwardHookFunctionBackward"  # of DDP and of module hooks


class LabelCounting(NamedTuple):
    """One way for a cross-entropy to count a batch's labels."""

    shifted: bool = False  # as in a causal model, which predicts no row's first label
    ignored: int = IGNORED_LABEL
    class_weights: Tensor | None = None
    dtype: torch.dtype | None = None  # to which the total is rounded, as bfloat16's is from 257 on

    def total(self, labels: Tensor) -> Tensor:
        """The divisor of a mean over these labels."""
        labels = torch.atleast_1d(labels)[..., int(self.shifted) :]
        counted = labels != self.ignored
        if self.class_weights is None:
            return counted.sum().to(self.dtype)
        classes = labels.long().clamp(0, len(self.class_weights) - 1)
        return (self.class_weights.to(labels.device)[classes] * counted).sum()


class Term(NamedTuple):
    """A reduction in the loss, and the scalars by which it was multiplied and divided since.

    Attributes:
        reduction: "hidden" is compiled, fused or recomputed; "other" is a norm, say, or a ratio.
        items: How many a mean averages.
        kernel: The name of a loss such as ``mse_loss`` that reduces inside its own kernel.
        labels: How a mean cross-entropy counts.
    """

    reduction: Literal["mean", "sum", "hidden", "other"] = "other"
    items: Scalar = 1.0
    kernel: str = ""
    labels: LabelCounting | None = None
    factors: tuple[float, ...] = ()
    divisors: tuple[float, ...] = ()
    tensor_factors: tuple[Tensor, ...] = ()
    tensor_divisors: tuple[Tensor, ...] = ()
    is_ratio: bool = False  # its divisor is trained too, and so is no count
    is_penalty: bool = False  # on parameters alone, whatever the batch

    @property
    def coefficient(self) -> float:
        """Its constant weight in the loss. The divisors of a sum are its count instead."""
        divisor = 1 if self.reduction == "sum" else math.prod(self.divisors)
        return abs(math.prod(self.factors) / (divisor or 1))

    @property
    def is_plain_sum(self) -> bool:
        """Whether it is a sum that nothing has divided."""
        is_divided = self.divisors or self.tensor_divisors or self.is_ratio
        return self.reduction == "sum" and not is_divided

    def divided(self, divisor: Scalar | None) -> "Term":
        """The same after a division. None is a divisor that is trained."""
        if divisor is None or (isinstance(divisor, Tensor) and divisor.requires_grad):
            return self._replace(is_ratio=True)
        if not isinstance(divisor, Tensor):
            return self._replace(divisors=(*self.divisors, divisor))
        return self._replace(tensor_divisors=(*self.tensor_divisors, divisor))

    def multiplied(self, factor: Scalar) -> "Term":
        """The same after a multiplication."""
        if not isinstance(factor, Tensor):
            return self._replace(factors=(*self.factors, factor))
        if factor.requires_grad or factor.dtype == torch.bool:
            return self
        return self._replace(tensor_factors=(*self.tensor_factors, factor))

    def divided_by(self) -> Scalar | None:
        """What it was divided by in all, if that shows."""
        if self.reduction == "mean":
            count = self.items
            for factor in self.tensor_factors:  # a mean times its count is a sum again
                is_count = not factor.is_floating_point() or as_count(factor) == count
                count = where(is_count, 1.0, count)
        elif self.reduction == "sum" and not self.is_ratio:
            count = as_count(math.prod(self.divisors))
        elif self.tensor_divisors and not self.is_ratio:
            count = 1.0
        else:
            return None
        for divisor in self.tensor_divisors:
            count = count * as_count(divisor)
        for factor in self.tensor_factors if self.reduction == "sum" else ():  # a masked mean's
            count = where(as_count(factor) == count, 1.0, count)
        return count


def terms_in_graph(loss: Tensor, *, may_recompute: bool = False) -> list[Term]:
    """The terms in the order in which they were added.

    ``may_recompute`` reads even what a checkpoint did not keep, at the cost of running it again.
    """
    terms, seen = [], set()
    waiting = [((loss.grad_fn, loss.output_nr), Term())]
    while waiting:
        edge, path = waiting.pop()
        # A term that one path multiplies by 0 may still count by another.
        if edge[0] is None or (visit := (edge, all(path.factors))) in seen:
            continue
        seen.add(visit)
        if isinstance(found := _visit(edge, path, may_recompute), Term):
            terms.append(found)
        else:
            waiting += reversed(found)
    return terms


def _visit(edge: Edge, path: Term, may_recompute: bool) -> Term | list[tuple[Edge, Term]]:
    """The term that ends at this node, or else the edges that lead on, each with its path."""
    node, name = edge[0], edge[0].name()
    edges = node.next_functions
    if name in _IDENTITIES:
        return [(edges[edge[1]], path)]
    if isinstance(node, BackwardCFunction):
        return path._replace(reduction="hidden")
    inputs = [each for each in edges if each[0] is not None]
    sizes = {torch_ops.output_shape(*each).numel() for each in inputs}
    size = max(sizes, default=1)
    saved = partial(torch_ops.saved_by, node, may_recompute=may_recompute)
    if name.startswith(("MeanBackward", "SumBackward", "NansumBackward")):
        is_mean = name.startswith("Mean")
        if not torch_ops.output_shape(*inputs[0]):
            return [(inputs[0], path)]
        if scalars := _stacked_scalars(inputs[0][0]):
            return [(each, path.divided(size) if is_mean else path) for each in scalars]
        term = _mean_over(inputs, size, path) if is_mean else _sum_over(inputs[0], path)
        return term._replace(is_penalty=_is_of_parameter(inputs[0]))
    if (reduction := saved("reduction")) == _SUM:
        return path._replace(reduction="sum")
    if reduction == _MEAN and name.startswith("NllLoss"):
        if (total := saved("total_weight")) is None:
            return path._replace(reduction="hidden")
        labels = LabelCounting(False, _signed(saved("ignore_index")), saved("weight"), total.dtype)
        return path._replace(reduction="mean", items=as_count(total), labels=labels)
    if reduction == _MEAN:
        return _mean_over(inputs, size, path._replace(kernel=name))
    if sizes - {1}:
        return path._replace(is_penalty=len(inputs) == 1 and _is_of_parameter(inputs[0]))
    if name.startswith("DivBackward") and edges[0][0] is not None:
        if (divisor := saved("other")) is None:
            return path._replace(reduction="hidden")
        _guard_division(node, divisor)
        return [(edges[0], path.divided(divisor))]
    if name.startswith("MulBackward") and len(inputs) == 1:
        factor = saved("other" if edges[0][0] is not None else "self")
        return [(inputs[0], path if factor is None else path.multiplied(factor))]
    return [(each, path) for each in inputs]


def _mean_over(inputs: list[Edge], size: int, path: Term) -> Term:
    """A nested tensor shows a size of 0, but is not empty."""
    if not size and any(torch_ops.is_ragged(*each) for each in inputs):
        return path
    rows = 1 if path.kernel else _rows_averaged(inputs[0]) or 1  # as in `x.mean(0).mean()`
    return path._replace(reduction="mean", items=float(size * rows))


def _rows_averaged(edge: Edge) -> float | None:
    """How many entries each one averages, if a tensor is a mean over the first dimension."""
    if (node := edge[0]).name() != "MeanBackward1":
        return None
    whole = torch_ops.output_shape(*node.next_functions[0])
    if {0, -len(whole)}.isdisjoint(map(_signed, torch_ops.saved_by(node, "dim") or ())):
        return None
    return whole.numel() / (torch_ops.output_shape(*edge).numel() or 1)


def _sum_over(edge: Edge, path: Term) -> Term:
    """A sum may follow its division, as in ``(losses / count).sum()`` or ``x.mean(0).sum()``."""
    if (node := edge[0]).name().startswith("DivBackward"):
        divisor = torch_ops.saved_by(node, "other")
        # One with dimensions has an entry for each sample, even in a batch of one.
        if isinstance(divisor, float | int) or (divisor is not None and not divisor.ndim):
            _guard_division(node, divisor)
            path = path.divided(divisor)
    elif (rows := _rows_averaged(edge)) is not None:
        return path._replace(reduction="mean", items=rows)
    return path._replace(reduction="sum")


def _stacked_scalars(node: Any) -> list[Edge]:
    if not node.name().startswith(("StackBackward", "CatBackward")):
        return []
    edges = [each for each in node.next_functions if each[0] is not None]
    return edges if all(torch_ops.output_shape(*each).numel() == 1 for each in edges) else []


def _is_of_parameter(edge: Edge) -> bool:
    """Whether a tensor comes from one parameter, entry by entry, as in weight decay."""
    shape = torch_ops.output_shape(*edge)
    for _ in range(4):
        if hasattr(edge[0], "variable"):
            return True
        inputs = {each for each in edge[0].next_functions if each[0] is not None}
        if len(inputs) != 1 or torch_ops.output_shape(*(edge := inputs.pop())) != shape:
            return False
    return False


def _guard_division(node: Any, divisor: Scalar) -> None:
    """An empty mask gives 0 / 0, and no weight of 0 could cancel that gradient of NaN.

    The host does not know when a count on an accelerator is 0, so the device must check.
    """
    if isinstance(divisor, Tensor) and not (divisor.is_cpu or divisor.requires_grad):
        node.register_hook(
            lambda gradients, _: tuple(
                each if each is None else each.where(divisor != 0, 0) for each in gradients
            )
        )


def _signed(number: int) -> int:
    """A node hands its integers back unsigned."""
    return (number + 2**63) % 2**64 - 2**63
