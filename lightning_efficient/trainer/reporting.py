"""Showing a piece's figures to loggers and to the callbacks that monitor them."""

import textwrap
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import fsspec
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger

from lightning_efficient.trainer import _private
from lightning_efficient.trainer.namespaces import Piece, is_instance, rank_zero_info
from lightning_efficient.trainer.summary_table import Summary

_SUMMARY = "summary/"
_SUMMARIES: WeakKeyDictionary[Trainer, Summary] = WeakKeyDictionary()  # `test` clears metrics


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
    """Give every logger preformatted text, in the best way that it has."""
    if not trainer.is_global_zero:
        return
    name = f"{tag.replace('/', '_')}.txt"
    for logger in trainer.loggers:
        if is_instance(logger, TensorBoardLogger):
            code_block = "\n".join(f"    {line}" for line in text.splitlines())
            logger.experiment.add_text(tag, code_block, _private.logger_step(trainer))
        elif is_instance(logger, WandbLogger):
            logger.log_text(tag, ["text"], [[text]], step=_private.logger_step(trainer))
        elif is_instance(logger, MLFlowLogger):  # whose hyperparameters are short and final
            logger.experiment.log_text(logger.run_id, text, name)
        elif folder := getattr(logger, "log_dir", None):
            with fsspec.open(f"{folder}/{name}", "w", encoding="utf-8") as file:
                print(text, file=file)
        else:  # the only text that every logger takes
            logger.log_hyperparams({tag: text})


def report_summary(trainer: Trainer, piece: Piece) -> None:
    """Print and log the figures of all pieces. Each calls this as ``fit`` ends; the first acts."""
    pieces = _pieces(trainer)
    if piece is not pieces[0]:
        return
    figures = (each._figures(trainer).items() for each in pieces)
    _SUMMARIES[trainer] = table = Summary((key, x) for some in figures for key, x in some)
    if not table:
        return
    scalars = {_SUMMARY + key: float(value) for key, value in table.items()}
    # These are all that comes back from the workers of `ddp_spawn`.
    trainer.callback_metrics.update(
        {tag: torch.tensor(x, dtype=torch.float64, device="cpu") for tag, x in scalars.items()}
    )
    for logger in trainer.loggers:
        logger.log_metrics(dict(scalars), step=_private.logger_step(trainer))
    report_text(trainer, _SUMMARY + "table", str(table))
    if all(each._enable_summary for each in pieces) and not trainer.barebones:
        rank_zero_info(f"\nlightning_efficient\n{textwrap.indent(str(table), '  ')}")


def summary(trainer: Trainer) -> Summary:
    """What the pieces gained in the Trainer's latest ``fit``, as a dict that prints as a table.

    It is empty until a ``fit`` has ended. Memory, bytes and times are this rank's.
    """
    if trainer in _SUMMARIES:
        return Summary(_SUMMARIES[trainer])
    tags = (tag for tag in trainer.callback_metrics if tag.startswith(_SUMMARY))
    return Summary(
        {tag.removeprefix(_SUMMARY): float(trainer.callback_metrics[tag]) for tag in tags}
    )


def report_layout(trainer: Trainer, piece: Piece) -> None:
    """Lay out the Custom Scalars tab. A run holds one layout, so the first piece writes for all."""
    pieces = _pieces(trainer)
    if piece is not pieces[0]:
        return
    layout = {
        section: {title: ["Multiline", list(tags)] for title, tags in charts.items()}
        for other in pieces
        for section, charts in other._charts.items()
    }
    for logger in trainer.loggers:
        if is_instance(logger, TensorBoardLogger):
            logger.experiment.add_custom_scalars(layout)


def _is_logged(trainer: Trainer) -> bool:
    interval: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return interval > 0 and (_private.logger_step(trainer) + 1) % interval == 0


def _pieces(trainer: Trainer) -> list[Piece]:
    candidates = [*trainer.callbacks, trainer.precision_plugin]  # type: ignore[attr-defined]
    # A subclass of the bases need not be one of the package's pieces, which all have charts.
    return [each for each in candidates if isinstance(each, Piece) and each._charts]
