"""One exchange of weight changes, in one round or two, as the sparse level routes gradients."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_efficient.compression.kernels import Criterion
from lightning_efficient.compression.thresholds import (
    Thresholds,
    sample_scores,
    threshold_for_density,
    typical_threshold,
)
from lightning_efficient.compression.updates.rounds import Coordinator, EncodedArray, Header, Round
from lightning_efficient.compression.updates.weights import SharedWeights
from lightning_efficient.compression.wire.codec import Entries
from lightning_efficient.compression.wire.layout import to_device


class ArrayUpdate(NamedTuple):
    """What an exchange does to one array, by offsets.

    Attributes:
        removed: What leaves this rank's residual. An owner's receipts count as negative.
        total: The sum over the ranks, in parts that all ranks apply in this order.
    """

    removed: list[Entries]
    total: list[Entries]


class UpdateExchange:
    """Call ``start``, then ``relay``, then ``finish``, with any number of steps in between.

    It only reads the weights, so one that is given up loses nothing.

    Args:
        rates: Each array's learning rate over the highest. Calibration keeps the thresholds in
            that proportion, or the slower parameters would never get their turn.
        number: How many exchanges came before, which varies the sample for calibration.
        calibrates: Find every threshold from a sample, rather than only when its control asks.

    Attributes:
        headers: Every rank's, from the first round.
        threshold: The senders', as a geometric mean.
        density: The fraction of entries that they sent.
        sent_bytes: By this rank so far.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        arrays: Sequence[SharedWeights],
        rates: Sequence[float],
        thresholds: Thresholds,
        header: Header,
        number: int,
        *,
        calibrates: bool,
    ) -> None:
        self._coordinator, self.arrays, self._rates = coordinator, list(arrays), rates
        self._thresholds, self._number, self._calibrates = thresholds, number, calibrates
        self._header, self.sent_bytes = header, 0
        self._results: list[ArrayUpdate] | None = None
        for array in self.arrays if header.steps else ():
            array.measure()
        self._round, self.threshold, self.density = self._announce(header.steps, as_owner=False)
        self.headers = self._round.headers

    @property
    def steps(self) -> int:
        """The most steps that any rank has taken since the exchange before."""
        return int(max(header.steps for header in self.headers))

    def agree_on_decay(self) -> None:
        """Ranks differ in it if one has skipped a step, or has left a parameter unused."""
        retained = [array.retained for array in self.arrays]
        if len({header.decay for header in self.headers}) > 1:
            before = self._coordinator.peers.sent_bytes
            mean = self._coordinator.peers.table(np.concatenate(retained)).mean(axis=0)
            self.sent_bytes += self._coordinator.peers.sent_bytes - before
            retained = np.split(mean, np.cumsum(list(map(len, retained)))[:-1])
        for array, factors in zip(self.arrays, retained, strict=True):
            array.begin_exchange(factors)

    def start(self) -> None:
        """Send this round's messages, without waiting for them."""
        before = self._coordinator.peers.sent_bytes
        self._round.start()
        self.sent_bytes += self._coordinator.peers.sent_bytes - before

    def relay(self) -> None:
        """With more than two ranks: add what arrived to the own shard, and send on from there."""
        if self._coordinator.peers.size <= 2 or self._results is not None:
            return
        self._results, earlier = [], []
        for array, part, (positions, values) in self._arrivals():
            layout = array.offer.group.layout
            positions = positions % layout.shard_length + layout.own_shard * layout.shard_length
            received = array.offer.by_offset(Entries(positions, values))
            array.measure()
            residual = array.residual
            earlier.append((residual, received.positions, residual[received.positions]))
            add_entries(residual, received, 1)
            returned = Entries(received.positions, -received.values)
            self._results.append(ArrayUpdate([array.offer.by_offset(part.sent), returned], []))
        try:
            self._round, _, _ = self._announce(self.steps, as_owner=True)
        finally:  # the receipts count when the exchange lands
            for residual, positions, values in earlier:
                residual[positions] = values
        self.start()

    def finish(self) -> list[ArrayUpdate]:
        """Wait for the last messages, and for those of the machine's other ranks."""
        return [
            ArrayUpdate(*([*map(array.offer.of_all_slices, each)] for each in result))
            for array, result in zip(self.arrays, self._own_results(), strict=True)
        ]

    def _own_results(self) -> list[ArrayUpdate]:
        self.relay()
        if self._results is None:
            results = []
            for array, part, received in self._arrivals():
                sent, theirs = array.offer.by_offset(part.sent), array.offer.by_offset(received)
                is_first = self._coordinator.peers.rank == 0
                results.append(ArrayUpdate([sent], [sent, theirs] if is_first else [theirs, sent]))
            return results
        for result, (array, part, sums) in zip(self._results, self._arrivals(), strict=True):
            own_start = array.offer.group.layout.own_shard * array.offer.group.layout.shard_length
            own = Entries(part.sent.positions + own_start, part.sent.values)
            result.removed.append(array.offer.by_offset(own))
            result.total.append(array.offer.by_offset(sums))
        return self._results

    def _arrivals(self) -> list[tuple[SharedWeights, EncodedArray, Entries]]:
        return list(zip(self.arrays, self._round.parts, self._round.receive(), strict=True))

    def _announce(self, steps: float, *, as_owner: bool) -> tuple[Round, float, float]:
        """Select, and swap headers. Returns the round, its threshold and its density."""
        coordinator, control = self._coordinator, self._thresholds.of(as_owner)
        # An early exchange, as for validation, sends in proportion, and so adds no bytes.
        share = min(steps / coordinator.settings.sync_every, 1.0)
        wanted, threshold = control.wanted_density * share, control.threshold
        for array in self.arrays:
            array.offer.refresh()
        criteria = [self._criterion(array, threshold, as_owner) for array in self.arrays]
        is_calibrated = self._calibrates or control.needs_calibration
        if is_calibrated or not steps:
            threshold = self._calibrate(criteria, wanted) if steps else math.inf
            pairs = zip(criteria, self._rates, strict=True)
            criteria = [each._replace(threshold=threshold * rate) for each, rate in pairs]
        parts = [
            EncodedArray(
                array.offer.group,
                criterion,
                coordinator.kernels.for_layout(array.offer.group.layout),
                wanted,
            )
            for array, criterion in zip(self.arrays, criteria, strict=True)
        ]
        header = self._header._replace(
            place=self._header.place + as_owner,
            has_failed=coordinator.has_failed,
            threshold=threshold,
        )
        before = coordinator.peers.sent_bytes
        announced = Round(coordinator.peers, header, parts, to_itself=as_owner)
        self.sent_bytes += coordinator.peers.sent_bytes - before
        coordinator.check(announced.headers)

        ranks = coordinator.peers.size
        # An entry is offered by its owner, by all ranks but its owner, or by all.
        offers = 1 if as_owner else ranks - (ranks > 2)
        entries = sum(array.offer.group.layout.length for array in self.arrays)
        density = sum(each.entries for each in announced.headers) / max(offers * entries, 1)
        thresholds = [each.threshold for each in announced.headers]
        threshold = min(thresholds) and typical_threshold(thresholds)
        if min(each.steps for each in announced.headers) >= coordinator.settings.sync_every:
            self._thresholds.update(as_owner, threshold, density)
        return announced, threshold if math.isfinite(threshold) else 0.0, density

    def _criterion(self, array: SharedWeights, threshold: float, as_owner: bool) -> Criterion:
        # The kernels select from residual + factor x gradient, and here the residual is all.
        ceiling = torch.finfo(torch.float32).max / (4 * self._coordinator.peers.size)
        factors = to_device(np.array([0.0, 1.0, 1.0, ceiling]), array.offer.group.layout.device)
        return Criterion(threshold, self._coordinator.settings.encoding, factors, None, as_owner)

    def _calibrate(self, criteria: Sequence[Criterion], density: float) -> float:
        """From this rank's own sample, which saves a round trip."""
        if not criteria:
            return math.inf
        groups = [
            (array.offer.group, each) for array, each in zip(self.arrays, criteria, strict=True)
        ]
        scores = sample_scores(groups, density, self._number, self._coordinator.peers)
        scaled = [each / rate for each, rate in zip(scores, self._rates, strict=True)]
        return float(threshold_for_density(torch.cat(scaled), density)) or math.inf


def add_entries(array: Tensor, entries: Entries, factor: float) -> None:
    """Add ``factor`` times the entries, with the same result on every run."""
    if array.is_cpu:
        array.index_add_(0, *entries, alpha=factor)
    else:  # where `index_add_` would sum repeated offsets in any order
        array.index_put_((entries.positions,), entries.values * factor, accumulate=True)
