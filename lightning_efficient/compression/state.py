"""The owner of all that the hook remembers between steps."""

import copy
import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_efficient import _private
from lightning_efficient._context import Scaler, context_of, unwrap
from lightning_efficient.compression.buckets import BackwardPass
from lightning_efficient.compression.codec import Encoding
from lightning_efficient.compression.compressor import Compressor, Outcome, Overflow
from lightning_efficient.compression.control import Thresholds
from lightning_efficient.compression.discards import DiscardGuard
from lightning_efficient.compression.kernels import KernelName
from lightning_efficient.compression.kernels.choice import KernelChoice
from lightning_efficient.compression.kernels.sample import Case
from lightning_efficient.compression.optimizers import BetaOverride, relative_parameters
from lightning_efficient.compression.parameters import note_use, reducible
from lightning_efficient.compression.residuals import Residuals, as_real
from lightning_efficient.compression.rules import ThresholdRule
from lightning_efficient.compression.saving import FORMAT_VERSION, THRESHOLD_KINDS, checked_state
from lightning_efficient.compression.settings import Momentum, check_settings, refuse_disagreement
from lightning_efficient.compression.spikes import SpikeClip
from lightning_efficient.compression.transport import Transport


@dataclass(frozen=True)
class Traffic:
    """One rank's figures for one clean step. Its bytes include those of saves since the last."""

    threshold: float
    density: float
    sent_bytes: int
    dense_bytes: int

    @property
    def ratio(self) -> float:
        """How many times fewer bytes were sent than by dense DDP."""
        return self.dense_bytes / max(self.sent_bytes, 1)


class CompressionState:
    """The state of ``threshold_hook``. Build it on every rank: the ranks compare their settings.

    Args:
        model: The DDP model on which the hook is registered.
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

    Attributes:
        last_step: The ``Traffic`` of the latest clean step, or None before the first.
        steps: Clean steps so far.
        dense_bytes: What dense DDP would have sent from this rank; compare ``sent_bytes``.
        non_finite_parameters: The parameters that made the latest step non-finite on any rank.
    """

    _is_idle = False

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
    ) -> None:
        settings = check_settings(
            threshold, relative, encoding, warmup_steps, residual_clip, momentum, kernels, max_norm
        )
        self._optimizers = _as_optimizers(optimizer)
        module, ddp = unwrap(model)
        if scaler is not None and not hasattr(scaler, "get_scale"):
            raise TypeError(f"`scaler` must be a GradScaler or None, got {scaler!r}.")
        if not (self._is_idle or (dist.is_available() and dist.is_initialized())):
            raise RuntimeError(
                "CompressionState needs a process group. Call "
                "`torch.distributed.init_process_group` first, on every rank."
            )
        if getattr(ddp, "skip_all_reduce_unused_params", False):
            raise ValueError(
                "Gradient compression must see every bucket of a step, but DDP was given "
                "`skip_all_reduce_unused_params=True`. Remove it: unused parameters send nothing."
            )
        self.scaler, self._context = scaler, context_of(model)
        if ddp is None and not self._is_idle:  # the module inside DDP
            self._context.group = process_group or dist.group.WORLD
        # torch.compile adds a level to the names, and a checkpoint must not depend on it.
        parameters = {name.replace("_orig_mod.", ""): p for name, p in module.named_parameters()}
        trainable = reducible(parameters, ddp)
        trained = [parameter for parameter in trainable.values() if parameter.requires_grad]
        own_size = len(trained), sum(parameter.nbytes for parameter in trained)
        self._tensors, self._model_bytes = own_size if ddp is None else _private.reduced_size(ddp)
        self._parameters = parameters

        is_relative = relative_parameters(self._optimizers, trainable, settings)
        kinds = sorted(set(is_relative.values()), reverse=True)
        self.settings = settings._replace(relative=kinds[0]) if len(kinds) == 1 else settings
        device = next(iter(trained or parameters.values()), torch.empty(0)).device
        self._transport = Transport(process_group or self._context.group, device)
        outline = [(p.numel(), is_relative[name]) for name, p in trainable.items()]
        refuse_disagreement(self.settings, outline, self._transport)
        self._run_id = self._transport.gather_json(uuid.uuid4().hex)[0]

        ranks = self._transport.world_size
        may_skip = ddp is None or ddp.find_unused_parameters or ddp.static_graph
        cases = {
            Case(p.device, as_real(p).dtype, is_relative[name], encoding, ranks, may_skip): None
            for name, p in trainable.items()
            if p.requires_grad and not self._is_idle
        }
        self._kernels = KernelChoice(kernels, cases, self._transport)
        relative_names = {name for name, choice in is_relative.items() if choice}
        self._residuals = Residuals(trainable, relative_names, self._transport)
        # A sign carries one threshold, so an owner's must be larger to keep up with all ranks.
        rules = [settings.threshold, *(copy.deepcopy(settings.threshold) for _ in kinds[1:])]
        self._thresholds = {
            kind: Thresholds(rule, ranks if encoding == "sign" else 1)
            for kind, rule in zip(kinds, rules, strict=False)
        }
        self._spikes = SpikeClip(settings.max_norm, self._transport.rank)
        self._compressor = Compressor(
            settings,
            self._transport,
            self._kernels,
            self._residuals,
            self._thresholds,
            self._spikes,
        )
        self._transport.take_sent_bytes()

        self.steps = self.dense_bytes = self._sent_bytes = 0
        self.last_step: Traffic | None = None
        self.non_finite_parameters: list[str] = []
        self._has_overflowed = False
        self._limits: dict[int, float] = {}  # of the optimizers that are seen to clip, by index
        self._shared_at = 0  # the step at which all ranks last held the same state
        self._save_bytes = self._seen_tensors = 0
        self._backward: BackwardPass | None = None
        self._guard: DiscardGuard | None = None
        self._used: dict[str, Tensor] | None = {} if may_skip else None
        self._handles = [] if self._used is None else note_use(trainable, self._used)
        self._betas = BetaOverride(self._delayed_density)
        self.watch(self._optimizers)

    @property
    def sent_bytes(self) -> int:
        """What this rank has sent, with headers, warm-up, skipped steps and saves."""
        return self._sent_bytes

    @property
    def kernels(self) -> list[str]:
        """The sets of kernels in use, such as ``["triton"]``."""
        return self._kernels.names

    @property
    def has_adjusted_betas(self) -> bool:
        """Whether ``momentum="auto"`` has changed any update."""
        return self._betas.has_adjusted

    @property
    def has_overflowed(self) -> bool:
        """Whether the latest backward pass was not finite on some rank."""
        return self._has_overflowed

    @property
    def is_shared(self) -> bool:
        """Whether all ranks hold the same state, so that saving it needs no communication."""
        return self._shared_at == self.steps

    def residual_norm(self) -> float:
        """The Euclidean norm of this rank's residual."""
        return self._residuals.norm()

    def residuals(self) -> dict[str, Tensor]:
        """This rank's unsent gradient, by parameter name. These are views: do not change them."""
        return self._residuals.by_name("residual")

    def summary(self) -> str:
        """The bytes of the run so far, in one line."""
        sent, dense = self.sent_bytes / 2**20, self.dense_bytes / 2**20
        ratio = self.dense_bytes / max(self.sent_bytes, 1)
        return f"{sent:,.2f} MiB sent a rank, against {dense:,.2f} MiB dense ({ratio:,.0f}x fewer)"

    def watch(self, optimizers: Sequence[Optimizer]) -> None:
        """Apply ``momentum="auto"`` to optimizers that have replaced the first ones."""
        for optimizer in optimizers if self.settings.momentum == "auto" else ():
            self._betas.watch(optimizer)

    def follow_clipping(self, optimizer: int, limit: float, *, by_value: bool) -> None:
        """Learn how the optimizer of this index clips, unless ``max_norm`` has said so."""
        self._limits[optimizer] = limit * math.sqrt(self._model_bytes / 4) if by_value else limit
        # A spike is scaled down as a whole, which an optimizer that never clips must not feel.
        if self.settings.max_norm is None and len(self._limits) >= len(self._optimizers):
            self._spikes.follow(math.hypot(*self._limits.values()))

    def guard_discards(self) -> DiscardGuard:
        """From now on, report reduced gradients that no optimizer applies."""
        self._guard = self._guard or DiscardGuard(self._optimizers)
        return self._guard

    def detach(self) -> None:
        """Let go of the parameters and the optimizers, once the DDP model is no longer used."""
        for hooks in (self._betas, self._guard, *self._handles):
            if hooks is not None:
                hooks.remove()
        self._context.overflow_sources = ()

    @torch.no_grad()
    def reduce(self, bucket: _private.GradBucket) -> torch.futures.Future[Tensor]:
        """Take a bucket from DDP. All results are ready once the step's last has been taken."""
        backward, self._backward = self._backward or self._begin(), None  # None, if this raises
        # With `static_graph`, each bucket of the first step has index 0, and none is the last.
        if self.last_step is None:
            self._seen_tensors += len(bucket.parameters())
        is_last = bucket.is_last() or self._seen_tensors == self._tensors
        future = backward.add(bucket, is_last)
        if is_last:
            self._record(backward.finish(), backward.dense_bytes)
            backward.complete()
        else:
            self._backward = backward
        return future

    def all_ranks_call(self) -> bool:
        """Whether ``state_dict`` can synchronize, when the others might not call it."""
        return self.is_shared or self._transport.roll_call(self._run_id)

    def state_dict(self, *, synchronize: bool = True) -> dict[str, Any]:
        """Return the state, the same on every rank. **Call this on all ranks.**

        Every rank first adopts the ranks' mean residual. That keeps the sum, makes the state
        independent of the number of ranks, and lets a resumed run match this one exactly.

        Args:
            synchronize: False communicates nothing, for use when other ranks may be gone. The
                result then lacks their residuals.
        """
        if synchronize and not self.is_shared:  # averaging once more would round
            self._residuals.share()
            self._shared_at, sent = self.steps, self._transport.take_sent_bytes()
            self._sent_bytes += sent
            self._save_bytes += sent
        divisor = 1 if self.is_shared else self._transport.world_size
        held: dict[str, Any] = self._residuals.copies(divisor)
        held["thresholds"] = {
            THRESHOLD_KINDS[k]: t.state_dict() for k, t in self._thresholds.items()
        }
        return {
            "version": FORMAT_VERSION,
            "shapes": self._shapes(),
            "steps": self.steps,
            "spikes": self._spikes.state_dict(),
            "held": {kind: list(entries) for kind, entries in held.items()},
            **held,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from ``state``, which any number of ranks may have saved."""
        real_shapes = {name: as_real(p).shape for name, p in self._parameters.items()}
        state = checked_state(state, self._shapes(), real_shapes)
        self._residuals.load(state)
        self._spikes.load_state_dict(state["spikes"])
        self.steps = self._shared_at = state["steps"]
        for kind, thresholds in self._thresholds.items():
            thresholds.reset()
            # A relative threshold means nothing as an absolute one, nor the other way round.
            if saved := state["thresholds"].get(THRESHOLD_KINDS[kind]):
                thresholds.load_state_dict(saved)

    def take_over(self, earlier: "CompressionState") -> None:
        """Continue from an earlier DDP model's state, if its parameters were the same."""
        if earlier._shapes() == self._shapes():
            self.load_state_dict(earlier.state_dict())

    def _begin(self) -> BackwardPass:
        self._seen_tensors, scaler = 0, self.scaler or self._context.scaler
        if isinstance(scaler, GradScaler):  # whose `get_scale` would wait for the device
            scale = scaler.scale(torch.ones((), dtype=torch.float32, device=self._transport.device))
        else:
            number = 1.0 if scaler is None else float(scaler.get_scale())
            scale = torch.tensor(number, dtype=torch.float64, device="cpu")
        self._compressor.begin(self.steps, scale, self._used)
        compressor = self._compressor if self.steps >= self.settings.warmup_steps else None
        return BackwardPass(compressor, self._residuals, self._transport, self._model_bytes)

    def _record(self, outcome: Outcome | Overflow, dense_bytes: int) -> None:
        sent = self._transport.take_sent_bytes()
        self._sent_bytes += sent
        self.dense_bytes += dense_bytes
        self._has_overflowed = isinstance(outcome, Overflow)
        self.non_finite_parameters = [] if isinstance(outcome, Outcome) else [*outcome.parameters]
        self._context.overflow_sources = self.non_finite_parameters
        if isinstance(outcome, Outcome):
            self.last_step = Traffic(*outcome, sent + self._save_bytes, dense_bytes)
            self.steps, self._save_bytes = self.steps + 1, 0
        if self._guard is not None and self._has_overflowed:
            self._guard.forget()
        elif self._guard is not None and self.last_step and self.last_step.threshold:
            used = None if self._used is None else set(map(id, self._used.values()))
            self._guard.reduced(lambda parameter: used is None or id(parameter) in used)
        if self._used is not None:
            self._used.clear()

    def _shapes(self) -> dict[str, list[int]]:
        return {name: list(parameter.shape) for name, parameter in self._parameters.items()}

    def _delayed_density(self) -> float:
        """The latest density, or 1 where nothing is held back."""
        return self.last_step.density if self.last_step and self.last_step.threshold else 1.0


class IdleState(CompressionState):
    """The state of a single process, which sends nothing and saves what it has loaded."""

    _is_idle = True


def _as_optimizers(given: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    optimizers = list(given) if isinstance(given, Sequence) else [] if given is None else [given]
    if not all(hasattr(each, "param_groups") for each in optimizers):
        raise TypeError(f"`optimizer` must be an optimizer, a list of them or None, got {given!r}.")
    return optimizers
