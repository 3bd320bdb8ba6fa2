"""Seeing what a loss was divided by: in its autograd graph, or in the calls that computed it."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from lightning_efficient import _private

IGNORED_LABEL = -100

_MEAN, _SUM = 1, 2  # how an autograd node spells its `reduction`
_DIVISIONS = (torch.div, torch.true_divide, Tensor.div, Tensor.true_divide, Tensor.__truediv__)
_CROSS_ENTROPIES: dict[Callable[..., Any], int] = {F.cross_entropy: 1, F.nll_loss: 1}
if hasattr(F, "linear_cross_entropy"):
    _CROSS_ENTROPIES[F.linear_cross_entropy] = 2  # the position of `target`


class Counting(NamedTuple):
    """One way for a loss to count a batch's labels."""

    shifted: bool = False  # as in a causal model, which predicts no row's first label
    ignored: int = IGNORED_LABEL
    class_weights: Tensor | None = None

    def total(self, labels: Tensor) -> float:
        """The divisor of a mean over these labels."""
        labels = torch.atleast_1d(labels)[..., int(self.shifted) :]
        counted = labels != self.ignored
        if self.class_weights is None:
            return float(counted.sum())
        classes = labels.long().clamp(0, len(self.class_weights) - 1)
        return float((self.class_weights.to(labels.device)[classes] * counted).sum())


class Division(NamedTuple):
    """A divisor on the way to the loss. A cross-entropy also tells how it counts."""

    divisor: Tensor | float
    counting: Counting | None = None
    is_mean: bool = False  # over a whole tensor, so that the divisor is no constant factor


def loss_in(output: Any) -> Tensor | None:
    """The loss that a step returned, alone or in a mapping, in float32 or wider.

    In half precision, the factors that follow would round, or overflow with the loss scale.
    """
    if isinstance(output, Tensor) and output.dtype is torch.float32:
        return output
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, Tensor):
        return None
    return loss.to(torch.promote_types(loss.dtype, torch.float32))


def scalar_nodes(loss: Tensor) -> Iterator[Any]:
    """The autograd nodes of the operators on scalars that end in the loss."""
    return _nodes(loss, _private.makes_scalar)


def leaves_of(loss: Tensor) -> Iterator[Tensor]:
    """The tensors whose ``.grad`` the loss's backward pass will write."""
    return (node.variable for node in _nodes(loss, lambda _: True) if hasattr(node, "variable"))


def _nodes(loss: Tensor, is_followed: Callable[[Any], bool]) -> Iterator[Any]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and is_followed(node):
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]
            yield node


def divisions_in_graph(loss: Tensor) -> list[Division]:
    """The divisions among those operators."""
    divisions = []
    for node in scalar_nodes(loss):
        name, saved = node.name(), partial(_private.saved_by, node)
        if name.startswith("NllLoss") and saved("reduction") == _MEAN:
            ignored = (saved("ignore_index") + 2**63) % 2**64 - 2**63  # it comes back unsigned
            counting = Counting(ignored=ignored, class_weights=saved("weight"))
            divisions.append(Division(saved("total_weight"), counting))
        elif name.startswith("DivBackward"):
            divisions.append(Division(saved("other")))
        elif name.startswith("MeanBackward"):
            divisions.append(Division(saved("self_sym_numel"), is_mean=True))
    return [each for each in divisions if each.divisor is not None]


def means_in_losses(loss: Tensor) -> list[Division]:
    """Those that losses such as ``mse_loss`` take inside their kernel."""
    inputs = (
        _private.saved_by(node, "self")
        for node in scalar_nodes(loss)
        if not node.name().startswith("NllLoss") and _private.saved_by(node, "reduction") == _MEAN
    )
    return [Division(each.numel(), is_mean=True) for each in inputs if each is not None]


def may_hide_divisions(loss: Tensor) -> bool:
    """Whether one of those operators is compiled or fused, or a cross-entropy is recomputed."""
    return any(
        isinstance(node, BackwardCFunction)
        or (node.name().startswith("NllLoss") and _private.saved_by(node, "total_weight") is None)
        for node in scalar_nodes(loss)
    )


def number(divisor: Tensor | float) -> float:
    """A divisor on the host."""
    return float(divisor.detach() if isinstance(divisor, Tensor) else divisor)


def is_sum(loss: Tensor) -> bool:
    """Whether the loss ends by adding up terms that were not just divided."""
    if (node := loss.grad_fn) is None or node.name() != "SumBackward0":
        return bool(_private.saved_by(node, "reduction") == _SUM)
    return not any(child and child.name().startswith("Div") for child, _ in node.next_functions)


class DivisionWatcher(TorchFunctionMode):
    """Sees the same in a loss that is compiled, fused or recomputed. It slows each operator."""

    def __init__(self) -> None:
        super().__init__()
        self._targets: list[tuple[Tensor, int | None, Tensor | None]] = []
        self._divisors: list[Tensor | float] = []

    def divisions(self) -> list[Division]:
        """Those that ran inside the mode."""
        divisions = [Division(divisor) for divisor in self._divisors]
        for target, ignored, weights in self._targets:
            counting = Counting(False, IGNORED_LABEL if ignored is None else ignored, weights)
            divisions.append(Division(counting.total(target), counting))
        return divisions

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in _CROSS_ENTROPIES:
            target = kwargs["target"] if "target" in kwargs else args[_CROSS_ENTROPIES[func]]
            if kwargs.get("reduction", "mean") == "mean" and not target.is_floating_point():
                self._targets.append((target, kwargs.get("ignore_index"), kwargs.get("weight")))
        elif func in _DIVISIONS and len(args) > 1 and result.ndim == 0 and result.requires_grad:
            self._divisors.append(args[1])
        return result
