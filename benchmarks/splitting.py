"""What an exact split costs: beside sentence-transformers' cached loss, and beside no check.

Each pair of Trainers lives in one process, and the two take turns, step by step.
"""

import argparse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any, NamedTuple

import lightning as L
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.activation_models import VOCABULARY, Transformer
from benchmarks.activation_referee import peak_bytes
from benchmarks.launch import quieten
from benchmarks.overhead import TimeTurns, Turns
from benchmarks.report import median_and_quartiles, write_table
from benchmarks.timing import keep_freed_memory
from examples.contrastive import MINILM, Retriever, Texts, neighbours
from lightning_efficient import GradientAccumulator


class Rival(NamedTuple):
    """Builds a module, and the callbacks that it trains with."""

    module: Callable[[], L.LightningModule]
    callbacks: Callable[[], list[L.Callback]] = list


class Trimming(Retriever):
    """It drops the columns that hold only padding, as the cached loss does for each part."""

    def forward(self, texts: Texts) -> Tensor:
        longest = texts["attention_mask"].sum(1).max()
        return super().forward({name: each[:, :longest] for name, each in texts.items()})


class OfLoss(L.LightningModule):
    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss = loss.train()

    def training_step(self, batch: Any) -> Tensor:
        if isinstance(batch, Tensor):
            return self.loss(batch)
        return self.loss([dict(texts) for texts in batch], None)

    configure_optimizers = Retriever.configure_optimizers


def fit(rival: Rival, batches: list[Any], *more: L.Callback) -> Callable[[], None]:
    trainer = L.Trainer(
        accelerator="cpu", max_epochs=1, barebones=True, callbacks=[*rival.callbacks(), *more]
    )
    module = rival.module()
    return lambda: trainer.fit(module, DataLoader(batches, batch_size=None))


def compare(peer: Rival, ours: Rival, batches: list[Any]) -> list[str]:
    """Both peaks, the peer's step, our ratio to it, and what our first step adds, in steps."""
    turns = Turns()

    def train(own: int, rival: Rival) -> list[float]:
        try:
            turns.wait(own)
            fit(rival, batches, timer := TimeTurns(turns, own, 1))()
            return timer.seconds
        finally:
            turns.hand_over(own, for_good=True)

    with ThreadPoolExecutor(2) as pool:
        theirs, own = pool.map(train, range(2), (peer, ours))
    ratios = [a / b for a, b in zip(own[1:], theirs[1:], strict=False)]
    peaks = [peak_bytes(fit(rival, batches[:2])) / 2**20 for rival in (peer, ours)]
    step = median(theirs[1:])
    extra = (own[0] - theirs[0]) / step
    return [
        *(f"{x:.0f}" for x in peaks),
        f"{step:.2f}",
        median_and_quartiles(ratios),
        f"{extra:.1f}",
    ]


def splitting(size: int, *, exact: bool = True) -> Callable[[], list[L.Callback]]:
    return lambda: [GradientAccumulator(micro_batch_size=size, exact=exact, enable_summary=False)]


def beside_cached_loss(
    options: argparse.Namespace, length: int, ours: type[Retriever]
) -> list[str]:
    name, pairs, size, steps = options.model, options.pairs, options.size, options.steps

    def cached() -> OfLoss:
        model = SentenceTransformer(name, device="cpu")
        return OfLoss(CachedMultipleNegativesRankingLoss(model, mini_batch_size=size))

    batches = (neighbours(name, pairs, length) * steps)[:steps]
    label = f"Cached loss: {pairs} pairs of up to {length} tokens, in parts of {size}"
    label += ", against a module that trims padding" * (ours is Trimming)
    return [
        label,
        *compare(Rival(cached), Rival(lambda: ours(name), splitting(size)), batches),
    ]


def beside_no_check(depth: int, width: int, steps: int) -> list[str]:
    def model() -> OfLoss:
        return OfLoss(Transformer(depth, width))

    batches = list(torch.randint(VOCABULARY, (steps, 16, 64)))
    label = f"`exact=False`: {depth} layers of width {width}, 16 rows in parts of 4"
    return [
        label,
        *compare(Rival(model, splitting(4, exact=False)), Rival(model, splitting(4)), batches),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MINILM, help="a BERT: name or folder")
    parser.add_argument("--pairs", type=int, default=64)
    parser.add_argument("--size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    quieten()
    keep_freed_memory()
    cases = (32, Retriever), (64, Retriever), (64, Trimming)
    rows = [beside_cached_loss(options, *case) for case in cases]
    rows += [beside_no_check(*shape, 10 * options.steps) for shape in ((2, 64), (6, 256))]
    header = (
        "Peer",
        "Its peak, MiB",
        "Ours",
        "Its step, s",
        "Ours over it",
        "First step's check, in steps",
    )
    write_table("splitting", header, rows)


if __name__ == "__main__":
    main()
