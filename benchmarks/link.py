"""Step time over a throttled link, against no communication, dense DDP, fp16 and PowerSGD.

Each method trains its own copy of a 12.9M-parameter transformer, and they take turns step by
step. The default rule starts denser, so it is timed in its first steps and once it has settled.
"""

import argparse
import time
from collections import defaultdict
from itertools import cycle
from statistics import fmean, median
from typing import Any

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks import namespaces
from benchmarks.peers import ddp_settings, register_peer
from benchmarks.report import write_plot, write_table
from benchmarks.tasks import loss_and_logits
from examples.language_model import Transformer, byte_tokens, split_passages, standard_library_text
from lightning_efficient import CompressionState, compress_updates, threshold_hook

LIMIT, OURS, OURS_EARLY = "no communication", "ours", "ours, first steps"
ALONE, UPDATES = "no DDP at all", "UpdateCompression"
METHODS = [LIMIT, OURS, OURS_EARLY, "PowerSGD rank 4", "fp16", "dense"]
LINKS = {"100 Mbit/s": 100, "1 Gbit/s": 1000, "unthrottled": None}
CONTEXT, BATCH_SIZE = 128, 2
LEARNING_RATE, WARMUP_STEPS = 5e-4, 30
UNTIMED_STEPS = 3  # DDP rebuilds its buckets, and PowerSGD starts


def passages() -> list[torch.utils.data.Dataset]:
    return split_passages(byte_tokens(standard_library_text()), CONTEXT, 32)


class Trainee:
    def __init__(self, method: str, data: list[torch.utils.data.Dataset], width: int = 512) -> None:
        torch.manual_seed(0)
        self.network = Transformer(width=width, depth=4, context=CONTEXT, heads=8)
        self.model = self.parallelize(method)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=LEARNING_RATE, fused=True)
        self.scheduler = torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.03, 1, WARMUP_STEPS)
        self.state: CompressionState | None = None
        self.communicate(method)
        self.batches = cycle(DataLoader(data[0], BATCH_SIZE, sampler=DistributedSampler(data[0])))
        self.held_out = next(iter(DataLoader(data[1], 16, sampler=DistributedSampler(data[1]))))

    def parallelize(self, method: str) -> nn.Module:
        if method == ALONE:
            return self.network
        return DistributedDataParallel(self.network, **ddp_settings(method))

    def communicate(self, method: str) -> None:
        ddp: Any = self.model
        if method.startswith(OURS):
            self.state = CompressionState(ddp, optimizer=self.optimizer)
            ddp.register_comm_hook(self.state, threshold_hook)
        elif method.startswith(UPDATES):
            self.updates = compress_updates(ddp, self.optimizer, overlap=method == UPDATES)
        elif method != ALONE:
            register_peer(ddp, method)

    def step(self, count: int = 1) -> float:
        """Seconds until the slower rank has finished so many steps."""
        batches = [next(self.batches) for _ in range(count)]
        dist.barrier()
        start = time.perf_counter()
        for batch in batches:
            self.optimizer.zero_grad()
            loss_and_logits(self.model, batch)[0].backward()
            self.optimizer.step()
            self.scheduler.step()
        seconds = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item()

    @torch.no_grad()
    def validation_loss(self) -> float:
        loss = loss_and_logits(self.network, self.held_out)[0] / dist.get_world_size()
        dist.all_reduce(loss)
        return loss.item()

    def steps_to_reach(self, loss: float, most: int) -> int | None:
        for step in range(1, most + 1):
            self.step()
            if step % 10 == 0 and self.validation_loss() <= loss:
                return step
        return None


def measure(arguments: argparse.Namespace) -> None:
    data = passages()
    trainees = {method: Trainee(method, data) for method in METHODS if method != OURS_EARLY}
    steps_needed = race_to_dense_loss(trainees, arguments.dense_steps)
    ours = trainees[OURS]
    assert ours.state is not None
    while ours.state.steps < arguments.settling_steps:
        ours.step()

    seconds: dict[str, dict[str, float]] = {}
    wire_bytes, logged_bytes = defaultdict(list), defaultdict(list)
    for link, megabits in LINKS.items():
        namespaces.throttle(None)
        trainees[OURS_EARLY] = Trainee(OURS_EARLY, data)
        for trainee in trainees.values():
            for _ in range(UNTIMED_STEPS):
                trainee.step()
        namespaces.throttle(megabits)
        times = defaultdict(list)
        for repeat in range(arguments.repeats):
            for method in METHODS:
                if megabits == 100 and method in ("dense", "fp16") and repeat % 5:
                    continue  # seconds a step, and bound by the link alone
                before = namespaces.transmitted_bytes()
                times[method].append(trainees[method].step())
                wire_bytes[method].append(namespaces.transmitted_bytes() - before)
                if (state := trainees[method].state) and state.last_step:
                    logged_bytes[method].append(state.last_step.sent_bytes)
        seconds[link] = {method: median(times[method]) for method in METHODS}
    if dist.get_rank() == 0:
        report(seconds, wire_bytes, logged_bytes, steps_needed)


def race_to_dense_loss(trainees: dict[str, Trainee], steps: int) -> dict[str, int | None]:
    """How many steps each method needs to reach the loss that dense DDP has after ``steps``."""
    if not steps:
        return {}
    for _ in range(steps):
        trainees["dense"].step()
    loss = trainees["dense"].validation_loss()
    rivals = [OURS, "PowerSGD rank 4", "fp16"]
    return {"dense": steps} | {m: trainees[m].steps_to_reach(loss, 2 * steps) for m in rivals}


def report(
    seconds: dict[str, dict[str, float]],
    wire_bytes: dict[str, list[int]],
    logged_bytes: dict[str, list[int]],
    steps_needed: dict[str, int | None],
) -> None:
    rows = [
        (
            method,
            *(f"{1e3 * t[method]:.0f} ms, {t[method] / t[LIMIT]:.2f}x" for t in seconds.values()),
            f"{fmean(wire_bytes[method]) / 2**20:.3f}",
            f"{fmean(logged_bytes[method]) / 2**20:.3f}" if method in logged_bytes else "",
        )
        for method in METHODS
    ]
    write_table("link", ["Method", *LINKS, "MiB a step, interface", "MiB a step, logged"], rows)

    # The race falls within the default's denser start, so it is charged the slower step.
    charged = {method: OURS_EARLY if method == OURS else method for method in steps_needed}
    rows = [
        (method, steps, *(f"{steps * t[charged[method]]:.0f} s" for t in seconds.values()))
        if steps
        else (method, f"over {2 * (steps_needed['dense'] or 0)}", *[""] * len(LINKS))
        for method, steps in steps_needed.items()
    ]
    write_table("time_to_loss", ["Method", "Steps to the dense loss", *LINKS], rows)

    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for axes, (link, times) in zip(
        figure.subplots(1, 3, sharey=True), seconds.items(), strict=True
    ):
        ratios = [times[method] / times[LIMIT] for method in METHODS]
        colours = ["tab:blue" if method.startswith(OURS) else "silver" for method in METHODS]
        axes.bar_label(axes.barh(METHODS, ratios, color=colours), fmt=" %.2f")
        axes.set(title=link, xlabel="step time over the limit", xlim=(0, 1.25 * max(ratios)))
    figure.axes[0].invert_yaxis()
    write_plot("link", figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=11)
    parser.add_argument("--dense-steps", type=int, default=60, help="0 skips the race to a loss")
    parser.add_argument("--settling-steps", type=int, default=300)
    namespaces.run_in_both("benchmarks.link", parser, measure)


if __name__ == "__main__":
    main()
