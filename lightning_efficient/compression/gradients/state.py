"""The hook's state, which joins a ``Compressor`` to a model, its scaler and its optimizers."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_efficient._compat import fsdp, torch_ops
from lightning_efficient._shared.context import Footprint, Scaler, context_of, unwrap
from lightning_efficient._shared.machines import by_machine
from lightning_efficient._shared.optimizers import as_optimizers
from lightning_efficient._shared.peers import Peers, world_group
from lightning_efficient.compression.gradients import saving
from lightning_efficient.compression.gradients.buffers import BufferBroadcast
from lightning_efficient.compression.gradients.compressor import Compressor
from lightning_efficient.compression.gradients.optimizers import needs_of
from lightning_efficient.compression.gradients.reduction import Reduction
from lightning_efficient.compression.gradients.sharded import LocalShards, hybrid_sharding
from lightning_efficient.compression.gradients.slices import MachineSlices
from lightning_efficient.compression.gradients.spikes import SpikeClip
from lightning_efficient.compression.handle import CompressionHandle, Traffic, find_scaler
from lightning_efficient.compression.kernels import KernelName
from lightning_efficient.compression.kernels.choice import KernelChoice
from lightning_efficient.compression.levels import Level, LevelChoice
from lightning_efficient.compression.parameters import parameters_by_name, reducible
from lightning_efficient.compression.rules import ThresholdRule
from lightning_efficient.compression.settings import GradientSettings, Momentum, agree
from lightning_efficient.compression.timing import Timekeeper
from lightning_efficient.compression.wire.codec import Encoding

_DECLARED_AS = "Gradient compression"


class CompressionState(CompressionHandle):
    """The state of ``threshold_hook``. Build it on every rank: the ranks compare their settings.

    The settings are those of ``GradientCompression``. Give ``max_norm`` if you clip gradients.

    Args:
        model: The DDP model on which the hook is registered. Or a model that ``fully_shard`` has
            spread over several replicas, which needs no hook.
        scaler: The ``GradScaler`` in use, if any. A step by one that was not given is refused.
        process_group: Defaults to the DDP model's.
        optimizer: One or several, for the defaults that suit them. Any left out are found.
        idle: For a single process or replica, which has no hook: only save again what was loaded.
        may_discard: False promises a step for each finite gradient, which spares a copy.
    """

    def __init__(
        self,
        model: nn.Module,
        threshold: ThresholdRule | float | None = None,
        *,
        level: Level | Literal["auto"] | None = None,
        relative: bool | None = None,
        encoding: Encoding | None = None,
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
        may_discard: bool = True,
    ) -> None:
        settings = GradientSettings.from_arguments(locals())
        self._settings, optimizers = settings, as_optimizers(optimizer)
        context_of(model).require("Gradient compression")
        module, ddp = unwrap(model)
        scaler = find_scaler(model, scaler)
        _refuse_set_up(model, idle=idle)
        sharding = None if idle else hybrid_sharding(model, process_group)
        if sharding is None and ddp is None and not idle:  # the module inside DDP
            context_of(model).group = process_group or world_group()
        self._parameters = parameters_by_name(module)
        trainable = reducible(self._parameters, ddp)
        self._spikes = SpikeClip(settings.max_norm, len(optimizers))
        trained = [each for each in trainable.values() if each.requires_grad]
        device = next(iter(trained or trainable.values()), torch.empty(0)).device
        self._parts: LocalShards | MachineSlices | None
        if sharding is None:
            group = None if idle else process_group or context_of(model).group
            peers = by_machine(Peers(group, device), module)
            self._parts = MachineSlices(peers.replica, trainable) if peers.is_grid else None
        else:
            peers = Peers(sharding.replicate_group, device, sharding.shard_group)
            self._parts = LocalShards(sharding, trainable)
        if peers.is_grid:  # the compressor compares only the ranks that have the same part
            sizes = [each.numel() for each in trainable.values()]
            agree(settings.describe(), sizes, KernelChoice("torch", ()), peers.everyone)
        self._peers, needs = peers, needs_of(optimizers, trainable, settings)
        self._compressor = compressor = Compressor(
            settings,
            trainable if self._parts is None else self._parts.stand_ins,
            needs.relative,
            peers,
            idle=idle,
            has_unused=ddp is None or ddp.find_unused_parameters or ddp.static_graph,
            spikes=self._spikes,
        )
        self.timing = Timekeeper(_DECLARED_AS, peers, trainable.values())
        if settings.measure_link:
            self.timing.measure_link()
        dense_bytes = sum(peers.holders.dense_bytes(fsdp.local(each)) for each in trained)
        dense_seconds = self.timing.link.seconds(dense_bytes) if self.timing.link else 0.0
        self._levels = LevelChoice(settings.level, peers, dense_seconds)
        self._levels.optimizers, self._is_idle = needs.known_optimizers, idle
        self._follow_level()
        self._last_weights: saving.Fingerprints | None = None
        self._reduction = reduction = Reduction(
            model, trainable, self._parts, settings, compressor, self._levels, self.timing, scaler
        )
        self._buffers: BufferBroadcast | None = None
        if idle:
            reduction.remove()
            return
        self.watch(optimizers)
        if may_discard and not settings.is_lossless:
            reduction.discards.start()
        if ddp is not None:
            self._buffers = BufferBroadcast(ddp, peers.holders, reduction.meter)
        reduction.context.declare_memory(_DECLARED_AS, self._footprint)

    @property
    def settings(self) -> GradientSettings:
        """The arguments, with ``relative`` as the optimizers have decided it."""
        settings = copy.copy(self._settings)
        settings.relative = self._compressor.is_relative
        return settings

    @property
    def level(self) -> Level:
        """That of the next step, as far as is known."""
        return self._levels.level

    @property
    def last_step(self) -> Traffic | None:
        """Of the latest clean step, with the bytes of saves and buffers since the one before."""
        return self._reduction.meter.last_step

    @property
    def dense_bytes(self) -> int:
        return self._reduction.meter.dense_bytes

    @property
    def non_finite_parameters(self) -> list[str]:
        """The parameters that made the latest step non-finite on any rank."""
        return self._reduction.non_finite_parameters

    @property
    def steps(self) -> int:
        """Clean steps so far."""
        return self._compressor.steps

    @property
    def kernels(self) -> list[str]:
        """The sets of kernels in use, such as ``["triton"]``."""
        return self._compressor.kernels.names

    @property
    def has_adjusted_betas(self) -> bool:
        """Whether ``momentum="auto"`` has changed any update."""
        return self._reduction.optimizers.has_adjusted_betas

    @property
    def has_overflowed(self) -> bool:
        """Whether the latest backward pass was not finite on some rank."""
        return self._reduction.has_overflowed

    @property
    def is_shared(self) -> bool:
        has_whole = self._parts is None or self._parts.has_whole
        return self._compressor.is_shared and (has_whole or not self._compressor.residuals.names())

    def residual_norm(self) -> float:
        self._reduction.discards.settle()
        return self._compressor.residuals.norm()

    def residuals(self) -> dict[str, Tensor]:
        """This rank's unsent gradient, or its shard, by name. These are views: only read them."""
        self._reduction.discards.settle()
        residuals = self._compressor.residuals.by_name("residual")
        return residuals if self._parts is None else self._parts.unpadded(residuals)

    def watch(self, optimizers: Sequence[Optimizer]) -> None:
        self._reduction.optimizers.follow(optimizers, choose=False)

    def follow_clipping(self, optimizer: int, limit: float, *, by_value: bool) -> None:
        """Learn how the optimizer of this index clips, unless ``max_norm`` has said so."""
        self._spikes.follow(optimizer, limit, by_value=by_value)

    def turn_dense_on_refusal(self, listener: Callable[[ValueError], None]) -> None:
        """Under "auto", go on without compression where it would raise.

        DDP holds the listener for good, so that must not keep the model alive.
        """
        discards = self._reduction.discards

        def on_refusal(error: ValueError) -> None:
            discards.stop()
            listener(error)

        self._levels.on_refusal = on_refusal

    def follow_windows(self, ends_window: Callable[[], bool]) -> None:
        """Reduce a sharded model only when this says so, for a loop that sets no flag of FSDP2."""
        if self._reduction.replicas is not None:
            self._reduction.replicas.ends_window = ends_window

    def close_window(self) -> None:
        """Average what was put off for a last backward pass that never reached the model."""
        if self._reduction.replicas is not None:
            self._reduction.replicas.catch_up()

    def synchronize_buffers(self) -> None:
        """Send batch norm's statistics, for an evaluation that bypasses DDP. Call on all ranks."""
        if self._buffers is not None:
            self._buffers.catch_up()

    def detach(self) -> None:
        """Take off the hooks and move the state to the host, once the model is not trained."""
        self._reduction.remove()
        self._reduction.context.declare_memory(_DECLARED_AS, None)
        if self._buffers is not None:
            self._buffers.remove()

    def close(self) -> None:
        """Detach, and remember the weights to which the residual belongs, for ``take_over``."""
        self.detach()
        trained = self._compressor.residuals.names() or self._parameters
        self._last_weights = saving.fingerprints({n: self._parameters[n] for n in trained})

    def reduce(self, bucket: torch_ops.GradBucket) -> torch.futures.Future[Tensor]:
        """Take a bucket from DDP. All results are ready once the step's last has been taken."""
        return self._reduction.reduce(bucket)

    def all_ranks_call(self) -> bool:
        return self.is_shared or super().all_ranks_call()

    def state_dict(self, *, synchronize: bool = True) -> dict[str, Any]:
        """Return the state, the same on every rank. **Call this on all ranks.**

        Every rank first adopts the ranks' mean residual. That keeps the sum, makes the state
        independent of the number of ranks, and lets a resumed run match this one exactly.

        Args:
            synchronize: False communicates nothing, for use when other ranks may be gone. The
                result then lacks their residuals.
        """
        with self._reduction.discards.without_unapplied():
            if synchronize:
                with self._counting_as_save():
                    self._compressor.share()
            held, spikes = self._compressor.state_dict(), self._spikes.state_dict()
        return {
            "version": saving.FORMAT_VERSION,
            "shapes": saving.shapes_of(self._parameters),
            "spikes": spikes,
            "levels": self._levels.state_dict(),
            **(self._parts.joined(held, synchronize=synchronize) if self._parts else held),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = saving.checked_state(state, self._parameters)
        self._reduction.discards.take_back_unapplied()
        self._levels.load_state_dict(state["levels"])
        self._follow_level()
        self._compressor.load_state_dict(self._parts.own_part(state) if self._parts else state)
        self._spikes.load_state_dict(state["spikes"])

    def take_over(self, earlier: "CompressionState") -> None:
        then = earlier._last_weights
        now = saving.fingerprints({n: p for n, p in self._parameters.items() if n in (then or ())})
        if not self._peers.everyone.uncounted().any([now != then]).item():
            self.load_state_dict(earlier.state_dict())

    def _follow_level(self) -> None:
        if not self._is_idle:  # which hands on all that it loads, second moments included
            self._compressor.set_level(self._levels.level)

    def _footprint(self) -> Footprint:
        buffers = Footprint() if self._buffers is None else self._buffers.footprint()
        return Footprint(*map(sum, zip(self._reduction.footprint(), buffers, strict=True)))


def _refuse_set_up(model: nn.Module, *, idle: bool) -> None:
    if not idle and world_group() is None:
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
    if getattr(unwrap(model).ddp, "skip_all_reduce_unused_params", False):
        raise ValueError(
            "Gradient compression must see every bucket of a step, but DDP was given "
            "`skip_all_reduce_unused_params=True`. Remove it: unused parameters send nothing."
        )
