"""The weight "tokens": the number that a loss over labels was really divided by."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_efficient.accumulation.divisors import (
    Counting,
    Division,
    DivisionWatcher,
    divisions_in_graph,
    loss_in,
)


class TokenCounter:
    """Takes each micro-batch's divisor from its autograd graph.

    A divisor may be that of an auxiliary loss, so it counts only if the batch's labels explain it.
    A compiled or fused loss shows none in its graph. Its calls are watched instead, until a batch
    tells how it counts the labels.
    """

    def __init__(self) -> None:
        self._graph_shows_divisor = False
        self._counting: Counting | None = None

    def run(self, step: Callable[[], Any], batch: Any) -> tuple[Any, float]:
        """The step's output, and what its loss was divided by."""
        labels, expression = _find_labels(batch)
        labels, watcher = labels.clone(), DivisionWatcher()  # the step may change the batch
        with nullcontext() if self._graph_shows_divisor or self._counting else watcher:
            output = step()
        if (loss := loss_in(output)) is None:
            return output, 0.0
        if self._counting and not self._graph_shows_divisor:
            return output, self._counting.total(labels)

        in_graph, watched = divisions_in_graph(loss), watcher.divisions()
        entropies = [each for each in in_graph if each.counting]
        if self._graph_shows_divisor and len(entropies) == len(in_graph) == 1:
            return output, _number(entropies[0].divisor)  # even if it masks more labels this time
        for divisions, from_graph in (
            (_with_sum(entropies), True),
            (_with_sum([each for each in watched if each.counting]), False),
            ([each for each in in_graph if not each.counting], True),
            ([each for each in watched if not each.counting], False),
        ):
            if (divisor := self._explain(divisions, labels)) is not None:
                self._graph_shows_divisor |= from_graph and divisor > 1
                return output, divisor
        if (self._counting or Counting()).total(labels) == 0:
            return output, 0.0  # with nothing to average, a loss may clamp its divisor or skip it
        raise _unexplained(in_graph or watched, labels, expression)

    def _explain(self, divisions: Sequence[Division], labels: Tensor) -> float | None:
        """The one divisor that equals a count of the labels, shifted or not."""
        matches = [
            (_number(divisor), way)
            for divisor, counting in divisions
            for shifted in ((self._counting.shifted,) if self._counting else (False, True))
            if _equals(divisor, (way := (counting or Counting())._replace(shifted=shifted)), labels)
        ]
        if len({divisor for divisor, _ in matches}) != 1:
            return None
        divisor, counting = matches[0]
        if len({way.shifted for _, way in matches}) == 1 and divisor > 1:
            self._counting = counting
        return divisor


def _with_sum(entropies: list[Division]) -> list[Division]:
    """A loss may be taken in chunks."""
    if len(entropies) < 2:
        return entropies
    total = sum(_number(each.divisor) for each in entropies)
    return [*entropies, Division(total, entropies[0].counting)]


def _number(divisor: Tensor | float) -> float:
    return float(divisor.detach() if isinstance(divisor, Tensor) else divisor)


def _equals(divisor: Tensor | float, counting: Counting, labels: Tensor) -> bool:
    tolerance = 1e-5
    if isinstance(divisor, Tensor) and divisor.is_floating_point():
        tolerance = max(tolerance, torch.finfo(divisor.dtype).eps)
    return math.isclose(_number(divisor), counting.total(labels), rel_tol=tolerance)


def _find_labels(batch: Any) -> tuple[Tensor, str]:
    """The labels, and how a function of the batch would reach them."""
    if isinstance(batch, Mapping):
        labels, expression = batch.get("labels"), "batch['labels']"
    elif isinstance(batch, list | tuple) and not hasattr(batch, "labels"):
        labels, expression = batch[1] if len(batch) == 2 else None, "batch[1]"
    else:
        labels, expression = getattr(batch, "labels", None), "batch.labels"
    if not isinstance(labels, Tensor):
        raise _cannot_tell("the batch has no 'labels' tensor and is not a pair (inputs, labels)")
    return labels, expression


def _unexplained(divisions: Sequence[Division], labels: Tensor, expression: str) -> ValueError:
    """Suggest only a function that gives a divisor that was seen: a wrong one would be silent."""
    if not divisions:
        return _cannot_tell("no mean or division shows in how the loss was computed")
    padding = dict.fromkeys(
        [-100, 0, *(each.counting.ignored for each in divisions if each.counting)]
    )
    fixes = []
    for shifted, part in (False, expression), (True, f"{expression}[..., 1:]"):
        # The last is no label at all, and so counts every position.
        for ignored in (*padding, int(labels.min()) - 1):
            if any(_equals(each.divisor, Counting(shifted, ignored), labels) for each in divisions):
                count = f"({part} != {ignored}).sum()" if ignored in padding else f"{part}.numel()"
                fixes.append(count)
    divisors = " and ".join(f"{_number(each.divisor):g}" for each in divisions)
    every, shifted_count = Counting().total(labels), Counting(shifted=True).total(labels)
    return _cannot_tell(
        f"the batch has {every:g} labels, or {shifted_count:g} if shifted, but the loss was "
        f"divided by {divisors}",
        fixes[0] if len(fixes) == len(divisions) == 1 else "...",
    )


def _cannot_tell(reason: str, count: str = "...") -> ValueError:
    return ValueError(
        f"`weight='tokens'` cannot tell how many tokens the loss averages: {reason}. Pass a "
        f"function that returns what the loss is divided by: `weight=lambda batch: {count}`."
    )
