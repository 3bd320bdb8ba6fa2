"""A gradient spike under clipping costs a few steps, as under dense DDP it costs one."""

import pytest
import torch

from lightning_efficient import GradientCompression
from tests.compression.gradients.test_callback import (
    Adversaries,
    Descent,
    assert_conserved,
    fit,
    mean,
)

SMALL = 0.003  # a step's gradient then has a norm of about 0.17


class Spiky(Descent):
    def __init__(self, spike_at, optimizer):
        super().__init__(optimizer)
        self.spike_at, self.norms = spike_at, []

    def training_step(self, step):
        is_spike = (step, self.global_rank) == (self.spike_at, 1)
        return super().training_step(step) * SMALL * (10_000 if is_spike else 1)

    def on_before_optimizer_step(self, optimizer):
        self.norms.append(torch.nn.utils.get_total_norm([w.grad for w in self.probe.weights]))


class ClipsItself(Spiky):
    def configure_gradient_clipping(self, optimizer, *_, **__):
        self.clip_gradients(optimizer, 1.0, "norm")


class ClipsPastLightning(Spiky):
    def configure_gradient_clipping(self, optimizer, *_, **__):
        torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)


def clipped_steps(module, spike_at, optimizer, settings, trainer):
    model = module(spike_at, optimizer)
    fit(model, range(70), GradientCompression(**settings), **trainer)
    return sum(norm > 1 for norm in model.norms)


CLIPPING = {"gradient_clip_val": 1.0}
BY_VALUE = {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world_size", "case"),
    [
        (2, (Spiky, 30, torch.optim.AdamW, {}, CLIPPING)),
        (2, (Spiky, 0, torch.optim.AdamW, {}, CLIPPING)),
        (3, (Spiky, 30, torch.optim.SGD, {}, CLIPPING)),
        (2, (Spiky, 30, torch.optim.SGD, {}, BY_VALUE)),
        (2, (ClipsItself, 30, torch.optim.AdamW, {}, {})),
        (2, (ClipsPastLightning, 30, torch.optim.AdamW, {"max_norm": 1.0}, {})),
    ],
)
def test_a_spike_is_clipped_for_a_few_steps_at_most(ranks, world_size, case):
    assert ranks(world_size).run(clipped_steps, *case)[0] <= 3


def test_unseen_clipping_fails_the_same_check(ranks):
    assert ranks(2).run(clipped_steps, ClipsPastLightning, 30, torch.optim.AdamW, {}, {})[0] > 10


def steady_run():
    model, compression = Spiky(None, torch.optim.SGD), GradientCompression()
    fit(model, range(30), compression, **CLIPPING)
    assert_conserved(model, compression, SMALL * mean(model.given(range(30))))


def test_without_a_spike_clipping_drops_nothing_from_the_residual(ranks):
    ranks(2).run(steady_run)


class ClipsOneOfTwo(Adversaries):
    def training_step(self, step):
        gradients = self.probe.draw(step, self.global_rank)
        for optimizer, net in zip(self.optimizers(), (self.probe, self.rival), strict=True):
            optimizer.zero_grad()
            self.manual_backward(net(gradients) * (1 if net is self.probe else SMALL))
            if net is self.rival:
                self.clip_gradients(optimizer, 1.0, "norm")
            optimizer.step()


def one_of_two_clipped():
    model, compression = ClipsOneOfTwo(toggle=False), GradientCompression()
    fit(model, range(6), compression, ddp={"find_unused_parameters": True})
    assert_conserved(model, compression, mean(model.given(range(6))))


def test_one_optimizers_clipping_leaves_anothers_gradients_alone(ranks):
    ranks(2).run(one_of_two_clipped)
