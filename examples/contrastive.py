"""Fine-tune a sentence encoder on in-batch negatives, with 16 times the batch that fits whole.

python -m examples.contrastive [--budget-mib 256]
"""

import argparse
import itertools
import random
from pydoc_data.topics import topics

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

from benchmarks.activation_referee import peak_bytes
from lightning_efficient import ActivationCheckpointing, GradientAccumulator

Texts = dict[str, Tensor]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Retriever(L.LightningModule):
    """An ordinary module, which knows nothing of parts."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(name, add_pooling_layer=False).train()

    def forward(self, texts: Texts) -> Tensor:
        tokens = self.encoder(**texts).last_hidden_state
        return F.normalize((tokens * texts["attention_mask"][..., None]).sum(1))

    def training_step(self, batch: tuple[Texts, Texts]) -> Tensor:
        scores = 20 * self(batch[0]) @ self(batch[1]).T
        return F.cross_entropy(scores, torch.arange(len(scores), device=self.device))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5, fused=True)


def neighbours(name: str, size: int, length: int) -> list[tuple[Texts, Texts]]:
    """Batches of passages from Python's own manual, each beside the passage that follows it."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    passages = [" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")]
    pairs = list(itertools.pairwise(dict.fromkeys(text for text in passages if len(text) > 60)))
    random.Random(0).shuffle(pairs)

    def encoded(texts: tuple[str, ...]) -> Texts:
        options = {"padding": True, "truncation": True, "max_length": length}
        return dict(tokenizer(list(texts), return_tensors="pt", **options))

    starts = range(0, len(pairs) - size + 1, size)
    columns = (zip(*pairs[start : start + size], strict=True) for start in starts)
    return [(encoded(first), encoded(second)) for first, second in columns]


def largest_whole_batch(model: Retriever, name: str, length: int, budget: int) -> int:
    """From the peaks of two small batches, between which and beyond it grows in a line."""
    (small, *_), (large, *_) = (neighbours(name, size, length) for size in (8, 16))
    peaks = []
    for batch in small, large:
        peaks.append(peak_bytes(lambda batch=batch: model.training_step(batch).backward()))
        model.zero_grad()
    return 8 + 8 * (budget - peaks[0]) // (peaks[1] - peaks[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MINILM, help="a BERT: name or folder")
    parser.add_argument("--budget-mib", type=float, default=256)
    parser.add_argument("--length", type=int, default=32, help="the most tokens of a passage")
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()
    name, budget = arguments.model, int(arguments.budget_mib * 2**20)

    L.seed_everything(0)
    model = Retriever(name)
    if (fitting := largest_whole_batch(model, name, arguments.length, budget)) < 1:
        parser.error("that budget holds no pair: raise --budget-mib")
    held_out, *batches = neighbours(name, 16 * fitting, arguments.length) or [None]
    if not batches:
        parser.error("there is too little text for such batches: lower --budget-mib")

    def held_out_loss() -> float:
        with torch.no_grad():
            return model.eval().training_step(held_out).item()

    before = held_out_loss()
    activations = ActivationCheckpointing(memory_budget=budget)
    trainer = L.Trainer(
        callbacks=[GradientAccumulator(micro_batch_size="auto"), activations],
        devices=1,
        max_steps=arguments.steps,
        barebones=True,
    )
    trainer.fit(model.train(), DataLoader(batches, batch_size=None))

    print(activations.plan, end="\n\n")
    print(f"The budget holds {fitting} pairs whole. Each batch had {16 * fitting}.")
    print(f"Loss of a held-out batch: {before:.3f} -> {held_out_loss():.3f}")


if __name__ == "__main__":
    main()
