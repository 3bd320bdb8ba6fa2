"""Hooks, clipping and optimizers get the gradient that fp32 gives."""

import copy

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_efficient import LossScaleError, LossScalingPrecision
from tests.precision.models import Regressor, assert_near, batches, gradients, weights
from tests.trainers import loader, make_trainer


def update(model, data, plugin=None, **settings):
    before = weights(model)
    make_trainer(plugins=plugin, **settings).fit(model, loader(data))
    return weights(model) - before


def assert_trains_like_fp32(build, data, plugin=None, **settings):
    plugin = plugin or LossScalingPrecision(init_scale=64, growth_interval=1)
    models = build(), build()
    assert_near(update(models[0], data, plugin, **settings), update(models[1], data, **settings))
    assert plugin.skipped_steps == 0
    return models


class Watching(Regressor):
    def on_train_start(self):
        self.seen = []

    def on_after_backward(self):
        self.seen.append(gradients(self))

    def on_before_optimizer_step(self, optimizer):
        self.seen.append(gradients(self))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_hooks_and_clipping(fused, algorithm):
    clipping = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": algorithm}
    ours, fp32 = assert_trains_like_fp32(
        lambda: Watching(fused=fused), batches(4), accumulate_grad_batches=2, **clipping
    )
    assert_near(torch.stack(ours.seen), torch.stack(fp32.seen))


class TwoOptimizers(Regressor):
    def __init__(self, pattern):
        super().__init__()
        self.automatic_optimization = False
        self.pattern = pattern
        self.idle = nn.Parameter(torch.ones(1))

    def configure_optimizers(self):
        groups = self.net[:3].parameters(), self.net[3].parameters(), [self.idle]
        return [self.make_optimizer(group) for group in groups]

    def training_step(self, batch, batch_idx):
        first, second, idle = self.optimizers()
        self.manual_backward(self.loss(batch))
        self.clip_gradients(first, 0.1, "value")
        first.step()
        first.zero_grad()
        if self.pattern == "one each":
            second.zero_grad()
            self.manual_backward(self.loss(batch))
            first.zero_grad()
        # With "slow", the second accumulates over a change of scale.
        if self.pattern != "slow" or batch_idx % 2:
            self.clip_gradients(second, 0.5, "norm")
            second.step()
            second.zero_grad()
        idle.step()


@pytest.mark.parametrize("pattern", ["one backward", "one each", "slow"])
def test_manual_optimization(pattern):
    assert_trains_like_fp32(lambda: TwoOptimizers(pattern), batches(4))


def test_one_overflow_backs_off_once_and_clipping_cannot_hide_it():
    model, plugin = TwoOptimizers("one backward"), LossScalingPrecision(init_scale=2**24)
    assert not update(model, batches(1), plugin).any()
    assert (plugin.loss_scale, plugin.skipped_steps, plugin.total_steps) == (2**23, 2, 3)


def test_a_healthy_optimizer_does_not_hide_one_that_never_steps():
    model = TwoOptimizers("one backward")
    model.net[0].bias.register_hook(lambda gradient: gradient * torch.inf)
    with pytest.raises(LossScaleError, match=r"net\.0\.bias"):
        update(model, batches(5), LossScalingPrecision(init_scale=64, max_consecutive_skips=2))


class EndsWithNone(Regressor):
    def training_step(self, batch, batch_idx):
        return None if batch_idx in (2, 3, 4, 5) else self.loss(batch)


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_windows_that_end_with_none_or_hold_nothing():
    assert_trains_like_fp32(EndsWithNone, batches(9), accumulate_grad_batches=3)


class Sparse(Regressor):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 4, sparse=True)

    def loss(self, batch):
        rows = self.embedding(torch.tensor([0, 1, 1, 3, 3, 3, 7, 9]))
        return super().loss((batch[0] + rows, batch[1]))


def test_sparse_gradients():
    ours, fp32 = assert_trains_like_fp32(Sparse, batches(4), accumulate_grad_batches=2)
    assert_near(ours.embedding.weight.grad.to_dense(), fp32.embedding.weight.grad.to_dense())
    model, plugin = Sparse(), LossScalingPrecision(init_scale=64)
    model.embedding.weight.register_hook(lambda gradient: gradient * torch.inf)
    assert not update(model, batches(1), plugin).any()
    assert plugin.statistics().most_overflowed == (("embedding.weight", 1),)


class Penalized(Regressor):
    def loss(self, batch):
        scale = getattr(self.trainer.precision_plugin, "loss_scale", 1.0)
        inputs = batch[0].clone().requires_grad_()
        scores = self.net(inputs).float()
        (slopes,) = torch.autograd.grad(scores.sum() * scale, inputs, create_graph=True)
        return ((slopes / scale).norm(dim=1) - 1).square().mean()


def test_gradient_penalty():
    assert_trains_like_fp32(Penalized, batches(2))


def test_scaling_rescues_tiny_gradients():
    def gradient(plugin):
        model = Regressor(loss_factor=1e-8)
        update(model, batches(1), plugin)
        return gradients(model)

    assert not gradient(LossScalingPrecision(init_scale=1)).any()
    assert_near(gradient(LossScalingPrecision(init_scale=2**24)), gradient(None))


class Dtypes(Regressor):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(4, 4).half().requires_grad_(False)

    def training_step(self, batch, batch_idx):
        self.hidden = self.net[:3](self.frozen(batch[0]))
        self.output = self.net[3](self.hidden)
        self.after = self.frozen(batch[0])
        self.copy = copy.deepcopy(self.net)
        return self.output.mean()

    def validation_step(self, batch):
        self.output = self.net(batch[0])


@pytest.mark.parametrize("selector", ["net.3", ["*.3"]])
def test_fp32_modules_and_frozen_half_weights(selector):
    model = Dtypes()
    trainer = make_trainer(plugins=LossScalingPrecision(init_scale=8, fp32_modules=selector))
    trainer.fit(model, loader(batches(1)), loader(batches(1)))
    assert [t.dtype for t in (model.hidden, model.after)] == [torch.float16] * 2
    assert model.output.dtype == torch.float32
    assert trainer.precision_plugin.skipped_steps == 0
    with torch.autocast("cpu", torch.float16):  # the model is as it was once the run has ended
        assert model.net(torch.ones(2, 4)).dtype == torch.float16


class ManualFp32(LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.layer = nn.Linear(1, 1, bias=False)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def training_step(self, batch):
        self.manual_backward(self.layer(batch).sum())


def test_manual_backward_of_an_fp32_module_stays_in_fp32():
    model = ManualFp32()
    update(model, [torch.tensor([[1e6]])], LossScalingPrecision(fp32_modules=nn.Linear))
    assert model.layer.weight.grad.item() == 1e6
