"""One step at the sparse level over all groups of buckets, in one round or two.

One or two ranks swap their messages. With more, a message to everyone would make a rank's traffic
grow with their number. So each entry goes to the owner of its shard, who adds it to its own
residual and then broadcasts what reaches a second threshold: a sparse reduce-scatter and
all-gather. Each of those rounds waits for the device once, after the last bucket.
"""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.gradients.exchange import GroupExchange, SizeEstimate
from lightning_efficient.compression.gradients.outcomes import CleanStep
from lightning_efficient.compression.gradients.residuals import Residuals
from lightning_efficient.compression.gradients.spikes import SpikeClip
from lightning_efficient.compression.kernels import INTO_RESIDUAL, Criterion
from lightning_efficient.compression.kernels.choice import KernelChoice
from lightning_efficient.compression.settings import GradientSettings
from lightning_efficient.compression.thresholds import Thresholds, calibrate
from lightning_efficient.compression.wire.layout import Array, BucketGroup, ThresholdKind


@dataclass
class SparseStep:
    """Call ``add`` for each group, then ``is_finite`` and, if so, ``commit``.

    Attributes:
        estimates: By names, which all ranks share. Under DDP's ``join``, their buffers do not.
        number: Of this step, which varies the sample for calibration.
        used: This rank's parameters that got a gradient, or None for all.
        exchanges: The senders'.
    """

    settings: GradientSettings
    peers: Peers
    kernels: KernelChoice
    residuals: Residuals
    thresholds: Mapping[ThresholdKind, Thresholds]
    spikes: SpikeClip
    estimates: dict[tuple[object, ...], SizeEstimate]
    number: int
    used: Container[str] | None
    exchanges: list[GroupExchange] = field(default_factory=list)

    def add(self, group: BucketGroup, factors: Tensor, used: Tensor | None, is_last: bool) -> None:
        """Unless it is the last, or calibration must see all, it starts to travel at once."""
        control = self.thresholds[group.threshold_kind].sender
        criterion = Criterion(control.threshold, self.settings.encoding, factors, used)
        self.exchanges.append(exchange := self._exchange(group, criterion))
        self.residuals.seed(group, factors[INTO_RESIDUAL], self.used)
        if not (is_last or control.needs_calibration):
            exchange.send(early=self.peers.size > 1)

    def is_finite(self) -> bool:
        """Whether all ranks are. This encodes the messages, anew if a spike is clipped."""
        senders = self.exchanges
        while True:
            self._encode(senders)
            own = np.append(_squared_norms(senders), sum(e.group.layout.length for e in senders))
            whole = self.peers.replica.table(own).sum(axis=0)
            self._norms, entries = np.sqrt(whole[:-1]), int(whole[-1])
            if np.isnan(self._norms).any():
                return False
            clip = self.spikes.factor(self._norms, self.peers.rank, entries)
            if clip is None or not any(each.criterion.threshold for each in senders):
                return True
            self.residuals.settle_seeds(keep=False)
            for each in senders:
                factors = each.criterion.factors.clone()
                factors[INTO_RESIDUAL] *= clip
                each.restart(each.criterion._replace(factors=factors))
                self.residuals.seed(each.group, factors[INTO_RESIDUAL], self.used)

    def commit(self) -> CleanStep:
        """Apply the senders' messages, and run the owners' round if there is one."""
        senders = self.exchanges
        outcome, owners = self._decode_and_commit(senders), senders
        self.spikes.record(self._norms)
        if self.peers.size > 2:
            owners = [self._as_owner(sender) for sender in senders]
            self._encode(owners)
            self._decode_and_commit(owners)
        if (limit := self.settings.residual_clip) is not None:
            for both in zip(senders, owners, strict=True):
                both[0].clip_residual(limit * max(each.criterion.threshold for each in both))
        return outcome

    def _exchange(self, group: BucketGroup, criterion: Criterion) -> GroupExchange:
        if (key := (criterion.as_owner, *group.layout.names)) not in self.estimates:
            self.estimates[key] = SizeEstimate(group.layout.length)
        kernels = self.kernels.for_layout(group.layout)
        return GroupExchange(group, criterion, kernels, self.estimates[key], self.peers)

    def _as_owner(self, sender: GroupExchange) -> GroupExchange:
        threshold = self.thresholds[sender.group.threshold_kind].owner.threshold
        criterion = sender.criterion._replace(threshold=threshold, as_owner=True)
        return self._exchange(sender.group, criterion)

    def _encode(self, exchanges: Sequence[GroupExchange]) -> None:
        """Encode all messages, and learn their sizes and whether their gradients are finite."""
        for kind, alike in _by_kind(exchanges).items():
            control = self.thresholds[kind].of(alike[0].criterion.as_owner)
            if control.needs_calibration:
                groups = [(each.group, each.criterion) for each in alike]
                density = control.wanted_density
                threshold = calibrate(groups, density, self.number, self.peers)
                for each in alike:
                    each.restart(each.criterion._replace(threshold=threshold))
        restarted = [True]
        while any(restarted):
            for each in exchanges:
                each.send(early=False)
            GroupExchange.swap_headers(exchanges)
            # The ceiling leaves room for the owners' sums, so only a sender's can end a step.
            if np.isnan(_squared_norms(exchanges)).any() and not exchanges[0].criterion.as_owner:
                return
            restarted = [each.restart_if_full() for each in exchanges]

    def _decode_and_commit(self, exchanges: Sequence[GroupExchange]) -> CleanStep:
        """Commit a round, each group while the next still travels, and move its thresholds on."""
        for each in exchanges:
            each.send_rest()
        totals = []
        for kind, alike in _by_kind(exchanges).items():
            counts = np.sum([each.commit() for each in alike], axis=0)
            selected, offered = self.peers.replica.table(counts).sum(axis=0).tolist()
            threshold, as_owner = alike[0].criterion.threshold, alike[0].criterion.as_owner
            if offered:
                self.thresholds[kind].update(as_owner, threshold, selected / offered)
                totals.append((offered, selected, threshold if math.isfinite(threshold) else 0.0))
        if not totals:
            return CleanStep()
        # With both kinds of threshold, that of more entries is reported.
        return CleanStep(max(totals)[2], sum(t[1] for t in totals) / sum(t[0] for t in totals))


def _squared_norms(exchanges: Sequence[GroupExchange]) -> Array:
    """Of each rank's gradient."""
    squares: Array = np.sum([each.squared_norms() for each in exchanges], axis=0)
    return squares


def _by_kind(exchanges: Sequence[GroupExchange]) -> dict[ThresholdKind, list[GroupExchange]]:
    kinds = sorted({each.group.threshold_kind for each in exchanges})
    return {
        kind: [each for each in exchanges if each.group.threshold_kind == kind] for kind in kinds
    }
