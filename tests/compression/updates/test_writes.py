"""A write outside the optimizer acts as in dense training."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lightning_efficient as le
from tests.compression.updates.models import (
    PLAIN_AVERAGING,
    Module,
    Steps,
    adamw,
    assert_all_equal,
    flat,
    local_sgd,
    network,
    take_step,
)
from tests.compression.updates.test_callback import Saver
from tests.trainers import loader, make_trainer


class Constrained(Module):
    """Bounded weights, rows of unit length, a mask, and a scale that always wants to grow."""

    def __init__(self, place):
        super().__init__()
        self.place, self.scale, self.faults = place, nn.Parameter(torch.tensor(0.9)), []

    def constrain(self):
        self.network[0].weight.data.clamp_(-0.05, 0.05)
        self.network[0].bias.data[::2] = 0
        with torch.no_grad():
            self.network[3].weight.div_(self.network[3].weight.norm(dim=1, keepdim=True))
            self.scale.clamp_(max=1)

    def check(self):
        excess = [
            self.network[0].weight.abs().max() - 0.05,
            self.network[0].bias[::2].abs().max(),
            (self.network[3].weight.norm(dim=1) - 1).abs().max(),
            self.scale - 1,
        ]
        self.faults.append(torch.stack(excess).detach())

    def training_step(self, data):
        if self.place == "forward":
            self.constrain()
        if self.global_step:
            self.check()
        return super().training_step(data) - self.scale

    def on_train_batch_end(self, *_):
        if self.place == "hook":
            self.constrain()

    def validation_step(self, _):
        if self.place == "hook":
            self.check()


def fit_constrained(place, folder, resume=False):
    pieces = [le.UpdateCompression(), Saver(folder / "resumed" if resume else folder, [25])]
    trainer, module = make_trainer(callbacks=pieces, val_check_interval=13), Constrained(place)
    trainer.fit(module, Steps(60), loader([0]), ckpt_path=folder / "25.ckpt" if resume else None)
    if place == "hook":
        module.check()
    return flat(module), torch.stack(module.faults).amax(0), module.scale.item()


@pytest.mark.parametrize(("world_size", "place"), [(2, "hook"), (3, "hook"), (2, "forward")])
def test_a_constraint_holds_in_training_validation_and_at_the_end(
    ranks, world_size, place, tmp_path
):
    weights, faults, scales = zip(
        *ranks(world_size).run(fit_constrained, place, tmp_path), strict=True
    )
    assert_all_equal(weights)
    assert torch.stack(faults).max() < 1e-6
    assert scales[0] == pytest.approx(1, abs=0.011 * (place == "forward"))  # one step of AdamW


def test_a_constrained_run_resumes_bit_for_bit(ranks, tmp_path):
    (expected, *_), _ = ranks(2).run(fit_constrained, "forward", tmp_path)
    assert torch.equal(ranks(2).run(fit_constrained, "forward", tmp_path, True)[1][0], expected)


def write(change, steps):
    """Real steps while exchanges begin, then a rate of zero, so only what waits moves a weight."""
    model = network()
    optimizer = adamw(model.parameters())
    handle = le.compress_updates(model, optimizer, sync_every=4)
    for step in range(steps + 20):
        if step == steps:
            optimizer.param_groups[0]["lr"] = 0
            if change == "reset":
                model[0].weight.data.fill_(1)
        take_step(model, optimizer, step)
        if change == "shrink":
            model[0].weight.data.mul_(0.99)
    own = model[0].weight.detach().clone()
    handle.synchronize()
    return own, model[0].weight.detach()


def test_a_write_on_every_step_acts_once(ranks):
    for weight in ranks(2).run(write, "shrink", 0)[1]:
        assert_close(weight, network()[0].weight * 0.99**20)


@pytest.mark.parametrize(("world_size", "steps"), [(2, 4), (2, 7), (3, 5)])
def test_nothing_that_waited_lands_on_a_layer_that_was_reset(ranks, world_size, steps):
    for weight in ranks(world_size).run(write, "reset", steps)[1]:
        assert_close(weight, torch.ones_like(weight))


class Halving:
    """A wrapper that takes back half of each step, and has no hooks."""

    def __init__(self, parameters):
        self.inner = adamw(parameters)
        self.param_groups, self.zero_grad = self.inner.param_groups, self.inner.zero_grad

    def step(self):
        before = [each.detach().clone() for each in self.param_groups[0]["params"]]
        self.inner.step()
        for weight, earlier in zip(self.param_groups[0]["params"], before, strict=True):
            weight.data.lerp_(earlier, 0.5)


def train_wrapped():
    model = network()
    optimizer = Halving(model.parameters())
    handle = le.compress_updates(model, optimizer, sync_every=3, **PLAIN_AVERAGING)
    for step in range(7):
        take_step(model, optimizer, step)
    handle.synchronize()
    handle.close()
    assert "step" not in vars(optimizer)
    return flat(model)


def test_what_an_optimizers_wrapper_writes_is_an_update(ranks):
    assert_close(ranks(2).run(train_wrapped)[1], local_sgd(2, 7, 3, Halving))
