"""The DDP communication hook, and the function that registers it."""

# No `from __future__ import annotations` here: DDP compares the hook's annotations with types.
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_efficient._compat.torch_ops import GradBucket
from lightning_efficient._shared.context import Scaler, context_of, unwrap
from lightning_efficient._shared.peers import is_single_process
from lightning_efficient.compression.gradients.state import CompressionState
from lightning_efficient.compression.handle import warn_of_idling


def threshold_hook(state: CompressionState, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    """Send only the entries that reach the threshold; keep the rest for later steps.

    Register it with ``ddp.register_comm_hook(CompressionState(ddp), threshold_hook)``.
    """
    return state.reduce(bucket)


def compress_gradients(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    scaler: Scaler | None = None,
    **settings: Any,
) -> CompressionState:
    """Send only the gradient entries that reach a threshold. Call it on every rank.

    Args:
        model: A DDP or Fabric module, or a LightningModule once its Trainer has wrapped it. Or one
            that ``fully_shard`` has spread over a (replicate, shard) mesh.
        optimizer: All that train the model. They decide the defaults, and Adam's betas are
            adjusted during each update. Any that you leave out are found.
        scaler: A ``GradScaler`` of your own. A ``LossScaler``, Fabric's scaler and a Trainer's
            are found without it.
        **settings: As for ``CompressionState``. Give ``max_norm`` if you clip gradients.

    Returns:
        The hook's state, to save with the model. With a single replica it does nothing.
    """
    ddp = unwrap(model).ddp
    sharding = context_of(model).look_for_sharding("`compress_gradients`")
    if ddp is None and sharding is None and not is_single_process():
        raise ValueError(
            "`compress_gradients` needs the model that DDP wraps. Pass what "
            "`DistributedDataParallel(...)` or `fabric.setup(...)` returned, or call `fully_shard` "
            "first; in a LightningModule, call it in `on_fit_start` with `strategy='ddp'`."
        )
    if ddp is None and (sharding is None or sharding.replicate_group is None):
        warn_of_idling("compress_gradients", model)
        return CompressionState(model, optimizer=optimizer, idle=True, **settings)
    state = CompressionState(model, optimizer=optimizer, scaler=scaler, **settings)
    if ddp is not None:
        register(ddp, state)
    return state


def register(ddp: DistributedDataParallel, state: CompressionState) -> None:
    """Register the hook, or leave no trace of ``state`` if DDP has one already."""
    try:
        ddp.register_comm_hook(state, threshold_hook)
    except RuntimeError as error:
        state.detach()
        raise ValueError(
            "Gradient compression needs DDP's only communication hook, but another is already "
            "registered. Remove one of them."
        ) from error
