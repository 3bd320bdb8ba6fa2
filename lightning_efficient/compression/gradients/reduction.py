"""What happens at the end of each backward pass, under DDP or between FSDP2's replicas."""

import math
import weakref
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from lightning_efficient._compat import torch_ops, torch_wrappers
from lightning_efficient._shared.context import Footprint, Scaler, StepContext, context_of, unwrap
from lightning_efficient.compression.gradients.buckets import BucketQueue, TrafficMeter
from lightning_efficient.compression.gradients.compressor import Compressor
from lightning_efficient.compression.gradients.discards import DiscardTracker
from lightning_efficient.compression.gradients.optimizers import OptimizerWatch
from lightning_efficient.compression.gradients.outcomes import CleanStep, Overflow
from lightning_efficient.compression.gradients.sharded import (
    LocalShards,
    ReplicaHook,
    ShardedGradients,
)
from lightning_efficient.compression.gradients.slices import MachineSlices
from lightning_efficient.compression.levels import LevelChoice
from lightning_efficient.compression.parameters import note_use
from lightning_efficient.compression.settings import GradientSettings
from lightning_efficient.compression.step_hooks import refuse_unknown_scaler
from lightning_efficient.compression.thresholds import calibration_bytes
from lightning_efficient.compression.timing import Timekeeper

_BYTES_PER_SELECTED, _DENSE_BYTES, _QUANTIZED_BYTES = 24, 10, 6


class Reduction:
    """Feeds a model's gradients to a ``Compressor``, and follows them until they are applied.

    DDP's reducer holds this where the garbage collector cannot see it. So nothing here may keep the
    model alive, and the hooks on parameters and optimizers, which outlive a run, are weak.

    Attributes:
        has_overflowed: Whether the latest backward pass was not finite on some rank.
        non_finite_parameters: The parameters at fault.
        replicas: What takes the place of DDP's hook for a sharded model.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        parts: LocalShards | MachineSlices | None,
        settings: GradientSettings,
        compressor: Compressor,
        levels: LevelChoice,
        timing: Timekeeper,
        scaler: Scaler | None,
    ) -> None:
        module, ddp = unwrap(model)
        self._module, self._ddp = weakref.ref(module), None if ddp is None else weakref.ref(ddp)
        self._settings, self._compressor, self._timing = settings, compressor, timing
        self._scaler, self._levels = scaler, levels
        self._slices = parts if isinstance(parts, MachineSlices) else None
        # A LossScaler refers to its model, whose context shows it anyway.
        if scaler is self.context.scaler and not isinstance(scaler, GradScaler):
            self._scaler = None
        trained = [parameter for parameter in parameters.values() if parameter.requires_grad]
        own_size = len(trained), sum(parameter.nbytes for parameter in trained)
        self._tensors, self._model_bytes = (
            own_size if ddp is None else torch_wrappers.reduced_size(ddp)
        )
        self.meter, self.has_overflowed = TrafficMeter(), False
        self.non_finite_parameters: list[str] = []
        self._backward: BucketQueue | None = None
        self._passes = self._seen_tensors = 0
        self._used: dict[str, Tensor] | None = {} if compressor.has_unused else None
        self._handles = [] if self._used is None else note_use(parameters, self._used)
        self.optimizers = OptimizerWatch(
            parameters,
            settings,
            self._density,
            self._before_update,
            compressor.make_relative,
            levels,
        )
        self.discards = DiscardTracker(
            compressor,
            parameters,
            self.optimizers.stepped_names,
            self._is_joining,
            self._is_set_aside,
        )
        self.replicas: ReplicaHook | None = None
        if isinstance(parts, LocalShards) and self._used is not None:
            commit = self.discards.around_commit
            gradients = ShardedGradients(compressor, parameters, parts.stand_ins, commit)
            reduce = partial(self._reduce_shards, gradients)
            self.replicas = ReplicaHook(module, self._used, reduce, self.discards.before_adding)
            timing.watch_backward(module, trained)

    @property
    def context(self) -> StepContext:
        """The model's, or an empty one once the model has been freed."""
        return context_of(nn.Module() if (module := self._module()) is None else module)

    @torch.no_grad()
    def reduce(self, bucket: torch_ops.GradBucket) -> torch.futures.Future[Tensor]:
        """Take a bucket from DDP. All results are ready once the step's last has been taken."""
        backward, self._backward = self._backward or self._begin_buckets(), None  # if this raises
        # With `static_graph`, each bucket of the first step has index 0, and none is the last.
        if self.meter.last_step is None:
            self._seen_tensors += len(bucket.parameters())
        is_last = bucket.is_last() or self._seen_tensors == self._tensors
        with self._compressor.peers.stopwatch.working():
            future = backward.add(bucket, is_last)
            outcome = backward.finish(self.discards) if is_last else None
        if outcome is None:
            self._backward = backward
        else:
            self._record(outcome, backward.dense_bytes)
            backward.complete()
        return future

    def footprint(self) -> Footprint:
        """The device memory for a budget to allow for."""
        compressor, last_step = self._compressor, self.meter.last_step
        warmup_left = self._settings.warmup_steps - compressor.steps
        density = last_step.density if last_step and warmup_left < 0 else 0.0
        entries, needed, existing = compressor.residuals.sizes()
        if self._levels.is_dense_for_good and not compressor.residuals.names():
            return Footprint()
        # Room is made for a tenth of the entries at first. Tensor operators also need dense arrays.
        selected = min(max(math.ceil(15 * density), 1) / 10, 1)
        each = _BYTES_PER_SELECTED * selected + _DENSE_BYTES * ("torch" in compressor.kernels.names)
        each = (
            each if compressor.level == "sparse" else _QUANTIZED_BYTES * needed / (4 * entries or 1)
        )
        samples = [calibration_bytes(entries, aim) for aim in compressor.calibration_densities()]
        # Calibration and the copies wait for the last bucket, when the activations are gone.
        in_step = max([int(each * entries) + needed * self.discards.is_on, *samples])
        if self.replicas is not None:  # and so does all compression of shards
            return Footprint(needed, existing, in_step=in_step)
        # DDP rebuilds its buckets for the second step. Until the residuals have moved over, one
        # kind at a time, they hold on to the old buckets.
        at_start = 2 * self._model_bytes * (self._passes < 2 and warmup_left <= 1)
        slices = self._slices.working_bytes(self._model_bytes) if self._slices else 0
        in_backward = int(each * entries) + slices
        return Footprint(needed, existing, 0, in_backward, in_step + slices, at_start)

    def remove(self) -> None:
        """Leave the model and the optimizers as they were, and hold nothing on the device."""
        for hooks in (self.optimizers, self.discards, self.replicas, self._timing, *self._handles):
            if hooks is not None:
                hooks.remove()
        self._backward, self.context.overflow_sources = None, ()
        self._compressor.move_to_host()

    def _begin(self) -> bool:
        """Returns whether this step is simply averaged, though later ones may not be."""
        ddp = None if self._ddp is None else self._ddp()
        if ddp is not None and torch_wrappers.divides_by_active_ranks(ddp):
            raise ValueError(
                "Gradient compression divides by the number of all ranks, because what it sends "
                "stems from earlier steps too. Remove `divide_by_initial_world_size=False` from "
                "`ddp.join()`."
            )
        self.optimizers.search()
        self.discards.settle()
        self.meter.begin(self._compressor.peers.sent_bytes)
        self.optimizers.count_losses()
        self._compressor.set_level(self._levels.level)
        if self._levels.is_dense_for_good:
            self._compressor.check_if_plain()
        return self._levels.is_timing_dense or self._compressor.steps < self._settings.warmup_steps

    def _begin_buckets(self) -> BucketQueue:
        self._passes, self._seen_tensors = self._passes + 1, 0
        is_warmup = self._begin()
        self._compressor.begin(self._loss_scale(), self._used)
        return BucketQueue(self._compressor, self._slices, self._model_bytes, is_warmup=is_warmup)

    def _reduce_shards(
        self, gradients: ShardedGradients, used: dict[str, Tensor], may_compress: bool
    ) -> None:
        is_dense = self._begin() or self._compressor.is_plain or not may_compress
        if reduced := gradients.reduce(used, None if is_dense else self._loss_scale()):
            self._record(*reduced)

    def _loss_scale(self) -> Tensor | float:
        scaler = self._scaler or self.context.scaler
        if isinstance(scaler, GradScaler):  # whose `get_scale` would wait for the device
            device = self._compressor.peers.device
            return scaler.scale(torch.ones((), dtype=torch.float32, device=device))
        return 1.0 if scaler is None else float(scaler.get_scale())

    def _record(self, outcome: CleanStep | Overflow, dense_bytes: int) -> None:
        self.has_overflowed = isinstance(outcome, Overflow)
        is_warmup = self._compressor.steps <= self._settings.warmup_steps
        is_timed = not (self.has_overflowed or self._compressor.is_plain)  # DDP then waits, unseen
        self._timing.end_lap(int(is_timed), dense_bytes, is_warmup=is_warmup)
        if self._compressor.is_plain:
            self._timing.forget()
        elif is_timed and not is_warmup:
            self._levels.note_step(self._timing.latest)
        clean = outcome if isinstance(outcome, CleanStep) else None
        self.meter.end(self._compressor.peers.sent_bytes, dense_bytes, clean)
        self.non_finite_parameters = [*outcome.parameters] if isinstance(outcome, Overflow) else []
        self.context.overflow_sources = self.non_finite_parameters
        self.discards.end_pass()
        self.optimizers.expect_updates(is_finite=not self.has_overflowed)
        if self._used is not None:
            self._used.clear()

    def _before_update(self, parameters: Sequence[Tensor], skips: Tensor | None) -> None:
        refusal = None
        try:
            if not self._settings.is_lossless and (self._scaler or self.context.scaler) is None:
                refuse_unknown_scaler(
                    "mix gradients of different scales in its residual",
                    "`compress_gradients` or `CompressionState`",
                )
            self.discards.before_update(parameters, skips)
        except ValueError as error:
            refusal = error
        # Surgery may show in one shard only, and all ranks must turn dense together.
        is_joint = self.replicas is not None and self._levels.on_refusal and self.discards.is_on
        if is_joint and self._compressor.peers.replica.any([refusal is not None]).item():
            refusal = refusal or ValueError("The step applies copies of cleared gradients.")
        if refusal is not None:
            self._levels.refuse(refusal)

    def _density(self) -> float:
        """The latest density, or 1 where nothing is held back."""
        last_step = self.meter.last_step
        return last_step.density if last_step and last_step.threshold else 1.0

    def _is_set_aside(self, parameter: Tensor) -> bool:
        return any(each is parameter for each, _, _ in self.context.set_aside)

    def _is_joining(self) -> bool:
        ddp = None if self._ddp is None else self._ddp()
        return ddp is not None and torch_wrappers.is_joining(ddp)
