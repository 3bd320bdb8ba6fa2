"""What the pieces share about a training step: its loss scale, its fate and its logs."""

from collections.abc import Mapping, Sequence

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.strategies.xla import XLAStrategy

from lightning_efficient import _private

Charts = Mapping[str, Mapping[str, Sequence[str]]]
"""A piece's ``_charts`` attribute, for TensorBoard's Custom Scalars tab: section, title, tags."""


def loss_scale(trainer: Trainer) -> float:
    """The factor by which gradients are multiplied during backward, under any plugin."""
    plugin = trainer.precision_plugin
    if (scaler := getattr(plugin, "scaler", None)) is not None:
        return float(scaler.get_scale())
    return float(getattr(plugin, "loss_scale", 1.0))


def gradient_scale(trainer: Trainer) -> float:
    """The factor that ``.grad`` carries between a window's first backward pass and its step."""
    scale = getattr(trainer.precision_plugin, "gradient_scale", None)
    return loss_scale(trainer) if scale is None else float(scale)


def refuse_sharding(trainer: Trainer, piece: str) -> None:
    """Refuse strategies that own the gradients, and so their scaling and their reduction."""
    sharded = DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy | XLAStrategy
    if isinstance(trainer.strategy, sharded):
        raise ValueError(
            f"{piece} does not support {type(trainer.strategy).__name__}, which manages gradients "
            f"itself. Use `strategy='ddp'` or a single device, or remove {piece}."
        )


def refuse_duplicate(trainer: Trainer, callback: object) -> None:
    """Two callbacks of one kind would each apply their effect."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    if sum(isinstance(other, type(callback)) for other in callbacks) > 1:
        raise ValueError(f"The Trainer has more than one {type(callback).__name__}. Keep one.")


def all_ranks_are_saving(trainer: Trainer) -> bool:
    """Whether ``state_dict`` may communicate. After a failure or a signal, it would stall."""
    return not (trainer.interrupted or _private.in_requeue_handler())


def overflow_sources(trainer: Trainer) -> list[str]:
    """The parameters that first went non-finite, if a hook has since spread that to the rest."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if names := getattr(getattr(callback, "state", None), "non_finite_parameters", None):
            return list(names)
    return []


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


def report_layout(trainer: Trainer, piece: object) -> None:
    """Lay out the Custom Scalars tab. A run holds one layout, so the first piece writes for all."""
    candidates = [*trainer.callbacks, trainer.precision_plugin]  # type: ignore[attr-defined]
    pieces = [candidate for candidate in candidates if hasattr(candidate, "_charts")]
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
    return [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
