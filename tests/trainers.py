"""Quiet Trainers, in this process or on the ranks of ``tests.ranks``."""

import importlib

import torch.distributed as dist
from lightning.pytorch.loggers import Logger
from torch.utils.data import DataLoader

NAMESPACES = ("lightning.pytorch", "pytorch_lightning")


def make_trainer(ddp=None, namespace=NAMESPACES[0], **settings):
    """On a rank this uses DDP, with ``ddp`` as the keyword arguments of its strategy."""
    pl = importlib.import_module(namespace)
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "use_distributed_sampler": False,
    }
    if dist.is_available() and dist.is_initialized():
        strategy = pl.strategies.DDPStrategy(**(ddp or {}))
        defaults |= {"devices": dist.get_world_size(), "strategy": strategy}
    return pl.Trainer(**defaults | settings)


def loader(batches):
    """Serve ready-made batches as they are."""
    return DataLoader(batches, batch_size=None, collate_fn=_unchanged)


def _unchanged(batch):
    return batch


class MemoryLogger(Logger):
    """``history[tag]`` maps each logged step to its value.

    It repeats from run to run, because ``summary`` has a fit's last tags and ``times`` the rest.
    """

    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.history, self.summary, self.times = {}, {}, {}

    def log_metrics(self, metrics, step=None):
        for tag, value in metrics.items():
            table = self.times if tag.endswith("_ms") else self.history
            table = self.summary if tag.startswith("summary/") else table
            table.setdefault(tag, {})[step] = value

    def log_hyperparams(self, params):
        pass
