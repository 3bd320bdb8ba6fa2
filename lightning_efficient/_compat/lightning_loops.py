"""The private names of a Trainer that the package calls or reads, each with its reason.

``tests/compat/test_private.py`` fails when one of them moves. ``namespaces.py`` overrides one more,
``Precision._clip_gradients``.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.plugins import Precision


def logger_step(trainer: Trainer) -> int:
    """The x-axis of ``self.log``. ``global_step`` leaves it when there are several optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def ends_window(trainer: Trainer) -> bool:
    """Whether Lightning steps the optimizer on this batch; a copy of its rule could drift."""
    return not trainer.fit_loop._should_accumulate()


def skips_backward(trainer: Trainer) -> bool:
    """In its last epoch, StochasticWeightAveraging turns off backward passes and ``zero_grad``."""
    return trainer.fit_loop._skip_backward


def ends_epoch(trainer: Trainer) -> bool:
    """``trainer.is_last_batch`` alone misses an epoch that ``limit_train_batches`` cuts short."""
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


STEP_RESULT = "_training_step"
"""The method of ``optimization_loop`` that calls the strategy, and refuses None among ranks."""


def optimization_loop(trainer: Trainer) -> object:
    """What runs a batch in automatic optimization."""
    return trainer.fit_loop.epoch_loop.automatic_optimization


def hide_loss(result: Any, *, keep_backward: bool) -> None:
    """Make what ``STEP_RESULT`` returned look like the result of None, to hooks and plugins."""
    result.loss = None
    if not keep_backward:
        result.closure_loss = None


def step_value(metric: object) -> Any:
    """What Lightning logs for a torchmetrics object on a step: the value of its latest call."""
    return getattr(metric, "_forward_cache", None)


def set_step_value(metric: Any, value: Any) -> None:
    """Replace ``step_value``."""
    metric._forward_cache = value


def step_arguments(trainer: Trainer, batch: Any, batch_idx: int) -> list[Any]:
    """What ``training_step`` receives: whether it gets ``batch_idx`` depends on its signature."""
    return list(trainer.fit_loop.epoch_loop._build_kwargs(OrderedDict(), batch, batch_idx).values())


def has_strategy_comm_hook(trainer: Trainer) -> bool:
    """``DDPStrategy`` keeps its ``ddp_comm_hook`` argument under no public name."""
    return getattr(trainer.strategy, "_ddp_comm_hook", None) is not None


ON_SIGTERM, ON_REQUEUE = "_sigterm_notifier_fn", "_slurm_sigusr_handler_fn"
"""The methods of ``signal_connector`` that Lightning registers as handlers."""

BROADCAST_SIGTERM = "_broadcast_sigterm_tensor"
"""The method by which the epoch's loop tells all ranks of a SIGTERM, since Lightning 2.5.2."""


def signal_connector(trainer: Trainer) -> Any:
    """What handles a Trainer's signals. ``trainer.received_sigterm`` has no setter."""
    return trainer._signal_connector


def run_step_hooks(plugin: Precision, module: LightningModule, optimizer: Any) -> None:
    """Call ``on_before_optimizer_step`` and clip, as Lightning's own scaling plugin does."""
    plugin._after_closure(module, optimizer)


def training_loaders(trainer: Trainer) -> list[Any]:
    """The loaders in use as a flat list; ``trainer.train_dataloader`` may be any nesting."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def distrust_length(trainer: Trainer) -> None:
    """Make this epoch's fetcher look one batch ahead, as it does when it knows no length.

    Lightning otherwise learns too late that a loader has ended early, and drops the open window.
    """
    fetcher: Any = trainer.fit_loop._data_fetcher
    if fetcher.length is None or fetcher.done or not hasattr(fetcher, "batches"):
        return
    fetcher.length = None
    try:
        fetcher.batches.append(next(fetcher))
    except StopIteration:
        trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True
