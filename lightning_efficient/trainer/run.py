"""What every piece asks of a Trainer's run, and the set-ups that they all refuse."""

import inspect
from typing import Any

from lightning.pytorch import LightningModule, Trainer, strategies
from lightning.pytorch.strategies.xla import XLAStrategy
from torch.amp import GradScaler

from lightning_efficient._compat.fsdp import is_dtensor
from lightning_efficient._compat.torch_wrappers import stock_scaler
from lightning_efficient._shared.context import StepContext, context_of, unwrap
from lightning_efficient._shared.peers import world_group
from lightning_efficient._shared.sharding import (
    USE_FSDP2,
    named_parameters,
    refuse_tensor_parallelism,
)
from lightning_efficient.trainer.namespaces import Piece, is_instance
from lightning_efficient.trainer.unstepped import keep_unstepped_optimizers

_MANAGE_GRADIENTS = strategies.DeepSpeedStrategy, strategies.FSDPStrategy, XLAStrategy


def step_context(trainer: Trainer) -> StepContext:
    """The context of this run, with a stock plugin's ``GradScaler`` as its scaler.

    The strategy wraps the module after ``setup``, so call this in ``on_fit_start`` or later.
    """
    context = context_of(trainer.lightning_module)
    is_custom = trainer.world_size > 1 and unwrap(trainer.lightning_module).ddp is None
    if is_instance(trainer.strategy, strategies.ModelParallelStrategy):
        _refuse_whole_model(trainer)
        keep_unstepped_optimizers(trainer.strategy)
    context.group = world_group() if is_custom else None
    stock = stock_scaler(trainer.lightning_module)
    if stock is not None or isinstance(context.scaler, GradScaler):  # an earlier Trainer's
        context.scaler = stock
    return context


def all_ranks_are_saving(trainer: Trainer) -> bool:
    """Whether ``state_dict`` may communicate. After a failure on one rank, it would stall."""
    return not trainer.interrupted or trainer.received_sigterm


def refuse_strategy(trainer: Trainer, piece: str) -> None:
    """Refuse strategies that own the gradients, or that give several ranks the same batch."""
    strategy: Any = trainer.strategy
    if is_instance(strategy, *_MANAGE_GRADIENTS):
        raise ValueError(
            f"{piece} does not support {type(strategy).__name__}, which manages gradients itself. "
            f"Use `strategy='ddp'` or a single device, or remove {piece}. {USE_FSDP2}"
        )
    is_model_parallel = is_instance(strategy, strategies.ModelParallelStrategy)
    if is_model_parallel and (size := strategy.device_mesh["tensor_parallel"].size()) > 1:
        refuse_tensor_parallelism(piece, f"the strategy's `tensor_parallel_size` is {size}")


def refuse_duplicate(trainer: Trainer, callback: Piece) -> None:
    """Two callbacks of one kind would each apply their effect."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    if sum(isinstance(other, type(callback)) and not other._is_optional for other in callbacks) > 1:
        raise ValueError(f"The Trainer has more than one {type(callback).__name__}. Keep one.")


def takes_iterator(module: LightningModule) -> bool:
    """Whether ``training_step`` draws its own batches."""
    return "dataloader_iter" in inspect.signature(module.training_step).parameters


def _refuse_whole_model(trainer: Trainer) -> None:
    parameters = named_parameters(trainer.lightning_module).values()
    if trainer.world_size > 1 and not any(map(is_dtensor, parameters)):
        raise ValueError(
            "`configure_model` has sharded nothing, so under ModelParallelStrategy nothing would "
            "average the ranks' gradients. Call `fully_shard` there, or use `strategy='ddp'`."
        )
