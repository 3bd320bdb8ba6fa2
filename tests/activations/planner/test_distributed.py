"""Ranks plan alone, on batches of their own, and still train in step."""

import copy

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_efficient import ActivationCheckpointing
from tests.activations.models import (
    WIDTH,
    Block,
    Stack,
    Task,
    assert_identical,
    assert_trains_the_same,
    fit,
    random_batches,
)
from tests.ranks import RankError
from tests.trainers import make_trainer


def uneven_batches():
    """Only rank 1 meets a larger batch, in the middle of a window."""
    torch.manual_seed(dist.get_rank())
    return random_batches(256, 256 + 256 * dist.get_rank(), 256, 256)


class Talkative(Task):
    def training_step(self, batch, batch_idx):
        output = self.net(batch)
        everyone = self.all_gather(output.mean(0), sync_grads=True)
        loss = (output - everyone.mean(0)).square().mean()
        self.log("loss", loss, sync_dist=True)
        self.trainer.strategy.barrier()
        return loss


class SharedScale(nn.Module):
    """Uses a statistic of all ranks, as SyncBatchNorm does on a GPU."""

    def forward(self, x):
        scale = x.detach().abs().mean()
        dist.all_reduce(scale)
        return x / scale


def train_with_collectives():
    torch.manual_seed(0)
    net = Stack(lambda: Block(nn.GELU(), nn.Dropout()), depth=6)
    net.blocks.append(Block(SharedScale()))
    callback = ActivationCheckpointing(memory_budget="1 MiB")
    assert_trains_the_same(Talkative(net), uneven_batches(), callback, accumulate_grad_batches=2)
    return callback.plan.checkpointed_modules


@pytest.mark.filterwarnings("ignore:torch.distributed.nn.functional.* is deprecated")
def test_one_rank_plans_again_although_the_step_has_collectives(ranks):
    relaxed, pressed = ranks(2).run(train_with_collectives)
    assert relaxed == ["net.blocks.6"]
    assert set(pressed) > set(relaxed)


class Skipping(Stack):
    def forward(self, x):
        for block in self.blocks[dist.get_rank() : -1]:
            x = block(x)
        return x


def train_with_unused_blocks(budget):
    torch.manual_seed(0)
    task, callback = Task(Skipping(depth=8)), ActivationCheckpointing(memory_budget=budget)
    settings = {"ddp": {"find_unused_parameters": True}}
    return assert_trains_the_same(task, uneven_batches(), callback, **settings).state_dict()


@pytest.mark.parametrize("budget", [None, "70%"])
def test_unused_parameters(ranks, budget):
    assert_identical(*ranks(2).run(train_with_unused_blocks, budget))


def train_with_a_broadcast():
    class Broadcasting(Task):
        def loss(self, batch):
            dist.broadcast(batch, src=0)
            return super().loss(batch)

    fit(Broadcasting(), random_batches(8), ActivationCheckpointing(memory_budget="1GB"))


def test_a_collective_that_cannot_be_rehearsed_is_refused(ranks):
    with pytest.raises(RankError, match="collective `broadcast_`"):
        ranks(2).run(train_with_a_broadcast)


def test_ddp_spawn():
    task, batches = Task(Stack(depth=6)), [torch.randn(256, WIDTH)]
    spawned, callback = copy.deepcopy(task), ActivationCheckpointing(memory_budget="70%")
    fit(task, batches)
    # Pickles as "spawn" does, which test_ecosystem.py runs, and need not import Lightning again.
    trainer = make_trainer(callbacks=[callback], strategy=DDPStrategy(start_method="forkserver"))
    trainer.fit(spawned, DataLoader(batches, batch_size=None))
    assert trainer.callback_metrics["activations/checkpointed_modules"] > 0
    torch.testing.assert_close(spawned.state_dict(), task.state_dict())
