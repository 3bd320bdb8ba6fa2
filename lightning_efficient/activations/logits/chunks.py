"""Reducing each row of the logits to a few numbers, one chunk of rows at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lightning_efficient.activations.logits.formula import (
    Formula,
    Product,
    evaluate,
    leaves_of,
    sources_of,
    whole_rows,
)

Reduce: TypeAlias = Callable[[Tensor, slice], Sequence[Tensor]]
"""Is given a chunk and its place among the rows. Only its first result may have a gradient."""

# Fewer rows leave a matrix product waiting for the weights, and fewer entries waiting for Python.
_FEWEST_ROWS, _MOST_ROWS, _FEWEST_ENTRIES = 128, 512, 2**17


class Chunk(NamedTuple):
    """What a planner must know of the tensors that one chunk makes.

    Attributes:
        to_whole: How many times as large they would be without chunks. 0 is for a weight's copy.
        to_full: How many times as large a longer batch could make them.
        is_extra: Whether this work would not be done at all without chunks.
    """

    classes: int
    to_whole: float
    to_full: float
    is_extra: bool


ChunkWatcher: TypeAlias = Callable[[Chunk], AbstractContextManager[None]]


class Reduction:
    """``reduce`` for these rows of a formula, whose numbers count the rows of its products."""

    def __init__(self, formula: Formula, rows: Tensor, reduce: Reduce, watch: ChunkWatcher) -> None:
        self._formula, self._rows, self._reduce, self._watch = formula, rows, reduce, watch
        sources = sources_of(formula)
        self._products = [each for each in sources if isinstance(each, Product)]
        self._shared = [each for each in sources if isinstance(each, Tensor)]
        self._leaves, self._has_graph = leaves_of(formula), False
        self._totals: dict[Tensor, Tensor] | None = None
        self._classes, self._width = max(
            (each.weight.shape for each in self._products), key=math.prod
        )

    def run(self, *, has_graph: bool, is_summed: bool = False) -> list[Tensor]:
        """The results for all rows.

        ``is_summed`` promises one gradient for all rows that count. The leaves' gradients are then
        known at once but for that factor, which spares computing the logits a second time.
        """
        self._has_graph = has_graph
        if not has_graph:
            with torch.no_grad():
                return self._forward()
        # Without the loss scale, fp16 would lose the small gradients.
        is_safe = all(each.weight.dtype != torch.float16 for each in self._products)
        self._totals = {} if is_summed and is_safe else None
        return list(_InChunks.apply(self, *self._leaves))  # type: ignore[no-untyped-call]

    def _forward(self) -> list[Tensor]:
        results = []
        for place, chunk in self._chunks(is_extra=self._has_graph and self._totals is None):
            with self._watch(chunk):
                results.append(self._run_chunk(place, self._totals, None))
        return [torch.cat(column) for column in zip(*results, strict=True)]

    def _backward(self, incoming: Tensor) -> Sequence[Tensor | None]:
        if torch.is_grad_enabled():  # `create_graph`, whose graph would hold every chunk anyway
            result = self._reduce(whole_rows(self._formula, self._rows), slice(None))[0]
            return torch.autograd.grad(
                result, self._leaves, incoming, create_graph=True, allow_unused=True
            )
        totals, self._totals = self._totals, None
        if totals is not None:
            factor = incoming.gather(0, incoming.abs().argmax(0, keepdim=True))  # ignored rows': 0
            for total in totals.values():
                total.mul_(factor[0])
        else:
            totals = {}
            for place, chunk in self._chunks(is_extra=False):
                with self._watch(chunk):
                    self._run_chunk(place, totals, incoming[place])
        return [
            totals.pop(leaf).to(leaf.dtype) if leaf in totals else None for leaf in self._leaves
        ]

    def _chunks(self, *, is_extra: bool) -> Iterator[tuple[slice, Chunk]]:
        # A narrow head's weights are small, and so cheap to read for few rows.
        most = min(max(self._width // 8, _FEWEST_ROWS), _MOST_ROWS, 4 * self._width)
        most, total = max(most, _FEWEST_ENTRIES // self._classes), len(self._rows)
        for start in range(0, total, most):
            size = min(most, total - start)
            chunk = Chunk(self._classes, total / size, most / size, is_extra)
            yield slice(start, start + size), chunk

    def _run_chunk(
        self, place: slice, totals: dict[Tensor, Tensor] | None, incoming: Tensor | None
    ) -> list[Tensor]:
        """Autograd stops at the products, whose gradients are added to the totals in place."""
        rows = self._rows[place]
        hidden = [each.hidden.detach()[rows] for each in self._products]
        if totals is None:
            values = {id(x): x.of(own) for x, own in zip(self._products, hidden, strict=True)}
            return list(self._reduce(evaluate(self._formula, values), place))
        with torch.enable_grad():
            values = {id(x): x.detach().requires_grad_(x.requires_grad) for x in self._shared}
            values |= {
                id(each): each.of(own.detach().requires_grad_())
                for each, own in zip(self._products, hidden, strict=True)
            }
            trained = [each for each in self._shared if each.requires_grad]
            # Edges, because a reference to the logits would keep them through the backward pass.
            edges: list[GradientEdge] = [
                get_gradient_edge(values[id(each)]) for each in (*self._products, *trained)
            ]
            results = self._reduce(evaluate(self._formula, values), place)
        del values
        seed = torch.ones_like(results[0]) if incoming is None else incoming
        with torch.autocast(rows.device.type, enabled=False):
            found = torch.autograd.grad(results[0], edges, seed, allow_unused=True)
            for product, own, gradient in zip(self._products, hidden, found, strict=False):
                if gradient is not None:
                    _add_gradients(totals, product, rows, own, gradient)
        for each, gradient in zip(trained, found[len(hidden) :], strict=True):
            if gradient is not None:
                _total_of(totals, each).add_(gradient)
        return [each.detach() for each in results]


def _add_gradients(
    totals: dict[Tensor, Tensor], product: Product, rows: Tensor, hidden: Tensor, gradient: Tensor
) -> None:
    if product.hidden.requires_grad:
        total = _total_of(totals, product.hidden)
        total.index_add_(0, rows, (gradient @ product.weight).to(total.dtype))
    if product.weight.requires_grad:
        if (total := _total_of(totals, product.weight)).dtype == gradient.dtype:
            total.addmm_(gradient.T, hidden)
        else:
            total.add_(gradient.T @ hidden)
    if product.bias is not None and product.bias.requires_grad:
        _total_of(totals, product.bias).add_(gradient.sum(0))


def _total_of(totals: dict[Tensor, Tensor], leaf: Tensor) -> Tensor:
    """In full precision, as one matrix product would add up its rows."""
    if leaf not in totals:
        totals[leaf] = torch.zeros_like(leaf, dtype=torch.promote_types(leaf.dtype, torch.float32))
    return totals[leaf]


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reduction: Reduction, *leaves: Tensor) -> tuple[Tensor, ...]:
        # On a saved tensor, it is freed when autograd frees those, and not with the loss.
        vars(anchor := torch.empty(0))["reduction"] = reduction
        ctx.save_for_backward(anchor)
        return tuple(reduction._forward())

    @staticmethod
    def backward(ctx: Any, incoming: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.saved_tensors[0].reduction._backward(incoming)
