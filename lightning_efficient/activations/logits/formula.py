"""How to compute any rows of the logits: products of a head, and what then acts on each row."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_efficient._compat import torch_ops
from lightning_efficient._shared.generators import Autocast


@dataclass(eq=False)
class Product:
    """A linear layer's. Its tensors are its own, since the step may change those that it gave.

    Attributes:
        hidden: One row for each of the result's.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None

    def of(self, hidden: Tensor) -> Tensor:
        """The logits of these rows. The copies already have autocast's dtype."""
        # A backward pass may run inside the mode that puts products off.
        with torch.autocast(hidden.device.type, enabled=False), torch_ops.without_overrides():
            return F.linear(hidden, self.weight, self.bias)


class Call:
    """A call of torch's, to be made later with the present autocast and grad mode."""

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self._function, self._autocast = function, Autocast(frozenset([device]))
        self._has_grad = torch.is_grad_enabled()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(self._has_grad and torch.is_grad_enabled()):
            return self._autocast.run(partial(self._function, *args, **kwargs))


@dataclass(eq=False)
class RowWise:
    """A call that treats each row alone. Its arguments are formulas, or are shared by all rows."""

    call: Call
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


Formula: TypeAlias = Product | RowWise


def sources_of(formula: Formula) -> list[Product | Tensor]:
    """Its products, and the tensors that all rows share, such as a learned temperature."""
    return list({id(each): each for each in _sources(formula)}.values())


def leaves_of(formula: Formula) -> list[Tensor]:
    """The tensors that take its gradients."""
    found: list[Tensor | None] = []
    for each in sources_of(formula):
        found += [each.hidden, each.weight, each.bias] if isinstance(each, Product) else [each]
    return [each for each in found if each is not None and each.requires_grad]


def evaluate(formula: Any, values: dict[int, Any]) -> Any:
    """``values`` has those of the products by their ids, and gains those of all other steps."""
    if isinstance(formula, RowWise) and id(formula) not in values:
        args = [evaluate(each, values) for each in formula.args]
        kwargs = {name: evaluate(each, values) for name, each in formula.kwargs.items()}
        values[id(formula)] = formula.call(*args, **kwargs)
    return values.get(id(formula), formula)


def whole_rows(formula: Formula, rows: Tensor) -> Tensor:
    """These rows at once, with an ordinary graph."""
    products = (each for each in sources_of(formula) if isinstance(each, Product))
    result: Tensor = evaluate(formula, {id(each): each.of(each.hidden[rows]) for each in products})
    return result


def _sources(value: Any) -> Iterator[Product | Tensor]:
    if isinstance(value, Product | Tensor):
        yield value
    elif isinstance(value, RowWise):
        for each in (*value.args, *value.kwargs.values()):
            yield from _sources(each)
