"""A wrapped model computes what the unwrapped one does, bit for bit."""

import copy
import dataclasses
import functools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from torchmetrics import CatMetric, SumMetric

from tests.activations.models import (
    CHOICES,
    WIDTH,
    Block,
    Stack,
    assert_exact,
    assert_identical,
    outcome,
    squared_output,
    wrap,
)

HIDDEN = 4 * WIDTH


@pytest.fixture(params=CHOICES)
def choice(request):
    return request.param


class RunningCenter(nn.Module):
    """Reads a buffer that it also updates, in one of the ways in which people write that."""

    def __init__(self, update, rows=1):
        super().__init__()
        self.update = update
        self.register_buffer("center", torch.ones(rows, HIDDEN))

    def forward(self, x):
        output = x * self.center.mean(0).clone()
        if self.update == "rebind":
            self.center = self.center + x.detach().mean()
        else:
            (self.center.data if self.update == "data" else self.center).add_(x.detach().mean())
        return output


class FrozenVector(nn.Module):
    def __init__(self):
        super().__init__()
        self.u = nn.Parameter(torch.ones(HIDDEN), requires_grad=False)

    def forward(self, x):
        self.u.data = self.u.data + x.detach().mean(0)
        return x * self.u.clone()


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.history = 0, []

    def forward(self, x):
        self.calls += 1
        self.history.append(1)
        return x * self.calls / (1 + len(self.history))


class OtherRandomness(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(3)

    def forward(self, x):
        return x * random.random() * np.random.rand() * torch.rand((), generator=self.generator)


LAYERS = {
    "dropout": lambda: nn.Dropout(0.5),
    "batch norm": lambda: nn.BatchNorm1d(HIDDEN),
    "cumulative batch norm": lambda: nn.BatchNorm1d(HIDDEN, momentum=None),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(HIDDEN, HIDDEN)),
    "older spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(HIDDEN, HIDDEN)),
    "buffer in place": lambda: RunningCenter("in place"),
    "buffer rebound": lambda: RunningCenter("rebind"),
    "buffer through data": lambda: RunningCenter("data"),
    "large buffer through data": lambda: RunningCenter("data", rows=1024),
    "frozen parameter": FrozenVector,
    "python attributes": Annealed,
    "other generators": OtherRandomness,
    "in-place activation": lambda: nn.LeakyReLU(0.5, inplace=True),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_layers_with_state_or_randomness(layer, choice):
    assert_exact(Stack(lambda: Block(LAYERS[layer]())), choice=choice)


@pytest.mark.parametrize("layer", ["batch norm", "spectral norm", "large buffer through data"])
def test_torchs_own_checkpoint_fails_the_same_comparison(layer):
    model = Stack(lambda: Block(LAYERS[layer]()))
    wrapped = copy.deepcopy(model)
    for block in wrapped.blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    with pytest.raises(AssertionError, match="not equal"):
        assert_identical(outcome(wrapped, squared_output), outcome(model, squared_output))


@pytest.mark.parametrize("layer", ["dropout", "spectral norm", "buffer in place"])
def test_a_block_that_is_used_several_times(layer, choice):
    block = Block(LAYERS[layer]())
    assert_exact(Stack(lambda: block), choice=choice)


def test_blocks_that_share_a_layer(choice):
    shared = LAYERS["spectral norm"]()
    assert_exact(Stack(lambda: Block(shared)), choice=choice)


@pytest.mark.parametrize("shared", [False, True])
def test_autocast(shared, choice):
    def step(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(torch.randn(6, WIDTH)).square().sum()
        loss.backward()

    block = Block(nn.Dropout(0.5))
    assert_exact(Stack(lambda: block if shared else copy.deepcopy(block)), step, choice)


@dataclasses.dataclass
class Conditioning:
    shift: torch.Tensor
    uses: int = 0


class ManyArguments(Block):
    def forward(self, x, mode, scales, *, conditioning, use_reentrant=None, debug=1.0):
        conditioning.uses += 1
        scale = scales["first"].pop() if mode == "pop" else 1.0
        return super().forward(x * scale * debug + conditioning.shift * conditioning.uses)


def test_arguments_of_any_kind_even_if_the_block_changes_them(choice):
    def step(model):
        shift = torch.randn(WIDTH, requires_grad=True)
        conditioning, scales = Conditioning(shift), {"first": list(torch.rand(3))}
        x = torch.randn(6, WIDTH)
        model(
            x, "pop", scales, conditioning=conditioning, use_reentrant=7, debug=2
        ).sum().backward()
        return shift.grad, conditioning.uses

    assert_exact(Stack(ManyArguments), step, choice)


def test_a_list_that_grows_after_the_call(choice):
    class Dense(Block):
        def forward(self, features):
            return super().forward(sum(features))

    def step(model):
        features = [torch.randn(6, WIDTH)]
        for block in model.blocks:
            features.append(block(features))
        features[-1].sum().backward()

    assert_exact(Stack(Dense), step, choice)


def test_a_block_that_changes_its_input_in_place(choice):
    model = nn.Sequential(
        nn.Linear(WIDTH, WIDTH),
        *(
            nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(WIDTH, WIDTH))
            for _ in range(2)
        ),
    )
    assert_exact(model, choice=choice)


def test_a_kept_result_that_is_changed_through_a_view_that_autograd_does_not_track():
    class Scaled(Block):
        def forward(self, x):
            return (x @ self.layers[0].weight.T).mul_(2).sin() @ self.layers[2].weight.T

    assert_exact(Stack(Scaled), lambda m: m(torch.randn(2, 3, WIDTH)).sum().backward(), "selective")


def test_a_kept_result_that_a_foreign_kernel_overwrites():
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x.detach().numpy()[...] *= 2
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient

    class Doubled(nn.Module):
        def forward(self, x):
            return Kernel.apply(x)

    assert_exact(Stack(lambda: Block(Doubled())), choice="selective")


def test_frozen_blocks_and_flags_that_change_before_backward(choice):
    def step(model):
        model.blocks[0].requires_grad_(False)
        model.blocks[2].requires_grad_(False)
        loss = model.train()(torch.randn(6, WIDTH)).sum()
        model.eval().requires_grad_(True)
        loss.backward()
        return all(p.requires_grad for p in model.parameters()), model.blocks[1].training

    assert_exact(Stack(lambda: Block(nn.Dropout(0.5))), step, choice)


def test_attention_layers(choice):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0, batch_first=True)
    layer.dropout.p = 0.5
    model = nn.TransformerEncoder(layer, 2)
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])

    def step(model):
        model(torch.randn(2, 5, WIDTH), src_key_padding_mask=padding).sin().sum().backward()

    assert_exact(model, step, choice)


def test_a_kept_operator_that_draws_random_numbers():
    """On a GPU this is attention with dropout."""

    class Noisy(nn.Module):
        def forward(self, x):
            return F.dropout(x * torch.rand_like(x))

    model = Stack(lambda: Block(Noisy()))
    wrapped = copy.deepcopy(model)
    for forward in wrap(wrapped).forwards.values():
        forward.choose(frozenset({("rand_like", 0)}))
    assert_identical(outcome(wrapped, squared_output), outcome(model, squared_output))


def test_a_metric_inside_a_block_counts_once(choice):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.total, self.rows = SumMetric(), CatMetric()

        def forward(self, x):
            self.total.update(1.0)
            self.rows(float(len(x)))
            return x

    counting = assert_exact(Stack(lambda: Block(Counting())), choice=choice).blocks[0].layers[1]
    assert counting.total.compute() == counting.total.update_count == 2
    assert counting.rows.compute().tolist() == [6, 6]


def hessian_vector_product(model):
    parameters = list(model.parameters())
    loss = model(torch.randn(6, WIDTH)).square().sum()
    gradients = torch.autograd.grad(loss, parameters, create_graph=True)
    sum((gradient * torch.randn_like(gradient)).sum() for gradient in gradients).backward()


def gradient_penalty(model):
    x = torch.randn(6, WIDTH, requires_grad=True)
    score = model(x).sum()
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    (score + (slope.norm(dim=1) - 1).square().mean()).backward()


def two_backward_passes(model):
    output = model(torch.randn(6, WIDTH))
    output.sum().backward(retain_graph=True)
    output.square().sum().backward()


@pytest.mark.parametrize("step", [hessian_vector_product, gradient_penalty, two_backward_passes])
def test_more_than_one_backward_pass(step, choice):
    assert_exact(Stack(lambda: Block(nn.Dropout(0.5), LAYERS["spectral norm"]())), step, choice)


def test_a_block_that_differentiates_within_its_forward(choice):
    class Force(Block):
        def forward(self, x):
            (force,) = torch.autograd.grad(self.layers(x).sum(), x, create_graph=True)
            return self.layers(x + force)

    def step(model):
        model(torch.randn(6, WIDTH, requires_grad=True)).sum().backward()

    assert_exact(Stack(Force), step, choice)


def test_function_transforms_and_functional_call(choice):
    def step(model):
        x = torch.randn(6, WIDTH)
        doubled = {name: 2 * parameter for name, parameter in model.named_parameters()}
        torch.func.functional_call(model, doubled, x).sum().backward()
        return torch.func.grad(lambda x: model(x).sum())(x)

    assert_exact(Stack(), step, choice)


def test_lazy_layers_are_initialized_once():
    model, wrapped = (Stack(lambda: nn.Sequential(nn.LazyLinear(WIDTH), nn.Tanh())) for _ in "ab")
    wrap(wrapped)
    assert_identical(outcome(wrapped, squared_output), outcome(model, squared_output))


def test_an_input_that_changes_before_backward_is_refused():
    model = Stack()
    wrap(model)
    x = torch.randn(6, WIDTH)
    loss = model(x).sum()
    x += 1
    with pytest.raises(RuntimeError, match="An input of Block was changed in place"):
        loss.backward()


def test_a_weight_that_changes_before_backward_is_refused():
    model = Stack()
    wrap(model)
    loss = F.relu(model(torch.randn(6, WIDTH))).sum()
    nn.init.zeros_(model.blocks[1].layers[0].weight)
    with pytest.raises(RuntimeError, match="A parameter of Block was changed in place"):
        loss.backward()
