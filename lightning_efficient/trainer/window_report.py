"""The tags of a finished accumulation window."""

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_efficient._shared.context import context_of
from lightning_efficient._shared.gradients import gradient_values, optimized_parameters
from lightning_efficient.accumulation.parts import Splitter
from lightning_efficient.accumulation.window import Window
from lightning_efficient.trainer import reporting


def report_window(trainer: Trainer, window: Window, splitter: Splitter | None) -> None:
    """Log a closed window, before its optimizer step. Call it on all ranks."""
    context, device = context_of(trainer.lightning_module), trainer.strategy.root_device
    loss = float(window.mean_loss(device))
    gradients = gradient_values(optimized_parameters(trainer.optimizers[0]))
    norm = torch.nn.utils.get_total_norm(gradients)
    if context.sharding is not None:
        squares = norm.to(device, torch.float64).square()
        dist.all_reduce(squares, group=context.sharding.shard_group)
        norm = squares.sqrt()
    scalars = {"micro_batches": window.micro_batches, "weight": window.total_weight}
    if splitter is not None:
        scalars["micro_batch_size"] = min(context.gather([splitter.last_size], device)[0])
    if norm.isfinite():  # an overflowed step is skipped, and should draw no spike
        scalars["grad_norm"] = float(norm) / context.gradient_scale()
        if scalars["weight"]:
            scalars["loss"] = loss
    reporting.report(trainer, {f"accumulation/{tag}": x for tag, x in scalars.items()})
