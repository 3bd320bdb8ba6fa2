"""Which of a loss's terms is its main one, whatever the size of the batch."""

import math
from collections.abc import Callable

from torch import Tensor

from lightning_efficient.accumulation.weights.terms import Term

_AUXILIARY = 0.1


class Ranking:
    """Orders terms by their factors, except those that are counts, as in ``mean * len(batch)``.

    Or a batch would have another main term than its parts, and than a smaller batch.
    """

    def __init__(self) -> None:
        # A constant may equal a count by chance, so a factor that stays keeps its first meaning.
        self._are_counts: dict[tuple[int, float], bool] = {}

    def __call__(
        self, terms: list[Term], samples: Callable[[], int | None], turned: str | None
    ) -> list[Term]:
        """The terms that depend on the batch, the main one first.

        ``turned`` is the reduction that a check has shown to act as the other one, if any.
        """
        if len(terms) < 2:
            return terms
        terms = [term for term in terms if not term.is_penalty and term.coefficient] or terms
        self._are_counts = {
            (at, factor): self._are_counts.get(
                (at, factor), _is_count(factor, term, samples(), turned)
            )
            for at, term in enumerate(terms)
            for factor in term.factors
        }
        seen = [self._without_count(at, term) for at, term in enumerate(terms)]
        means = [term.coefficient for term in seen if term.reduction == "mean"]
        # Labels decide, unless their factor marks them as auxiliary beside another mean.
        least = _AUXILIARY * max(means, default=0)

        def rank(at: int) -> tuple[bool, bool, float, bool]:
            term = seen[at]
            hides_divisor = terms[at].is_plain_sum and term is not terms[at]
            return (
                not (counts_labels(term) and term.coefficient >= least),
                hides_divisor and bool(means),
                -term.coefficient,
                term.is_plain_sum,
            )

        return [terms[at] for at in sorted(range(len(terms)), key=rank)]

    def _without_count(self, at: int, term: Term) -> Term:
        factors = list(term.factors)
        if (count := next((x for x in factors if self._are_counts[at, x]), None)) is None:
            return term
        factors.remove(count)
        return Term("sum", factors=(*factors, 1 / (math.prod(term.divisors) or 1)))


def counts_labels(term: Term) -> bool:
    """Whether it is a cross-entropy or a masked mean, beside which other terms are auxiliary."""
    return bool(term.coefficient and (term.labels or term.tensor_divisors))


def _is_count(factor: float, term: Term, samples: int | None, turned: str | None) -> bool:
    """Whether it turns a mean into a sum, or a sum into a mean."""
    if factor == 1:  # which one sample cannot tell from a constant
        return samples == 1 and term.reduction == turned and (turned == "mean" or term.is_plain_sum)
    if term.reduction == "mean":
        items = None if isinstance(term.items, Tensor) else term.items
        return factor in (items, samples)
    return term.is_plain_sum and math.isclose(factor * (samples or 0), 1)
