"""torch's own communication hooks, with a count of what they send."""

from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd
from torch.nn.parallel import DistributedDataParallel

ONE_BUCKET = {"bucket_cap_mb": 4096}  # PowerSGD hangs on gloo with several


def register_peer(
    ddp: DistributedDataParallel,
    name: str,
    dense_steps: int = 2,
    group: dist.ProcessGroup | None = None,
) -> None:
    """``name`` is "no communication", "dense", "fp16" or "PowerSGD rank N".

    PowerSGD starts after ``dense_steps``. Two are the fewest that it allows.
    """
    if name == "no communication":
        ddp.register_comm_hook(None, debugging_hooks.noop_hook)
    elif name == "fp16":
        ddp.register_comm_hook(group, default_hooks.fp16_compress_hook)
    elif name.startswith("PowerSGD"):
        state = power_sgd.PowerSGDState(
            group,
            matrix_approximation_rank=int(name.split()[-1]),
            start_powerSGD_iter=dense_steps,
            min_compression_rate=1,
            orthogonalization_epsilon=1e-8,
        )
        ddp.register_comm_hook(state, power_sgd.powerSGD_hook)
    elif name != "dense":
        raise ValueError(f"There is no method {name!r}.")


def ddp_settings(name: str) -> dict[str, Any]:
    return ONE_BUCKET if name.startswith("PowerSGD") else {}


def dense_bytes(model: nn.Module) -> float:
    """What one rank sends in one ring all-reduce of the gradients."""
    return _ring_bytes(sum(parameter.nbytes for parameter in model.parameters()))


class Peer(Callback):
    """Registers a hook, which Lightning does not do on CPUs, and counts the bytes that it reduces.

    Attributes:
        sent_bytes: What a ring all-reduce sends from this rank, for all that the hook gave it.
        dense_bytes: The same for the whole gradient on every step.
    """

    def __init__(self, name: str, dense_steps: int) -> None:
        self._name, self._dense_steps = name, dense_steps
        self.sent_bytes = self.dense_bytes = 0.0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._group = dist.new_group()  # which tells the hook's collectives from Lightning's
        register_peer(trainer.strategy.model, self._name, self._dense_steps, self._group)
        self._all_reduce, dist.all_reduce = dist.all_reduce, self._counted_all_reduce

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.dense_bytes += dense_bytes(pl_module)
        if self._name == "dense":  # DDP's own all-reduce does not pass through Python
            self.sent_bytes = self.dense_bytes

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        dist.all_reduce = self._all_reduce

    def _counted_all_reduce(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("group") is self._group:
            self.sent_bytes += _ring_bytes(tensor.nbytes)
        return self._all_reduce(tensor, *args, **kwargs)


def _ring_bytes(size: int) -> float:
    ranks = dist.get_world_size()
    return 2 * (ranks - 1) / ranks * size
