"""Models that train unwrapped also train wrapped, or are told which block to change and how."""

import copy
import functools
import warnings

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from lightning_efficient import ActivationCheckpointing, checkpoint_modules
from tests.activations.models import (
    CHOICES,
    WIDTH,
    Block,
    Stack,
    Task,
    assert_exact,
    assert_identical,
    assert_trains_the_same,
    fit,
    outcome,
    random_batches,
    squared_output,
    wrap,
)

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.*` is deprecated")
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="gone from torch")


@pytest.mark.parametrize("choice", CHOICES)
def test_hooks_with_keywords_that_are_removed_before_backward(choice):
    def step(model):
        layers = [block.layers[0] for block in model.blocks]
        handles = [
            layer.register_forward_pre_hook(lambda _, a, k: ((2 * a[0],), k), with_kwargs=True)
            for layer in layers
        ] + [
            layer.register_forward_hook(lambda _, a, k, out: out.sin(), with_kwargs=True)
            for layer in layers
        ]
        loss = model(torch.randn(6, WIDTH)).sum()
        for handle in handles:
            handle.remove()
        loss.backward()
        return model(torch.ones(1, WIDTH))

    assert_exact(Stack(), step, choice)


@pytest.mark.parametrize("budget", [None, "80%"])
@needs_torchscript
def test_a_block_with_a_torchscript_module_is_left_unwrapped(budget):
    def train(*callbacks):
        torch.manual_seed(0)
        task = Task(Stack(depth=6))
        task.net.blocks[1].layers.insert(1, torch.jit.script(nn.BatchNorm1d(4 * WIDTH)))
        fit(task, random_batches(256, 256), *callbacks)
        return task.state_dict()

    callback = ActivationCheckpointing(memory_budget=budget)
    with pytest.warns(UserWarning, match=r"`net.blocks.1` is left unwrapped.*TorchScript"):
        torch.testing.assert_close(train(callback), train())
    assert "net.blocks.0" in callback.plan.checkpointed_modules
    assert "net.blocks.1" not in callback.plan.checkpointed_modules


@needs_torchscript
def test_a_torchscript_function_at_the_end_of_a_block():
    squash = torch.jit.trace(torch.tanh, torch.ones(1))

    class Squashing(Block):
        def forward(self, x):
            return squash(super().forward(x))

    assert_exact(Stack(Squashing))


@pytest.mark.parametrize("choice", CHOICES)
def test_a_block_that_only_sometimes_works_in_place(choice):
    class Sometimes(Block):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x.mul_(2) if self.calls in (5, 7) else x)

    model = Stack(Sometimes)
    wrap(wrapped := copy.deepcopy(model), choice)
    assert_identical(outcome(wrapped, squared_output, 8), outcome(model, squared_output, 8))


@pytest.mark.parametrize("choice", CHOICES)
def test_a_function_that_reads_its_saved_tensors_twice(choice):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a * b

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[1], gradient * ctx.saved_tensors[0]

    class Gated(nn.Module):
        def forward(self, x):
            return Product.apply(x, x.sin())

    assert_exact(Stack(lambda: Block(nn.Dropout(), Gated())), choice=choice)


def test_a_saved_tensor_that_is_overwritten_is_refused_as_it_is_unwrapped():
    class Overwriting(Block):
        def forward(self, x):
            return self.layers(x).mul_(2).sin()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        squared_output(model := Stack(Overwriting))
    checkpoint_modules(model)
    with pytest.raises(RuntimeError, match=r"`blocks.2` saved .* was changed in place"):
        squared_output(model)


def test_a_tensor_that_changes_before_backward_matters_only_if_the_block_reads_it():
    def step(model):
        loss = model(torch.randn(6, WIDTH)).sum()
        model.blocks[0].log.add_(1)
        loss.backward()

    model = Stack()
    model.blocks[0].log = torch.zeros(2**15)
    assert_exact(model, step)


def test_the_default_device_is_that_of_the_forward_pass():
    devices, model = [], Stack(depth=2)
    model.blocks[0].layers.register_forward_pre_hook(
        lambda *_: devices.append(torch.ones(1).device)
    )
    checkpoint_modules(model)
    x = torch.randn(6, WIDTH)
    with torch.device("meta"):
        loss = model(x).sum()
    loss.backward()
    assert [device.type for device in devices] == ["meta", "meta"]


def test_a_compiled_layer_inside_a_block():
    torch.compiler.reset()
    model = Stack(depth=2)
    checkpoint_modules(wrapped := copy.deepcopy(model))
    for block in wrapped.blocks:
        block.layers.compile(backend="aot_eager")
    with warnings.catch_warnings(action="ignore"):
        torch.testing.assert_close(outcome(wrapped, squared_output), outcome(model, squared_output))


class Flex(Block):
    def forward(self, x):
        # On a CPU, FlexAttention has no backward pass.
        heads = x.detach().repeat(1, 2).view(1, 4, -1, 16)
        attended = flex_attention(heads, heads, heads, score_mod=lambda score, *_: 2 * score)
        return super().forward(x + attended.reshape(len(x), 2, -1).sum(1))


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_under_a_budget():
    callback = ActivationCheckpointing(memory_budget="80%")
    assert_trains_the_same(Task(Stack(Flex, depth=8)), random_batches(128, 128), callback)
    assert callback.plan.checkpointed_modules
    assert callback.plan.measured_peak <= callback.plan.budget


class OwnCheckpoints(Stack):
    def __init__(self, where, reentrant):
        super().__init__(lambda: Block(nn.Dropout()), depth=6)
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.where, self.checkpoint = where, functools.partial(checkpoint, use_reentrant=reentrant)
        for block in self.blocks if where == "inside" else ():
            block.layers.forward = functools.partial(self.checkpoint, nn.Sequential(*block.layers))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = self.checkpoint(block, x) if self.where == "around" else block(x)
        return x


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["inside", "around"])
def test_the_models_own_checkpointing_is_exact_and_reported(where, reentrant):
    with pytest.warns(UserWarning, match="own activation checkpointing is already on.*Block"):
        assert_exact(OwnCheckpoints(where, reentrant))


@pytest.mark.parametrize("where", ["inside", "around"])
@pytest.mark.filterwarnings("ignore:The model's own activation checkpointing")
def test_a_reentrant_checkpoint_under_a_budget_names_the_blocks_and_a_fix(where):
    def train(reentrant):
        task, callback = (
            Task(OwnCheckpoints(where, reentrant)),
            ActivationCheckpointing(memory_budget="1GB"),
        )
        assert_trains_the_same(task, random_batches(64), callback)

    with pytest.raises(ValueError, match=r"`net.blocks.0`.*`use_reentrant=False`"):
        train(reentrant=True)
    train(reentrant=False)


class Recurrent(nn.Module):
    def __init__(self, dropout=0.5):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2, dropout=dropout)

    def forward(self, x):
        return x + self.lstm(x)[0].tanh()


def test_recurrent_dropout_on_a_cpu_is_replayed():
    assert_exact(Stack(Recurrent))
    task, callback = Task(Stack(Recurrent, 6)), ActivationCheckpointing(memory_budget="60%")
    assert_trains_the_same(task, [torch.randn(32, 16, WIDTH)], callback)
    assert callback.plan.recomputed_flops > 0
