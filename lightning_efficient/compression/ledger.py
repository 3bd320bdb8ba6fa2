"""Per-parameter residuals and running gradient sizes, laid out like DDP's buckets."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_efficient._private import GradBucket
from lightning_efficient.compression.spans import Span
from lightning_efficient.compression.torch_kernels import LARGEST_SQUARE


class Ledger:
    """One flat array a bucket keeps Python's cost a step independent of the number of tensors.

    DDP rebuilds its buckets, so values belong to parameter names and wait, "parked", whenever they
    have no bucket: after a rebuild, and after loading.
    """

    def __init__(self, model: nn.Module, relative: bool) -> None:
        # torch.compile adds a level to the names, and a checkpoint must not depend on it.
        self.parameters = {
            name.replace("_orig_mod.", ""): parameter
            for name, parameter in model.named_parameters()
        }
        self.shapes = {name: list(parameter.shape) for name, parameter in self.parameters.items()}
        self._names = {id(parameter): name for name, parameter in self.parameters.items()}
        self._parked: dict[str, dict[str, Tensor]] = {"residual": {}}
        if relative:
            self._parked["size"] = {}
        self._buckets: dict[int, _Bucket] = {}  # by the address of their buffer
        self._unsized: set[str] = set()

    def _names_in(self, bucket: GradBucket) -> list[str]:
        try:
            return [self._names[id(parameter)] for parameter in bucket.parameters()]
        except KeyError:
            raise ValueError(
                "DDP reduces a parameter that is not in the model given to CompressionState. "
                "Pass it the DDP model on which the hook is registered."
            ) from None

    def span(self, bucket: GradBucket) -> Span:
        """The whole of a dense bucket."""
        buffer = _real(bucket.buffer()).view(-1)  # torch 2.9 hands over complex buckets as such
        known = self._buckets.get(buffer.data_ptr())
        if known is None:
            names = self._names_in(bucket)
            if not all(set(names).isdisjoint(old.members[0]) for old in self._buckets.values()):
                self._park()
            known = self._buckets[buffer.data_ptr()] = self._claim(buffer, names)
        return Span(buffer, known.arrays["residual"], known.arrays.get("size"), *known.members)

    def seed_sizes(self, spans: Sequence[Span], unscale: float) -> dict[str, Tensor]:
        """Start new parameters at their tensor's mean square. From zero, all entries would tie."""
        seeded = {}
        for span in spans if self._unsized else ():
            for name, part in zip(span.names, split_span(span), strict=True):
                if name in self._unsized and part.size is not None:
                    norm = torch.linalg.vector_norm(part.gradient, dtype=part.residual.dtype)
                    mean_square = (norm * unscale).square() / len(part.size)
                    seeded[name] = part.size.fill_(mean_square.clamp(max=LARGEST_SQUARE))
        return seeded

    def settle_sizes(self, seeded: dict[str, Tensor], keep: bool) -> None:
        if keep:
            self._unsized.difference_update(seeded)
            return
        for size in seeded.values():
            size.zero_()

    def arrays(self, kind: str) -> list[Tensor]:
        """All that is stored of one kind, in few tensors."""
        in_buckets = [bucket.arrays[kind] for bucket in self._buckets.values()]
        return [*in_buckets, *self._parked[kind].values()]

    def by_name(self) -> dict[str, dict[str, Tensor]]:
        """Views of every kind of value, each in its parameter's shape."""
        return {
            kind: {
                name: _shaped(flat, self.parameters[name])
                for name, flat in (*parked.items(), *self._in_buckets(kind))
            }
            for kind, parked in self._parked.items()
        }

    def load(self, saved: dict[str, dict[str, Tensor]]) -> None:
        self._buckets.clear()
        for kind, parked in self._parked.items():
            parked.clear()
            for name, values in saved.get(kind, {}).items():
                parameter = self.parameters[name]
                parked[name] = _zeros(values.numel(), kind, _real(parameter))
                _shaped(parked[name], parameter).copy_(values)

    def _in_buckets(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        for bucket in self._buckets.values():
            names, lengths = bucket.members
            yield from zip(names, bucket.arrays[kind].split(lengths.tolist()), strict=True)

    def _park(self) -> None:
        # One kind at a time, so that only one is ever held twice.
        for kind, parked in self._parked.items():
            parked.update((name, flat.clone()) for name, flat in self._in_buckets(kind))
            for bucket in self._buckets.values():
                del bucket.arrays[kind]
        self._buckets.clear()

    def _claim(self, buffer: Tensor, names: list[str]) -> "_Bucket":
        lengths = [_real(self.parameters[name]).numel() for name in names]
        arrays = {}
        for kind, parked in self._parked.items():
            arrays[kind] = _zeros(len(buffer), kind, buffer)
            for name, flat in zip(names, arrays[kind].split(lengths), strict=True):
                if name in parked:
                    flat.copy_(parked.pop(name))
        if "size" in arrays:
            totals = torch.stack([flat.sum() for flat in arrays["size"].split(lengths)]).tolist()
            self._unsized.difference_update(names)
            self._unsized.update(
                name for name, total in zip(names, totals, strict=True) if not total
            )
        return _Bucket(buffer, arrays, (names, torch.tensor(lengths, device="cpu")))


class _Bucket(NamedTuple):
    buffer: Tensor  # held so that a rebuilt bucket cannot reuse its address
    arrays: dict[str, Tensor]
    members: tuple[list[str], Tensor]


def split_span(span: Span, keep: Sequence[int] | None = None) -> Iterator[Span]:
    """One span for each parameter; or, given flags, for each run of flagged parameters."""
    starts = list(accumulate(span.lengths.tolist(), initial=0))
    labels = range(1, len(starts)) if keep is None else keep
    first = 0
    for label, run in groupby(labels):
        last = first + len(list(run))
        if label:
            place = slice(starts[first], starts[last])
            size = None if span.size is None else span.size[place]
            members = span.names[first:last], span.lengths[first:last]
            yield Span(span.gradient[place], span.residual[place], size, *members)
        first = last


def _real(parameter: Tensor) -> Tensor:
    detached = parameter.detach()
    return torch.view_as_real(detached) if detached.is_complex() else detached


def _zeros(length: int, kind: str, like: Tensor) -> Tensor:
    wide = kind == "residual" and like.dtype == torch.float64
    return like.new_zeros(length, dtype=torch.float64 if wide else torch.float32)


def _shaped(flat: Tensor, parameter: Tensor) -> Tensor:
    """A bucket holds a parameter in its memory order (channels_last), unless that has gaps."""
    real = _real(parameter)
    if torch.empty_like(real, device="meta").stride() == real.stride():
        return flat.as_strided(real.shape, real.stride())
    return flat.view(real.shape)
