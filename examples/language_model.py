"""A small byte-level transformer and its data. Nothing here knows of lightning_efficient."""

import math
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchmetrics import MeanMetric

BYTE_VALUES = 256


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        packed = self.query_key_value(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        attended = F.scaled_dot_product_attention(*packed.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int, context: int, heads: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTE_VALUES, width)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, BYTE_VALUES)
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.positions[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def warmup_cosine(optimizer: torch.optim.Optimizer, steps: int) -> OptimizerLRScheduler:
    def factor(step: int) -> float:
        return min((step + 1) / (0.05 * steps + 1), (1 + math.cos(math.pi * step / steps)) / 2)

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class LanguageModel(L.LightningModule):
    def __init__(
        self, width: int = 64, depth: int = 4, context: int = 64, learning_rate: float = 3e-3
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = Transformer(width, depth, context)
        self.validation_loss = MeanMetric()

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        logits = self.network(batch["inputs"])
        return F.cross_entropy(logits.flatten(0, 1).float(), batch["labels"].flatten())

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss = self.loss(batch)
        self.log("loss/train", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        self.validation_loss.update(self.loss(batch), batch["labels"].numel())
        self.log("loss/validation", self.validation_loss, prog_bar=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams["learning_rate"])
        return warmup_cosine(optimizer, int(self.trainer.estimated_stepping_batches))


class Passages(Dataset):
    """Consecutive passages of tokens, each with its next tokens as labels."""

    def __init__(self, tokens: Tensor, context: int) -> None:
        self.passages = tokens.unfold(0, context + 1, context)

    def __len__(self) -> int:
        return len(self.passages)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        passage = self.passages[index].long()
        return {"inputs": passage[:-1], "labels": passage[1:]}


class Lines(Dataset):
    """Lines of text, padded to one length, so that batches differ in their number of labels."""

    def __init__(self, text: bytes, context: int) -> None:
        self.lines = [line for line in text.splitlines() if len(line) > 1]
        self.context = context

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        line = byte_tokens(self.lines[index][: self.context + 1]).long()
        padding = 0, self.context + 1 - len(line)
        return F.pad(line[:-1], padding), F.pad(line[1:], padding, value=-100)


def line_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    """The mean loss over the labels of a batch of ``Lines``."""
    inputs, labels = batch
    return F.cross_entropy(model(inputs).flatten(0, 1).float(), labels.flatten())


def micro_batches(batch: Sequence[Tensor], size: int) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.split(size) for tensor in batch), strict=True))


def standard_library_text() -> bytes:
    """The top-level modules of Python's standard library: about 4 MB that need no download."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return b"".join(module.read_bytes() for module in modules)


def byte_tokens(text: bytes) -> Tensor:
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def split_passages(tokens: Tensor, context: int, held_out: int) -> list[Dataset]:
    """Training passages, and ``held_out`` validation passages that are the same on every run."""
    passages = Passages(tokens, context)
    sizes = [len(passages) - held_out, held_out]
    return torch.utils.data.random_split(passages, sizes, torch.Generator().manual_seed(0))
