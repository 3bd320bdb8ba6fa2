"""torch's own communication hooks, with a count of what they send."""

from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd
from torch.nn.parallel import DistributedDataParallel

ONE_BUCKET = {"bucket_cap_mb": 4096}  # PowerSGD hangs on gloo with several


def register_peer(ddp: DistributedDataParallel, name: str) -> power_sgd.PowerSGDState | None:
    """``name`` is "no communication", "dense", "fp16" or "PowerSGD rank N"."""
    if name == "no communication":
        ddp.register_comm_hook(None, debugging_hooks.noop_hook)
    elif name == "fp16":
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif name.startswith("PowerSGD"):
        state = power_sgd.PowerSGDState(
            None,
            matrix_approximation_rank=int(name.split()[-1]),
            start_powerSGD_iter=2,  # the fewest dense steps that it allows
            min_compression_rate=1,
            orthogonalization_epsilon=1e-8,
        )
        ddp.register_comm_hook(state, power_sgd.powerSGD_hook)
        return state
    return None


def ddp_settings(name: str) -> dict[str, Any]:
    return ONE_BUCKET if name.startswith("PowerSGD") else {}


def dense_bytes(model: nn.Module) -> float:
    """What one rank sends in one ring all-reduce of the gradients."""
    ranks = dist.get_world_size()
    return 2 * (ranks - 1) / ranks * sum(parameter.nbytes for parameter in model.parameters())


class Peer(Callback):
    """Lightning ignores ``DDPStrategy(ddp_comm_hook=...)`` on CPUs."""

    def __init__(self, name: str) -> None:
        self.name = name

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._power = register_peer(trainer.strategy.model, self.name)

    def byte_ratio(self, steps: int) -> float:
        """Times fewer bytes than dense, over the whole run."""
        if self._power is None:
            return 2.0 if self.name == "fp16" else 1.0
        dense_steps = self._power.start_powerSGD_iter
        return steps / (dense_steps + (steps - dense_steps) / self._power.compression_stats()[0])
