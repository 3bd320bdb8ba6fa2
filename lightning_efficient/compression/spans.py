"""Runs of a bucket's entries, addressed together by one sparse index."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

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


class Span(NamedTuple):
    """Flat views of neighbouring parameters in a bucket."""

    gradient: Tensor  # DDP's buffer, in loss-scaled units
    residual: Tensor  # unscaled
    size: Tensor | None  # the running size of the unscaled gradient, if the threshold is relative
    names: Sequence[str]
    lengths: Tensor


class Parcel:
    """The spans that travel in one message, numbered end to end."""

    def __init__(self, spans: Sequence[Span], scratch: Tensor) -> None:
        """``scratch`` is a bool tensor on the spans' device that outlives the step."""
        self.spans = spans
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

    def add_to_residual(self, vectors: Sequence[Entries], sign: int) -> None:
        for span, indices, values in self._scatter(vectors):
            span.residual.index_add_(0, indices, values if sign > 0 else -values)

    def add_to_gradient(self, vectors: Sequence[Entries], scale: float, world_size: int) -> None:
        """Add the vectors' mean over ranks, in order, so that every rank rounds alike."""
        for span, indices, values in self._scatter(vectors):
            shares = values / world_size * scale
            if span.gradient.dtype == shares.dtype:
                span.gradient.index_add_(0, indices, shares)
                continue
            # What half precision cannot hold returns to the residual, on every rank.
            exact = span.gradient[indices] + shares
            largest = torch.finfo(span.gradient.dtype).max
            rounded = exact.clamp(-largest, largest).to(span.gradient.dtype)
            span.gradient[indices] = rounded
            span.residual.index_add_(0, indices, (exact - rounded) / scale)

    def _scatter(self, vectors: Sequence[Entries]) -> Iterator[tuple[Span, Tensor, Tensor]]:
        for which, span, local, place in self.split([vector.indices for vector in vectors]):
            yield span, local, vectors[which].values[place].to(span.residual.dtype)
