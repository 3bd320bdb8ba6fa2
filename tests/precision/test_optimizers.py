"""Optimizers are accepted or refused by what they do."""

import pytest
import torch

from lightning_efficient import LossScalingPrecision
from tests.optimizers import UNUSUAL, TwoPass
from tests.precision.models import Regressor, assert_near, batches, weights
from tests.trainers import loader, make_trainer


def update(model, **settings):
    make_trainer(**settings).fit(model, loader(batches(3)))
    return weights(model) - weights(Regressor())


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("optimizer", UNUSUAL)
def test_a_closure_that_is_used_for_more_than_one_gradient(optimizer, precision):
    model, plugin = Regressor(optimizer), LossScalingPrecision(precision, init_scale=8)
    with pytest.raises(ValueError, match=rf"{optimizer.__name__}.step\(\) .*'bf16-mixed'"):
        update(model, plugins=plugin)
    assert torch.equal(weights(model), weights(Regressor()))


@pytest.mark.parametrize("optimizer", UNUSUAL)
def test_the_suggested_fix_trains(optimizer):
    assert update(Regressor(optimizer), precision="bf16-mixed").norm() > 0.01


class InTwoSteps(Regressor):
    def __init__(self):
        super().__init__(TwoPass)
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.first_step()
        self.manual_backward(self.loss(batch) * self.loss_factor)
        optimizer.second_step()


def test_an_inner_optimizer_cannot_step_past_the_guard():
    model = InTwoSteps()
    with pytest.raises(RuntimeError, match=r"SGD.step\(\) was called directly.*'bf16-mixed'"):
        update(model, plugins=LossScalingPrecision(init_scale=8))
    assert torch.equal(weights(model), weights(Regressor()))
    assert update(model, precision="bf16-mixed").norm() > 0.01


class Wrapper(torch.optim.Optimizer):
    """Edits the gradients, and hands its closure to an inner optimizer."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.inner = torch.optim.SGD(self.param_groups[0]["params"], lr)

    def step(self, *args, **kwargs):
        for weight in self.param_groups[0]["params"]:
            weight.grad /= 2
        return self.inner.step(*args, **kwargs), "stepped"


class WithoutClosure(Wrapper):
    def step(self):
        return super().step()


class Recording(Regressor):
    def __init__(self, optimizer, **settings):
        super().__init__(optimizer, **settings)
        self.automatic_optimization, self.results = False, []
        self.probe = torch.zeros(1, requires_grad=True)

    def training_step(self, batch):
        def closure():
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            return "loss"

        self.results.append(self.optimizers().step(closure))
        self.probe.sum().backward()
        torch.optim.SGD([self.probe]).step()  # of other parameters, and so none of our business


@pytest.mark.parametrize(
    ("optimizer", "result"), [(Wrapper, ("loss", "stepped")), (WithoutClosure, (None, "stepped"))]
)
def test_a_wrapper_that_steps_inside_its_step_works_and_returns_its_value(optimizer, result):
    model, expected = Recording(optimizer), Recording(torch.optim.SGD, lr=0.05)
    assert_near(update(model, plugins=LossScalingPrecision(init_scale=8)), update(expected))
    assert model.results == [result] * 3
