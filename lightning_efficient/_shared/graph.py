"""Walking the autograd graph behind some tensors."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def leaves_of(*roots: Tensor) -> Iterator[Tensor]:
    """The tensors below these whose ``.grad`` a backward pass will write."""
    return (node.variable for node in _nodes(*roots) if hasattr(node, "variable"))


def kinds_of_nodes(root: Tensor) -> set[type]:
    """The classes in its graph. The compiler makes one for each graph that it compiles."""
    return set(map(type, _nodes(root)))


def _nodes(*roots: Tensor) -> Iterator[Any]:
    seen, waiting = set(), [each.grad_fn for each in roots]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]
            yield node
