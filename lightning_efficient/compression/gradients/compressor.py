"""What compression keeps from step to step, and the course of a step at any level."""

import copy
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.gradients.exchange import Exchange, SizeEstimate
from lightning_efficient.compression.gradients.outcomes import CleanStep, Overflow, abandon
from lightning_efficient.compression.gradients.quantized import QuantizedStep
from lightning_efficient.compression.gradients.residuals import (
    Bucket,
    ResidualCopy,
    Residuals,
)
from lightning_efficient.compression.gradients.sparse import SparseStep
from lightning_efficient.compression.gradients.spikes import SpikeClip
from lightning_efficient.compression.kernels.choice import KernelChoice
from lightning_efficient.compression.kernels.sample import Case
from lightning_efficient.compression.levels import Level
from lightning_efficient.compression.parameters import as_real
from lightning_efficient.compression.settings import GradientSettings, agree
from lightning_efficient.compression.thresholds import Thresholds
from lightning_efficient.compression.wire.layout import ThresholdKind, to_device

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

    Attributes:
        is_plain: Whether a plain all-reduce will do, as ``check_if_plain`` has found.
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
        self._relative, self.is_plain = relative, False
        self._step: SparseStep | QuantizedStep | None = None
        self._loaded: Mapping[str, Any] | None = None  # until a step, for `make_relative`
        self._steps = 0
        self._shared_at = 0  # the step at which all ranks last held the same state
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
            self.level, self.is_plain = level, False
            self._lay_out()

    def check_if_plain(self) -> None:
        """At the dense level, free the residual once it is empty. Call it on all ranks."""
        if self.level == "dense" and not self.is_plain:
            self.is_plain = not self.peers.everyone.any([self.residuals.norm() > 0]).item()
            if self.is_plain:
                self.residuals.load({})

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
        self._step, self._factors = None, torch.empty(0, device="cpu")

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
        self._used, self._loaded = used, None
        if self.level == "sparse":
            state = self.residuals, self._thresholds, self._spikes, self._estimates, self._steps
            self._step = SparseStep(self._settings, self.peers, self.kernels, *state, used)
        else:
            self._step = QuantizedStep(self.peers, self._settings.kernels, self.level == "dense")
        if not isinstance(scale, Tensor):
            scale = torch.tensor(scale, dtype=torch.float64, device="cpu")
        device, world_size = self.peers.device, self.peers.size
        scale = scale.to(torch.float32 if device.type == "mps" else torch.float64)
        # Beyond this, the ranks' scaled sum could overflow after the residuals were committed.
        ceiling = torch.finfo(torch.float32).max / (4 * world_size) / scale.clamp(min=1)
        factors = torch.stack([unscale := 1 / scale, scale / world_size, unscale, ceiling])
        self._factors = to_device(factors.numpy(), device) if factors.is_cpu else factors

    def add(self, buckets: Sequence[Bucket], is_last: bool = True) -> None:
        """Take dense buckets of one device and dtype, the same ones on each step."""
        assert self._step is not None
        for group in self.residuals.groups_of(buckets):
            used, layout = None, group.layout
            if self._used is not None:  # DDP would discard what is sent for a parameter of no rank
                flags = [name in self._used for name in layout.names]
                used = self.peers.holders.any(flags).to(layout.device)
            self._step.add(group, self._factors.to(layout.device), used, is_last)

    def finish(
        self, others_are_finite: bool = True, around_commit: AroundCommit | None = None
    ) -> CleanStep | Overflow:
        """Turn gradients into residuals and messages into gradients.

        If any rank is not finite, fill the buffers that ``add`` took with NaN instead, so that a
        loss scaler skips the step on all ranks.
        """
        step, self._step = self._step, None
        assert step is not None
        exchanges: Sequence[Exchange] = step.exchanges
        if not (others_are_finite and (not exchanges or step.is_finite())):
            self.residuals.settle_seeds(keep=False)
            return abandon(exchanges, self.peers)
        with around_commit(exchanges) if around_commit and exchanges else nullcontext():
            self.residuals.settle_seeds(keep=True)
            outcome = step.commit() if exchanges else CleanStep()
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
        self._loaded, self.is_plain = state, False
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
