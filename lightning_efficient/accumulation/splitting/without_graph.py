"""Running the modules of a validation step in parts, so that it fits in memory.

The step itself runs once, on the whole batch, so all that it logs and keeps is as it would be.
"""

import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_efficient._shared.isolation import IsolationMode
from lightning_efficient._shared.local_fsdp import LocalFSDP
from lightning_efficient._shared.rehearsal import NeedsIterator, rehearsing
from lightning_efficient._shared.tensors import is_plain
from lightning_efficient.accumulation.splitting.calls import (
    Flat,
    call_with,
    flattened,
    form_of,
    rows_in,
    rows_of,
)
from lightning_efficient.accumulation.splitting.inside import Intercepted, PartsInside
from lightning_efficient.accumulation.splitting.logged import Recorder
from lightning_efficient.accumulation.splitting.separability import guesses
from lightning_efficient.accumulation.splitting.trial import is_fatal, kept_by_hooks

_SHARE = 0.9  # of the room, since what the step holds beside a call does not show


class _Cost(NamedTuple):
    """The bytes for each sample, from a call on so many samples of so many entries each."""

    peak: float
    output: float
    samples: int
    entries: float


class PartsWithoutGraph(PartsInside):
    """Cuts only the calls that would not fit whole, which it learns from a few of their samples.

    Args:
        measure: Gives the most bytes that a function holds at once.
    """

    def __init__(
        self, model: nn.Module, record: Recorder, measure: Callable[[Callable[[], object]], int]
    ) -> None:
        super().__init__(model, record)
        self._measure = measure
        self._costs: dict[Hashable, _Cost | None] = {}

    def fitting(self, samples: int, room: int) -> AbstractContextManager[None]:
        """Surrounds a step that may allocate ``room`` bytes."""
        self._room = _SHARE * room
        return self.cutting(samples, samples)

    def intercepts(self) -> bool:
        """Compiled code stays whole, as does a step that needs gradients."""
        return not (self.is_in_part or torch.compiler.is_compiling() or torch.is_grad_enabled())

    def call(self, forward: Intercepted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The output of a module's call, in parts if it must and can be."""
        arguments, columns = flattened((args, kwargs), self._samples)
        if (cost := self._cost(forward, arguments, columns)) is None:
            return forward.__wrapped__(*args, **kwargs)
        room = self._room - sum(x.nbytes for x in columns if isinstance(x, Tensor) and is_plain(x))
        if cost.peak * self._samples <= room:
            with self.in_part():
                return forward.__wrapped__(*args, **kwargs)
        room -= 2 * cost.output * self._samples  # the parts', and then the whole's beside them
        self._size = max(math.floor(room / max(cost.peak, 1)), 1)
        return super().call(forward, args, kwargs)

    def _check_saving(self) -> None:
        """What cannot be cut runs whole: no evaluation is refused."""

    def _cost(self, forward: Intercepted, arguments: Flat, columns: list[Any]) -> _Cost | None:
        """A peak grows at most in proportion to the samples, so no trial is too large."""
        tensors = (each for each in columns if isinstance(each, Tensor))
        entries = max(sum(each.numel() for each in tensors) / self._samples, 1)
        key = forward.module, form_of(columns)
        if key in self._costs:
            if (cost := self._costs[key]) is None:
                return None
            growth = max(entries / cost.entries, 1) ** 2  # as attention's scores may grow
            if growth == 1 or growth * cost.peak * self._samples <= self._room:
                return cost._replace(peak=growth * cost.peak, output=growth * cost.output)
        cost = self._trial(forward, arguments, columns, 1, entries)
        while cost is not None and cost.peak * self._samples > self._room:
            if (more := math.floor(self._room / cost.peak)) < 2 * cost.samples:
                break
            cost = self._trial(forward, arguments, columns, more, entries)
        self._costs[key] = cost
        return cost

    def _trial(
        self,
        forward: Intercepted,
        arguments: Flat,
        columns: list[Any],
        samples: int,
        entries: float,
    ) -> _Cost | None:
        if (axes := next(guesses(columns, self._samples), None)) is None:
            return None
        rows = range(math.ceil(rows_in(columns, axes) * samples / self._samples))
        outputs, mode = list[int](), IsolationMode()
        owners = [self._model, *kept_by_hooks(self._model)]

        def run() -> None:
            returned = call_with(forward.__wrapped__, arguments, own)
            outputs.extend(each.nbytes for each in returned.tensors if is_plain(each))

        try:
            # In inference mode, a composite operator would hide its temporaries.
            with self.in_part(), self._record(), torch.inference_mode(False), torch.no_grad():
                given = rows_of(columns, axes, rows), arguments.template
                with rehearsing(owners, given, mode, LocalFSDP(mode)) as (own, _):
                    peak = self._measure(run)
        except (Exception, NeedsIterator) as error:
            if isinstance(error, Exception) and is_fatal(error):
                raise
            return None
        return _Cost(peak / samples, sum(outputs) / samples, samples, entries)
