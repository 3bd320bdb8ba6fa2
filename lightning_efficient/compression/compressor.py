"""One step of compression over all groups of buckets, in one round or two.

One or two ranks swap their messages. With more, a message to everyone would make a rank's traffic
grow with their number. So each entry goes to the owner of its shard, who adds it to its own
residual and then broadcasts what reaches a second threshold: a sparse reduce-scatter and
all-gather. Each of those rounds waits for the device once, after the last bucket.
"""

import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_efficient.compression.calibration import calibrate
from lightning_efficient.compression.control import Thresholds
from lightning_efficient.compression.exchange import Exchange, Forecast
from lightning_efficient.compression.kernels import INTO_RESIDUAL, Criterion
from lightning_efficient.compression.kernels.choice import KernelChoice
from lightning_efficient.compression.layout import Array, BucketGroup, to_device
from lightning_efficient.compression.residuals import Residuals
from lightning_efficient.compression.settings import Settings
from lightning_efficient.compression.spikes import SpikeClip
from lightning_efficient.compression.transport import Transport


class Outcome(NamedTuple):
    """What a clean step sent. A threshold of 0 held nothing back."""

    threshold: float = 0.0
    density: float = 1.0


class Overflow(NamedTuple):
    """A step that was not finite on some rank, and the compressed parameters at fault."""

    parameters: Sequence[str] = ()


class Compressor:
    """Call ``begin``, ``add`` for each group, and ``finish``.

    Nothing is committed until every group on every rank has proved finite.
    """

    def __init__(
        self,
        settings: Settings,
        transport: Transport,
        kernels: KernelChoice,
        residuals: Residuals,
        thresholds: Mapping[bool, Thresholds],
        spikes: SpikeClip,
    ) -> None:
        """``thresholds`` has those of relative parameters under True, the others' under False."""
        self._settings, self._transport, self._kernels = settings, transport, kernels
        self._residuals, self._thresholds, self._spikes = residuals, thresholds, spikes
        # By names, which all ranks share. Under DDP's `join`, their buffers change at other times.
        self._forecasts: dict[tuple[object, ...], Forecast] = {}
        self._exchanges: list[Exchange] = []

    def begin(self, step: int, scale: Tensor, used: Container[str] | None) -> None:
        """``scale`` is the loss scale, and ``used`` this rank's parameters that got a gradient."""
        self._residuals.settle_seeds(keep=False)  # in case the previous step raised
        self._step, self._used, self._exchanges = step, used, []
        scale, world_size = scale.double(), self._transport.world_size
        # Beyond this, the ranks' scaled sum could overflow after the residuals were committed.
        ceiling = torch.finfo(torch.float32).max / (4 * world_size) / scale.clamp(min=1)
        factors = torch.stack([unscale := 1 / scale, scale / world_size, unscale, ceiling])
        device = self._transport.device
        self._factors = to_device(factors.numpy(), device) if factors.is_cpu else factors

    def add(self, group: BucketGroup, is_last: bool) -> None:
        """Start sending a group while backward goes on, unless calibration must see them all."""
        used, layout = None, group.layout
        if self._used is not None:  # DDP would discard what is sent for a parameter of no rank
            flags = [name in self._used for name in layout.names]
            used = self._transport.any(flags).to(layout.device)
        control, factors = (
            self._thresholds[group.is_relative].sender,
            self._factors.to(layout.device),
        )
        criterion = Criterion(control.threshold, self._settings.encoding, factors, used)
        self._exchanges.append(exchange := self._exchange(group, criterion))
        self._residuals.seed(group, factors[INTO_RESIDUAL], self._used)
        if not (is_last or control.needs_calibration):
            exchange.send(early=self._transport.world_size > 1)

    def finish(self, others_are_finite: bool) -> Outcome | Overflow:
        """Turn gradients into residuals and messages into gradients.

        If any rank is not finite, make all gradients NaN instead, so that every optimizer skips
        the step.
        """
        senders, self._exchanges = self._exchanges, []
        if not senders:
            return Outcome() if others_are_finite else Overflow()
        is_finite = others_are_finite and self._encode_without_spikes(senders)
        self._residuals.settle_seeds(keep=is_finite)
        if not is_finite:
            return Overflow(self._abandon(senders))
        outcome, owners = self._decode_and_commit(senders), senders
        self._spikes.record(_norms(senders))
        if self._transport.world_size > 2:
            owners = [self._as_owner(sender) for sender in senders]
            self._encode(owners)
            self._decode_and_commit(owners)
        if (limit := self._settings.residual_clip) is not None:
            for both in zip(senders, owners, strict=True):
                both[0].clip_residual(limit * max(each.criterion.threshold for each in both))
        return outcome

    def _exchange(self, group: BucketGroup, criterion: Criterion) -> Exchange:
        layout = group.layout
        key = criterion.as_owner, *layout.names
        forecast = self._forecasts.setdefault(key, Forecast(layout.length))
        return Exchange(
            group, criterion, self._kernels.for_layout(layout), forecast, self._transport
        )

    def _as_owner(self, sender: Exchange) -> Exchange:
        threshold = self._thresholds[sender.group.is_relative].owner.threshold
        criterion = sender.criterion._replace(threshold=threshold, as_owner=True)
        return self._exchange(sender.group, criterion)

    def _encode(self, exchanges: Sequence[Exchange]) -> None:
        """Encode all messages, and learn their sizes and whether their gradients are finite."""
        for relative, alike in _by_kind(exchanges).items():
            control = self._thresholds[relative].of(alike[0].criterion.as_owner)
            if control.needs_calibration:
                groups = [(each.group, each.criterion) for each in alike]
                threshold = calibrate(groups, control.wanted_density, self._step, self._transport)
                for each in alike:
                    each.restart(each.criterion._replace(threshold=threshold))
        restarted = [True]
        while any(restarted):
            for each in exchanges:
                each.send(early=False)
            Exchange.swap_headers(exchanges)
            # The ceiling leaves room for the owners' sums, so only a sender's can end a step.
            if np.isnan(_norms(exchanges)).any() and not exchanges[0].criterion.as_owner:
                return
            restarted = [each.restart_if_full() for each in exchanges]

    def _encode_without_spikes(self, senders: Sequence[Exchange]) -> bool:
        """Returns whether all ranks are finite."""
        while True:
            self._encode(senders)
            if np.isnan(norms := _norms(senders)).any():
                return False
            holds_back = any(each.criterion.threshold for each in senders)
            if not holds_back or (clip := self._spikes.factor(norms)) is None:
                return True
            self._residuals.settle_seeds(keep=False)
            for each in senders:
                factors = each.criterion.factors.clone()
                factors[INTO_RESIDUAL] *= clip
                each.restart(each.criterion._replace(factors=factors))
                self._residuals.seed(each.group, factors[INTO_RESIDUAL], self._used)

    def _decode_and_commit(self, exchanges: Sequence[Exchange]) -> Outcome:
        """Commit a round, each group while the next still travels, and move its thresholds on."""
        for each in exchanges:
            each.send_rest()
        totals = []
        for relative, alike in _by_kind(exchanges).items():
            selected, offered = map(sum, zip(*map(Exchange.commit, alike), strict=True))
            threshold, as_owner = alike[0].criterion.threshold, alike[0].criterion.as_owner
            if offered:
                self._thresholds[relative].update(as_owner, threshold, selected / offered)
                totals.append((offered, selected, threshold if math.isfinite(threshold) else 0.0))
        if not totals:
            return Outcome()
        # With both kinds of threshold, that of more entries is reported.
        return Outcome(max(totals)[2], sum(t[1] for t in totals) / sum(t[0] for t in totals))

    def _abandon(self, senders: Sequence[Exchange]) -> list[str]:
        finite = {name: flag for each in senders for name, flag in each.abandon().items()}
        if not finite:
            return []
        at_fault = self._transport.any((~torch.stack([*finite.values()])).tolist()).tolist()
        return [name for name, flag in zip(finite, at_fault, strict=True) if flag]


def _norms(exchanges: Sequence[Exchange]) -> Array:
    """Each rank's gradient norm."""
    norms: Array = np.sqrt(np.sum([each.squared_norms() for each in exchanges], axis=0))
    return norms


def _by_kind(exchanges: Sequence[Exchange]) -> dict[bool, list[Exchange]]:
    kinds = sorted({each.group.is_relative for each in exchanges})
    return {kind: [each for each in exchanges if each.group.is_relative == kind] for kind in kinds}
