"""A small model with everything that makes the pieces interact, and any subset of them."""

import functools
import importlib

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from lightning_efficient import (
    ActivationCheckpointing,
    GradientAccumulator,
    GradientCompression,
    LossScalingPrecision,
)
from lightning_efficient.trainer.namespaces import Callback

PIECES = ("precision", "accumulation", "activations", "compression")


class StackHooks:
    """A batch is a number, from which data, size and dropout follow, so that resumes can match."""

    def __init__(self, overflow_at=None, learning_rate=0.01, depth=6):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 8))
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(8)
        self.overflow_at, self.learning_rate = overflow_at, learning_rate

    def on_before_batch_transfer(self, batch, dataloader_idx):
        index = self.trainer.fit_loop.batch_idx + 1 if self.trainer.training else 0
        torch.manual_seed(100 * index + self.global_rank)
        rows = torch.randn(200 - 30 * (index % 3) - 20 * self.global_rank, 8)
        return rows * torch.inf if (index, self.global_rank) == self.overflow_at else rows

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.norm(x)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch).float(), batch.flip(1))

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx), batch_size=1, sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.learning_rate)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def flat(self):
        return torch.cat([parameter.detach().flatten() for parameter in self.parameters()])


class Stack(StackHooks, L.LightningModule):
    pass


@functools.cache
def stack_of(namespace):
    return type("Stack", (StackHooks, importlib.import_module(namespace).LightningModule), {})


def pieces(names=PIECES, *others, reverse=False):
    """Trainer settings with the named pieces, followed by other callbacks."""
    callbacks = {
        "accumulation": GradientAccumulator(3, weight="samples"),
        "activations": ActivationCheckpointing(memory_budget="80%"),
        "compression": GradientCompression(),
    }
    chosen = [callback for name, callback in callbacks.items() if name in names]
    plugin = LossScalingPrecision(init_scale=256, growth_interval=2)
    return {
        "callbacks": [*(chosen[::-1] if reverse else chosen), *others],
        "plugins": plugin if "precision" in names else None,
    }


class SaveAfterBatch(Callback):
    def __init__(self, path, batch_idx):
        self.path, self.batch_idx = path, batch_idx

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx == self.batch_idx:
            trainer.save_checkpoint(self.path)
