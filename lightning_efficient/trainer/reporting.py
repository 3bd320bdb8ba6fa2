"""Showing a piece's figures to loggers and to the callbacks that monitor them."""

import textwrap
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_efficient._compat import lightning_loops
from lightning_efficient.trainer.loggers import log_text, tolerating
from lightning_efficient.trainer.namespaces import Piece, is_instance, rank_zero_info
from lightning_efficient.trainer.summary_table import Summary

_SUMMARY = "summary/"
_SUMMARIES: WeakKeyDictionary[Trainer, Summary] = WeakKeyDictionary()  # `test` clears metrics


def is_reported(trainer: Trainer) -> bool:
    """Whether this batch's figures are wanted. Compute none otherwise.

    An epoch's last step counts, so that callbacks that monitor a tag at the epoch's end find it.
    """
    return lightning_loops.ends_window(trainer) and (
        _is_logged(trainer) or lightning_loops.ends_epoch(trainer)
    )


def report(trainer: Trainer, scalars: Mapping[str, float]) -> None:
    """Show ``scalars`` to monitoring callbacks and, at ``log_every_n_steps``, to the loggers."""
    tensors = {tag: torch.tensor(float(value), device="cpu") for tag, value in scalars.items()}
    trainer.callback_metrics.update(tensors)
    if _is_logged(trainer):
        trainer.logged_metrics.update(tensors)
        for logger in trainer.loggers:
            logger.log_metrics(dict(scalars), step=lightning_loops.logger_step(trainer))


def report_text(
    trainer: Trainer, tag: str, text: str, numbers: Mapping[str, float] | None = None
) -> None:
    """Log preformatted text. A logger that has no place for text gets ``numbers``, if any."""
    step = lightning_loops.logger_step(trainer)
    for logger in trainer.loggers if trainer.is_global_zero else ():
        with tolerating(logger, tag):
            if not log_text(logger, tag, text, step) and numbers:
                logger.log_metrics({f"{tag}/{key}": x for key, x in numbers.items()}, step=step)


def end_fit(trainer: Trainer) -> None:
    """Print and log the figures of all pieces. Each calls this, and the first call acts."""
    if trainer in _SUMMARIES:
        return
    pieces = _pieces(trainer)
    figures = (each._figures(trainer).items() for each in pieces)
    _SUMMARIES[trainer] = table = Summary((key, x) for some in figures for key, x in some)
    scalars = {_SUMMARY + key: float(value) for key, value in table.items()}
    # These are all that comes back from the workers of `ddp_spawn`.
    trainer.callback_metrics.update(
        {tag: torch.tensor(x, dtype=torch.float64, device="cpu") for tag, x in scalars.items()}
    )
    if not table or trainer.barebones or not all(each._enable_summary for each in pieces):
        return
    rank_zero_info(f"\nlightning_efficient\n{textwrap.indent(str(table), '  ')}")
    for logger in trainer.loggers:
        with tolerating(logger, "the summary"):
            logger.log_metrics(dict(scalars), step=lightning_loops.logger_step(trainer))
    report_text(trainer, _SUMMARY + "table", str(table))


def summary(trainer: Trainer) -> Summary:
    """What the pieces gained in the Trainer's latest ``fit``, as a dict that prints as a table.

    It is empty until that ``fit`` has ended. Memory, bytes and times are this rank's.
    """
    if trainer in _SUMMARIES:
        return Summary(_SUMMARIES[trainer])
    tags = (tag for tag in trainer.callback_metrics if tag.startswith(_SUMMARY))
    return Summary(
        {tag.removeprefix(_SUMMARY): float(trainer.callback_metrics[tag]) for tag in tags}
    )


def begin_fit(trainer: Trainer, piece: Piece) -> None:
    """Forget the last summary, and lay out the Custom Scalars tab. The first piece does the tab."""
    _SUMMARIES.pop(trainer, None)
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
    return interval > 0 and (lightning_loops.logger_step(trainer) + 1) % interval == 0


def _pieces(trainer: Trainer) -> list[Piece]:
    candidates = [*trainer.callbacks, trainer.precision_plugin]  # type: ignore[attr-defined]
    # A subclass of the bases need not be one of the package's pieces, which all have charts.
    return [each for each in candidates if isinstance(each, Piece) and each._charts]
