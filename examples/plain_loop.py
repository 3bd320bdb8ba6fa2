"""All four without a Trainer: ``torchrun --nproc-per-node 2 -m examples.plain_loop``."""

import argparse
import os
from collections.abc import Sequence
from itertools import islice

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import lightning_efficient as le
from examples.language_model import (
    Lines,
    Transformer,
    line_loss,
    micro_batches,
    standard_library_text,
)


def train(device: torch.device, steps: int) -> None:
    lines = Lines(standard_library_text(), context=64)
    loader = DataLoader(lines, batch_size=16, sampler=DistributedSampler(lines))
    model = DistributedDataParallel(Transformer(width=64, depth=4, context=64).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scaler = le.LossScaler(model, init_scale=2**14)

    def loss_fn(batch: Sequence[Tensor]) -> Tensor:
        with scaler.autocast():
            return line_loss(model, [tensor.to(device) for tensor in batch])

    def backward(loss: Tensor) -> None:
        scaler.scale(loss).backward()

    largest = micro_batches(next(iter(loader)), 8)[0]
    activations = le.checkpoint_modules(model, memory_budget="70%", step=lambda: loss_fn(largest))
    compression = le.compress_gradients(model, optimizer, scaler=scaler)

    for batch in islice(loader, steps):
        optimizer.zero_grad()
        window = micro_batches(batch, 8)
        loss = le.accumulate(model, window, loss_fn, backward=backward)
        scaler.step(optimizer)
        scaler.update()
    if dist.get_rank() == 0:
        print(activations.plan, scaler.statistics(), sep="\n")
        print(f"Loss {loss:.2f}; {compression.summary()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps, device = parser.parse_args().steps, torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(device, steps)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
