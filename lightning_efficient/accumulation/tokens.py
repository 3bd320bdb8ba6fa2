"""The weight "tokens": the number that a loss over labels was really divided by."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_efficient.accumulation.divisors import (
    IGNORED_LABEL,
    Counting,
    Division,
    DivisionWatcher,
    divisions_in_graph,
    loss_in,
)


class TokenCounter:
    """Takes each micro-batch's divisor from its autograd graph.

    A compiled, fused or recomputed loss shows none there, and its calls are watched instead. A
    divisor may be that of an auxiliary loss, so it counts only if the batch's labels explain it.
    """

    def __init__(self) -> None:
        self._divisions_in_graph = 0  # when one of them was last the divisor
        self._is_one_cross_entropy = False
        self._counting = Counting()
        self._knows_shift = False

    def run(self, step: Callable[[], Any], batch: Any) -> tuple[Any, float]:
        """The step's output, and what its loss was divided by."""
        labels, expression = _find_labels(batch)
        labels, watcher = labels.clone(), DivisionWatcher()  # the step may change the batch
        with nullcontext() if self._divisions_in_graph else watcher:
            output = step()
        if (loss := loss_in(output)) is None:
            return output, 0.0

        in_graph, watched = divisions_in_graph(loss), watcher.divisions()
        for are_entropies in (True, False):
            for seen in (in_graph, watched):
                divisions = [each for each in seen if bool(each.counting) == are_entropies]
                is_one_cross_entropy = are_entropies and len(divisions) == 1
                if is_one_cross_entropy and self._is_one_cross_entropy:
                    return output, _number(divisions[0].divisor)  # whatever it masks this time
                if (divisor := self._explain(_with_sum(divisions), labels)) is not None:
                    if divisor > 1:  # too much else equals 0 or 1
                        self._divisions_in_graph = len(in_graph) if seen is in_graph else 0
                        self._is_one_cross_entropy = is_one_cross_entropy
                    return output, divisor
        if (count := self._counting.total(labels)) == 0:
            return output, 0.0  # with nothing to average, a loss may clamp its divisor or skip it
        if len(in_graph) < self._divisions_in_graph:  # a new plan may have begun to recompute it
            self._divisions_in_graph = 0
            return output, count
        raise _unexplained(in_graph or watched, labels, expression)

    def _explain(self, divisions: Sequence[Division], labels: Tensor) -> float | None:
        """The one divisor that equals a count of the labels, shifted or not."""
        shifts = [self._counting.shifted] if self._knows_shift else [False, True]
        matches = [
            (_number(divisor), way)
            for divisor, counting in divisions
            for way in ((counting or Counting())._replace(shifted=each) for each in shifts)
            if _equals(divisor, way, labels)
        ]
        if len({divisor for divisor, _ in matches}) != 1:
            return None
        divisor, counting = matches[0]
        if divisor > 1:
            self._counting = counting
            self._knows_shift = len({way.shifted for _, way in matches}) == 1
        return divisor


def _with_sum(divisions: list[Division]) -> list[Division]:
    """A cross-entropy may be taken in chunks."""
    if len(divisions) < 2 or divisions[0].counting is None:
        return divisions
    total = sum(_number(each.divisor) for each in divisions)
    return [*divisions, Division(total, divisions[0].counting)]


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
    usual = {IGNORED_LABEL, 0, *(each.counting.ignored for each in divisions if each.counting)}
    padding = [label for label in usual if (labels == label).any()]
    fixes = []
    for shifted, part in (False, expression), (True, f"{expression}[..., 1:]"):
        ways = {label: f"({part} != {label}).sum()" for label in padding}
        ways[int(labels.min()) - 1] = f"{part}.numel()"  # no label is ignored
        for ignored, count in ways.items():
            if _equals(divisions[0].divisor, Counting(shifted, ignored), labels):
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
