"""Runs of a bucket's entries, addressed together by one sparse index."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor


class Entries(NamedTuple):
    """A sparse vector: ascending int64 indices and their float32 values."""

    indices: Tensor
    values: Tensor

    @classmethod
    def empty(cls, device: torch.device) -> "Entries":
        indices = torch.zeros(0, dtype=torch.int64, device=device)
        return cls(indices, indices.float())


class Posting(NamedTuple):
    """``entries`` times ``factor``, to be added to a parcel's residual or gradient."""

    entries: Entries
    factor: float
    target: Literal["residual", "gradient"]


class Span(NamedTuple):
    """Flat views of neighbouring parameters in a bucket."""

    gradient: Tensor  # DDP's buffer, in loss-scaled units
    residual: Tensor  # unscaled
    size: Tensor | None  # the running size of the unscaled gradient, if the threshold is relative
    names: Sequence[str]
    lengths: Tensor


class Parcel:
    """The spans that travel in one message, numbered end to end."""

    def __init__(self, spans: Sequence[Span], scale: float, scratch: Tensor) -> None:
        """``scale`` is the loss scale; ``scratch`` a bool tensor on the device, kept over steps."""
        self.spans = spans
        self.scale = scale
        self.unscale = 1 / scale if scale else math.inf  # GradScaler can fall to zero
        self.device = scratch.device
        self.bounds = list(accumulate((span.gradient.numel() for span in spans), initial=0))
        self.length = self.bounds[-1]
        self.relative = any(span.size is not None for span in spans)
        self._scratch = scratch

    def mask(self) -> Tensor:
        """Uninitialised room for a flag an entry, allocated once and only if it is asked for."""
        return self._scratch.resize_(self.length)

    def split(self, indices: Sequence[Tensor]) -> Iterator[tuple[int, Span, Tensor, slice]]:
        """For each span of each index list: the list, the span, its own indices, their place."""
        if len(self.spans) == 1:
            cuts = [[0, len(each)] for each in indices]
        else:
            bounds = torch.tensor(self.bounds).to(self.device, non_blocking=True)
            cuts = torch.stack([torch.searchsorted(each, bounds) for each in indices]).tolist()
        for which, each in enumerate(indices):
            for span, start, cut in zip(
                self.spans, self.bounds, pairwise(cuts[which]), strict=False
            ):
                place = slice(*cut)
                yield which, span, each[place] - start if start else each[place], place

    def sizes_at(self, indices: Tensor) -> Tensor:
        sizes = torch.ones_like(indices, dtype=torch.float32)
        for _, span, local, place in self.split([indices]):
            if span.size is not None:
                sizes[place] = span.size[local]
        return sizes

    def post(self, postings: Sequence[Posting]) -> None:
        """Add the postings in order, so that every rank rounds alike."""
        for which, span, indices, place in self.split([each.entries.indices for each in postings]):
            entries, factor, target = postings[which]
            amounts = entries.values[place].to(span.residual.dtype) * factor
            array = span.gradient if target == "gradient" else span.residual
            if array.dtype == amounts.dtype:
                array.index_add_(0, indices, amounts)
                continue
            exact, largest = array[indices] + amounts, torch.finfo(array.dtype).max
            array[indices] = rounded = exact.clamp(-largest, largest).to(array.dtype)
            # What half precision cannot hold returns to the residual, on every rank.
            span.residual.index_add_(0, indices, (exact - rounded) * self.unscale)
