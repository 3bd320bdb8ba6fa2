"""One step of compression over all groups of buckets, in one round or two.

One or two ranks swap their messages. With more, a message to everyone would make a rank's traffic
grow with their number. So each entry goes to the owner of its shard, who adds it to its own
residual and then broadcasts what reaches a second threshold: a sparse reduce-scatter and
all-gather. Each of those rounds waits for the device once, after the last bucket.
"""

import copy
import math
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.gradients.exchange import Exchange, GroupExchange, SizeEstimate
from lightning_efficient.compression.gradients.outcomes import CleanStep, Overflow, abandon
from lightning_efficient.compression.gradients.quantized import QuantizedExchange
from lightning_efficient.compression.gradients.residuals import (
    Bucket,
    ResidualCopy,
    Residuals,
)
from lightning_efficient.compression.gradients.spikes import SpikeClip
from lightning_efficient.compression.kernels import INTO_RESIDUAL, Criterion
from lightning_efficient.compression.kernels.choice import KernelChoice
from lightning_efficient.compression.kernels.sample import Case
from lightning_efficient.compression.levels import Level
from lightning_efficient.compression.parameters import as_real
from lightning_efficient.compression.settings import GradientSettings, agree
from lightning_efficient.compression.thresholds import Thresholds, calibrate
from lightning_efficient.compression.wire.layout import Array, BucketGroup, ThresholdKind, to_device

AroundCommit: TypeAlias = Callable[[Sequence[Exchange]], AbstractContextManager[None]]
CountsSnapshot: TypeAlias = tuple[int, list[tuple[object, dict[str, Any]]]]
"""The count of steps, and the attributes of all else that a step moves besides the residuals."""


class Compressor:
    """Replaces buffers with the compressed mean of the ranks', and owns what is held back.

    Build it on all ranks. For each step, call ``begin``, ``add`` and ``finish``. Nothing is
    committed until every buffer on every rank has proved finite.

    Args:
        parameters: All that a bucket may hold. Kernels are chosen for those that require grad.
        relative: The names of those whose threshold is relative.
        peers: If they form a grid, ``parameters`` are this rank's slices, whose buffers are new on
            each step. A replica's ranks judge norms, densities and overflows as those of one model.
        idle: For a single process or replica, which can only load and save.
        has_unused: Whether ``begin`` will be told which parameters were used.
    """

    def __init__(
        self,
        settings: GradientSettings,
        parameters: Mapping[str, Tensor],
        relative: Container[str],
        peers: Peers,
        *,
        idle: bool = False,
        has_unused: bool = False,
        spikes: SpikeClip | None = None,
    ) -> None:
        self._settings, self._spikes = settings, spikes or SpikeClip(None, 0)
        self.peers, self.residuals = peers, Residuals(parameters, relative, peers)
        self._parameters, self._is_idle, self.has_unused = parameters, idle, has_unused
        self._thresholds: dict[ThresholdKind, Thresholds] = {}
        self._prepare(relative)
        self.level: Level = "sparse"
        self._relative, self._is_empty = relative, False
        self._exchanges: list[GroupExchange] = []
        self._quantized: list[QuantizedExchange] = []
        self._loaded: Mapping[str, Any] | None = None  # until a step, for `make_relative`
        self._steps = 0
        self._shared_at = 0  # the step at which all ranks last held the same state
        # By names, which all ranks share. Under DDP's `join`, their buffers change at other times.
        self._estimates: dict[tuple[object, ...], SizeEstimate] = {}

    @property
    def steps(self) -> int:
        """Clean steps so far."""
        return self._steps

    @property
    def is_shared(self) -> bool:
        """Whether all ranks hold the same state, so that one copy of it describes them all."""
        return self._shared_at == self._steps

    @property
    def is_relative(self) -> bool | None:
        """Whether all thresholds are relative, or None if only some are."""
        return None if len(self._thresholds) > 1 else "relative" in self._thresholds

    def make_relative(self, relative: Container[str]) -> None:
        """Change whose threshold is relative, between steps and on all ranks."""
        self._prepare(relative)
        self._relative = relative
        self._lay_out()

    def set_level(self, level: Level) -> None:
        """The same for the level. The residual stays, and leaves with the next messages."""
        if level != self.level:
            self.level, self._is_empty = level, False
            self._lay_out()

    def is_plain(self) -> bool:
        """Whether a plain all-reduce will do. The residual is then freed. Call it on all ranks."""
        if self.level == "dense" and not self._is_empty:
            self._is_empty = not self.peers.everyone.any([self.residuals.norm() > 0]).item()
            if self._is_empty:
                self.residuals.load({})
        return self._is_empty

    def mark(self) -> CountsSnapshot:
        """Where the thresholds and the counts stand."""
        parts = [part for each in self._thresholds.values() for part in each.moving_parts()]
        return self._steps, [(part, dict(vars(part))) for part in (self._spikes, *parts)]

    def rewind(self, copies: Mapping[str, ResidualCopy], mark: CountsSnapshot | None) -> None:
        """Swap the residuals with ``copies``, and go to ``mark`` if one is given."""
        self.residuals.swap(copies)
        self._shared_at = -1
        if mark is not None:
            self._steps, parts = mark
            for part, attributes in parts:
                vars(part).update(attributes)

    def move_to_host(self) -> None:
        """Free the device. A later step brings the residuals back."""
        self.residuals.settle_seeds(keep=False)
        self.residuals.park("cpu")
        self._exchanges, self._quantized, self._factors = [], [], torch.empty(0, device="cpu")

    def calibration_densities(self) -> list[float]:
        """What the senders will calibrate to on the next step, if they will."""
        senders = [thresholds.sender for thresholds in self._thresholds.values()]
        calibrating = (
            each for each in senders if each.needs_calibration and self.level == "sparse"
        )
        return [each.final_density for each in calibrating]

    def begin(self, scale: Tensor | float = 1.0, used: Container[str] | None = None) -> None:
        """``scale`` is the loss scale, and ``used`` this rank's parameters that got a gradient."""
        self.residuals.settle_seeds(keep=False)  # in case the previous step raised
        self._used, self._exchanges, self._quantized, self._loaded = used, [], [], None
        if not isinstance(scale, Tensor):
            scale = torch.tensor(scale, dtype=torch.float64, device="cpu")
        device, world_size = self.peers.device, self.peers.size
        scale = scale.to(torch.float32 if device.type == "mps" else torch.float64)
        # Beyond this, the ranks' scaled sum could overflow after the residuals were committed.
        ceiling = torch.finfo(torch.float32).max / (4 * world_size) / scale.clamp(min=1)
        factors = torch.stack([unscale := 1 / scale, scale / world_size, unscale, ceiling])
        self._factors = to_device(factors.numpy(), device) if factors.is_cpu else factors

    def add(self, buckets: Sequence[Bucket], is_last: bool = True) -> None:
        """Take dense buckets of one device and dtype, the same ones on each step.

        Unless they are the last, or calibration must see them all, they start to travel at once.
        """
        for group in self.residuals.groups_of(buckets):
            used, layout = None, group.layout
            if self._used is not None:  # DDP would discard what is sent for a parameter of no rank
                flags = [name in self._used for name in layout.names]
                used = self.peers.any(flags).to(layout.device)
            factors = self._factors.to(layout.device)
            if self.level != "sparse":
                whole, is_dense = Criterion(0, "float32", factors, used), self.level == "dense"
                self._quantized.append(
                    QuantizedExchange(group, whole, self.peers, is_whole=is_dense)
                )
                continue
            control = self._thresholds[group.threshold_kind].sender
            criterion = Criterion(control.threshold, self._settings.encoding, factors, used)
            self._exchanges.append(exchange := self._exchange(group, criterion))
            self.residuals.seed(group, factors[INTO_RESIDUAL], self._used)
            if not (is_last or control.needs_calibration):
                exchange.send(early=self.peers.size > 1)

    def finish(
        self, others_are_finite: bool = True, around_commit: AroundCommit | None = None
    ) -> CleanStep | Overflow:
        """Turn gradients into residuals and messages into gradients.

        If any rank is not finite, fill the buffers that ``add`` took with NaN instead, so that a
        loss scaler skips the step on all ranks.
        """
        if self._quantized:
            return self._finish_quantized(others_are_finite, around_commit)
        senders, self._exchanges = self._exchanges, []
        is_finite = others_are_finite and (not senders or self._encode_without_spikes(senders))
        if not is_finite:
            self.residuals.settle_seeds(keep=False)
            return abandon(senders, self.peers)
        with around_commit(senders) if around_commit and senders else nullcontext():
            self.residuals.settle_seeds(keep=True)
            outcome = self._commit_rounds(senders) if senders else CleanStep()
        self._steps += 1
        return outcome

    def share(self) -> None:
        """Adopt the ranks' mean residual, which keeps the sum. Call it on all ranks."""
        if not self.is_shared:  # averaging once more would round
            self.residuals.share()
            self._shared_at = self._steps

    def state_dict(self) -> dict[str, Any]:
        """The whole state after ``share``. Before it, the other ranks' residuals count as zero."""
        divisor = 1 if self.is_shared else self.peers.size
        held: dict[str, Any] = self.residuals.copies(divisor)
        held["thresholds"] = {kind: each.state_dict() for kind, each in self._thresholds.items()}
        return {"steps": self._steps, "held": {kind: [*held[kind]] for kind in held}, **held}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a ``state`` that has passed ``saving.checked_state``."""
        self.residuals.load(state)
        self._loaded, self._is_empty = state, False
        self._steps = self._shared_at = state["steps"]
        for kind, thresholds in self._thresholds.items():
            thresholds.reset()
            # A relative threshold means nothing as an absolute one, nor the other way round.
            if saved := state["thresholds"].get(kind):
                thresholds.load_state_dict(saved)

    def _lay_out(self) -> None:
        self.residuals.make_relative(self._relative if self.level == "sparse" else ())
        if self._loaded is not None:
            self.load_state_dict(self._loaded)

    def _finish_quantized(
        self, others_are_finite: bool, around_commit: AroundCommit | None
    ) -> CleanStep | Overflow:
        exchanges, self._quantized = self._quantized, []
        for each in exchanges:
            each.relay()
        flags = torch.stack([each.is_finite().to(self.peers.device) for each in exchanges])
        if not self.peers.replica.table([others_are_finite and bool(flags.all())]).all():
            return abandon(exchanges, self.peers)
        with around_commit(exchanges) if around_commit else nullcontext():
            for each in exchanges:
                each.commit()
        self._steps += 1
        return CleanStep()

    def _prepare(self, relative: Container[str]) -> None:
        settings, parameters, ranks = self._settings, self._parameters, self.peers.size
        alike = settings.encoding, ranks, self.has_unused
        cases = (
            Case(each.device, as_real(each).dtype, name in relative, *alike)
            for name, each in parameters.items()
            if each.requires_grad
        )
        may_be_sparse = not self._is_idle and settings.level not in ("quantized", "dense")
        self.kernels = KernelChoice(settings.kernels, cases if may_be_sparse else ())
        outline = [(each.numel(), name in relative) for name, each in parameters.items()]
        agree(settings.describe(), outline, self.kernels, self.peers)
        kinds: set[ThresholdKind] = {
            "relative" if name in relative else "absolute" for name in parameters
        }
        self._thresholds = {kind: each for kind, each in self._thresholds.items() if kind in kinds}
        for kind in sorted(kinds - self._thresholds.keys(), reverse=True):
            rule = copy.deepcopy(settings.threshold) if self._thresholds else settings.threshold
            # A sign carries one threshold, so an owner's must be larger to keep up with all ranks.
            self._thresholds[kind] = Thresholds(rule, ranks if settings.encoding == "sign" else 1)

    def _commit_rounds(self, senders: Sequence[GroupExchange]) -> CleanStep:
        outcome, owners = self._decode_and_commit(senders), senders
        self._spikes.record(self._norms)
        if self.peers.size > 2:
            owners = [self._as_owner(sender) for sender in senders]
            self._encode(owners)
            self._decode_and_commit(owners)
        if (limit := self._settings.residual_clip) is not None:
            for both in zip(senders, owners, strict=True):
                both[0].clip_residual(limit * max(each.criterion.threshold for each in both))
        return outcome

    def _exchange(self, group: BucketGroup, criterion: Criterion) -> GroupExchange:
        if (key := (criterion.as_owner, *group.layout.names)) not in self._estimates:
            self._estimates[key] = SizeEstimate(group.layout.length)
        kernels = self.kernels.for_layout(group.layout)
        return GroupExchange(group, criterion, kernels, self._estimates[key], self.peers)

    def _as_owner(self, sender: GroupExchange) -> GroupExchange:
        threshold = self._thresholds[sender.group.threshold_kind].owner.threshold
        criterion = sender.criterion._replace(threshold=threshold, as_owner=True)
        return self._exchange(sender.group, criterion)

    def _encode(self, exchanges: Sequence[GroupExchange]) -> None:
        """Encode all messages, and learn their sizes and whether their gradients are finite."""
        for kind, alike in _by_kind(exchanges).items():
            control = self._thresholds[kind].of(alike[0].criterion.as_owner)
            if control.needs_calibration:
                groups = [(each.group, each.criterion) for each in alike]
                density = control.wanted_density
                threshold = calibrate(groups, density, self._steps, self.peers)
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

    def _encode_without_spikes(self, senders: Sequence[GroupExchange]) -> bool:
        """Returns whether all ranks are finite."""
        while True:
            self._encode(senders)
            own = np.append(_squared_norms(senders), sum(e.group.layout.length for e in senders))
            whole = self.peers.replica.table(own).sum(axis=0)
            self._norms, entries = np.sqrt(whole[:-1]), int(whole[-1])
            if np.isnan(self._norms).any():
                return False
            clip = self._spikes.factor(self._norms, self.peers.rank, entries)
            if clip is None or not any(each.criterion.threshold for each in senders):
                return True
            self.residuals.settle_seeds(keep=False)
            for each in senders:
                factors = each.criterion.factors.clone()
                factors[INTO_RESIDUAL] *= clip
                each.restart(each.criterion._replace(factors=factors))
                self.residuals.seed(each.group, factors[INTO_RESIDUAL], self._used)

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
                self._thresholds[kind].update(as_owner, threshold, selected / offered)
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
