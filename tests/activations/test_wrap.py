"""A wrapped model is still the same model to everything that looks at it."""

import copy
import cProfile
import functools
import gc
import inspect
import pickle
import pstats
import random
import weakref
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.activation_models import ResNet, Transformer
from benchmarks.activation_referee import count_flops, peak_bytes
from lightning_efficient import checkpoint_modules
from tests.activations.models import (
    CHOICES,
    WIDTH,
    Block,
    Stack,
    assert_identical,
    outcome,
    squared_output,
    wrap,
)

LINEAR_FLOPS = 2 * 6 * WIDTH * 4 * WIDTH


def step_flops(model):
    return count_flops(lambda: squared_output(model))


def test_names_types_and_signatures_stay():
    model = Stack()
    names, keys, text = [*dict(model.named_parameters())], [*model.state_dict()], repr(model)
    checkpoint_modules(model)
    assert [*dict(model.named_parameters())] == names
    assert [*model.state_dict()] == keys
    assert repr(model) == text
    assert type(model.blocks[0]) is Block
    assert [*inspect.signature(model.blocks[0].forward).parameters] == ["x"]


def test_hooks_on_a_block_run_once():
    model, calls = Stack(), []
    model.blocks[0].register_forward_pre_hook(lambda *_: calls.append("before"))
    checkpoint_modules(model)
    model.blocks[0].register_forward_hook(lambda *_: calls.append("after"))
    squared_output(model)
    assert calls == ["before", "after"]


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_independent_and_still_wrapped(clone, choice):
    model = Stack()
    expected = outcome(copy.deepcopy(model), squared_output)
    wrap(model, choice)
    twin = clone(model)
    assert_identical(outcome(twin, squared_output), expected)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert twin.blocks[0].forward.choice == CHOICES[choice]
    assert step_flops(twin) == step_flops(model)


def test_wrapping_twice_does_not_nest_and_removing_restores():
    model = Stack()
    attributes, plain = set(vars(model.blocks[0])), step_flops(model)
    handles = [checkpoint_modules(model, modules) for modules in (None, Block, nn.Sequential)]
    for handle in handles:
        assert step_flops(model) == plain + 3 * 2 * LINEAR_FLOPS
        handle.remove()
        handle.remove()
    assert step_flops(model) == plain
    assert set(vars(model.blocks[0])) == attributes


def test_a_forward_that_was_already_replaced_is_used_and_put_back():
    model = Stack()
    model.blocks[0].forward = replacement = model.blocks[0].layers.forward
    expected = outcome(copy.deepcopy(model), squared_output)
    handle = checkpoint_modules(model)
    assert_identical(outcome(model, squared_output), expected)
    handle.remove()
    assert model.blocks[0].forward is replacement


def test_recomputation_stops_at_the_last_saved_tensor():
    model = Stack(lambda: nn.Sequential(*Block().layers[:-1]))
    plain = step_flops(model)
    checkpoint_modules(model)
    assert step_flops(model) == plain + 3 * LINEAR_FLOPS


def test_selective_recomputation_lies_between_in_memory_and_repeats_no_product():
    model, tokens = Transformer(depth=6, width=32), torch.randint(256, (4, 64))

    def cost():
        model.zero_grad()
        peak = peak_bytes(lambda: model(tokens).backward())
        return peak, count_flops(lambda: model(tokens).backward())

    plain_peak, plain_flops = cost()
    wrap(model, "full")
    full_peak, full_flops = cost()
    wrap(model, "selective")
    peak, flops = cost()
    assert full_peak < 0.4 * plain_peak < peak < 0.85 * plain_peak
    assert flops == plain_flops < full_flops


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_without_grad_it_runs_no_extra_operator(context):
    model, x = Stack(lambda: Block(nn.BatchNorm1d(4 * WIDTH))), torch.randn(6, WIDTH)

    def operators():
        with context(), torch.profiler.profile(acc_events=True) as run:
            model(x)
        return [event.name for event in run.events()]

    plain = operators()
    checkpoint_modules(model)
    assert operators() == plain


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("choice", CHOICES)
def test_a_step_frees_its_tensors_without_the_garbage_collector(choice, backward):
    model, x = Stack(), torch.randn(6, WIDTH)
    wrap(model, choice)
    squared_output(model)
    storage = weakref.ref(x.untyped_storage())
    gc.disable()
    try:
        loss = model(x).sum()
        if backward:
            loss.backward()
        del x, loss
        assert storage() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_torch_compile(stateful, backend):
    torch.compiler.reset()
    model = Stack(lambda: Block(nn.BatchNorm1d(4 * WIDTH) if stateful else nn.GELU()), depth=2)
    wrapped = copy.deepcopy(model)
    checkpoint_modules(wrapped)
    wrapped.compile(backend=backend, fullgraph=not stateful)
    torch.testing.assert_close(outcome(wrapped, squared_output), outcome(model, squared_output))
    if (backend, stateful) == ("eager", False) and torch.__version__ < "2.13":
        pytest.xfail("on torch 2.9 this debugging backend is exact, but recomputes nothing")
    assert count_products(wrapped) > count_products(model)


class Counting(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x * self.calls)


class Breaking(Block):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x * random.random())


@pytest.mark.parametrize("kind", [Counting, Breaking])
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_a_block_that_the_compiler_cannot_trace_is_rewound_and_the_next_is_compiled(kind):
    torch.compiler.reset()
    kinds, graphs = iter([kind, Block]), []
    model = Stack(lambda: next(kinds)(), depth=2)
    checkpoint_modules(wrapped := copy.deepcopy(model), "blocks.*")

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    wrapped.compile(backend=backend)
    torch.testing.assert_close(outcome(wrapped, squared_output), outcome(model, squared_output))
    assert any("checkpoint" in code for code in graphs)


def count_products(model):
    with torch.profiler.profile(acc_events=True) as run:
        squared_output(model)
    return sum(event.name == "aten::addmm" for event in run.events())


def test_a_block_makes_fewer_python_calls_than_under_torchs_checkpoint():
    def calls(model):
        for _ in range(4):  # the first calls look harder
            with cProfile.Profile(builtins=False) as profile:
                model(torch.ones(1, 2, 8, requires_grad=True)).sum().backward()
        return pstats.Stats(profile).total_calls

    ours, peer = (Transformer(depth=3, width=8).blocks for _ in range(2))
    checkpoint_modules(ours)
    for block in peer:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    assert calls(ours) < calls(peer)


@pytest.mark.parametrize("release", [1, 2])
def test_a_released_checkpoint_with_wrapped_blocks_among_its_hyperparameters(release):
    """Each release saved its fixture during ``fit``. Never regenerate them."""

    class WithBackbone(L.LightningModule):
        def __init__(self, backbone):
            super().__init__()
            self.backbone = backbone

    def step(model):
        model(torch.randn(4, 2, requires_grad=True)).square().sum().backward()

    path = Path(__file__).parents[1] / "fixtures" / f"wrapped_backbone_{release}.ckpt"
    loaded = WithBackbone.load_from_checkpoint(path, weights_only=False).backbone
    loaded = pickle.loads(pickle.dumps(loaded))  # as the next save does
    loaded.zero_grad()
    blocks = (nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh()) for _ in range(2))
    (plain := nn.Sequential(*blocks)).load_state_dict(loaded.state_dict())
    assert_identical(outcome(loaded, step), outcome(plain, step))
    assert count_flops(lambda: step(loaded)) > count_flops(lambda: step(plain))


def conv_unit():
    return nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU())


def with_experts():
    block = Block()
    block.layers.append(Stack(depth=2))
    return block


def module_of(**children):
    module = nn.Module()
    for name, child in children.items():
        module.add_module(name, child)
    return module


@pytest.mark.parametrize(
    ("make_model", "expected"),
    [
        (Stack, ["blocks.0", "blocks.1", "blocks.2"]),
        (lambda: Transformer(depth=2, width=8), ["blocks.0", "blocks.1"]),
        (lambda: ResNet((1, 2), width=2), ["blocks.0", "blocks.1", "blocks.2"]),
        (lambda: nn.Sequential(nn.Linear(1, 1), Block(), Block(), nn.Tanh()), ["1", "2"]),
        (lambda: nn.Sequential(conv_unit(), conv_unit()), ["0", "1"]),
        (
            lambda: nn.Sequential(nn.Sequential(Block()), nn.Sequential(Block(), Block())),
            ["0.0", "1.0", "1.1"],
        ),
        (
            lambda: Stack(lambda: Stack(depth=2), depth=2),
            [f"blocks.{stage}.blocks.{block}" for stage in (0, 1) for block in (0, 1)],
        ),
        (lambda: Stack(with_experts, depth=2), ["blocks.0", "blocks.1"]),
        (lambda: module_of(down=Block(), up=Block(), head=nn.Linear(1, 1)), ["down", "up"]),
        (lambda: nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1)), ["0", "2"]),
        (
            lambda: nn.Transformer(8, 2, 2, 2, 8, batch_first=True),
            [f"{half}.layers.{index}" for half in ("encoder", "decoder") for index in (0, 1)],
        ),
    ],
)
def test_repeated_blocks_are_found(make_model, expected):
    assert [*checkpoint_modules(make_model()).forwards] == expected


@pytest.mark.parametrize(
    "modules", [Block, "Block", "blocks", "blocks.*", [Block], "tests.activations.models.Block"]
)
def test_selectors(modules):
    assert [*checkpoint_modules(Stack(depth=2), modules).forwards] == ["blocks.0", "blocks.1"]


@pytest.mark.parametrize(
    ("model", "modules", "error", "message"),
    [
        (Stack(), "layers.*", ValueError, r"matches no submodule.*blocks\.\*.*Block \(3\)"),
        (Stack(), [], ValueError, "is empty"),
        (Stack(), 3, TypeError, "module classes and name globs"),
        (nn.Sequential(nn.Linear(1, 1)), None, ValueError, "no repeated blocks.*Pass `modules`"),
        (Stack, None, TypeError, "must be a torch.nn.Module"),
    ],
)
def test_bad_selections(model, modules, error, message):
    with pytest.raises(error, match=message):
        checkpoint_modules(model, modules)
