"""Muon with AdamW, which takes manual optimization, on the gradient of the true big batch."""

import argparse
from collections.abc import Sequence
from functools import partial

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader

import lightning_efficient as le
from examples.language_model import (
    Lines,
    Transformer,
    line_loss,
    micro_batches,
    standard_library_text,
)


class MuonModel(L.LightningModule):
    def __init__(self, micro_batch_size: int = 4) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.network = Transformer(width=64, depth=2, context=64)
        self.micro_batch_size = micro_batch_size

    def training_step(self, batch: Sequence[Tensor]) -> None:
        self.zero_grad()
        window = micro_batches(batch, self.micro_batch_size)
        loss_fn = partial(line_loss, self.network)
        loss = le.accumulate(self, window, loss_fn, backward=self.manual_backward)
        for optimizer in self.optimizers():
            optimizer.step()
        self.log("loss", loss, prog_bar=True)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        # Muon is for the hidden matrices only.
        matrices = [each for each in self.network.blocks.parameters() if each.ndim == 2]
        others = [each for each in self.parameters() if each not in set(matrices)]
        return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=3e-3)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    L.seed_everything(0)
    trainer = L.Trainer(max_epochs=1, limit_train_batches=steps, enable_checkpointing=False)
    lines = Lines(standard_library_text(), context=64)
    trainer.fit(MuonModel(), DataLoader(lines, batch_size=16, shuffle=True))
    print(f"Loss {trainer.callback_metrics['loss']:.2f}")


if __name__ == "__main__":
    main()
