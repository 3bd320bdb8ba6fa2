"""Accumulation, recomputation and compression under Fabric: ``python -m examples.fabric``."""

import argparse
from functools import partial
from itertools import islice

import lightning as L
import torch
from torch.utils.data import DataLoader

import lightning_efficient as le
from examples.language_model import (
    Lines,
    Transformer,
    line_loss,
    micro_batches,
    standard_library_text,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    accelerator = "cuda" if torch.cuda.device_count() >= 2 else "cpu"
    fabric = L.Fabric(accelerator=accelerator, devices=2, strategy="ddp")
    fabric.launch()
    fabric.seed_everything(0)

    network = Transformer(width=64, depth=2, context=64)
    model, optimizer = fabric.setup(network, torch.optim.AdamW(network.parameters(), lr=3e-3))
    le.checkpoint_modules(model)
    compression = le.compress_gradients(model, optimizer)

    lines = Lines(standard_library_text(), context=64)
    loader = fabric.setup_dataloaders(DataLoader(lines, batch_size=16, shuffle=True))
    for batch in islice(loader, steps):
        optimizer.zero_grad()
        window, loss_fn = micro_batches(batch, 4), partial(line_loss, model)
        loss = le.accumulate(model, window, loss_fn, backward=fabric.backward)
        optimizer.step()
    fabric.print(f"Loss {loss:.2f}; {compression.summary()}")
    fabric.barrier()


if __name__ == "__main__":
    main()
