"""How many items a micro-batch's loss averages."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from numbers import Real
from typing import Any, Literal, TypeAlias

from torch import Tensor

from lightning_efficient.accumulation.divisors import divisions_in_graph, loss_in
from lightning_efficient.accumulation.tokens import TokenCounter

Weight: TypeAlias = Literal["samples", "tokens"] | Callable[[Any], float | Tensor] | None


def check_weight(weight: Weight) -> Weight:
    """Return the setting, or refuse it."""
    if weight is None or callable(weight) or weight in ("samples", "tokens"):
        return weight
    error = ValueError if isinstance(weight, str) else TypeError
    raise error(
        f"`weight` must be None, 'samples', 'tokens' or a function of the batch, got {weight!r}."
    )


class Weigher:
    """Finds each micro-batch's weight."""

    def __init__(self, weight: Weight) -> None:
        self._weight = weight
        self._tokens = TokenCounter()
        self._has_seen_loss = False

    def run(
        self, step: Callable[[], Any], batch: Any, samples: int | None = None
    ) -> tuple[Any, float]:
        """The step's output and the batch's weight, read before the step can change the batch.

        ``samples`` is their number, if it is known.
        """
        if self._weight is None:
            return step(), 1.0
        if self._weight == "tokens":
            return self._tokens.run(step, batch)
        if callable(self._weight):
            weight = as_weight(self._weight(batch))
            return step(), weight
        samples, output = _count_samples(batch) if samples is None else samples, step()
        if not self._has_seen_loss and (loss := loss_in(output)) is not None:
            self._has_seen_loss = True
            _warn_of_class_weights(loss)
        return output, samples


def _warn_of_class_weights(loss: Tensor) -> None:
    countings = [each.counting for each in divisions_in_graph(loss) if each.counting]
    if any(counting.class_weights is not None for counting in countings):
        warnings.warn(
            "The loss has class weights, so it divides by their sum and not by the number of "
            "samples. `weight='samples'` does not give the big batch's gradient then. Use "
            "`weight='tokens'`, which takes the loss's own divisor.",
            stacklevel=2,
        )


def as_weight(value: object) -> float:
    """What a weight function returned, or an error."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, Real):
        raise TypeError(f"`weight` must return one number for a batch, got {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"`weight` must return a finite number of at least 0, got {value!r}.")
    return float(value)


def _count_samples(batch: Any) -> int:
    sizes = set(_tensor_lengths(batch))
    if len(sizes) != 1:
        found = f"tensors of lengths {sorted(sizes)}" if sizes else "no tensor with a length"
        raise ValueError(
            f"`weight='samples'` cannot tell the batch size: the batch has {found}. Pass a "
            "function that returns the number of samples: `weight=lambda batch: ...`."
        )
    return sizes.pop()


def _tensor_lengths(item: Any) -> Iterator[int]:
    """Unlike ``_structures``, this stays out of other objects, whose tensors may be anything."""
    if isinstance(item, Tensor):
        yield from item.shape[:1]
    elif isinstance(item, Mapping):
        yield from _tensor_lengths(list(item.values()))
    elif is_dataclass(item):
        yield from _tensor_lengths([getattr(item, field.name) for field in fields(item)])
    elif isinstance(item, list | tuple):
        for member in item:
            yield from _tensor_lengths(member)
