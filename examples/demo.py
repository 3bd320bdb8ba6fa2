"""Train a small language model on two ranks with all four pieces, logging to TensorBoard."""

import argparse
import math
import sys
from pathlib import Path

import lightning as L
import torch
from lightning.fabric.utilities.warnings import disable_possible_user_warnings
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import ConcatDataset, DataLoader

from examples.language_model import (
    LanguageModel,
    byte_tokens,
    split_passages,
    standard_library_text,
)
from lightning_efficient import (
    ActivationCheckpointing,
    GradientAccumulator,
    GradientCompression,
    LossScalingPrecision,
)

CONTEXT, BATCH_SIZE, WINDOW, HELD_OUT = 64, 4, 2, 32
FEWEST_BYTES = 2 * HELD_OUT * CONTEXT + 1


class ValidationHistory(L.Callback):
    """Keeps each validation loss. The sanity check gives the one before training."""

    def __init__(self) -> None:
        self.losses: list[float] = []

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.losses.append(float(trainer.callback_metrics["loss/validation"]))


def read_text(path: Path | None) -> bytes:
    try:
        text = standard_library_text() if path is None else path.read_bytes()
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    if len(text) < FEWEST_BYTES:
        sys.exit(f"error: {path} has {len(text)} bytes; the demo needs at least {FEWEST_BYTES}")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: Python's standard library")
    parser.add_argument("--steps", type=int, default=60, help="optimizer steps")
    parser.add_argument("--logs", type=Path, default=Path("logs"), help="TensorBoard's folder")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    train, held_out = split_passages(byte_tokens(read_text(arguments.text)), CONTEXT, HELD_OUT)

    history = ValidationHistory()
    gpus = torch.cuda.device_count()
    disable_possible_user_warnings()
    L.seed_everything(0, verbose=False)
    trainer = L.Trainer(
        accelerator="cuda" if gpus else "cpu",
        devices=min(gpus, 2) or 2,
        strategy="ddp",
        plugins=[LossScalingPrecision(growth_interval=8)],  # short, so that it meets overflows
        callbacks=[
            GradientAccumulator(WINDOW),
            ActivationCheckpointing(memory_budget="70%"),
            GradientCompression(),
            history,
        ],
        logger=TensorBoardLogger(arguments.logs, "demo", default_hp_metric=False),
        log_every_n_steps=2,
        max_epochs=1,
        limit_train_batches=arguments.steps * WINDOW,
        val_check_interval=max(arguments.steps // 4, 1) * WINDOW,
        num_sanity_val_steps=-1,
        gradient_clip_val=1.0,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    needed = arguments.steps * WINDOW * BATCH_SIZE * trainer.world_size
    train = ConcatDataset([train] * math.ceil(needed / len(train)))  # a short text goes round again
    loaders = DataLoader(train, BATCH_SIZE, shuffle=True), DataLoader(held_out, HELD_OUT)
    trainer.fit(LanguageModel(context=CONTEXT), *loaders)

    if trainer.is_global_zero:
        print(
            f"\nValidation loss: {history.losses[0]:.2f} -> {history.losses[-1]:.2f}\n"
            f"See the charts:  {Path(sys.executable).with_name('tensorboard')} "
            f"--logdir {arguments.logs}"
        )


if __name__ == "__main__":
    main()
