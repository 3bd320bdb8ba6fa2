"""The hook's state, which joins a ``Compressor`` to a model, its scaler and its optimizers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_efficient import _private
from lightning_efficient._context import Footprint, Scaler, context_of, unwrap
from lightning_efficient._sharding import named_parameters
from lightning_efficient.compression.buckets import BackwardPass
from lightning_efficient.compression.codec import Encoding
from lightning_efficient.compression.compressor import Compressor, Outcome, Overflow
from lightning_efficient.compression.discards import DiscardGuard, RepeatGuard
from lightning_efficient.compression.kernels import KernelName
from lightning_efficient.compression.optimizers import (
    as_optimizers,
    beta_changes,
    relative_parameters,
)
from lightning_efficient.compression.override import StepOverride
from lightning_efficient.compression.parameters import note_use, reducible
from lightning_efficient.compression.replicas import ReplicaHook, ShardedGradients, hybrid_sharding
from lightning_efficient.compression.rules import ThresholdRule
from lightning_efficient.compression.saving import FORMAT_VERSION, checked_state, shapes_of
from lightning_efficient.compression.settings import Momentum, check_settings
from lightning_efficient.compression.shards import Shards, meet_all_ranks
from lightning_efficient.compression.spikes import SpikeClip
from lightning_efficient.compression.timing import Timekeeper
from lightning_efficient.compression.traffic import Traffic, summarize

_DECLARED_AS = "Gradient compression"


class CompressionState:
    """The state of ``threshold_hook``. Build it on every rank: the ranks compare their settings.

    Args:
        model: The DDP model on which the hook is registered. Or a model that ``fully_shard`` has
            spread over several replicas, which needs no hook.
        threshold: A rule, a number (a fixed, absolute threshold), or None for the default rule.
        relative: Measure each entry against the running root mean square of its own gradient.
            None does so for the parameter groups that step like Adam, unless the threshold starts
            from a given number or only signs are sent.
        encoding: How a value is sent: "exponent" (the nearest power of two), "sign" (plus or
            minus the threshold), "bfloat16" or "float32". Rounding errors stay in the residual.
        warmup_steps: How many steps to send uncompressed first.
        residual_clip: Bound the residual to this many thresholds, dropping the excess.
        scaler: The ``GradScaler`` in use, if any.
        process_group: Defaults to the DDP model's.
        optimizer: One or several, for the defaults that suit them. Adam trains far worse without.
        momentum: "auto" adjusts the betas of Adam to the residual's delay, during each update
            only. "keep" never touches an optimizer.
        kernels: "triton" (GPUs), "numba" (CPUs), "torch" (any device), or "auto" for the fastest.
        max_norm: The norm to which you clip gradients, if you do. A rank then clips its own
            spikes before they enter its residual.
        measure_link: Time a few all-reduces before training, to estimate what dense DDP would
            wait. False spares their bytes, and gives no estimate and no verdict.
        idle: For a single process or replica, which has no hook: only save again what was loaded.

    Attributes:
        last_step: The ``Traffic`` of the latest clean step, or None before the first. Its bytes
            include those of saves since the step before.
        dense_bytes: What a dense all-reduce would have sent from this rank; compare ``sent_bytes``.
        checkpoint_bytes: The part of ``sent_bytes`` that saves have sent.
        non_finite_parameters: The parameters that made the latest step non-finite on any rank.
        timing: The time of the ``latest`` step and the ``mean``, beside dense DDP's.
    """

    def __init__(
        self,
        model: nn.Module,
        threshold: ThresholdRule | float | None = None,
        *,
        relative: bool | None = None,
        encoding: Encoding = "exponent",
        warmup_steps: int = 0,
        residual_clip: float | None = None,
        scaler: Scaler | None = None,
        process_group: dist.ProcessGroup | None = None,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        momentum: Momentum = "auto",
        kernels: KernelName = "auto",
        max_norm: float | None = None,
        measure_link: bool = True,
        idle: bool = False,
    ) -> None:
        settings = check_settings(
            threshold,
            relative,
            encoding,
            warmup_steps,
            residual_clip,
            momentum,
            kernels,
            max_norm,
            measure_link,
        )
        self._optimizers = as_optimizers(optimizer)
        context_of(model).require("Gradient compression")
        module, ddp = unwrap(model)
        if scaler is not None and not hasattr(scaler, "get_scale"):
            raise TypeError(f"`scaler` must be a GradScaler or None, got {scaler!r}.")
        if not (idle or (dist.is_available() and dist.is_initialized())):
            raise RuntimeError(
                "CompressionState needs a process group. Call "
                "`torch.distributed.init_process_group` first, on every rank."
                if dist.is_available()
                else f"CompressionState needs `torch.distributed`, and torch {torch.__version__} "
                "was built without it. Install a build that has it, or remove the compression."
            )
        if context_of(model).local_steps is not None:
            raise ValueError(
                "This model's updates are compressed, so no gradient is sent that gradient "
                "compression could act on. Keep one of the two."
            )
        if getattr(ddp, "skip_all_reduce_unused_params", False):
            raise ValueError(
                "Gradient compression must see every bucket of a step, but DDP was given "
                "`skip_all_reduce_unused_params=True`. Remove it: unused parameters send nothing."
            )
        self.scaler, self._context = scaler, context_of(model)
        sharding = None if idle else hybrid_sharding(model, process_group)
        if sharding is not None:
            process_group = sharding.replicate_group
        elif ddp is None and not idle:  # the module inside DDP
            self._context.group = process_group or dist.group.WORLD
        # torch.compile adds a level to the names, and a checkpoint must not depend on it.
        parameters = {n.replace("_orig_mod.", ""): p for n, p in named_parameters(module).items()}
        trainable = reducible(parameters, ddp)
        trained = [parameter for parameter in trainable.values() if parameter.requires_grad]
        own_size = len(trained), sum(parameter.nbytes for parameter in trained)
        self._tensors, self._model_bytes = own_size if ddp is None else _private.reduced_size(ddp)
        self._parameters = parameters

        relative_names = relative_parameters(self._optimizers, trainable, settings)
        is_mixed = 0 < len(relative_names) < len(trainable)
        self.settings = settings if is_mixed else settings._replace(relative=bool(relative_names))
        may_skip = ddp is None or ddp.find_unused_parameters or ddp.static_graph
        self._spikes = SpikeClip(settings.max_norm, len(self._optimizers))
        self._shards = None if sharding is None else Shards(sharding, trainable)
        everyone = None if sharding is None else meet_all_ranks(self.settings, trainable)
        self._compressor = Compressor(
            self.settings,
            trainable if self._shards is None else self._shards.stand_ins,
            relative_names,
            None if idle else process_group or self._context.group,
            has_unused=may_skip,
            spikes=self._spikes,
            shard_group=None if sharding is None else sharding.shard_group,
        )
        self._everyone = everyone or self._compressor.transport
        transports = self._compressor.transport, self._everyone
        self.timing = Timekeeper(_DECLARED_AS, *transports, trainable.values())
        if settings.measure_link:
            self.timing.measure_link()

        self.last_step: Traffic | None = None
        self.non_finite_parameters: list[str] = []
        self.dense_bytes = self.checkpoint_bytes = self._seen_tensors = 0
        self._reported_bytes = 0  # those of all steps so far, without the saves since a clean one
        self._has_overflowed = False
        self._backward: BackwardPass | None = None
        self._guard: DiscardGuard | None = None
        self._used: dict[str, Tensor] | None = {} if may_skip else None
        self._handles = [] if self._used is None else note_use(trainable, self._used)
        self._betas = StepOverride(partial(beta_changes, density=self._delayed_density))
        self._repeats = RepeatGuard() if settings.holds_back and not idle else None
        self.watch(self._optimizers)
        self._passes = 0
        self._replicas: ReplicaHook | None = None
        if self._shards is not None and self._used is not None:
            self._gradients = ShardedGradients(self._compressor, trainable, self._shards.stand_ins)
            self._replicas = ReplicaHook(module, self._used, self._reduce_shards)
            self.timing.watch_backward(module, trained)
        if not idle:
            self._context.declare_memory(_DECLARED_AS, self._footprint)

    @property
    def steps(self) -> int:
        """Clean steps so far."""
        return self._compressor.steps

    @property
    def sent_bytes(self) -> int:
        """What this rank has sent, with headers, warm-up, skipped steps and saves."""
        return self._compressor.transport.sent_bytes

    @property
    def kernels(self) -> list[str]:
        """The sets of kernels in use, such as ``["triton"]``."""
        return self._compressor.kernels.names

    @property
    def has_adjusted_betas(self) -> bool:
        """Whether ``momentum="auto"`` has changed any update."""
        return bool(self._betas.adjusted)

    @property
    def has_overflowed(self) -> bool:
        """Whether the latest backward pass was not finite on some rank."""
        return self._has_overflowed

    @property
    def is_shared(self) -> bool:
        """Whether all ranks hold the same state, so that saving it needs no communication."""
        compressor = self._compressor
        return compressor.is_shared and (self._shards is None or not compressor.residuals.names())

    def residual_norm(self) -> float:
        """The Euclidean norm of this rank's residual."""
        return self._compressor.residuals.norm()

    def residuals(self) -> dict[str, Tensor]:
        """This rank's unsent gradient, or its shard, by name. These are views: only read them."""
        residuals = self._compressor.residuals.by_name("residual")
        return residuals if self._shards is None else self._shards.unpadded(residuals)

    def summary(self) -> str:
        """The bytes of the run so far, in one line."""
        return summarize(self.sent_bytes, self.dense_bytes)

    def watch(self, optimizers: Sequence[Optimizer]) -> None:
        """Follow optimizers that have replaced the first ones, as for ``momentum="auto"``."""
        for optimizer in optimizers:
            if self._repeats is not None:
                self._repeats.watch(optimizer)
            if self.settings.momentum == "auto":
                self._betas.watch(optimizer)

    def follow_clipping(self, optimizer: int, limit: float, *, by_value: bool) -> None:
        """Learn how the optimizer of this index clips, unless ``max_norm`` has said so."""
        self._spikes.follow(optimizer, limit, by_value=by_value)

    def follow_windows(self, ends_window: Callable[[], bool]) -> None:
        """Reduce a sharded model only when this says so, for a loop that sets no flag of FSDP2."""
        if self._replicas is not None:
            self._replicas.ends_window = ends_window

    def close_window(self) -> None:
        """Average what was put off for a last backward pass that never reached the model."""
        if self._replicas is not None:
            self._replicas.catch_up()

    def guard_discards(self) -> DiscardGuard:
        """From now on, report reduced gradients that no optimizer applies."""
        self._guard = self._guard or DiscardGuard(self._optimizers)
        return self._guard

    def detach(self) -> None:
        """Let go of the parameters and the optimizers, once the model is no longer trained."""
        guards = self._guard, self._repeats
        for hooks in (self._betas, *guards, self._replicas, self.timing, *self._handles):
            if hooks is not None:
                hooks.remove()
        self._context.overflow_sources = ()
        self._context.declare_memory(_DECLARED_AS, None)

    @torch.no_grad()
    def reduce(self, bucket: _private.GradBucket) -> torch.futures.Future[Tensor]:
        """Take a bucket from DDP. All results are ready once the step's last has been taken."""
        backward, self._backward = self._backward or self._begin(), None  # None, if this raises
        # With `static_graph`, each bucket of the first step has index 0, and none is the last.
        if self.last_step is None:
            self._seen_tensors += len(bucket.parameters())
        is_last = bucket.is_last() or self._seen_tensors == self._tensors
        with self._compressor.transport.stopwatch.working():
            future = backward.add(bucket, is_last)
            outcome = backward.finish() if is_last else None
        if outcome is None:
            self._backward = backward
        else:
            self._record(outcome, backward.dense_bytes)
            backward.complete()
        return future

    def all_ranks_call(self) -> bool:
        """Whether ``state_dict`` can synchronize, when the others might not call it."""
        return self.is_shared or self._everyone.roll_call()

    def state_dict(self, *, synchronize: bool = True) -> dict[str, Any]:
        """Return the state, the same on every rank. **Call this on all ranks.**

        Every rank first adopts the ranks' mean residual. That keeps the sum, makes the state
        independent of the number of ranks, and lets a resumed run match this one exactly.

        Args:
            synchronize: False communicates nothing, for use when other ranks may be gone. The
                result then lacks their residuals.
        """
        if synchronize:
            before = self.sent_bytes
            self._compressor.share()
            self.checkpoint_bytes += self.sent_bytes - before
        held = self._compressor.state_dict()
        return {
            "version": FORMAT_VERSION,
            "shapes": shapes_of(self._parameters),
            "spikes": self._spikes.state_dict(),
            **(self._shards.joined(held, synchronize=synchronize) if self._shards else held),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from ``state``, which any number of ranks may have saved."""
        state = checked_state(state, self._parameters)
        self._compressor.load_state_dict(self._shards.own_part(state) if self._shards else state)
        self._spikes.load_state_dict(state["spikes"])

    def take_over(self, earlier: "CompressionState") -> None:
        """Continue from an earlier run's state, if its parameters were the same."""
        if shapes_of(earlier._parameters) == shapes_of(self._parameters):
            self.load_state_dict(earlier.state_dict())

    def _footprint(self) -> Footprint:
        is_compressing = self.steps > self.settings.warmup_steps
        density = self.last_step.density if self.last_step and is_compressing else 0.0
        footprint = self._compressor.footprint(density)
        if self._shards is not None:  # which are compressed once the activations are gone
            return footprint._replace(in_backward=0)
        if self._passes >= 2 or self.steps + 1 < self.settings.warmup_steps:
            return footprint
        # DDP rebuilds its buckets for the second step. Until the residuals have moved over, one
        # kind at a time, they hold on to the old buckets.
        return footprint._replace(at_start=2 * self._model_bytes)

    def _begin(self) -> BackwardPass:
        self._passes += 1
        self._seen_tensors, self._bytes_at_begin = 0, self.sent_bytes
        self._compressor.begin(self._loss_scale(), self._used)
        is_warmup = self.steps < self.settings.warmup_steps
        return BackwardPass(self._compressor, self._model_bytes, is_warmup=is_warmup)

    def _reduce_shards(self, used: dict[str, Tensor], may_compress: bool) -> None:
        self._bytes_at_begin = self.sent_bytes
        is_dense = not may_compress or self.steps < self.settings.warmup_steps
        if reduced := self._gradients.reduce(used, None if is_dense else self._loss_scale()):
            self._record(*reduced)

    def _loss_scale(self) -> Tensor | float:
        scaler = self.scaler or self._context.scaler
        if isinstance(scaler, GradScaler):  # whose `get_scale` would wait for the device
            device = self._compressor.transport.device
            return scaler.scale(torch.ones((), dtype=torch.float32, device=device))
        return 1.0 if scaler is None else float(scaler.get_scale())

    def _record(self, outcome: Outcome | Overflow, dense_bytes: int) -> None:
        self.dense_bytes += dense_bytes
        self._has_overflowed = isinstance(outcome, Overflow)
        is_warmup = self.steps <= self.settings.warmup_steps
        self.timing.end_lap(0 if self._has_overflowed else 1, dense_bytes, is_warmup=is_warmup)
        if isinstance(outcome, Overflow):
            self.non_finite_parameters = [*outcome.parameters]
            self._reported_bytes += self.sent_bytes - self._bytes_at_begin
        else:
            self.last_step = Traffic(*outcome, self.sent_bytes - self._reported_bytes, dense_bytes)
            self.non_finite_parameters, self._reported_bytes = [], self.sent_bytes
        self._context.overflow_sources = self.non_finite_parameters
        if self._guard is not None and self._has_overflowed:
            self._guard.forget()
        elif self._guard is not None and self.last_step and self.last_step.threshold:
            used = None if self._used is None else set(map(id, self._used.values()))
            self._guard.reduced(lambda parameter: used is None or id(parameter) in used)
        if self._used is not None:
            self._used.clear()

    def _delayed_density(self) -> float:
        """The latest density, or 1 where nothing is held back."""
        return self.last_step.density if self.last_step and self.last_step.threshold else 1.0
