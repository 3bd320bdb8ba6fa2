"""The bytes that cross the link between two machines, by its own counters and by ours.

Run it with ``--ranks-in-each 1`` and ``3``. Each machine has the same batch in both.
"""

import argparse
from itertools import cycle

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks import namespaces
from benchmarks.report import write_table
from benchmarks.tasks import large, loss_and_logits
from lightning_efficient import compress_gradients, compress_updates

METHODS = {
    "Dense DDP": lambda *_: None,
    "Sparse": compress_gradients,
    "Quantized": lambda *args: compress_gradients(*args, level="quantized"),
    "Updates": compress_updates,
}
BATCH_SIZE, UNCOUNTED_STEPS = 6, 12  # by when an exchange of updates has landed
HEADER_BYTES = 66  # of Ethernet, IP and TCP with timestamps, in each packet


def bytes_a_step(method: str, steps: int) -> list[float]:
    """What a machine sent without TCP's headers, and the ratio that the handle reports."""
    task = large()
    torch.manual_seed(0)
    ddp = DistributedDataParallel(task.network())
    optimizer = task.optimizer(ddp.parameters())
    handle = METHODS[method](ddp, optimizer)
    sampler = DistributedSampler(task.data[0])
    batches = cycle(DataLoader(task.data[0], BATCH_SIZE // dist.get_world_size(), sampler=sampler))

    def totals_after(steps: int) -> torch.Tensor:
        for _ in range(steps):
            optimizer.zero_grad()
            loss_and_logits(ddp, next(batches))[0].backward()
            optimizer.step()
        dist.barrier()
        own = [handle.sent_bytes, handle.dense_bytes] if handle else [steps, steps]
        packets = namespaces.transmitted_packets()
        return torch.tensor([namespaces.transmitted_bytes() - HEADER_BYTES * packets, *own])

    before = totals_after(UNCOUNTED_STEPS)
    dist.all_reduce(totals := totals_after(steps) - before)
    on_link, sent, dense = totals.tolist()
    return [on_link / dist.get_world_size() / steps, dense / sent]


def measure(arguments: argparse.Namespace) -> None:
    results = {method: bytes_a_step(method, arguments.steps) for method in METHODS}
    dense = results["Dense DDP"][0]
    rows = [
        (method, f"{sent / 1024:,.1f}", f"{dense / sent:,.1f}x", f"{ratio:,.1f}x")
        for method, (sent, ratio) in results.items()
    ]
    if dist.get_rank() == 0:
        header = ["Method", "KiB a step on the link", "Fewer bytes", "As reported"]
        write_table(f"machines_of_{arguments.ranks_in_each}", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=48)
    namespaces.run_in_both("benchmarks.machines", parser, measure, ranks_in_each=3)


if __name__ == "__main__":
    main()
