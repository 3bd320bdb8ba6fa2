"""A budget in manual optimization: its rehearsals leave no trace, and it holds."""

import warnings

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import lightning_efficient as le
from benchmarks.activation_referee import peak_bytes
from tests.activations.models import Block, Stack, assert_identical, next_random_numbers, seed
from tests.sharded import models as sharded
from tests.trainers import MemoryLogger, loader, make_trainer

WIDTH, ROWS = 16, 1024


def network():
    return Stack(lambda: Block(nn.Dropout(0.1), width=WIDTH), depth=4)


class Gan(L.LightningModule):
    """Its generator has every second turn, and its critic a gradient penalty."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = network(), network()

    def training_step(self, batch, batch_idx):
        of_generator, of_critic = self.optimizers()
        with of_critic.toggle_model():
            fake = self.generator(torch.randn_like(batch))
            loss = F.softplus(self.critic(fake)).mean() + self.critic_loss(batch)
            of_critic.zero_grad()
            self.manual_backward(loss)
            self.log("norm", sum(each.grad.norm() for each in self.critic.parameters()))
            self.clip_gradients(of_critic, 0.1, "norm")
            of_critic.step()
        if batch_idx % 2:
            self.toggle_optimizer(of_generator)
            of_generator.step(lambda: self.generator_closure(of_generator, batch))
            self.untoggle_optimizer(of_generator)
        self.lr_schedulers().step()
        of_generator.param_groups[0]["lr"] *= 0.9
        return {"loss": loss.detach()}

    def critic_loss(self, batch):
        few = batch[:16].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(few).float().sum(), few, create_graph=True)
        return slope.square().mean()

    def generator_closure(self, optimizer, batch):
        optimizer.zero_grad()
        loss = F.softplus(-self.critic(self.generator(torch.randn(2 * ROWS, WIDTH)))).mean()
        self.manual_backward(loss)
        self.log("generator", loss)
        return loss

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(x.parameters()) for x in (self.generator, self.critic)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[1], 0.9)]


class Accumulates(L.LightningModule):
    def __init__(self, **settings):
        super().__init__()
        self.automatic_optimization, self.net, self.settings = False, network(), settings

    def loss(self, rows):
        return self.net(rows).square().mean()

    def training_step(self, batch, batch_idx):
        self.log("loss", le.accumulate(self, [batch, batch[100:] + 1], self.loss, **self.settings))
        self.optimizers().step()
        self.optimizers().zero_grad()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class OwnScaler(Accumulates):
    """It goes past Lightning altogether, and perturbs its batch by a first backward pass."""

    def on_fit_start(self):
        self.scaler = self.settings["make"](self)

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        self.loss(batch.requires_grad_()).backward(inputs=[batch])
        optimizer.zero_grad(set_to_none=False)
        self.scaler.scale(self.loss(batch.detach() + batch.grad.sign())).backward()
        self.scaler.step(optimizer)
        self.scaler.update()
        self.log("scale", self.scaler.get_scale())


class Hears(L.Callback):
    def __init__(self):
        self.calls = []

    def on_before_backward(self, trainer, module, loss):
        self.calls.append(float(loss.detach()))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.calls.append(trainer.global_step)


def train(make, *callbacks, plugin=None, **settings):
    seed(dist.get_rank() if dist.is_initialized() else 0)
    batches = [torch.randn(ROWS, WIDTH) for _ in range(4)]
    seed()
    model, logger, hears = make(), MemoryLogger(), Hears()
    trainer = make_trainer(
        callbacks=[*callbacks, hears],
        logger=logger,
        log_every_n_steps=1,
        plugins=plugin and plugin(),
        ddp={"find_unused_parameters": True, "init_sync": False},
        **settings,
    )
    peak = peak_bytes(lambda: trainer.fit(model, loader(batches)))
    states = [each.state_dict() for each in trainer.optimizers]
    outcome = (
        model.state_dict(),
        [(each["state"], each["param_groups"][0]["lr"]) for each in states],
        [each.scheduler.last_epoch for each in trainer.lr_scheduler_configs],
        {key: x for key, x in trainer.precision_plugin.state_dict().items() if type(x) is int},
        {tag: values for tag, values in logger.history.items() if "/" not in tag},
        (trainer.global_step, hears.calls, next_random_numbers()),
    )
    lasting = (2 + dist.is_initialized()) * sum(each.nbytes for each in model.parameters())
    return outcome, peak - lasting


def grad_scaler(_):
    return torch.amp.GradScaler("cpu", growth_interval=2)


def stock_plugin():
    return L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", grad_scaler(None))


CASES = {
    "accumulate": (Accumulates, {}),
    "gan": (Gan, {}),
    "accumulate in parts": (lambda: Accumulates(micro_batch_size=ROWS // 2), {}),
    "stock scaler": (Accumulates, {"plugin": stock_plugin}),
    "our plugin": (
        Accumulates,
        {"plugin": lambda: le.LossScalingPrecision(init_scale=8, growth_interval=2)},
    ),
    "own GradScaler": (lambda: OwnScaler(make=grad_scaler), {}),
    "own LossScaler": (lambda: OwnScaler(make=lambda x: le.LossScaler(x, growth_interval=2)), {}),
}


def check(name):
    warnings.filterwarnings("ignore", ".*find_unused_parameters")
    make, settings = CASES[name]
    expected, unwrapped = train(make, **settings)
    callback = le.ActivationCheckpointing(memory_budget=(budget := int(0.7 * unwrapped)))
    actual, peak = train(make, callback, **settings)
    assert_identical(actual, expected)
    assert 0.7 * budget < peak <= 1.01 * budget, f"{peak} bytes with\n{callback.plan}"


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_run_is_the_unwrapped_one_within_the_budget(name):
    check(name)


def test_an_autocast_around_the_backward_pass_keeps_no_input_of_a_block():
    le.checkpoint_modules(net := network())
    batch = torch.randn(ROWS, WIDTH)

    def passes(count):
        with torch.autocast("cpu", cache_enabled=True):
            for _ in range(count):
                net(batch).float().square().mean().backward()

    passes(1)
    assert peak_bytes(lambda: passes(3)) < 1.05 * peak_bytes(lambda: passes(1))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gan", "accumulate"])
def test_under_ddp(ranks, name):
    ranks(2).run(check, name)


class ManualShards(sharded.Sharded):
    def __init__(self, shape):
        super().__init__(shape)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        le.accumulate(self, [batch, sharded.batch_of(batch_idx, 5)], self.network)
        self.optimizers().step()


def on_shards(shape):
    def fit(*callbacks):
        batches = [sharded.batch_of(index, dist.get_rank(), 64) for index in range(3)]
        sharded.sharded_trainer(callbacks=[*callbacks]).fit(
            model := ManualShards(shape), loader(batches)
        )
        return sharded.weights_of(model)

    assert_identical(fit(callback := le.ActivationCheckpointing(memory_budget="80%")), fit())
    assert callback.plan.checkpointed_modules


@pytest.mark.slow
def test_under_fsdp2(ranks):
    sharded.run(ranks, sharded.SHARDS, on_shards)
