"""The four plain functions together, wherever people train, against the true result."""

import dataclasses
import importlib
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lightning_efficient as le
from tests.together.scenarios import (
    COUNTS,
    LOSSLESS,
    Block,
    Network,
    assert_true_result,
    draw_scenario,
    make_optimizer,
)
from tests.trainers import loader, make_trainer


class Loop:
    """What a user writes once, whatever wraps the network and runs its backward pass."""

    def __init__(self, scenario, group, saved):
        self.scenario, self.saved, self.applied = scenario, saved, []
        self.rank, self.network = dist.get_rank(group), Network()
        self.optimizer, self.scheduler = make_optimizer(self.network.parameters(), scenario)

    def start(self, model, forward, backward, optimizer):
        scenario = self.scenario
        self.model, self.forward, self.backward, self.stepped = model, forward, backward, optimizer
        self.scaler = le.LossScaler(model, **scenario.scaling())
        settings = LOSSLESS if scenario.lossless else {}
        self.compression = le.compress_gradients(model, optimizer, scaler=self.scaler, **settings)
        for name, state in self.saved.items():
            getattr(self, name).load_state_dict(state)
        largest = dataclasses.replace(scenario, events={}).micro_batch(0, self.rank)
        handle = le.checkpoint_modules(
            model, Block, memory_budget="90%", step=lambda: self.loss_of(largest)
        )
        assert handle.plan.checkpointed_modules

    def loss_of(self, batch):
        return F.cross_entropy(self.forward(batch), batch["labels"])

    def step(self, window):
        scenario, scaler = self.scenario, self.scaler
        self.stepped.zero_grad()
        le.accumulate(
            self.model,
            [scenario.micro_batch(batch, self.rank) for batch in window],
            self.loss_of,
            weight="tokens" if scenario.weighted else None,
            normalize=scenario.normalize,
            backward=lambda loss: self.backward(scaler.scale(loss)),
        )
        scaler.unscale_(self.stepped)
        self.applied.append(self.network.gradients())
        if scenario.clip:
            nn.utils.clip_grad_norm_(self.network.parameters(), scenario.clip)
        scaler.step(self.stepped)
        scaler.update()
        if not scaler.last_step_skipped:
            self.scheduler.step()

    def save(self):
        names, file = ("network", "optimizer", "scheduler", "scaler", "compression"), io.BytesIO()
        torch.save({name: getattr(self, name).state_dict() for name in names}, file)
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def in_a_plain_loop(loop, windows, ddp):
    model = DistributedDataParallel(loop.network, **ddp)
    loop.start(model, model, torch.Tensor.backward, loop.optimizer)
    for window in windows:
        loop.step(window)


def under_fabric(loop, windows, ddp):
    is_standalone = loop.scenario.namespace == "pytorch_lightning"
    package = importlib.import_module("lightning_fabric" if is_standalone else "lightning.fabric")
    strategy = package.strategies.DDPStrategy(**ddp)
    fabric = package.Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy=strategy)
    fabric.launch()
    model, optimizer = fabric.setup(loop.network, loop.optimizer)
    loop.start(model, model, fabric.backward, optimizer)
    for window in windows:
        loop.step(window)


def in_manual_optimization(loop, windows, ddp):
    class Manual(importlib.import_module(loop.scenario.namespace).LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.automatic_optimization = loop.network, False

        def configure_optimizers(self):
            return loop.optimizer

        def on_train_start(self):
            loop.start(self, self.network, self.manual_backward, self.optimizers())

        def training_step(self, position):
            loop.step(windows[position])

    trainer = make_trainer(ddp=ddp, namespace=loop.scenario.namespace)
    trainer.fit(Manual(), loader([*range(len(windows))]))


def train_and_check(seed, way, members):
    """Each group trains on its own, saves half-way, and resumes with all objects made anew."""
    groups = [dist.new_group(ranks) for ranks in members]
    group = next((each for each in groups if dist.get_rank(each) >= 0), dist.group.WORLD)
    scenario = draw_scenario(seed, splits=False)  # only the callback splits batches
    scenario = dataclasses.replace(scenario, legs=[(scenario.legs[-1][0], group.size())])
    ddp = {
        "process_group": group,
        "find_unused_parameters": True,
        "gradient_as_bucket_view": scenario.bucket_views,
    }
    windows, saved, applied = [*scenario.windows()], {}, []
    for half in (windows[: len(windows) // 2], windows[len(windows) // 2 :]):
        loop = Loop(scenario, group, saved)
        way(loop, half, ddp)
        saved, applied = loop.save(), applied + loop.applied
    if loop.rank == 0:  # the others' running statistics follow their own data
        counts = [getattr(loop.scaler.statistics(), name) for name in COUNTS]
        assert_true_result(scenario, applied, saved["network"], saved["compression"], counts)
    return nn.utils.parameters_to_vector(loop.network.parameters())


WAYS = [in_a_plain_loop, under_fabric, in_manual_optimization]


@pytest.mark.sweep
@pytest.mark.parametrize("seed", [0, 2, 4, 6])
@pytest.mark.parametrize("way", WAYS)
def test_all_four_give_the_true_result(ranks, way, seed):
    assert torch.equal(*ranks(2).run(train_and_check, seed, way, []))


@pytest.mark.sweep
@pytest.mark.parametrize(("way", "seed"), [(in_a_plain_loop, 8), *((way, 10) for way in WAYS)])
def test_groups_that_are_not_the_world_train_apart(ranks, way, seed):
    alone, *pair = ranks(3).run(train_and_check, seed, way, [[0], [1, 2]])
    assert torch.equal(*pair)
    assert not torch.equal(alone, pair[0])
