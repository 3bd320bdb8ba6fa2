"""Small models, and the comparison with their unwrapped selves."""

import contextlib
import copy
import random
from unittest import mock

import lightning as L
import numpy as np
import torch
from torch import nn

from lightning_efficient import checkpoint_modules
from lightning_efficient.activations.verify import Samples
from tests.trainers import loader, make_trainer

WIDTH = 8

COSTLY = ("mm", "addmm", "bmm", "convolution", "_scaled_dot_product_flash_attention_for_cpu")
CHOICES = {
    "full": frozenset(),
    "selective": frozenset((name, index) for name in COSTLY for index in range(16)),
}


class Block(nn.Module):
    def __init__(self, *middle, width=WIDTH):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(width, 4 * width), *middle, nn.Tanh(), nn.Linear(4 * width, width), nn.Tanh()
        )

    def forward(self, x):
        return x + self.layers(x)


class Stack(nn.Module):
    def __init__(self, make_block=Block, depth=3):
        super().__init__()
        self.blocks = nn.ModuleList(make_block() for _ in range(depth))

    def forward(self, x, *args, **kwargs):
        for block in self.blocks:
            x = block(x, *args, **kwargs)
        return x


class Task(L.LightningModule):
    """Trains ``net``, whose output is its loss or is squared into one."""

    def __init__(self, net=None):
        super().__init__()
        self.net = Stack() if net is None else net

    def loss(self, batch):
        output = self.net(*batch) if isinstance(batch, tuple | list) else self.net(batch)
        return output.square().mean() if output.ndim else output

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def seed(value=1):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


def next_random_numbers():
    return torch.tensor([torch.rand(()), random.random(), np.random.rand()])


def wrap(model, choice="full", modules=None):
    handle = checkpoint_modules(model, modules)
    for forward in handle.forwards.values():
        forward.choose(CHOICES[choice])
    return handle


def squared_output(model):
    model(torch.randn(6, WIDTH)).square().sum().backward()


def outcome(model, step, steps=2):
    seed()
    results = [step(model) for _ in range(steps)]
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert any(gradient is not None and gradient.any() for gradient in gradients.values())
    return results, gradients, model.state_dict(), next_random_numbers()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_exact(model, step=squared_output, choice="full", modules=None):
    """Results, gradients, buffers and random state are the unwrapped model's, bit for bit."""
    wrapped = copy.deepcopy(model)
    wrap(wrapped, choice, modules)
    assert_identical(outcome(wrapped, step), outcome(model, step))
    return wrapped


def fit(task, batches, *callbacks, **settings):
    trainer = make_trainer(callbacks=list(callbacks), **settings)
    seed()
    trainer.fit(task, loader(batches))
    return trainer


def assert_trains_the_same(task, batches, callback, **settings):
    """Returns the copy of ``task`` that was trained with the callback."""
    start, wrapped = copy.deepcopy(task.state_dict()), copy.deepcopy(task)
    fit(task, copy.deepcopy(batches), **settings)
    expected = task.state_dict(), next_random_numbers()
    fit(wrapped, copy.deepcopy(batches), callback, **settings)
    assert_identical((wrapped.state_dict(), next_random_numbers()), expected)
    assert any(not torch.equal(start[name], value) for name, value in task.state_dict().items())
    return wrapped


def random_batches(*sizes, width=WIDTH):
    return [torch.randn(size, width) for size in sizes]


@contextlib.contextmanager
def ahead_of_the_device():
    """No sample arrives unless it is waited for. Yields whether each look at one did wait.

    The simulated device is never behind, and aborts on any exception in a backward pass.
    """
    waits, has_arrived = [], Samples.has_arrived

    def arrives_late(samples, wait):
        waits.append(wait)
        return wait and has_arrived(samples, wait)

    with mock.patch.object(Samples, "has_arrived", arrives_late):
        yield waits
