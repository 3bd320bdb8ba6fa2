"""What the plugin and the accumulator add to a step, against Lightning's own equivalents.

Each pair of Trainers lives in one process, and the two take turns window by window.
"""

import argparse
import threading
from collections.abc import Callable
from statistics import median
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from benchmarks.launch import quieten
from benchmarks.report import write_table
from benchmarks.timing import clock
from examples.language_model import LanguageModel, Passages, byte_tokens, standard_library_text
from lightning_efficient import GradientAccumulator, LossScalingPrecision

WINDOW = 4


class TakeTurns(L.Callback):
    """Holds its Trainer's thread between optimizer steps while the other Trainer runs."""

    def __init__(self, own: threading.Semaphore, other: threading.Semaphore) -> None:
        self.own, self.other = own, other
        self.seconds: list[float] = []

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._wait(pl_module.device)

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        if trainer.global_step > len(self.seconds):
            self.seconds.append(clock(pl_module.device) - self._start)
            self.other.release()
            if trainer.global_step < trainer.max_steps:
                self._wait(pl_module.device)

    def _wait(self, device: torch.device) -> None:
        self.own.acquire()
        self._start = clock(device)


def compare(
    stock: dict[str, Any], ours: dict[str, Any], batch_size: int, steps: int, device: str
) -> tuple[float, float]:
    """The stock step's median seconds, and the median of our ratios to it."""
    width, scale = (128, 1) if device == "cpu" else (1024, 16)
    passages = Passages(byte_tokens(standard_library_text()), 64)
    turns = threading.Semaphore(1), threading.Semaphore(0)
    timers, threads = [TakeTurns(*turns), TakeTurns(*turns[::-1])], []
    for settings, timer in zip((stock, ours), timers, strict=True):
        torch.manual_seed(0)
        model = LanguageModel(width, learning_rate=1e-4)
        trainer = L.Trainer(
            **settings | {"callbacks": [*settings.get("callbacks", ()), timer]},
            accelerator=device,
            devices=1,
            max_steps=steps,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        loader = DataLoader(passages, batch_size * scale)
        threads.append(threading.Thread(target=trainer.fit, args=(model, loader), daemon=True))
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    pairs = list(zip(*(timer.seconds[5:] for timer in timers), strict=True))
    return median(first for first, _ in pairs), median(second / first for first, second in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    quieten()
    device = arguments.device

    def stock_fp16() -> dict[str, Any]:
        return {"plugins": MixedPrecision("16-mixed", device, torch.amp.GradScaler(device))}

    def stock_window() -> dict[str, Any]:
        return {"accumulate_grad_batches": WINDOW}

    def accumulator(**settings: Any) -> dict[str, Any]:
        return {"callbacks": [GradientAccumulator(WINDOW, **settings)]}

    cases: dict[str, tuple[Callable[[], dict[str, Any]], dict[str, Any], int]] = {
        "Control: stock accumulation twice": (stock_window, stock_window(), 4),
        "LossScalingPrecision()": (stock_fp16, {"plugins": LossScalingPrecision()}, 1),
        f"GradientAccumulator({WINDOW})": (stock_window, accumulator(), 4),
        f"GradientAccumulator({WINDOW}, weight='tokens')": (
            stock_window,
            accumulator(weight="tokens"),
            4,
        ),
    }
    rows = []
    for name, (stock, ours, batch_size) in cases.items():
        seconds, ratio = compare(stock(), ours, batch_size, arguments.steps, device)
        rows.append((name, f"{1e3 * seconds:.1f} ms", f"{ratio:.3f}"))
    write_table("overhead", ["Piece", "Stock step", "Ours over stock"], rows)


if __name__ == "__main__":
    main()
