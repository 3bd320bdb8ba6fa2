"""The models of the activation benchmark. Each maps a batch to its loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.language_model import Block

VOCABULARY = 256


@dataclass
class Workload:
    model: nn.Module
    batch: tuple[Tensor, ...]
    budgets: tuple[str, ...]
    chain: str | None
    """The attribute that holds all blocks as one ``nn.Sequential``, if the model has one."""
    budgets_with_splitting: tuple[str, ...] = ("50%", "25%")


class Transformer(nn.Module):
    def __init__(
        self, depth: int = 12, width: int = 256, vocabulary: int = VOCABULARY, heads: int = 4
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.embedding(tokens)))
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, dims=1).flatten())


class Llama(nn.Module):
    def __init__(self, depth: int = 8, width: int = 192, heads: int = 4) -> None:
        import transformers

        super().__init__()
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=width,
            intermediate_size=width * 8 // 3,
            num_hidden_layers=depth,
            num_attention_heads=heads,
            use_cache=False,  # torch's own checkpoint, which the peers use, would fill it twice
        )
        self.llama = transformers.LlamaForCausalLM(config)

    def forward(self, tokens: Tensor) -> Tensor:
        loss: Tensor = self.llama(tokens, labels=tokens).loss
        return loss


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.branch(x) + self.shortcut(x), inplace=True)


class ResNet(nn.Module):
    """Each stage has twice the channels of the one before it, on a quarter of the pixels."""

    def __init__(self, depths: Sequence[int] = (3, 4, 6, 3), width: int = 16) -> None:
        super().__init__()
        widths = [width * 2**stage for stage, depth in enumerate(depths) for _ in range(depth)]
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.Sequential(*map(ResidualBlock, [width, *widths], widths))
        self.head = nn.Linear(widths[-1], 10)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.blocks(self.stem(images)).mean((2, 3))), labels)


def transformer(large: bool = False) -> Workload:
    model = Transformer(width=1024, heads=16) if large else Transformer()
    tokens = torch.randint(VOCABULARY, (32, 1024) if large else (8, 256))
    return Workload(model, (tokens,), ("75%", "50%", "35%", "25%"), "blocks")


def llama(large: bool = False) -> Workload:
    model = Llama(width=1536, heads=12) if large else Llama()
    tokens = torch.randint(VOCABULARY, (16, 1024) if large else (4, 256))
    return Workload(model, (tokens,), ("65%", "50%", "30%"), None)


def resnet(large: bool = False) -> Workload:
    model, images = ResNet(), torch.randn(8, 3, 64, 64)
    if large:  # with channels last, as tensor cores want them
        model = ResNet(width=64).to(memory_format=torch.channels_last)
        images = torch.randn(384, 3, 64, 64).contiguous(memory_format=torch.channels_last)
    batch = images, torch.randint(10, (len(images),))
    return Workload(model, batch, ("75%", "60%", "45%"), "blocks", ())  # batch norm rules that out


WORKLOADS = {make.__name__: make for make in (transformer, llama, resnet)}
"""Each takes whether it is to be large enough to keep an H100 busy in bf16."""
