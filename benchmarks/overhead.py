"""What the plugin, the accumulator and ``auto_callbacks`` add to a step, against plain Lightning.

Each pair of Trainers lives in one process, and the two take turns. On a GPU a turn is several
steps, since timing each one would wait for the device and so hide the cost of any other wait.
"""

import argparse
import copy
import json
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from benchmarks.launch import quieten, run_on_ranks
from benchmarks.report import write_table
from benchmarks.timing import clock
from examples.language_model import BYTE_VALUES, LanguageModel, warmup_cosine
from lightning_efficient import GradientAccumulator, LossScalingPrecision, auto_callbacks

WINDOW = 4
CONTEXT = 64
WARM_UP_STEPS = 5
STEPS_IN_A_TURN = {"cpu": 1, "cuda": 5}


class Case(NamedTuple):
    """Two Trainers' settings, and what they share."""

    name: str
    stock: dict[str, Any]
    ours: dict[str, Any]
    batch_size: int
    fused: bool = False
    scheduled: bool = True
    sharded: bool = False


class Model(LanguageModel):
    """Logs nothing, because showing a loss waits for the device."""

    case: Case

    def configure_model(self) -> None:
        for unit in (*self.network.blocks, self.network) if self.case.sharded else ():
            fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.loss(batch)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(self.parameters(), 1e-4, fused=self.case.fused or None)
        return (
            warmup_cosine(optimizer, self.trainer.max_steps) if self.case.scheduled else optimizer
        )


class Turns:
    """Lets two threads run one at a time, until either ends."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running = 0
        self.has_ended = False

    def wait(self, own: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._running == own or self.has_ended)

    def hand_over(self, own: int, *, for_good: bool = False) -> None:
        with self._changed:
            self._running, self.has_ended = 1 - own, self.has_ended or for_good
            self._changed.notify_all()


class TimeTurns(L.Callback):
    """Times its Trainer's turns, and holds its thread during the other's."""

    def __init__(self, turns: Turns, own: int, steps: int) -> None:
        self._turns, self._own, self._steps = turns, own, steps
        self.seconds: list[float] = []  # of a step, for each turn

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._next_turn(trainer)

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        if trainer.global_step == (len(self.seconds) + 1) * self._steps:
            self.seconds.append((clock(pl_module.device) - self._start) / self._steps)
            self._next_turn(trainer)

    def _next_turn(self, trainer: L.Trainer) -> None:
        self._turns.hand_over(self._own)
        self._turns.wait(self._own)
        trainer.should_stop = self._turns.has_ended
        self._start = clock(trainer.strategy.root_device)


@cache
def untrained_model(device: str) -> Model:
    torch.manual_seed(0)
    with torch.device(device):
        return Model(128 if device == "cpu" else 1024, context=CONTEXT)


def compare(case: Case, steps: int, device: str) -> tuple[float, float]:
    """The stock step's median seconds, and the median of our ratios to it."""
    # Already on the device, because copying a batch there waits for it too.
    tokens = torch.randint(BYTE_VALUES, (8, case.batch_size, CONTEXT + 1), device=device)
    batches = [{"inputs": each[:, :-1], "labels": each[:, 1:].clone()} for each in tokens]
    turns, turn, untrained = Turns(), STEPS_IN_A_TURN[device], untrained_model(device)

    def train(own: int, settings: dict[str, Any]) -> list[float]:
        try:
            turns.wait(own)
            model, timer = copy.deepcopy(untrained), TimeTurns(turns, own, turn)
            model.case = case
            strategy = ModelParallelStrategy(2, 1) if case.sharded else "ddp"
            L.Trainer(
                **settings | {"callbacks": [*settings.get("callbacks", ()), timer]},
                accelerator=device,
                devices=dist.get_world_size() if dist.is_initialized() else 1,
                strategy=strategy if dist.is_initialized() else "auto",
                max_steps=steps // turn * turn,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            ).fit(model, DataLoader(batches * steps, batch_size=None))
            return timer.seconds[WARM_UP_STEPS // turn :]
        finally:
            turns.hand_over(own, for_good=True)

    with ThreadPoolExecutor(2) as threads:
        pairs = list(zip(*threads.map(train, (0, 1), (case.stock, case.ours)), strict=True))
    return median(first for first, _ in pairs), median(second / first for first, second in pairs)


def compare_on_ranks(steps: int, sharded: bool, result: Path) -> None:
    """Without a window, so that each batch is reduced."""
    case = Case("", {}, {"callbacks": auto_callbacks()}, 4 * WINDOW, sharded=sharded)
    times = compare(case, steps, "cpu")
    if dist.get_rank() == 0:
        result.write_text(json.dumps(times))


def comparisons(steps: int, device: str) -> Iterator[tuple[str, float, float]]:
    for case in cases(device):
        yield case.name, *compare(case, steps, device)
    for kind in ("DDP", "FSDP2") if device == "cpu" else ():
        with tempfile.TemporaryDirectory() as folder:
            run_on_ranks(
                2, compare_on_ranks, steps, kind == "FSDP2", result := Path(folder, "times")
            )
            yield f"auto_callbacks(), two {kind} ranks", *json.loads(result.read_text())


def cases(device: str) -> Iterator[Case]:
    micro_batch, half_batch = (4, 1) if device == "cpu" else (64, 128)
    window = {"accumulate_grad_batches": WINDOW}
    yield Case("Control: stock accumulation twice", window, window, micro_batch)
    for weight, shown in ("auto", ""), (None, ", weight=None"):
        ours = {"callbacks": [GradientAccumulator(WINDOW, weight=weight)]}
        yield Case(f"GradientAccumulator({WINDOW}{shown})", window, ours, micro_batch)
    yield Case("auto_callbacks()", window, window | {"callbacks": auto_callbacks()}, micro_batch)

    for precision, shown in ("16-mixed", ""), ("bf16-mixed", "'bf16-mixed'"):
        for fused, scheduled, remark in (
            (False, True, ""),
            (True, True, ", fused AdamW"),
            (True, False, ", fused AdamW, no scheduler"),
        ):
            scaler = torch.amp.GradScaler(device) if precision == "16-mixed" else None
            stock = {"plugins": MixedPrecision(precision, device, scaler)}
            ours = {"plugins": LossScalingPrecision(precision)}
            name = f"LossScalingPrecision({shown}){remark}"
            yield Case(name, stock, ours, half_batch, fused, scheduled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    if arguments.steps < (fewest := WARM_UP_STEPS + STEPS_IN_A_TURN[arguments.device]):
        parser.error(f"--steps must be at least {fewest}")
    quieten()
    if arguments.device == "cuda":
        torch.set_float32_matmul_precision("high")

    rows = []
    for name, seconds, ratio in comparisons(arguments.steps, arguments.device):
        added = f"{1e3 * seconds * (ratio - 1):+.2f} ms"
        rows.append((name, f"{1e3 * seconds:.1f} ms", f"{ratio:.3f}", added))
        print(*rows[-1], sep=" | ", flush=True)
    write_table("overhead", ["Piece", "Stock step", "Ours over stock", "Added"], rows)


if __name__ == "__main__":
    main()
