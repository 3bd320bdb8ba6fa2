"""Compressed gradients in transformers' Trainer, which accumulates by tokens itself.

Run ``torchrun --nproc-per-node 2 -m examples.with_transformers``.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

import lightning_efficient as le
from examples.with_accelerate import padded_lines, small_llama


class Compress(TrainerCallback):
    """Add it with ``trainer.add_callback(Compress(trainer))``."""

    def __init__(self, trainer: Trainer, **settings: Any) -> None:
        self.trainer, self.settings = trainer, settings

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any
    ) -> None:
        trainer = self.trainer  # only by now has it wrapped the model in DDP
        self.compression = le.compress_gradients(
            trainer.model_wrapped,
            trainer.optimizer,
            scaler=trainer.accelerator.scaler,
            max_norm=args.max_grad_norm or None,
            **self.settings,
        )
        if state.global_step:  # a resumed run, whose checkpoint lies in `output_dir`
            self.compression.load_state_dict(torch.load(saved_at(args, state)))

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        saved = self.compression.state_dict()  # on all ranks, since it communicates
        if args.should_save:
            torch.save(saved, saved_at(args, state))


def saved_at(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}", "compression.pt")


def make_trainer(model: nn.Module, data: Dataset, **arguments: Any) -> Trainer:
    defaults = {
        "output_dir": "logs/with_transformers",
        "num_train_epochs": 1,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 3e-3,
        "use_cpu": not torch.cuda.is_available(),
        "ddp_backend": "nccl" if torch.cuda.is_available() else "gloo",
        "ddp_find_unused_parameters": False,
        "report_to": "none",
    }
    return Trainer(model, TrainingArguments(**defaults | arguments), train_dataset=data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=3200)
    trainer = make_trainer(small_llama(), padded_lines(parser.parse_args().lines))
    trainer.add_callback(callback := Compress(trainer))
    loss = trainer.train().training_loss
    trainer.accelerator.print(f"Loss {loss:.2f}; {callback.compression.summary()}")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
