"""How much a micro-batch counts in its window."""

import math
import warnings
import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from numbers import Real
from typing import Any, Literal, NamedTuple, TypeAlias

from torch import Tensor, nn

from lightning_efficient.accumulation.losses import loss_in
from lightning_efficient.accumulation.splitting.cutting import samples_in
from lightning_efficient.accumulation.weights.ranking import Ranking, counts_labels
from lightning_efficient.accumulation.weights.scalars import (
    Scalar,
    as_count,
    is_zero,
    nonzero_or,
    where,
)
from lightning_efficient.accumulation.weights.terms import Term, terms_in_graph
from lightning_efficient.accumulation.weights.watcher import CallWatcher

Weight: TypeAlias = Literal["auto", "samples", "tokens"] | Callable[[Any], float | Tensor] | None

GIVEN, SUMS, SAMPLES = 0, 1, 2
"""Units of a ``Count``: whatever the user's setting counts, whole losses that are sums, samples."""


class Count(NamedTuple):
    """A number of items, and a code for what they are that is the same in every process."""

    value: Scalar
    unit: int = GIVEN


class CommonUnit:
    """Brings a window's counts to the unit of its first.

    When tasks take turns, pixels cannot be weighed against labels. So a count in another unit is
    replaced by the mean so far.
    """

    def __init__(self, unit: int | None = None, total: Scalar = 0.0, number: int = 0) -> None:
        self.unit, self._total, self._number = unit, total, number

    def convert(self, count: Count) -> Scalar:
        """The weight of the next micro-batch."""
        if is_zero(weight := count.value):
            return 0.0
        if self.unit is None:
            self.unit = count.unit
        elif self.unit != count.unit:
            mean = 1.0 if self.unit == GIVEN else self._total / self._number
            weight = where(weight != 0, nonzero_or(mean, weight), 0.0)
        self._total, self._number = self._total + weight, self._number + 1
        return weight


class Weigher:
    """Runs steps, and counts the items of each.

    Attributes:
        terms: Those of the latest loss that depend on the batch, the main one first.
    """

    def __init__(self, weight: Weight) -> None:
        self._weight, self._ranking = weight, Ranking()
        self._is_first = self._watches = True
        self._proportions: list[float] | None = None
        self._has_warned = self._has_heads = self._has_loop = False
        self.terms: list[Term] = []

    def run(
        self,
        step: Callable[[], Any],
        batch: Any,
        samples: int | None = None,
        turned: str | None = None,
    ) -> tuple[Any, Count]:
        """The step's output and its count. A weight function sees the batch before the step does.

        ``samples`` is their number, if it is known. ``Ranking`` explains ``turned``.
        """
        if self._weight is None or callable(self._weight):
            count = Count(1.0 if self._weight is None else as_weight(self._weight(batch)))
            return step(), count
        if self._weight == "samples":
            return self._run_by_samples(step, samples_in(batch) if samples is None else samples)
        watcher = CallWatcher() if self._watches else None
        with watcher or nullcontext():
            output = step()
        if (loss := loss_in(output)) is None or loss.numel() != 1:
            return output, Count(0.0)
        # Only if needed, since it takes a while for long lists.
        count_samples = cache(lambda: samples_in(batch) if samples is None else samples)
        self.terms = self._find_terms(
            loss, watcher, partial(self._ranking, samples=count_samples, turned=turned)
        )
        peers = _peers(self.terms)
        if samples is None and not (len(self.terms) == 1 and peers[0].reduction == "mean"):
            samples = count_samples()
        self._has_heads |= 1 < len(peers) != samples
        # A loop over one sample looks like any other mean, unless a longer one came before.
        may_be_loop = self._has_loop if len(peers) == 1 else 1 < len(peers) == samples
        if may_be_loop and len(peers) in peers[0].divisors and not self._has_heads:
            count, self._has_loop = Count(float(len(peers)), SAMPLES), True
        else:
            count = _count(self.terms, peers, loss, samples)
        if self._weight == "auto":
            return output, count
        if count.unit in (SUMS, SAMPLES):
            raise ValueError(
                "`weight='tokens'` cannot tell how many tokens the loss averages: no mean or "
                "division shows in how it was computed. Use `weight='auto'`, or pass a function "
                "that returns what the loss is divided by: `weight=lambda batch: ...`."
            )
        self.check_proportions()
        return output, Count(float(count.value))

    def check_proportions(self) -> None:
        """Warn once if the latest loss's means do not grow alike. This waits for the device."""
        if self._has_warned or len(self.terms) < 2:
            return
        main, *others = (term.divided_by() for term in self.terms)
        if main is None or not (divisor := float(main)):
            return
        earlier = self._proportions
        self._proportions = [float(each) / divisor for each in others if each is not None]
        if earlier is not None and len(earlier) == len(self._proportions):
            pairs = zip(earlier, self._proportions, strict=True)
            if not all(math.isclose(*pair, rel_tol=0.01) for pair in pairs):
                self._has_warned = True
                warnings.warn(
                    "The loss adds up means over different numbers of items. One weight gives the "
                    "big batch's gradient for its main term, but only approximately for the "
                    "others. To make those exact, average them over the same items.",
                    stacklevel=2,
                )

    def _run_by_samples(self, step: Callable[[], Any], samples: int | None) -> tuple[Any, Count]:
        if samples is None:
            raise ValueError(
                "`weight='samples'` cannot tell the batch size: the batch's tensors, arrays and "
                "lists have no one length. Use `weight='auto'`, or pass a function that returns "
                "the number of samples: `weight=lambda batch: ...`."
            )
        output = step()
        if self._is_first and (loss := loss_in(output)) is not None:
            self._is_first = False
            labels = [term.labels for term in terms_in_graph(loss) if term.labels]
            if any(each.class_weights is not None for each in labels):
                warnings.warn(
                    "The loss has class weights, so it divides by their sum and not by the number "
                    "of samples. `weight='samples'` does not give the big batch's gradient then. "
                    "Use `weight='auto'`, which takes the loss's own divisor.",
                    stacklevel=2,
                )
        return output, Count(float(samples))

    def _find_terms(
        self, loss: Tensor, watcher: CallWatcher | None, ranked: Callable[[list[Term]], list[Term]]
    ) -> list[Term]:
        """Calls are watched on the first step, and from then on if the graph hides a term."""
        terms = ranked(terms_in_graph(loss))
        shows_labels = bool(terms) and counts_labels(terms[0])
        is_hidden = not shows_labels and any(term.reduction == "hidden" for term in terms)
        if watcher is None:
            self._watches = is_hidden
            return ranked(terms_in_graph(loss, may_recompute=True)) if is_hidden else terms
        self._watches = is_hidden or watcher.saw_compiler
        return (is_hidden and ranked(watcher.terms())) or terms


def _peers(terms: Sequence[Term]) -> list[Term]:
    """The main term and those that the loss treats alike: chunks, heads or samples."""
    forms = [(x.reduction, x.kernel, x.labels is None, x.factors, x.divisors) for x in terms]
    return [term for term, form in zip(terms, forms, strict=True) if form == forms[0]]


def _count(terms: list[Term], peers: list[Term], loss: Tensor, samples: int | None) -> Count:
    """What the main term was divided by; failing that the samples; failing that 1."""
    is_constant = loss.grad_fn is None and not isinstance(loss, nn.Parameter)
    if is_constant or (terms and not terms[0].coefficient):  # either stands in for an empty batch
        return Count(0.0)
    if not terms or (value := terms[0].divided_by()) is None:
        return Count(1.0, SUMS) if samples is None else Count(float(samples), SAMPLES)
    main = terms[0]
    if main.is_plain_sum:
        return Count(1.0, SUMS)
    if main.reduction == "mean" and not main.tensor_divisors:
        value = sum((_known(term.divided_by()) for term in peers[1:]), value)
        if len(peers) > 1 and not main.divisors and main.coefficient >= 1:
            value = value / len(peers)  # added up, as over time steps, and not averaged
    elif len(terms) == len(peers) and (main.tensor_divisors or value == 1 != samples):
        # An empty mask's count is often clamped to 1, and then the loss is 0.
        value = where((value == 1) & (as_count(loss) == 0), 0.0, value)
    if other := next((x for x in terms if not any(x is peer for peer in peers)), None):
        # A batch without labels may still train another term, whose pixels would outweigh labels.
        ratio = min(other.coefficient / main.coefficient, 1.0)
        items, most = _known(other.divided_by()), samples or 1
        value = nonzero_or(value, where(items > most, float(most), items) * ratio)
    return Count(value, unit_of(main.kernel, main.factors))


def unit_of(kernel: str, factors: Sequence[float]) -> int:
    """That of a mean. A whole factor may be the batch's size, which would make it a sum again."""
    whole_factors = [int(each) for each in factors if each > 1 and each % 1 == 0]
    return zlib.crc32(f"mean {kernel} {whole_factors}".encode())


def _known(count: Scalar | None) -> Scalar:
    return 1.0 if count is None else count


def as_weight(value: object) -> float:
    """What a weight function returned, or an error."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, Real):
        raise TypeError(f"`weight` must return one number for a batch, got {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"`weight` must return a finite number of at least 0, got {value!r}.")
    return float(value)
