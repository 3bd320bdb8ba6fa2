"""A recomputation that goes astray is caught, and one that only rounds differently is not."""

import copy
import itertools
import threading

import pytest
import torch
from torch import nn

from lightning_efficient import ActivationCheckpointing, checkpoint_modules
from tests.activations.models import (
    CHOICES,
    WIDTH,
    Block,
    Stack,
    Task,
    assert_exact,
    assert_identical,
    fit,
    outcome,
    random_batches,
    squared_output,
    wrap,
)

settings = threading.local()


class Scaled(Block):
    def forward(self, x):
        return super().forward(x * getattr(settings, "scale", 1.0))


def scaled_loss(model, x, scale=1.3):
    settings.scale = scale
    loss = model(x).square().sum()
    del settings.scale
    return loss


def scaled_step(model, scale=1.3):
    scaled_loss(model, torch.randn(6, WIDTH), scale).backward()


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_a_thread_local_that_is_gone_by_backward(precision, choice):
    wrap(model := Stack(Scaled), choice)
    with torch.autocast("cpu", enabled=precision is torch.bfloat16):
        loss = scaled_loss(model, torch.randn(6, WIDTH))
    message = r"`blocks.2` \(Scaled\).*differs by 2\d.*thread-local.*`modules`.*verify=False"
    with pytest.raises(RuntimeError, match=message):
        loss.backward()


def test_a_difference_of_half_a_percent_is_caught():
    checkpoint_modules(model := Stack(Scaled))
    with pytest.raises(RuntimeError, match=r"differs by 0\.\d%"):
        scaled_step(model, 1.005)


def test_excluding_the_block_is_a_fix():
    kinds = iter([Block, Scaled, Block])
    assert_exact(Stack(lambda: next(kinds)()), scaled_step, modules=["blocks.0", "blocks.2"])


def test_arguments_that_share_memory_and_change_in_place():
    class Aliased(Block):
        def forward(self, x, first):
            return super().forward(x.mul_(2) + first)

    checkpoint_modules(model := Stack(Aliased))
    x = torch.randn(6, WIDTH)
    with pytest.raises(RuntimeError, match=r"`blocks.0`.*share memory"):
        model.blocks[0](x, x[:1]).sum().backward()


@pytest.mark.parametrize("kind", ["noise", "mask", "shape", "fewer"])
def test_randomness_from_a_closure_in_the_last_operator(kind):
    generator, calls = torch.Generator().manual_seed(0), itertools.count()

    class Noisy(Block):
        def forward(self, x):
            x, noise = super().forward(x), torch.rand(6, WIDTH, generator=generator)
            if kind in ("shape", "fewer"):
                is_first = next(calls) == 0
                return x[: 6 - is_first].sin() if kind == "shape" or is_first else x
            return x * noise if kind == "noise" else x.masked_fill(noise < 0.5, 0)

    checkpoint_modules(model := Stack(Noisy, depth=1), Noisy)
    with pytest.raises(RuntimeError, match="did not repeat its forward pass"):
        squared_output(model)


def test_it_can_be_turned_off():
    checkpoint_modules(model := Stack(Scaled), verify=False)
    scaled_step(model)
    assert model.blocks[0].layers[0].weight.grad.any()
    with pytest.raises(TypeError, match="`verify` must be True or False"):
        checkpoint_modules(model, verify="no")


def test_it_costs_nothing_after_the_first_steps():
    def operators(verify):
        checkpoint_modules(model := Stack(), verify=verify)
        counts = []
        for _ in range(4):
            with torch.profiler.profile(acc_events=True) as run:
                squared_output(model)
            counts.append(len(run.events()))
        return counts

    assert [a > b for a, b in zip(operators(True), operators(False), strict=True)] == [1, 1, 1, 0]


class LateScaling(Task):
    def training_step(self, batch, batch_idx):
        return scaled_loss(self.net, batch, 1.3 if batch_idx == 5 else 1.0)


@pytest.mark.parametrize("verify", [False, True])
def test_the_callback_verifies_again_after_a_new_plan(verify):
    task, callback = (
        LateScaling(Stack(Scaled)),
        ActivationCheckpointing(measure=True, verify=verify),
    )
    if not verify:
        assert fit(task, random_batches(*[6] * 5, 12), callback).global_step == 6
        return
    with pytest.raises(RuntimeError, match=r"`net.blocks.2`"):
        fit(task, random_batches(*[6] * 5, 12), callback)
    assert task.trainer.global_step == 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sums_in_an_arbitrary_order_and_uninitialized_workspaces_pass(dtype):
    generator = torch.Generator().manual_seed(0)

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            total = torch.zeros_like(x)
            for share in torch.randperm(16, generator=generator):
                total += x * (share / 120)
            ctx.save_for_backward(total, torch.rand(5, generator=generator))
            return total

        @staticmethod
        def backward(ctx, gradient):
            return gradient + 0 * ctx.saved_tensors[0]

    class Atomic(Block):
        def forward(self, x):
            x = Kernel.apply(self.layers(x))
            return self.layers(x.masked_fill(x < 0, 0))

    model, x = Stack(Atomic).to(dtype), torch.randn(64, WIDTH, dtype=dtype)
    checkpoint_modules(model)
    assert not model(x).equal(model(x))
    model(x).sum().backward()


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_overflow_is_no_mismatch(value):
    model, x = Stack(lambda: Block(nn.LayerNorm(4 * WIDTH))), torch.randn(6, WIDTH)
    x[0] = value
    checkpoint_modules(wrapped := copy.deepcopy(model))
    gradients = [torch.autograd.grad(m(x.requires_grad_()).sum(), x) for m in (model, wrapped)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.fft.fft(x).conj().square().real,
        lambda x: x.sum().exp() * x,
        lambda x: x + x[:0].exp().sum(),
        lambda x: torch.eye(6).to_sparse() @ x,
        lambda x: x.gather(1, x.argsort(1)),
    ],
)
def test_saved_tensors_of_any_kind(make):
    class Odd(Block):
        def forward(self, x):
            return make(super().forward(x)).tanh()

    model = Stack(Odd)
    checkpoint_modules(wrapped := copy.deepcopy(model))
    assert_identical(outcome(wrapped, squared_output), outcome(model, squared_output))
