"""What the hook remembers between steps, and how that is saved."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, get_args

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_efficient._arguments import check_choice
from lightning_efficient._format import check_format
from lightning_efficient.compression.codec import Encoding
from lightning_efficient.compression.control import ThresholdControl
from lightning_efficient.compression.exchange import Network
from lightning_efficient.compression.ledger import Ledger
from lightning_efficient.compression.momentum import BetaOverride, Momentum
from lightning_efficient.compression.rules import FixedThreshold, ThresholdRule
from lightning_efficient.compression.settings import check_settings

FORMAT_VERSION = 1
# With more than two ranks: how much denser an owner's broadcast of the sums may be than a message.
_OWNER_ALLOWANCE = 1.25


class Scaler(Protocol):
    def get_scale(self) -> float: ...


@dataclass(frozen=True)
class Traffic:
    """One rank's figures for one clean step."""

    threshold: float
    density: float
    sent_bytes: int
    dense_bytes: int

    @property
    def ratio(self) -> float:
        return self.dense_bytes / max(self.sent_bytes, 1)


class CompressionState:
    """The state of ``threshold_hook``. Build it on every rank: the ranks compare their settings.

    Args:
        model: The DDP model on which the hook is registered.
        threshold: A rule, a number (a fixed, absolute threshold), or None for the default rule.
        relative: Measure each entry against the running root mean square of its own gradient.
            None does so if ``optimizer`` is like Adam, unless the threshold starts from a given
            number or only signs are sent.
        encoding: How a value is sent: "exponent" (the nearest power of two), "sign" (plus or
            minus the threshold), "bfloat16" or "float32". Rounding errors stay in the residual.
        warmup_steps: How many steps to send uncompressed first.
        residual_clip: Bound the residual to this many thresholds, dropping the excess.
        scaler: The ``GradScaler`` in use, if any.
        process_group: Defaults to the DDP model's.
        optimizer: Pass it for the defaults that suit it. Adam trains far worse without them.
        momentum: "auto" adjusts the betas of an Adam or AdamW ``optimizer`` to the residual's
            delay, during each update only. "keep" never touches it.

    Attributes:
        last_step: The ``Traffic`` of the latest clean step, or None before the first.
        steps: Clean steps so far.
        dense_bytes: What dense DDP would have sent from this rank; compare ``sent_bytes``.
        non_finite_parameters: The parameters that made the latest step non-finite on any rank.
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
        optimizer: Optimizer | None = None,
        momentum: Momentum = "auto",
    ) -> None:
        settings = check_settings(threshold, relative, encoding, warmup_steps, residual_clip)
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            raise TypeError(f"`optimizer` must be a torch optimizer or None, got {optimizer!r}.")
        self.settings = settings.suited_to([optimizer] if optimizer else [])
        if not isinstance(model, nn.Module):
            raise TypeError(f"`model` must be the DDP model, got {model!r}.")
        if scaler is not None and not hasattr(scaler, "get_scale"):
            raise TypeError(f"`scaler` must be a GradScaler or None, got {scaler!r}.")
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "CompressionState needs a process group. Call "
                "`torch.distributed.init_process_group` first, on every rank."
            )
        may_skip_parameters, ignored = True, set()
        if isinstance(model, DistributedDataParallel):
            _refuse_unsupported(model)
            may_skip_parameters = model.find_unused_parameters or model.static_graph
            ignored = model.parameters_to_ignore
            process_group = process_group or model.process_group
            model = model.module
        check_choice("momentum", momentum, get_args(Momentum))

        self.scaler = scaler
        self.network = Network(process_group)
        self._refuse_disagreement()
        self.ledger = Ledger(model, bool(self.settings.relative))
        self._reset_thresholds()
        self.steps = self.dense_bytes = 0
        self._shared_at = -1  # the step at which all ranks last held the same state
        self.last_step: Traffic | None = None
        self.non_finite_parameters: list[str] = []
        self.last_names: list[Sequence[str]] = []  # of the parameters in the latest clean step
        self.pending: Any = None  # the step in flight, which belongs to the hook

        self.used: dict[str, Tensor] | None = {} if may_skip_parameters else None
        self._handles = [
            # A C callable, so that a model of many small tensors runs no Python for each.
            parameter.register_post_accumulate_grad_hook(partial(self.used.__setitem__, name))
            for name, parameter in self.ledger.parameters.items()
            if self.used is not None and parameter.requires_grad
        ]
        trained = [
            p for name, p in model.named_parameters() if p.requires_grad and name not in ignored
        ]
        self.trained_tensors = len(trained)
        self.trained_entries = sum(parameter.numel() for parameter in trained)
        self.scratch = torch.empty(0, dtype=torch.bool)
        self.betas = BetaOverride(self._delayed_density)
        if optimizer is not None and momentum == "auto":
            self.betas.watch(optimizer)

    @property
    def sent_bytes(self) -> int:
        """What this rank has sent during backward passes, headers and warm-up included."""
        return self.network.sent_bytes

    def residual_norm(self) -> float:
        """The Euclidean norm of this rank's residual."""
        norms = [torch.linalg.vector_norm(array) for array in self.ledger.arrays("residual")]
        return float(torch.linalg.vector_norm(torch.stack(norms))) if norms else 0.0

    def summary(self) -> str:
        sent, dense = self.sent_bytes / 2**20, self.dense_bytes / 2**20
        ratio = self.dense_bytes / max(self.sent_bytes, 1)
        return f"{sent:,.2f} MiB sent a rank, against {dense:,.2f} MiB dense ({ratio:,.0f}x fewer)"

    def detach(self) -> None:
        """Let go of the parameters and the optimizer, once the DDP model is no longer used."""
        self.betas.remove()
        for handle in self._handles:
            handle.remove()

    def state_dict(self, *, synchronize: bool = True) -> dict[str, Any]:
        """Return the state, the same on every rank. **Call this on all ranks.**

        Every rank first adopts the ranks' mean residual. That keeps the sum, makes the state
        independent of the number of ranks, and lets a resumed run match this one exactly.

        Args:
            synchronize: False communicates nothing, for use when other ranks may be gone. The
                result then lacks their residuals.
        """
        shared = self._shared_at == self.steps  # averaging once more would round
        saved: dict[str, dict[str, Tensor]] = {}
        for kind, tensors in self.ledger.by_name().items():
            if synchronize and not shared:
                for array in self.ledger.arrays(kind):
                    dist.all_reduce(array.div_(self.network.world_size), group=self.network.group)
            share = 1 if synchronize or shared or kind == "size" else self.network.world_size
            saved[kind] = {name: (tensors[name].cpu() / share) for name in sorted(tensors)}
        if synchronize:
            self._shared_at = self.steps
        return {
            "version": FORMAT_VERSION,
            "shapes": self.ledger.shapes,
            "steps": self.steps,
            "relative": self.settings.relative,
            "control": self.control.state_dict(),
            "owner_control": self.owner_control.state_dict(),
            **saved,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from ``state``, which any number of ranks may have saved."""
        check_format("GradientCompression", state, FORMAT_VERSION)
        ours, theirs = self.ledger.shapes, state["shapes"]
        for name in sorted(ours.keys() | theirs.keys()):
            if ours.get(name) != theirs.get(name):
                raise ValueError(
                    f"The compression state was saved for another model: parameter {name!r} is "
                    f"{theirs.get(name, 'absent')} there and {ours.get(name, 'absent')} here. "
                    "Resume with the same model, or load only the weights."
                )
        self.ledger.load(state)
        self.steps = self._shared_at = state["steps"]
        self._reset_thresholds()
        rule = self.settings.threshold
        # A saved threshold means nothing in other units, and must not override a fixed one.
        if state["relative"] == self.settings.relative and not isinstance(rule, FixedThreshold):
            self.control.load_state_dict(state["control"])
            self.owner_control.load_state_dict(state["owner_control"])

    def _reset_thresholds(self) -> None:
        self.control = ThresholdControl(self.settings.threshold)
        self.owner_control = ThresholdControl(self.settings.threshold, _OWNER_ALLOWANCE)

    def _delayed_density(self) -> float:
        """The latest density, or 1 where nothing is held back."""
        return self.last_step.density if self.last_step and self.last_step.threshold else 1.0

    def _refuse_disagreement(self) -> None:
        ours = self.settings.describe()
        everyone: list[Any] = [None] * self.network.world_size
        dist.all_gather_object(everyone, ours, group=self.network.group)
        for rank, theirs in enumerate(everyone):
            for name, first in everyone[0].items():
                if theirs[name] != first:
                    raise ValueError(
                        f"Ranks are configured differently: `{name}` is {first} on rank 0 and "
                        f"{theirs[name]} on rank {rank}. Give every rank the same settings."
                    )


def _refuse_unsupported(ddp: DistributedDataParallel) -> None:
    if getattr(ddp, "skip_all_reduce_unused_params", False):
        raise ValueError(
            "Gradient compression must see every bucket of a step, but DDP was given "
            "`skip_all_reduce_unused_params=True`. Remove it: unused parameters send nothing."
        )
