"""``compress_updates``, for plain loops, Fabric and manual optimization."""

from collections.abc import Sequence

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from lightning_efficient._shared.context import Scaler
from lightning_efficient.compression.handle import warn_of_idling
from lightning_efficient.compression.kernels import KernelName
from lightning_efficient.compression.rules import ThresholdRule
from lightning_efficient.compression.settings import (
    SYNC_EVERY,
    Momentum,
    UpdateSettings,
)
from lightning_efficient.compression.updates.handle import UpdateHandle
from lightning_efficient.compression.wire.codec import Encoding


def compress_updates(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    threshold: ThresholdRule | float | None = None,
    sync_every: int = SYNC_EVERY,
    outer_lr: float | None = None,
    outer_momentum: float = 0.0,
    overlap: bool | int = True,
    encoding: Encoding = "exponent",
    momentum: Momentum = "auto",
    kernels: KernelName = "auto",
    measure_link: bool = True,
    scaler: Scaler | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> UpdateHandle:
    """Let each rank step alone, and exchange the largest weight changes every few steps.

    Call it on every rank, and call the handle's ``synchronize`` before you use the weights. The
    settings are those of ``UpdateCompression``.

    Args:
        model: A DDP, Fabric or plain module, or one that FSDP2 has sharded and replicated. DDP
            stops communicating, even if you pass the module inside it, and FSDP2 does so between
            the replicas.
        optimizer: All that train the model.
        scaler: A ``GradScaler`` of your own, so that the steps that it skips are counted. A
            ``LossScaler``, Fabric's scaler and a Trainer's are found without it.
        process_group: Defaults to the DDP model's, or else to all ranks. Not for a sharded model.
    """
    settings = UpdateSettings.from_arguments(locals())
    handle = UpdateHandle(model, optimizer, settings, scaler=scaler, process_group=process_group)
    if handle.is_idle:
        warn_of_idling("compress_updates", model)
    return handle
