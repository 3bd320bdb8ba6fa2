"""A step's loss, and the autograd graph behind it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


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


def checked_loss(output: Any) -> Tensor:
    """The same, or an error."""
    if (loss := loss_in(output)) is None or loss.numel() != 1:
        raise TypeError(
            "The step must return a tensor of one element, a mapping with it under 'loss', or "
            f"None, got {output!r}."
        )
    return loss


def leaves_of(loss: Tensor) -> Iterator[Tensor]:
    """The tensors whose ``.grad`` the loss's backward pass will write."""
    return (node.variable for node in _nodes(loss) if hasattr(node, "variable"))


def kinds_of_nodes(loss: Tensor) -> set[type]:
    """The classes in the loss's graph. The compiler makes one for each graph that it compiles."""
    return set(map(type, _nodes(loss)))


def _nodes(loss: Tensor) -> Iterator[Any]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]
            yield node
