"""The modes that a small GAN finds on a ring of eight Gaussians, at each level of compression."""

import argparse
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.launch import run_on_ranks
from benchmarks.report import write_table
from lightning_efficient import compress_gradients

MODES, SPREAD, NOISE, WIDTH, BATCH = 8, 0.05, 8, 128, 128
ANGLES = torch.arange(MODES) * 2 * math.pi / MODES
CENTRES = 2 * torch.stack([ANGLES.cos(), ANGLES.sin()], dim=1)


def network(inputs: int, outputs: int) -> DistributedDataParallel:
    layers = nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    return DistributedDataParallel(nn.Sequential(*layers, nn.Linear(WIDTH, outputs)))


def train(level: str | None, seed: int, steps: int) -> str:
    """How many modes get at least a hundredth of the samples, and the share of those near one."""
    torch.manual_seed(seed)
    generator, critic = models = network(NOISE, 2), network(2, 1)
    optimizers = [torch.optim.Adam(x.parameters(), 1e-3, (0.5, 0.999), fused=True) for x in models]
    if level != "plain DDP":
        for model, optimizer in zip(models, optimizers, strict=True):
            compress_gradients(model, optimizer, level=level, measure_link=False)

    def step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    torch.manual_seed(100 * seed + dist.get_rank())
    signs = torch.tensor([-1.0, 1.0]).repeat_interleave(BATCH)[:, None]
    for _ in range(steps):
        real = CENTRES[torch.randint(MODES, (BATCH,))] + SPREAD * torch.randn(BATCH, 2)
        fake = generator(torch.randn(BATCH, NOISE))
        step(optimizers[1], 2 * F.softplus(signs * critic(torch.cat([real, fake.detach()]))).mean())
        step(optimizers[0], F.softplus(-critic(fake)).mean())
    distances, nearest = torch.cdist(generator.module(torch.randn(4000, NOISE)), CENTRES).min(1)
    near = nearest[distances < 4 * SPREAD]
    return f"{(near.bincount(minlength=MODES) >= 40).sum()} ({len(near) / 4000:.0%})"


def run_all(seeds: int, steps: int) -> None:
    rows = [
        [level or "the default", *(train(level, seed, steps) for seed in range(seeds))]
        for level in ("plain DDP", None, "sparse")
    ]
    if not dist.get_rank():
        write_table("gan", ["Level", *(f"Seed {seed}" for seed in range(seeds))], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1500)
    arguments = parser.parse_args()
    run_on_ranks(2, run_all, arguments.seeds, arguments.steps)


if __name__ == "__main__":
    main()
