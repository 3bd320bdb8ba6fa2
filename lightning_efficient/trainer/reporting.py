"""Showing a piece's figures to loggers and to the callbacks that monitor them."""

from collections.abc import Mapping

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_efficient.trainer import _private
from lightning_efficient.trainer.namespaces import Callback, Precision, is_instance


def is_reported(trainer: Trainer) -> bool:
    """Whether this batch's figures are wanted. Compute none otherwise.

    An epoch's last step counts, so that callbacks that monitor a tag at the epoch's end find it.
    """
    return _private.ends_window(trainer) and (_is_logged(trainer) or _private.ends_epoch(trainer))


def report(trainer: Trainer, scalars: Mapping[str, float]) -> None:
    """Show ``scalars`` to monitoring callbacks and, at ``log_every_n_steps``, to the loggers."""
    tensors = {tag: torch.tensor(float(value), device="cpu") for tag, value in scalars.items()}
    trainer.callback_metrics.update(tensors)
    if _is_logged(trainer):
        trainer.logged_metrics.update(tensors)
        for logger in trainer.loggers:
            logger.log_metrics(dict(scalars), step=_private.logger_step(trainer))


def report_text(trainer: Trainer, tag: str, text: str) -> None:
    """Show preformatted text in TensorBoard's Text tab."""
    code_block = "\n".join(f"    {line}" for line in text.splitlines())
    for logger in _tensorboards(trainer):
        logger.experiment.add_text(tag, code_block, _private.logger_step(trainer))


def report_layout(trainer: Trainer, piece: Callback | Precision) -> None:
    """Lay out the Custom Scalars tab. A run holds one layout, so the first piece writes for all."""
    candidates = [*trainer.callbacks, trainer.precision_plugin]  # type: ignore[attr-defined]
    pieces = [each for each in candidates if isinstance(each, Callback | Precision)]
    if piece is not pieces[0]:
        return
    layout = {
        section: {title: ["Multiline", list(tags)] for title, tags in charts.items()}
        for other in pieces
        for section, charts in other._charts.items()
    }
    for logger in _tensorboards(trainer):
        logger.experiment.add_custom_scalars(layout)


def _is_logged(trainer: Trainer) -> bool:
    interval: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return interval > 0 and (_private.logger_step(trainer) + 1) % interval == 0


def _tensorboards(trainer: Trainer) -> list[TensorBoardLogger]:
    return [logger for logger in trainer.loggers if is_instance(logger, TensorBoardLogger)]
