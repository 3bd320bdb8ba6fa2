"""Split batches and compressed gradients under accelerate.

Run ``torchrun --nproc-per-node 2 -m examples.with_accelerate``, or use ``accelerate launch``.
"""

import argparse
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset
from transformers import LlamaConfig, LlamaForCausalLM

import lightning_efficient as le
from examples.language_model import BYTE_VALUES, Lines, standard_library_text


def train(
    model: nn.Module,
    data: Dataset,
    lr: float = 3e-3,
    resume_from: str | None = None,
    save_to: str | None = None,
    save_every: int = 100,
    **settings: Any,
) -> str:
    optimizer, loader = torch.optim.AdamW(model.parameters(), lr), DataLoader(data, 8)
    # Leave `gradient_accumulation_steps` at 1: a window is the list that `accumulate` is given.
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    compression = le.compress_gradients(model, optimizer, scaler=accelerator.scaler, **settings)
    accelerator.register_for_checkpointing(compression)
    if resume_from:
        accelerator.load_state(resume_from)
    for step, batch in enumerate(loader, 1):
        optimizer.zero_grad()
        loss = le.accumulate(
            model, [batch], lambda x: model(**x), micro_batch_size=4, backward=accelerator.backward
        )
        optimizer.step()
        if save_to and step % save_every == 0:
            accelerator.save_state(f"{save_to}/step-{step}")  # on all ranks, since it communicates
    return f"Loss {loss:.2f}; {compression.summary()}"


def small_llama(width: int = 64) -> nn.Module:
    torch.manual_seed(0)
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=BYTE_VALUES, num_hidden_layers=2, use_cache=False, **shape)
    return LlamaForCausalLM(config)


def padded_lines(count: int) -> list[dict[str, Tensor]]:
    lines = Lines(standard_library_text(), context=32)
    chosen = torch.randperm(len(lines), generator=torch.Generator().manual_seed(0))[:count]
    return [
        {"input_ids": tokens, "labels": tokens.masked_fill(tokens == 0, -100)}
        for tokens, _ in Subset(lines, chosen.tolist())
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=3200)
    report = train(small_llama(), padded_lines(parser.parse_args().lines))
    (accelerator := Accelerator(cpu=not torch.cuda.is_available())).print(report)
    accelerator.end_training()


if __name__ == "__main__":
    main()
