"""Every private name of torch or Lightning that the package uses, each with its reason.

``tests/test_private.py`` fails when one of them moves.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def logger_step(trainer: "Trainer") -> int:
    """The x-axis of ``self.log``. ``global_step`` leaves it when there are several optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def ends_window(trainer: "Trainer") -> bool:
    """Whether Lightning steps the optimizer on this batch; a copy of its rule could drift."""
    return not trainer.fit_loop._should_accumulate()


def ends_epoch(trainer: "Trainer") -> bool:
    """``trainer.is_last_batch`` alone misses an epoch that ``limit_train_batches`` cuts short."""
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()
