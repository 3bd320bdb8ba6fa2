"""The weight "tokens": the number that a loss over labels was really divided by."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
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
    number,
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
        self._proportions: list[float] | None = None  # of the loss's means to its divisor

    def run(self, step: Callable[[], Any], batch: Any) -> tuple[Any, float]:
        """The step's output, and what its loss was divided by."""
        labels, expression = find_labels(batch)
        labels, watcher = labels.clone(), DivisionWatcher()  # the step may change the batch
        with nullcontext() if self._divisions_in_graph else watcher:
            output = step()
        if (loss := loss_in(output)) is None:
            return output, 0.0

        in_graph, watched = divisions_in_graph(loss), watcher.divisions()
        # Beside a cross-entropy, any other divisor is a factor or an auxiliary loss's.
        has_entropy = any(each.counting for each in (*in_graph, *watched))
        for seen in (in_graph, watched):
            divisions = [each for each in seen if bool(each.counting) == has_entropy]
            is_one_cross_entropy = has_entropy and len(divisions) == 1
            if is_one_cross_entropy and self._is_one_cross_entropy:
                divisor: float | None = number(divisions[0].divisor)  # whatever it masks this time
            else:
                divisor = self._explain(_with_sum(divisions), labels)
            if divisor is not None and (has_entropy or not _may_be_auxiliary(divisor, divisions)):
                if divisor > 1:  # too much else equals 0 or 1
                    self._divisions_in_graph = len(in_graph) if seen is in_graph else 0
                    self._is_one_cross_entropy = is_one_cross_entropy
                    self._compare_terms(seen, divisor)
                return output, divisor
        if (count := self._counting.total(labels)) == 0:
            return output, 0.0  # with nothing to average, a loss may clamp its divisor or skip it
        if len(in_graph) < self._divisions_in_graph:  # a new plan may have begun to recompute it
            self._divisions_in_graph = 0
            return output, count
        raise _unexplained(in_graph or watched, labels, expression)

    def _compare_terms(self, divisions: Sequence[Division], divisor: float) -> None:
        """One weight is exact only if all the loss's means grow in proportion to it."""
        means = [each for each in divisions if each.counting or each.is_mean]
        if len(divisions) < 2 or self._proportions == [] or not means:
            return
        counts = sorted(number(each.divisor) for each in means)
        if math.isclose(sum(counts), divisor):  # one mean, whole or in chunks
            return
        earlier, self._proportions = self._proportions, [count / divisor for count in counts]
        if earlier and not all(
            map(partial(math.isclose, rel_tol=0.01), earlier, self._proportions)
        ):
            self._proportions = []
            warnings.warn(
                "The loss adds up means over different numbers of items. `weight='tokens'` gives "
                "the big batch's gradient for the mean over the labels, but only approximately for "
                "the others. To make those exact, average them over the same tokens.",
                stacklevel=2,
            )

    def _explain(self, divisions: Sequence[Division], labels: Tensor) -> float | None:
        """The one divisor that equals a count of the labels, shifted or not."""
        shifts = [self._counting.shifted] if self._knows_shift else [False, True]
        matches = [
            (number(divisor), way)
            for divisor, counting, _ in divisions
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


def _may_be_auxiliary(divisor: float, divisions: Sequence[Division]) -> bool:
    """A plain mean over all positions fits the labels, even beside a loss that masks some."""
    others = [each for each in divisions if number(each.divisor) not in (divisor, 1)]
    return bool(others) and all(
        each.is_mean for each in divisions if number(each.divisor) == divisor
    )


def _with_sum(divisions: list[Division]) -> list[Division]:
    """A cross-entropy may be taken in chunks."""
    if len(divisions) < 2 or divisions[0].counting is None:
        return divisions
    total = sum(number(each.divisor) for each in divisions)
    return [*divisions, Division(total, divisions[0].counting)]


def _equals(divisor: Tensor | float, counting: Counting, labels: Tensor) -> bool:
    tolerance = 1e-5
    if isinstance(divisor, Tensor) and divisor.is_floating_point():
        tolerance = max(tolerance, torch.finfo(divisor.dtype).eps)
    return math.isclose(number(divisor), counting.total(labels), rel_tol=tolerance)


def find_labels(batch: Any) -> tuple[Tensor, str]:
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
    divisors = " and ".join(f"{number(each.divisor):g}" for each in divisions)
    every, shifted_count = Counting().total(labels), Counting(shifted=True).total(labels)
    return _cannot_tell(
        f"the loss was divided by {divisors}, which is not clearly its usual count of the batch's "
        f"labels ({every:g}, or {shifted_count:g} if shifted). For a mean over sequences, use "
        "`weight='samples'`; if the step masks labels, count the same ones",
        fixes[0] if len(fixes) == len(divisions) == 1 else "...",
    )


def _cannot_tell(reason: str, count: str = "...") -> ValueError:
    return ValueError(
        f"`weight='tokens'` cannot tell how many tokens the loss averages: {reason}. Pass a "
        f"function that returns what the loss is divided by: `weight=lambda batch: {count}`."
    )
