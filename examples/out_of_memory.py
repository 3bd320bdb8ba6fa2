"""A pretrained model that does not fit a device's memory trains within it once a line is added.

python -m examples.out_of_memory [--device-memory 2GiB]
"""

import argparse
from pydoc_data.topics import topics

import lightning as L
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.activation_referee import peak_bytes
from lightning_efficient import ActivationCheckpointing, GradientAccumulator


class FineTuner(L.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        # Parts of a batch draw other dropout masks than the whole, which would hide the comparison.
        no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
        self.model = AutoModelForCausalLM.from_pretrained(name, **no_dropout).train()

    def training_step(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.global_step == 0:  # kept by NumPy, so that it is not part of the measured peak
            self.gradient = np.concatenate(
                [p.grad.cpu().numpy().ravel() for p in self.parameters()]
            )


def train(name: str, batches: DataLoader, callbacks: list[L.Callback]) -> tuple[float, np.ndarray]:
    """The run's peak in MiB, with the weights, and its first gradient."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = FineTuner(name).to(device)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    trainer = L.Trainer(
        accelerator=device, devices=1, max_epochs=1, barebones=True, callbacks=callbacks
    )
    peak = weights + peak_bytes(lambda: trainer.fit(model, batches), device)
    return peak / 2**20, model.gradient


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2: name or folder")
    parser.add_argument("--device-memory", default="2GiB")
    parser.add_argument("--steps", type=int, default=2)
    arguments = parser.parse_args()
    name, total = arguments.model, arguments.device_memory

    text, tokens = " ".join(topics.values()), arguments.steps * 8 * 256
    ids = AutoTokenizer.from_pretrained(name)(text[: 16 * tokens], verbose=False)["input_ids"]
    batches = DataLoader(torch.tensor(ids[:tokens]).split(256), batch_size=8)

    before, expected = train(name, batches, [])
    line = [
        ActivationCheckpointing(device_memory=total),
        GradientAccumulator(micro_batch_size="auto"),
    ]
    after, gradient = train(name, batches, line)

    print(line[0].plan, end="\n\n")
    print(f"Without the line: {before:.1f} MiB at the peak")
    print(f"With it:          {after:.1f} MiB, of {total}")
    difference = np.linalg.norm(gradient - expected) / np.linalg.norm(expected)
    print(f"The first gradients differ by {difference:.1e} of their norm")


if __name__ == "__main__":
    main()
