"""One run of a task through a real Trainer, on the ranks of ``benchmarks.launch``."""

import json
import math
import time
from typing import Any, NamedTuple

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler
from torchmetrics import MeanMetric

from benchmarks.peers import Peer, ddp_settings
from benchmarks.tasks import Task, loss_and_logits, with_beta1
from examples.language_model import warmup_cosine
from lightning_efficient import GradientCompression, TargetDensityThreshold, UpdateCompression


class Outcome(NamedTuple):
    loss: float
    accuracy: float
    initial_loss: float
    byte_ratio: float
    late_byte_ratio: float  # after the first tenth of the steps
    seconds: float


class Bytes(L.Callback):
    """How many times fewer bytes than dense DDP the ranks send with a hook."""

    def __init__(self, hook: Any, early_steps: int) -> None:
        self._hook, self._early_steps = hook, early_steps

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx == self._early_steps:
            self._early = self._totals()

    def ratios(self) -> list[float]:
        """Over the whole run, and after its early steps. Call it on all ranks."""
        totals = torch.stack([self._totals(), self._totals() - self._early])
        dist.all_reduce(totals)
        return (totals[:, 0] / totals[:, 1]).nan_to_num(1).tolist()  # one rank sends nothing

    def _totals(self) -> Tensor:
        counter = getattr(self._hook, "state", None) or getattr(self._hook, "handle", self._hook)
        return torch.tensor([counter.dense_bytes, counter.sent_bytes], dtype=torch.float64)


class TaskModule(L.LightningModule):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        self.network = task.network()
        self.automatic_optimization = task.matrix_optimizer is None

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss = loss_and_logits(self.network, batch)[0]
        if not self.automatic_optimization:
            self.zero_grad()
            self.manual_backward(loss)
            for each in *self.optimizers(), *self.lr_schedulers():
                each.step()
        return loss

    def configure_optimizers(self) -> OptimizerLRScheduler:
        task = self.task
        if task.is_schedule_free:
            optimizer = task.optimizer(self.parameters())
            optimizer.train()
            return optimizer
        if task.matrix_optimizer is None:
            return warmup_cosine(task.optimizer(self.parameters()), task.steps)
        matrices = [each for each in self.network.blocks.parameters() if each.ndim == 2]
        others = [each for each in self.parameters() if each not in set(matrices)]
        optimizers = task.matrix_optimizer(matrices), task.optimizer(others)
        return [warmup_cosine(optimizer, task.steps) for optimizer in optimizers]

    def on_train_end(self) -> None:
        if self.task.is_schedule_free:
            self.trainer.optimizers[0].eval()

    @torch.no_grad()
    def evaluate(self) -> tuple[float, float]:
        """Validation loss and accuracy. The ranks share the work."""
        loss, accuracy = MeanMetric(nan_strategy=math.inf), MeanMetric()
        held_out = self.task.data[1]
        share = range(dist.get_rank(), len(held_out), dist.get_world_size())
        self.eval()
        for batch in DataLoader(held_out, batch_size=32, sampler=share):
            batch_loss, logits = loss_and_logits(self.network, batch)
            loss.update(batch_loss, len(logits))
            accuracy.update(logits.argmax(-1) == batch["labels"].flatten())
        self.train()
        return float(loss.compute()), float(accuracy.compute())


def train(task: Task, method: str, seed: int, *callbacks: L.Callback) -> Outcome:
    """``method`` is one that ``_callback`` knows, which may end in "beta1=NUMBER" for Adam."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    method, _, beta1 = method.partition(" beta1=")
    if beta1:
        task = with_beta1(task, float(beta1))
    torch.manual_seed(seed)
    module = TaskModule(task)
    initial_loss = module.evaluate()[0]
    torch.manual_seed(seed * world_size + rank)  # dropout differs between ranks
    order = RandomSampler(
        task.data[0],
        num_samples=task.steps * task.batch_size,
        generator=torch.Generator().manual_seed(seed),
    )
    loader = DataLoader(
        task.data[0], task.batch_size // world_size, sampler=list(order)[rank::world_size]
    )
    early_steps = max(task.steps // 10, 2)  # the dense start that torch advises for PowerSGD
    hook = _callback(method, early_steps)
    sent = Bytes(hook, early_steps)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=world_size,
        strategy=DDPStrategy(**ddp_settings(method)),
        callbacks=[hook, sent, *callbacks],
        max_epochs=1,
        gradient_clip_val=task.clip,
        use_distributed_sampler=False,
        barebones=True,
    )
    start = time.perf_counter()
    trainer.fit(module, loader)
    seconds = time.perf_counter() - start
    return Outcome(*module.evaluate(), initial_loss, *sent.ratios(), seconds)


def _callback(method: str, dense_steps: int) -> Any:
    """One of "ours [DENSITY [from INITIAL_DENSITY]]", "updates [DENSITY] [SETTING=NUMBER ...]",
    "quantized", "local SGD STEPS", "DiLoCo STEPS", or the name of a peer.
    """
    name, *words = method.split()
    if name == "ours":
        return GradientCompression(_rule(" ".join(words)), level="sparse")
    if name == "quantized":
        return GradientCompression(level=name)
    if name == "updates":
        pairs = (word.split("=") for word in words if "=" in word)
        settings = {key: json.loads(value) for key, value in pairs}
        return UpdateCompression(_rule(" ".join(w for w in words if "=" not in w)), **settings)
    if name in ("local", "DiLoCo"):  # the second with its authors' outer optimizer
        outer = {"outer_lr": 0.7, "outer_momentum": 0.9} if name == "DiLoCo" else {"outer_lr": 1}
        dense = {"threshold": 0, "encoding": "bfloat16", "overlap": False}
        return UpdateCompression(sync_every=int(words[-1]), **dense, **outer)
    return Peer(method, dense_steps)


def _rule(densities: str) -> TargetDensityThreshold | None:
    density, _, initial = densities.partition("from")
    if not density:
        return None
    return TargetDensityThreshold(float(density), initial_density=float(initial or density))
