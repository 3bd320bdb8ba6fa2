"""One group of buckets in one step in which every entry is sent, in a few bits or whole.

As with sparse messages, two ranks swap theirs. Among more, each row goes to an owner, who adds up
the ranks' and sends the sum to all. Every rounding error stays in its maker's residual.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_efficient._compat import torch_ops
from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.gradients.exchange import Exchange
from lightning_efficient.compression.gradients.outcomes import CleanStep
from lightning_efficient.compression.kernels import (
    CEILING,
    INTO_GRADIENT,
    INTO_RESIDUAL,
    UNSCALE,
    Criterion,
    KernelName,
    RowCodec,
)
from lightning_efficient.compression.kernels.choice import row_codec
from lightning_efficient.compression.wire.layout import (
    LENGTH,
    Array,
    BucketGroup,
    enumerate_runs,
    to_device,
)
from lightning_efficient.compression.wire.quantization import (
    ROW,
    ROW_BYTES,
    scales_of,
)


@dataclass
class QuantizedStep:
    """Call ``add`` for each group, then ``is_finite`` and, if so, ``commit``.

    Attributes:
        is_whole: Send the values as they are, which empties the residual.
    """

    peers: Peers
    kernels: KernelName
    is_whole: bool
    exchanges: list["QuantizedExchange"] = field(default_factory=list)

    def add(self, group: BucketGroup, factors: Tensor, used: Tensor | None, is_last: bool) -> None:
        """It starts to travel at once."""
        criterion = Criterion(0, "float32", factors, used)
        codec = row_codec(self.kernels, group.residual.device, group.residual.dtype)
        self.exchanges.append(QuantizedExchange(group, criterion, self.peers, codec, self.is_whole))

    def is_finite(self) -> bool:
        """Whether all ranks are. This waits for the last messages."""
        for each in self.exchanges:
            each.relay()
        flags = torch.stack([each.is_finite().to(self.peers.device) for each in self.exchanges])
        return bool(self.peers.replica.table([bool(flags.all())]).all())

    def commit(self) -> CleanStep:
        """Apply the messages."""
        for each in self.exchanges:
            each.commit()
        return CleanStep()


class QuantizedExchange(Exchange):
    """It starts to travel at once. The methods are in the order of their calls.

    Each parameter starts a row, so that no result depends on DDP's buckets.
    """

    def __init__(
        self,
        group: BucketGroup,
        criterion: Criterion,
        peers: Peers,
        codec: RowCodec,
        is_whole: bool,
    ) -> None:
        super().__init__(group, criterion, peers)
        layout, self._codec, self._is_whole = group.layout, codec, is_whole
        self._factors = criterion.factors.to(group.residual.dtype)
        self._rows = -(-np.array(layout.lengths) // ROW)
        self._errors = errors = group.residual.new_zeros(int(self._rows.sum()), ROW)
        torch_ops.copy_all(own := self._by_parameter(errors), layout.gradients())
        errors.mul_(self._factors[INTO_RESIDUAL])
        torch_ops.add_all(own, group.residual.split(layout.lengths), 1)
        if (used := criterion.used) is not None:
            flags = used.repeat_interleave(
                to_device(self._rows, layout.device), output_size=len(errors)
            )
            errors.masked_fill_(flags[:, None] == 0, 0)
        self._work: Any
        if is_whole:
            self._work = peers.start_mean(errors)
        elif layout.shards == 1:
            self._own = self._codec.encode(errors)
            sizes = len(errors) * peers.is_other
            self._start(self._own[: sizes.sum()], sizes, sizes)
        else:
            self._own = self._codec.encode(errors)[self._order]
            self._start(self._own, self._counts, np.full(peers.size, self._counts[peers.rank]))

    def relay(self) -> None:
        """As an owner, add up what has arrived, and send it on."""
        if self._is_whole or self.group.layout.shards == 1:
            return
        peers, counts = self._peers, self._counts
        peers.wait(self._work)
        rows = self._order[counts[: peers.rank].sum() : counts[: peers.rank + 1].sum()]
        sums = self._errors[rows]  # so that the owner's own values count in full
        for message in self._received.view(peers.size, len(rows), ROW_BYTES):
            self._codec.add_decoded(message, sums)
        message = self._codec.encode(sums)
        self._errors[rows] = sums
        self._start(message.repeat(peers.size, 1), np.full(peers.size, len(rows)), counts)

    def is_finite(self) -> Tensor:
        """Wait for the last messages, which are the same on all ranks, and so is this answer."""
        self._peers.wait(self._work)
        if self._is_whole:
            return self._errors.abs().max() <= self._factors[CEILING]
        largest = torch.cat([scales_of(each) for each in self._messages()]).max()
        return largest <= self._factors[CEILING] * (self.group.layout.shards + 0.01)

    def commit(self) -> None:
        """Keep the errors, and make the gradient the mean of what was sent."""
        group, layout, values = self.group, self.group.layout, self._errors
        residuals = self._of_used(list(group.residual.split(layout.lengths)))
        own = self._of_used(self._by_parameter(values))
        if self._is_whole:
            torch_ops.multiply_all(residuals, 0)
            values.mul_(self._peers.size)
        else:
            torch_ops.copy_all(residuals, own)
            values.zero_()
            for message in self._messages():
                self._codec.add_decoded(message, values)
        values.mul_(self._factors[INTO_GRADIENT])
        gradients = self._of_used(layout.gradients())
        if layout.dtype == values.dtype or self._is_whole:
            torch_ops.copy_all(gradients, own)
            return
        # What half precision cannot hold returns to the residual, on every rank.
        largest = torch.finfo(layout.dtype).max
        for gradient, value, residual in zip(gradients, own, residuals, strict=True):
            gradient.copy_(value.clamp(-largest, largest))
            residual.add_(value.sub_(gradient).mul_(self._factors[UNSCALE]))

    def _messages(self) -> list[Tensor]:
        """Those whose sum is the ranks', in an order that all ranks share."""
        if self.group.layout.shards > 1:
            return [torch.empty_like(self._received).index_copy_(0, self._order, self._received)]
        both = [self._own, self._received][: self._peers.size]
        return both[::-1] if self._peers.rank else both

    def _start(self, rows: Tensor, outgoing: Array, incoming: Array) -> None:
        sizes = outgoing * ROW_BYTES, incoming * ROW_BYTES
        received, self._work = self._peers.start_swap(rows.flatten(), *sizes)
        self._received = received.view(-1, ROW_BYTES)

    def _by_parameter(self, rows: Tensor) -> list[Tensor]:
        lengths = np.array(self.group.layout.lengths)
        sizes = np.stack([lengths, self._rows * ROW - lengths], axis=1).flatten().tolist()
        return list(rows.view(-1).split(sizes)[::2])

    def _of_used(self, tensors: list[Tensor]) -> list[Tensor]:
        pairs = zip(self.group.layout.names, tensors, strict=True)
        return [tensor for name, tensor in pairs if name in self._used]

    @cached_property
    def _used(self) -> set[str]:
        return set(self.used_names())

    @cached_property
    def _owners(self) -> Array:
        layout = self.group.layout
        tiles, _ = enumerate_runs(-(-layout.host_tiles[:, LENGTH] // ROW))
        owners: Array = (layout.tile_numbers % layout.shards)[tiles]
        return owners

    @cached_property
    def _order(self) -> Tensor:
        """The rows, by their owners."""
        order = self._owners.astype(np.uint16).argsort(kind="stable")
        return to_device(order, self.group.layout.device)

    @cached_property
    def _counts(self) -> Array:
        return np.bincount(self._owners, minlength=self._peers.size)
