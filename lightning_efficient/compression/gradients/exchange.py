"""One group of buckets in one round: select, encode, exchange, decode, commit."""

import math
from collections.abc import Callable, Sequence
from itertools import chain, compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_efficient._compat import torch_ops
from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.kernels import CEILING, INTO_RESIDUAL, Code, Criterion, Kernels
from lightning_efficient.compression.wire.codec import (
    DamagedMessageError,
    Entries,
    Messages,
    find_blocks,
)
from lightning_efficient.compression.wire.layout import Array, BucketGroup, Layout, to_device

# A header gives the sender's totals, and then the size of the receiver's own message if those
# differ. The norm is a float32 in an integer's bits.
_ALL_ENTRIES, _ALL_WORDS, _SQUARED_NORM, _ENTRIES, _WORDS = range(5)


class SizeEstimate:
    """What all ranks expect of a group's next messages, from the headers of its earlier ones.

    Attributes:
        capacity: The entries for which a rank makes room before it knows their number.
        head: The words of each message that leave before their number is known.
    """

    def __init__(self, length: int) -> None:
        self._length, self._most_entries = length, 0.0
        self.capacity, self.head = min(length // 10 + 1024, length), 0

    def update(self, most_entries: int, mean_words: float) -> None:
        """Hear the most entries that any rank selected, and the mean size of a message."""
        self._most_entries = max(most_entries, 0.98 * self._most_entries)
        self.capacity = min(int(1.5 * self._most_entries) + 1024, self._length)
        self.head = int(0.85 * mean_words)  # short of the mean, because a longer one is padded


class Transfer:
    """This rank's messages on their way: one for each rank, or a single one for all.

    Their lengths are on the device, and asking for those during backward would stall it. So the
    first ``head`` words of each, a number that all ranks know, leave at once, and the rest once
    the step's headers have been read. All collectives start on the calling thread, in one order.
    """

    def __init__(self, peers: Peers, messages: Messages, head: int) -> None:
        self._peers, self._words, self._head = peers, messages.words, head
        self._is_scatter = len(messages.bounds) > 2
        self._works: list[Any] = []
        if head:
            heads = self._words[:head]
            if self._is_scatter:
                bounds = messages.bounds
                starts = torch.cat([bounds[: peers.rank], bounds[peers.rank + 1 : -1]])
                heads = self._words.unfold(0, head, 1)[starts].flatten()
            sizes = head * peers.is_other
            self._heads = self._start(heads, sizes, sizes)

    def send_rest(self, outgoing: Array, incoming: Array) -> None:
        """Send what the heads left out, given the words of each rank's message out and in."""
        self._rests = np.maximum(incoming - self._head, 0)
        rests = np.maximum(outgoing - self._head, 0)
        if not self._is_scatter:
            data = self._words[self._head : self._head + int(rests.max())]
            data = data.expand(int((rests > 0).sum()), -1).flatten()
        elif self._head:
            cuts = np.stack([outgoing - rests, rests], axis=1).flatten()
            data = torch.cat(self._words[: int(cuts.sum())].split(cuts.tolist())[1::2])
        else:
            data = self._words[: int(rests.sum())]
        self._received = self._start(data, rests, self._rests)

    def wait(self) -> None:
        """Leave no collective unfinished. Raises if a peer has died."""
        while self._works:
            self._peers.wait(self._works.pop())

    def receive(self) -> tuple[Tensor, Array]:
        """The words that arrived, and where each rank's message starts in them."""
        self.wait()
        words, heads = self._received, self._head * self._peers.is_other
        if self._head:
            parts = self._heads.split(heads.tolist()), words.split(self._rests.tolist())
            words = torch.cat(list(chain.from_iterable(zip(*parts, strict=True))))
        sizes = heads + self._rests
        return words, sizes.cumsum() - sizes

    def _start(self, data: Tensor, outgoing: Array, incoming: Array) -> Tensor:
        received, work = self._peers.start_swap(data, outgoing, incoming)
        self._works.append(work)
        return received


class Exchange:
    """A group's part in one step, at any level. Nothing changes the group until it is committed."""

    def __init__(self, group: BucketGroup, criterion: Criterion, peers: Peers) -> None:
        self.group, self.criterion, self._peers = group, criterion, peers

    def used_names(self) -> list[str]:
        """The parameters that got a gradient on any rank. Asking may wait for the device."""
        names, used = self.group.layout.names, self.criterion.used
        return names if used is None else [*compress(names, used.tolist())]

    def abandon(self) -> dict[str, Tensor]:
        """Make the gradients NaN instead of committing. Returns which were finite on this rank."""
        layout, criterion, were_finite = self.group.layout, self.criterion, {}
        factors = criterion.factors.tolist()
        used = [True] * len(layout.names) if criterion.used is None else criterion.used.tolist()
        for name, gradient, is_used in zip(layout.names, layout.gradients(), used, strict=True):
            if is_used:
                peak = torch.linalg.vector_norm(gradient, math.inf).to(criterion.factors.dtype)
                is_finite = peak * factors[INTO_RESIDUAL] <= factors[CEILING]
                were_finite[name] = is_finite.to(self._peers.device)
                gradient.fill_(math.nan)
        return were_finite


class GroupExchange(Exchange):
    """That of the entries that reach a threshold. The methods are in the order of their calls."""

    _outgoing: Array  # the headers on the host, a row for each rank
    _incoming: Array
    _used_entries: int

    def __init__(
        self,
        group: BucketGroup,
        criterion: Criterion,
        kernels: Kernels,
        estimate: SizeEstimate,
        peers: Peers,
    ) -> None:
        super().__init__(group, criterion, peers)
        self._kernels, self._estimate = kernels, estimate
        self._transfer: Transfer | None = None

    def restart(self, criterion: Criterion) -> None:
        """Drop what has been selected, leaving no collective unfinished."""
        if self._transfer is not None:
            self._transfer.wait()
        self._transfer, self.criterion = None, criterion

    def send(self, *, early: bool) -> None:
        """Select and encode, unless that is done. An ``early`` message starts to travel at once."""
        if self._transfer is not None:
            return
        group, criterion, estimate = self.group, self.criterion, self._estimate
        self._selection = selection = self._kernels.select(group, criterion, estimate.capacity)
        messages = self._kernels.encode(selection, group.layout, criterion.wire_encoding(group))
        self._transfer = Transfer(self._peers, messages, estimate.head if early else 0)
        norm = selection.squared_norm.float().view(1).view(torch.int32)
        columns = [selection.bounds[-1:], messages.bounds[-1:], norm]
        if len(messages.bounds) > 2:
            columns += [selection.bounds.diff(), messages.bounds.diff()]
        rows = torch.stack([column.expand(self._peers.size) for column in columns], dim=1)
        self._headers = rows.to(self._peers.device)

    @staticmethod
    def swap_headers(exchanges: Sequence["GroupExchange"]) -> None:
        """Tell all ranks the sizes of all messages. This is a round's one wait for the device."""
        peers = exchanges[0]._peers
        outgoing = torch.stack([each._headers for each in exchanges], dim=1)
        if all(each.group.layout.position_dtype == torch.int32 for each in exchanges):
            outgoing = outgoing.int()
        parts = [outgoing.flatten(), peers.swap_rows(outgoing).flatten()]
        for each in exchanges:
            if (used := each.criterion.used) is not None:
                entries = (used * each.group.layout.device_lengths).sum()
                parts.append(entries[None].to(peers.device))
        numbers = torch.cat(parts).cpu().numpy().astype(np.int64)
        headers = numbers[: 2 * outgoing.numel()].reshape(2, *outgoing.shape)
        if outgoing.shape[-1] == _ENTRIES:
            headers = np.concatenate([headers, headers[..., :_SQUARED_NORM]], axis=-1)
        used_entries = iter(numbers[2 * outgoing.numel() :].tolist())
        for index, each in enumerate(exchanges):
            each._outgoing, each._incoming = headers[:, :, index]
            each._used_entries = next(used_entries, each.group.layout.length)

    def squared_norms(self) -> Array:
        """Of each rank's gradient, or NaN where it is not finite."""
        return self._incoming[:, _SQUARED_NORM].astype(np.int32).view(np.float32).astype(np.float64)

    def restart_if_full(self) -> bool:
        """Make room if, on any rank, more entries reached the threshold than fitted."""
        most_entries = int(self._incoming[:, _ALL_ENTRIES].max())
        if is_full := most_entries > self._estimate.capacity:
            self._estimate.update(most_entries, mean_words=0)
            self.restart(self.criterion)
        return is_full

    def send_rest(self) -> None:
        """An owner also sends its sums to itself, so that all decode into one ordered list."""
        assert self._transfer is not None
        is_sent = self._peers.is_other | self.criterion.as_owner
        sizes = self._outgoing[:, _WORDS] * is_sent, self._incoming[:, _WORDS] * is_sent
        self._transfer.send_rest(*sizes)

    def _receive(self) -> Entries:
        assert self._transfer is not None
        (words, starts), layout = self._transfer.receive(), self.group.layout
        is_read = self._peers.is_other | (layout.shards > 1)
        table = starts[is_read], self._incoming[is_read, _WORDS], self._incoming[is_read, _ENTRIES]
        code = Code(self.criterion.wire_encoding(self.group), self.criterion.magnitude)
        return decode(self._kernels, words, *table, layout, code)

    def commit(self) -> tuple[int, int]:
        """Wait for the messages, and apply them unless one is damaged.

        Returns how many entries all ranks selected, and out of how many.
        """
        received = self._receive()
        world_size, shards = self._peers.size, self.group.layout.shards
        if self.criterion.as_owner:
            self._kernels.commit_sums(self.group, self.criterion, received)
        else:
            count = int(self._outgoing[0, _ALL_ENTRIES])
            sent = Entries(*(part[:count] for part in self._selection.entries))
            self._kernels.commit(self.group, self.criterion, sent, received)
        entries, words = self._incoming[:, _ALL_ENTRIES], self._incoming[:, _ALL_WORDS]
        self._estimate.update(int(entries.max()), words.mean() / max(shards - 1, 1))
        # An entry is offered by its owner, by all ranks but its owner, or by all.
        offers = 1 if self.criterion.as_owner else world_size - (shards > 1)
        return int(entries.sum()), offers * self._used_entries

    def clip_residual(self, limit: float) -> None:
        """Bound the residual to ``limit``, which is in the threshold's units."""
        _, residual, second_moment = self.group
        if second_moment is None:
            residual.clamp_(-limit, limit)
        elif math.isfinite(limit):
            for part, moment in zip(
                residual.split(1 << 22), second_moment.split(1 << 22), strict=True
            ):
                bound = moment.sqrt().mul_(limit).to(part.dtype)
                part.clamp_(-bound, bound)

    def abandon(self) -> dict[str, Tensor]:
        self.restart(self.criterion)
        return super().abandon()


def _refuse_damage(is_intact: Tensor) -> None:
    if not is_intact.is_cpu:
        torch_ops.assert_on_device(is_intact, str(DamagedMessageError()))
    elif not is_intact.numpy():
        raise DamagedMessageError


def decode(
    kernels: Kernels,
    words: Tensor,
    starts: Array,
    sizes: Array,
    counts: Array,
    layout: Layout,
    code: Code,
    check: Callable[[Tensor], None] = _refuse_damage,
) -> Entries:
    """The entries of messages with these starts, sizes and counts. ``check`` hears if intact."""
    blocks = find_blocks(starts, sizes, counts, len(words), layout.shard_length)
    total, dtypes = int(counts.sum()), (layout.position_dtype, torch.float32)
    entries = Entries(*(words.new_empty(total, dtype=dtype) for dtype in dtypes))
    if total:
        table = to_device(blocks, words.device)
        check(kernels.decode(words, table, entries, layout.shard_length, code))
    return entries
