"""Compression without Lightning: ``torchrun --nproc-per-node 2 -m examples.plain_ddp``."""

import argparse
import os
from itertools import islice

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics.aggregation import RunningMean

from examples.language_model import Passages, Transformer, byte_tokens, standard_library_text
from lightning_efficient import CompressionState, threshold_hook


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save", help="write a checkpoint to this file")
    arguments = parser.parse_args()
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    model = DistributedDataParallel(Transformer(width=64, depth=2, context=64).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    state = CompressionState(model, optimizer=optimizer)  # add `scaler=` if you use a GradScaler
    model.register_comm_hook(state, threshold_hook)

    passages = Passages(byte_tokens(standard_library_text()), 64)
    recent_loss = RunningMean(window=20).to(device)
    loader = DataLoader(passages, 8, sampler=DistributedSampler(passages))
    for batch in islice(loader, arguments.steps):
        logits = model(batch["inputs"].to(device))
        loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"].to(device).flatten())
        model.zero_grad()
        loss.backward()
        optimizer.step()
        recent_loss.update(loss.detach())

    # Both of these communicate, so every rank calls them.
    mean_loss, compression = recent_loss.compute(), state.state_dict()
    if dist.get_rank() == 0:
        print(f"Loss {mean_loss:.2f}; {state.summary()}")
        if arguments.save:
            saved = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(saved | {"compression": compression}, arguments.save)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
