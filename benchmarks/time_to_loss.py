"""The time that a real Trainer takes to reach dense DDP's validation loss, on four links.

The clock covers all of ``fit``: set-up, validation and saves. The learning rate is constant after
its warm-up, so that a method which is behind can go on until it gets there.
"""

import argparse
import math
import tempfile
import time
from collections import defaultdict
from statistics import median
from typing import Any, NamedTuple

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from matplotlib.figure import Figure
from torch.utils.data import DataLoader, Subset

from benchmarks import namespaces, tasks
from benchmarks.peers import Peer, ddp_settings
from benchmarks.report import write_plot, write_table
from lightning_efficient import GradientCompression

OURS = 'level="auto"'
METHODS = [OURS, "PowerSGD rank 4", "fp16", "dense"]
LINKS = {"No limit": None, "1 Gbit/s": 1000, "100 Mbit/s": 100, "10 Mbit/s": 10}
BETAS = 0.5, 0.999  # all peers do better here than with a beta1 of 0.9
VALIDATE_EVERY, SAVE_EVERY, WARMUP_STEPS = 50, 500, 50
LONG_RUN = 60  # seconds. The link alone decides such a time, so it is not repeated.


class Run(NamedTuple):
    seconds: float
    steps: int
    loss: float
    level: str


class Racer(L.LightningModule):
    def __init__(self, task: tasks.Task, target: float) -> None:
        super().__init__()
        self.network, self.target = task.network(), target

    def training_step(self, batch: Any) -> torch.Tensor:
        return tasks.loss_and_logits(self.network, batch)[0]

    def validation_step(self, batch: Any) -> None:
        self.log("loss", self.training_step(batch), sync_dist=True)

    def on_validation_end(self) -> None:
        self.trainer.should_stop |= bool(self.trainer.callback_metrics["loss"] <= self.target)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), 1e-3, BETAS, fused=True)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.02, 1, WARMUP_STEPS)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def race(task: tasks.Task, method: str, target: float, most_steps: int) -> Run:
    torch.manual_seed(0)
    module, ours = Racer(task, target), GradientCompression(level="auto", enable_summary=False)
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            accelerator="cpu",
            devices=1,
            num_nodes=2,
            strategy=DDPStrategy(**ddp_settings(method)),
            callbacks=[
                ModelCheckpoint(folder, every_n_train_steps=SAVE_EVERY),
                *{OURS: [ours], "dense": []}.get(method, [Peer(method, 2)]),
            ],
            max_steps=most_steps,
            val_check_interval=VALIDATE_EVERY,
            num_sanity_val_steps=0,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        training = DataLoader(task.data[0], task.batch_size // 2, shuffle=True)
        held_out = DataLoader(Subset(task.data[1], range(0, 1024, 4)), 64)
        dist.barrier()
        start = time.perf_counter()
        trainer.fit(module, training, held_out)
        seconds = [time.perf_counter() - start]
    dist.broadcast_object_list(seconds)
    level = ours.state.level if ours.state else ""
    return Run(seconds[0], trainer.global_step, float(trainer.callback_metrics["loss"]), level)


def measure(arguments: argparse.Namespace) -> None:
    task, runs = tasks.gpt(), defaultdict(list)
    namespaces.throttle(100)
    for method in METHODS[:2]:  # which loads the kernels
        race(task, method, 0, VALIDATE_EVERY)
    namespaces.throttle(None)
    # Rounding alone must not cost a method another fifty steps.
    target = 1.001 * race(task, "dense", 0, arguments.steps).loss
    for link in arguments.links:
        namespaces.throttle(LINKS[link])
        for repeat in range(arguments.repeats):
            for method in arguments.methods[:: -1 if repeat % 2 else 1]:
                if not (earlier := runs[link, method]) or earlier[0].seconds < LONG_RUN:
                    earlier.append(run := race(task, method, target, 2 * arguments.steps))
                    if dist.get_rank() == 0:
                        print(link, method, run, flush=True)
    if dist.get_rank() == 0:
        report(runs, target, arguments.links, arguments.methods)


def report(runs: dict[Any, list[Run]], target: float, links: list[str], methods: list[str]) -> None:
    def seconds(link: str, method: str) -> float:
        return median(x.seconds if x.loss <= target else math.inf for x in runs[link, method])

    def cell(link: str, method: str) -> str:
        times = [each.seconds for each in runs[link, method]]
        spread = f" ({min(times):.1f} to {max(times):.1f})" if len(times) > 1 else ""
        ways = dict.fromkeys(f"{x.steps} {x.level}".strip() for x in runs[link, method])
        return f"{seconds(link, method):.1f}{spread}; {', '.join(ways)}"

    rows = [(method, *(cell(link, method) for link in links)) for method in methods]
    write_table("time_to_loss", [f"Seconds and steps to a loss of {target:.3f}", *links], rows)
    figure = Figure(figsize=(10, 2), layout="constrained")
    panels = figure.subplots(1, len(links), sharey=True, squeeze=False)[0]
    for axes, link in zip(panels, links, strict=True):
        times = [seconds(link, method) for method in methods]
        colours = ["tab:blue" if method == OURS else "silver" for method in methods]
        axes.bar_label(axes.barh(methods, times, color=colours), fmt=" %.0f")
        axes.set(title=link, xlabel="seconds to dense's loss")
        axes.margins(x=0.25)
    panels[0].invert_yaxis()
    write_plot("time_to_loss", figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="of dense DDP, to set the loss")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    namespaces.run_in_both("benchmarks.time_to_loss", parser, measure)


if __name__ == "__main__":
    main()
