"""Fine-tune a pretrained Hugging Face model on padded text, weighted by tokens, within a budget."""

import argparse
from pydoc_data.topics import topics

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_efficient import ActivationCheckpointing, GradientAccumulator


class FineTuner(L.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch, use_cache=False).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--memory-budget", default="80%")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.eos_token

    def collate(texts: list[str]) -> dict[str, Tensor]:
        batch = tokenizer(
            texts, padding="max_length", truncation=True, max_length=128, return_tensors="pt"
        )
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return {**batch, "labels": labels}

    paragraphs = [text for topic in topics.values() for text in topic.split("\n\n") if text.strip()]
    activations = ActivationCheckpointing(memory_budget=arguments.memory_budget)
    trainer = L.Trainer(
        callbacks=[GradientAccumulator(4), activations],
        max_steps=arguments.steps,
        log_every_n_steps=1,
        enable_checkpointing=False,
    )
    L.seed_everything(0)
    trainer.fit(FineTuner(arguments.model), DataLoader(paragraphs, 8, True, collate_fn=collate))
    print(activations.plan)
    print(f"Loss of the last window: {trainer.callback_metrics['accumulation/loss']:.3f}")


if __name__ == "__main__":
    main()
