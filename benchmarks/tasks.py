"""The training tasks of the quality benchmark, each with its usual optimizer."""

import gzip
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset, StackDataset

from examples.language_model import (
    BYTE_VALUES,
    Transformer,
    byte_tokens,
    split_passages,
    standard_library_text,
)

CONTEXT = 64
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


@dataclass
class Task:
    network: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    data: list[Dataset]
    steps: int
    batch_size: int  # over all ranks
    clip: float | None = None
    matrix_optimizer: Callable[..., torch.optim.Optimizer] | None = None  # for hidden matrices
    is_schedule_free: bool = False


class Logits(nn.Module):
    """A Hugging Face causal language model that returns only its logits."""

    def __init__(self, kind: str, **settings: object) -> None:
        """A kind of model and its settings, or the name of a pretrained one."""
        from transformers import AutoConfig, AutoModelForCausalLM

        super().__init__()
        if not settings:
            self.model = AutoModelForCausalLM.from_pretrained(kind).train()
            return
        config = AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **settings)
        self.model = AutoModelForCausalLM.from_config(config)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits


def loss_and_logits(network: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    logits = network(batch["inputs"]).flatten(0, -2)
    return F.cross_entropy(logits, batch["labels"].flatten()), logits


def gpt() -> Task:
    """Learned positions, LayerNorm and GELU, on the bytes of Python source."""
    return Task(
        partial(Transformer, width=96, depth=2, context=CONTEXT),
        partial(torch.optim.AdamW, lr=3e-3, fused=True),
        split_passages(byte_tokens(standard_library_text()), CONTEXT, 1024),
        steps=1500,
        batch_size=16,
    )


def llama() -> Task:
    """Rotary positions, RMSNorm and SwiGLU, on English, with the usual large-model settings."""
    shape = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
    return Task(
        partial(Logits, "llama", vocab_size=BYTE_VALUES, num_hidden_layers=3, **shape),
        partial(torch.optim.AdamW, lr=3e-3, betas=(0.9, 0.95), weight_decay=0.1, fused=True),
        split_passages(byte_tokens(_language_reference()), CONTEXT, 1024),
        steps=1500,
        batch_size=16,
        clip=1.0,
    )


def words() -> Task:
    """Kept aside while the defaults were chosen: GPT-2 with dropout and tied word embeddings."""
    vocabulary_size = 1024
    pieces = re.findall(rb"\w+|\s+|.", standard_library_text())
    common = Counter(pieces).most_common(vocabulary_size - 1)
    ids = {piece: rank + 1 for rank, (piece, _) in enumerate(common)}
    shape = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT}
    return Task(
        partial(Logits, "gpt2", vocab_size=vocabulary_size, **shape),
        partial(torch.optim.AdamW, lr=2e-3, betas=(0.9, 0.98), fused=True),
        split_passages(torch.tensor([ids.get(piece, 0) for piece in pieces]), CONTEXT, 1024),
        steps=1500,
        batch_size=16,
        clip=1.0,
    )


def large() -> Task:
    """Kept aside as well: the first task with twelve times the parameters."""
    return replace(
        gpt(),
        network=partial(Transformer, width=256, depth=4, context=CONTEXT),
        optimizer=partial(torch.optim.AdamW, lr=1e-3, betas=(0.9, 0.95), fused=True),
        steps=1200,
        batch_size=8,
        clip=1.0,
    )


def distilgpt2() -> Task:
    """Kept aside as well: a short fine-tuning of all 82M weights, on Python's manual."""
    from transformers import AutoTokenizer

    name = "distilbert/distilgpt2"
    text = re.sub(" +", " ", _language_reference().decode())
    tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"]
    return Task(
        partial(Logits, name),
        partial(torch.optim.AdamW, lr=5e-5, fused=True),
        split_passages(torch.tensor(tokens), CONTEXT, 64),
        steps=200,
        batch_size=2,
        clip=1.0,
    )


def cnn(folder: Path = FASHION_MNIST) -> Task:
    """A small convolutional classifier on Fashion-MNIST, by SGD with momentum."""
    return Task(
        _convolutional_network,
        partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=1e-4),
        [_fashion_mnist(folder, part) for part in ("train", "t10k")],
        steps=2800,
        batch_size=64,
    )


def _eight_bit_adamw(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(parameters, lr=3e-3)


def _sharded_adamw(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, lr=3e-3)


OTHER_ADAMS = {
    "gpt-nadam": partial(torch.optim.NAdam, lr=3e-3),
    "gpt-radam": partial(torch.optim.RAdam, lr=3e-3),
    "gpt-zero": _sharded_adamw,
    "gpt-8bit": _eight_bit_adamw,  # needs bitsandbytes
}


class _WithoutBfloat16(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0].clone() if function is Tensor.bfloat16 else function(*args, **kwargs or {})


class _Muon(torch.optim.Muon):
    """Orthogonalises in float32. Most processors emulate bfloat16, twenty times slower."""

    def step(self, closure: Callable[[], Tensor] | None = None) -> None:
        if closure is not None:
            closure()
        with _WithoutBfloat16():
            super().step()


def _lion(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    from lion_pytorch import Lion

    return Lion(parameters, lr=3e-4, weight_decay=0.05)


def _schedule_free_adamw(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    from schedulefree import AdamWScheduleFree

    return AdamWScheduleFree(parameters, lr=5e-3, warmup_steps=75)


OTHER_OPTIMIZERS = {
    "gpt-muon": {"matrix_optimizer": partial(_Muon, lr=0.01)},
    "gpt-lion": {"optimizer": _lion},  # needs lion-pytorch
    "gpt-schedule-free": {"optimizer": _schedule_free_adamw, "is_schedule_free": True},
}


def with_beta1(task: Task, beta1: float) -> Task:
    """A control for compression, which lowers beta1 too."""

    def optimizer(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        adam = task.optimizer(parameters)
        for group in adam.param_groups:
            group["betas"] = beta1, group["betas"][1]
        return adam

    return replace(task, optimizer=optimizer)


def by_name(name: str, fashion_mnist: Path) -> Task:
    if name in OTHER_ADAMS:
        return replace(gpt(), optimizer=OTHER_ADAMS[name])
    if name in OTHER_OPTIMIZERS:
        return replace(gpt(), **OTHER_OPTIMIZERS[name])
    if name == "cnn":
        return cnn(fashion_mnist)
    return {task.__name__: task for task in (gpt, llama, words, large, distilgpt2)}[name]()


def _language_reference() -> bytes:
    # Topics quote each other; repeats would leak training text into the validation set.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    return "\n\n".join(paragraphs).encode()


def _convolutional_network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    ).to(memory_format=torch.channels_last)


def _fashion_mnist(folder: Path, part: str) -> Dataset:
    def read(name: str, header_bytes: int) -> Tensor:
        return byte_tokens(gzip.decompress((folder / f"{part}-{name}.gz").read_bytes()))[
            header_bytes:
        ]

    images = read("images-idx3-ubyte", 16).view(-1, 1, 28, 28) / 255
    return StackDataset(inputs=(images - 0.286) / 0.353, labels=read("labels-idx1-ubyte", 8).long())
