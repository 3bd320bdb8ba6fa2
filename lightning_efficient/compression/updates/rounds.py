"""One round of an exchange: a header that all ranks wait for, and messages that travel on."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_efficient._shared.errors import LossScaleError
from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.gradients.exchange import decode
from lightning_efficient.compression.kernels import Code, Criterion, Kernels
from lightning_efficient.compression.kernels.choice import KernelChoice
from lightning_efficient.compression.kernels.sample import Case
from lightning_efficient.compression.parameters import own_values
from lightning_efficient.compression.settings import UpdateSettings, agree
from lightning_efficient.compression.timing import Timekeeper
from lightning_efficient.compression.wire.codec import Entries
from lightning_efficient.compression.wire.layout import Array, BucketGroup, to_device


class Header(NamedTuple):
    """What a rank tells all others before its messages. Its size never varies.

    Attributes:
        place: Which optimizer, parameters and round this is. Ranks that differ are out of step.
        steps: Optimizer steps since the last exchange.
        is_pausing: The rank is in ``synchronize``, and takes no more steps until all others are.
        has_failed: The rank has an error for all ranks to raise.
        decay: A checksum of the weight decay in those steps. Only if ranks differ is it sent.
    """

    place: float
    steps: float
    is_pausing: float
    has_failed: float = 0.0
    decay: float = 0.0
    threshold: float = 0.0
    is_finite: float = 1.0
    entries: float = 0.0
    words: float = 0.0  # for the receiver


class EncodedArray:
    """The selected entries of one array, and their messages: one for each rank, or one for all."""

    def __init__(
        self, group: BucketGroup, criterion: Criterion, kernels: Kernels, density: float
    ) -> None:
        """``density`` is only a guess, by which room is made."""
        self._layout, self._criterion, self._kernels = group.layout, criterion, kernels
        capacity = min(int(1.5 * density * group.layout.length) + 1024, group.layout.length)
        selection = kernels.select(group, criterion, capacity)
        if (count := int(selection.bounds[-1])) > capacity:
            selection = kernels.select(group, criterion, count)
        self.is_finite = not selection.squared_norm.isnan()
        self.sent = Entries(*(each[:count] for each in selection.entries))
        self._counts: list[int] = selection.bounds.diff().tolist()
        self._messages = [selection.bounds.new_empty(0, dtype=torch.int32)] * len(self._counts)
        if self.is_finite:
            words, bounds = kernels.encode(selection, group.layout, criterion.encoding)
            sizes = bounds.diff().tolist()
            self._messages = list(words[: sum(sizes)].split(sizes))

    def message_for(self, rank: int) -> tuple[list[int], Tensor]:
        """The message's entries, words and threshold as integers, and the message."""
        index = rank if len(self._messages) > 1 else 0
        threshold = int(np.float32(self._criterion.magnitude).view(np.int32))
        return [self._counts[index], len(self._messages[index]), threshold], self._messages[index]

    def read(self, words: Tensor, starts: Array, descriptions: Array) -> Entries:
        """The messages that peers described so. Each one's positions follow the one before it."""
        counts, sizes, thresholds = descriptions.T
        code, words = Code(self._criterion.encoding, 1.0), words.to(self._layout.device)
        entries = decode(self._kernels, words, starts, sizes, counts, self._layout, code)
        if code.encoding == "sign":  # which stands for its own sender's threshold
            magnitudes = thresholds.astype(np.int32).view(np.float32).repeat(counts)
            entries.values.mul_(to_device(magnitudes, words.device))
        return entries


class Round:
    """Swaps the headers at once. Call ``start`` if they allow it, and ``receive`` later.

    Attributes:
        headers: Every rank's, in order.
    """

    def __init__(
        self, peers: Peers, header: Header, parts: Sequence[EncodedArray], *, to_itself: bool
    ) -> None:
        self._peers, self.parts = peers, parts
        self._is_read = peers.is_other | to_itself
        self._payloads = [self._payload(rank) for rank in range(peers.size)]
        header = header._replace(
            is_finite=all(part.is_finite for part in parts),
            entries=sum(len(part.sent.values) for part in parts),
        )
        self._sizes = np.array([sum(map(len, payload)) for payload in self._payloads])
        rows = np.array([header._replace(words=size) for size in self._sizes], np.float64)
        self.headers = list(map(Header._make, peers.swap_rows(torch.from_numpy(rows)).tolist()))

    def start(self) -> None:
        """Send the messages, without waiting for them."""
        self._incoming = np.array([header.words for header in self.headers], np.int64)
        data = torch.cat([piece for payload in self._payloads for piece in payload])
        self._words, self._work = self._peers.start_swap(data, self._sizes, self._incoming)
        self._payloads = []

    def wait(self) -> None:
        """Leave no collective unfinished. Raises if a peer has died."""
        self._peers.wait(self._work)

    def receive(self) -> list[Entries]:
        """For each part, what all senders selected from it."""
        self.wait()
        first = (self._incoming.cumsum() - self._incoming)[self._is_read]
        width = 3 * len(self.parts)
        index = to_device(first[:, None] + np.arange(width), self._words.device)
        tables = self._words[index].cpu().numpy().astype(np.int64).reshape(len(first), -1, 3)
        sizes = tables[:, :, 1]
        starts = (first + width)[:, None] + sizes.cumsum(axis=1) - sizes
        return [
            part.read(self._words, starts[:, column], tables[:, column])
            for column, part in enumerate(self.parts)
        ]

    def _payload(self, rank: int) -> list[Tensor]:
        """A table that describes each part's message, and then the messages."""
        if not self._is_read[rank]:
            return []
        device, described = self._peers.device, [part.message_for(rank) for part in self.parts]
        table = np.array([description for description, _ in described], np.int32).flatten()
        return [to_device(table, device), *(message.to(device) for _, message in described)]


class Coordinator:
    """Keeps the ranks on the same settings, kernels and exchange. Build it on all of them.

    Args:
        outline: Anything else that must be equal on all ranks.

    Attributes:
        buffer_bytes: This rank's share of what dense DDP would broadcast before each step.
    """

    def __init__(
        self,
        settings: UpdateSettings,
        peers: Peers,
        parameters: Collection[Tensor],
        outline: object,
    ) -> None:
        self.settings, self.peers = settings, peers
        kinds = {
            (each.device, torch.promote_types(own_values(each).dtype, torch.float32))
            for each in parameters
        }
        cases = (Case(*kind, False, settings.encoding, peers.size, False) for kind in kinds)
        self.kernels = KernelChoice(settings.kernels, cases)
        sizes = [(each.numel(), each.requires_grad) for each in parameters]
        agree(settings.describe(), (sizes, outline), self.kernels, peers.everyone)
        self.timing = Timekeeper("Update compression", peers, parameters)
        if settings.measure_link:
            self.timing.measure_link()
        self.buffer_bytes = 0
        self._failure: str | None = None

    @property
    def has_failed(self) -> bool:
        """Whether this rank has an error for all ranks to raise."""
        return self._failure is not None

    def fail(self, reason: str) -> None:
        """Have the next ``check`` raise ``LossScaleError``."""
        self._failure = self._failure or reason

    def check(self, headers: Sequence[Header]) -> None:
        """Raise, on all ranks alike, if their headers show that they cannot go on."""
        peer = "replica" if self.peers.is_grid else "rank"
        if failed := [rank for rank, header in enumerate(headers) if header.has_failed]:
            reasons, self._failure = self.peers.gather_json(self._failure), None
            raise LossScaleError(f"On {peer} {failed[0]}: {reasons[failed[0]]}")
        faults = [len({each.place for each in headers}) > 1, *(not h.is_finite for h in headers)]
        if self.peers.is_grid:  # a replica's ranks must fail together
            faults = self.peers.replica.any(faults).tolist()
        is_out_of_step, *are_broken = faults
        if is_out_of_step:
            raise RuntimeError(
                "The ranks have reached different exchanges of update compression. With several "
                "optimizers, all ranks must step each equally often, and all must thaw the same "
                "parameters on the same step."
            )
        if broken := [rank for rank, is_broken in enumerate(are_broken) if is_broken]:
            raise FloatingPointError(
                f"The weights of {peer} {broken[0]} are no longer finite, and were not exchanged. "
                "LossScalingPrecision or LossScaler skips the steps that cause this, in bf16 too. "
                "If the loss was rising, lower the learning rate or `outer_lr`."
            )
