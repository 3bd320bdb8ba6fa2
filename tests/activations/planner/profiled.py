"""Peaks of real Trainer runs, by the profiler, and a model whose gradients weigh in them."""

import gc
from functools import partial

import lightning as L
import torch
from torch import nn

from benchmarks.activation_referee import peak_bytes
from tests.activations.models import Block, Stack, Task, fit

HEAVY_WIDTH = 64


class Heavy(Task):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(Stack(lambda: Block(nn.GELU(), width=HEAVY_WIDTH), depth=6))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def heavy_batches(count, rows=224):
    return [torch.randn(rows, HEAVY_WIDTH) for _ in range(count)]


def run_peak(task, batches, *callbacks, **settings):
    """All that ``fit`` allocates, planning included. The weights and the batches exist before."""
    gc.collect()
    # gloo's own thread would free the weights that DDP broadcasts, unseen by the profiler.
    settings["ddp"] = {"init_sync": False, **settings.get("ddp", {})}
    return peak_bytes(lambda: fit(task, batches, *callbacks, **settings))


class BatchPeaks(L.Callback):
    """Profiles the passes and the optimizer's step of some batches."""

    def __init__(self, every):
        self.every, self.seen = every, []

    def on_train_start(self, trainer, task):
        step = trainer.strategy.optimizer_step

        def profiled(*args, **kwargs):
            if trainer.global_step % self.every != 1:
                return step(*args, **kwargs)
            return self.seen.append(peak_bytes(partial(step, *args, **kwargs)))

        trainer.strategy.optimizer_step = profiled
