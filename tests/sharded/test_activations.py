"""Recomputation under FSDP2: the gradients of one process, and no collective more than without."""

import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_efficient import (
    ActivationCheckpointing,
    LossScaler,
    checkpoint_modules,
    compress_updates,
)
from lightning_efficient._compat import torch_wrappers
from lightning_efficient._shared.sharding import named_parameters
from tests.activations.models import CHOICES, Stack, assert_identical
from tests.sharded.models import (
    HYBRID,
    SHARDS,
    Network,
    Sharded,
    batch_of,
    gradients_of,
    mesh_of,
    on_meshes,
    run,
    sharded_trainer,
    weights_of,
)
from tests.trainers import loader

LAYOUTS = {
    "blocks": lambda network: [*network.blocks],
    "one block": lambda network: [network.blocks[1]],
    "around the blocks": lambda network: [],
    "inside the blocks": lambda network: [m for b in network.blocks for m in b.children()],
    "both": lambda network: [m for b in network.blocks for m in (b.up, b.gate, b)],
}
BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
OPTIONS = {}, {"reshard_after_forward": False}, {"mp_policy": BF16}


def shard_as(layout, network, shape, **options):
    # Units that are single layers return views, of which FSDP2 warns.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    for each in (*LAYOUTS[layout](network), network):
        fully_shard(each, mesh=mesh_of(shape), **options)
    return network


def collectives(network):
    """How many have reached the backend of each of the mesh's groups."""
    mesh = named_parameters(network)["embedding.weight"].device_mesh
    return torch.tensor(
        [torch_wrappers.collectives_so_far(group) for group in mesh.get_all_groups()]
    )


def accumulate(network, passes=2):
    for index in range(passes):
        network(batch_of(index, dist.get_rank())).backward()


def gradients_of_one_process(passes=2):
    network, ranks = Network(), dist.get_world_size()
    for index in range(passes):
        sum(network(batch_of(index, rank)) / ranks for rank in range(ranks)).backward()
    return gradients_of(network)


def outcome(network, step=accumulate):
    before = collectives(network)
    step(network)
    counts = collectives(network) - before
    assert counts.all()
    return gradients_of(network), counts


def count_runs(network):
    """A block's gate is its last layer, so it runs twice only if the whole block does."""
    runs = []
    for block in network.blocks:
        block.gate.register_forward_pre_hook(lambda *_, append=runs.append: append(None))
    return runs


def recompute(shape, layout):
    for index, options in enumerate(OPTIONS if shape == SHARDS else OPTIONS[:1]):
        expected = outcome(shard_as(layout, Network(), shape, **options))
        if not options:
            torch.testing.assert_close(expected[0], gradients_of_one_process())
        network = Network()
        runs = count_runs(network)
        if index == 1:
            checkpoint_modules(network)
        shard_as(layout, network, shape, **options)
        if index != 1:
            checkpoint_modules(network)
        assert_identical(outcome(network), expected)
        assert len(runs) == 2 * 2 * 3


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "layout"),
    [*((SHARDS, each) for each in LAYOUTS), (HYBRID, "blocks"), (HYBRID, "both")],
)
def test_gradients_and_collectives_are_those_without_recomputation(ranks, shape, layout):
    run(ranks, shape, recompute, layout)


def with_casts(shape, recomputes):
    """Only the units inside the blocks are in bf16, so each casts its input and its output."""
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    network, mesh = Network(), mesh_of(shape)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float32)
    for each in LAYOUTS["inside the blocks"](network):
        fully_shard(each, mesh=mesh, mp_policy=policy)
    if recomputes:
        checkpoint_modules(network, verify=False)
    return outcome(fully_shard(network, mesh=mesh))


def cast_again(shape):
    assert_identical(with_casts(shape, True), with_casts(shape, False))


def test_units_cast_in_a_recomputation_as_they_did_at_first(ranks):
    run(ranks, SHARDS, cast_again)


class StopsEarly(nn.Module):
    """The last tensor that it saves comes before the last module of its group."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Identity()

    def forward(self, x):
        return x + self.last(self.first(x).tanh())


def with_groups(shape, recomputes):
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    torch.manual_seed(0)
    stack = Stack(StopsEarly)
    for each in (*([block.first, block.last] for block in stack.blocks), stack):
        fully_shard(each, mesh=mesh_of(shape))
    if recomputes:
        checkpoint_modules(stack)
    for is_last in (False, True):
        stack.set_is_last_backward(is_last)
        stack(torch.randn(3 + dist.get_rank(), 4)).square().sum().backward()
    return gradients_of(stack)


def stop_inside_a_group(shape):
    assert_identical(with_groups(shape, True), with_groups(shape, False))


def test_a_recomputation_may_stop_inside_a_group_of_modules(ranks):
    run(ranks, SHARDS, stop_inside_a_group)


def two_passes_then_backward(network):
    sum(network(batch_of(index, dist.get_rank())) for index in range(2)).backward()


def hold_weights_and_gradients(network):
    for index, is_last in enumerate([False, False, True]):
        network.set_reshard_after_backward(is_last)
        network.set_requires_gradient_sync(is_last)
        network(batch_of(index, dist.get_rank())).backward()


def prefetch_explicitly(network):
    units = [m for m in network.blocks.modules() if hasattr(m, "unshard")]
    for unit, following in itertools.pairwise(units):
        unit.set_modules_to_forward_prefetch([following])
    accumulate(network)


def choose_differently(shape, layout):
    choices = [None, *CHOICES.values()]
    steps = accumulate, two_passes_then_backward, hold_weights_and_gradients, prefetch_explicitly
    for step in steps:
        expected = outcome(shard_as(layout, Network(), shape), step)
        network = shard_as(layout, Network(), shape)
        for index, forward in enumerate(checkpoint_modules(network).forwards.values()):
            forward.choose(choices[(index + dist.get_rank()) % 3])
        assert_identical(outcome(network, step), expected)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["blocks", "inside the blocks", "both"])
def test_ranks_that_recompute_different_blocks_stay_in_step(ranks, layout):
    run(ranks, SHARDS, choose_differently, layout)


class Adapted(nn.Module):
    """Has random numbers, buffers, and a frozen layer that is too large to be copied."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(129, 129).requires_grad_(False)
        self.norm, self.adapter = nn.BatchNorm1d(129), nn.Linear(129, 129)

    def forward(self, x):
        return x + self.adapter(nn.functional.dropout(self.norm(self.frozen(x)))).tanh()


def fine_tune(shape, units_of, options, budget):
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    torch.manual_seed(0)
    stack, mesh = Stack(Adapted), mesh_of(shape)
    for each in (*(unit for block in stack.blocks for unit in units_of(block)), stack):
        fully_shard(each, mesh=mesh, **options)
    batch = torch.randn(256 + dist.get_rank(), 129)
    if budget is not None:
        checkpoint_modules(stack, memory_budget=budget, step=lambda: stack(batch).sum())
    for is_last in (False, True):
        stack.set_reshard_after_backward(is_last)
        stack(batch).square().mean().backward()
    return gradients_of(stack), list(stack.buffers()), torch.rand(())


def fine_tune_both_ways(shape, layout, options):
    units_of = {
        "blocks": lambda block: [block],
        "grouped": lambda block: [block.frozen, [block.norm, block.adapter]],
    }[layout]
    expected = fine_tune(shape, units_of, options, None)
    assert_identical(fine_tune(shape, units_of, options, "90%"), expected)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "layout", "options"),
    [(SHARDS, "grouped", {}), ((4,), "blocks", {"reshard_after_forward": 2})],
)
def test_frozen_weights_buffers_and_random_numbers(ranks, shape, layout, options):
    run(ranks, shape, fine_tune_both_ways, layout, options)


def compile_blocks(shape, layout):
    network = shard_as(layout, Network(), shape)
    expected = outcome(shard_as(layout, Network(), shape))
    checkpoint_modules(network)
    for block in network.blocks:
        block.compile(backend="aot_eager")
    torch.testing.assert_close(outcome(network), expected)
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("layout", ["blocks", "both"])
def test_compiled_blocks(ranks, layout):
    run(ranks, SHARDS, compile_blocks, layout)


def fit(shape, *callbacks):
    model, trainer = Sharded(shape), sharded_trainer(callbacks=list(callbacks))
    trainer.fit(model, loader([batch_of(index, dist.get_rank()) for index in range(4)]))
    return weights_of(model)


def fit_with_callback(shape):
    callback = ActivationCheckpointing()
    assert_identical(fit(shape, callback), fit(shape))
    return callback.plan.checkpointed_modules


@pytest.mark.sweep
@on_meshes
def test_the_callback_finds_the_blocks_of_configure_model(ranks, shape):
    assert run(ranks, shape, fit_with_callback)[0] == [f"network.blocks.{i}" for i in range(3)]


def with_tensor_parallelism(shape):
    network, plain = Network(hidden=12), Network(hidden=12)
    for block in network.blocks:
        styles = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(block, mesh_of(shape), styles)
    network.blocks[1].up.weight.requires_grad_(False)
    with pytest.raises(ValueError, match=r"tensor parallelism: 'blocks\.0\.up\.weight'"):
        checkpoint_modules(network, memory_budget="80%", step=lambda: network(batch_of(0, 0)))
    assert len(checkpoint_modules(network).plan.checkpointed_modules) == 3
    for each in network, plain:
        each(batch_of(0, 0)).backward()
    torch.testing.assert_close(gradients_of(network), gradients_of(plain))


def test_the_function_recomputes_under_tensor_parallelism_but_cannot_rehearse(ranks):
    run(ranks, SHARDS, with_tensor_parallelism)


def with_fsdp1(shape):
    plain, network = Network().requires_grad_(), Network().requires_grad_()
    policy, cpu = ModuleWrapPolicy([type(network.blocks[0])]), torch.device("cpu")
    wrapped = FullyShardedDataParallel(network, auto_wrap_policy=policy, device_id=cpu)
    checkpoint_modules(wrapped, type(plain.blocks[0]))
    for each in wrapped, plain:
        each(batch_of(0, 0)).backward()
        torch.optim.SGD(each.parameters(), lr=1).step()
    torch.testing.assert_close(wrapped(batch_of(1, 0)), plain(batch_of(1, 0)))
    for piece in (
        LossScaler,
        lambda model: compress_updates(model, torch.optim.SGD(model.parameters())),
    ):
        with pytest.raises(ValueError, match=r"FSDP1.*docs/sharding\.md"):
            piece(wrapped)


def test_the_function_recomputes_under_fsdp1_which_other_pieces_refuse(ranks):
    run(ranks, SHARDS, with_fsdp1)


def refuse(shape):
    network = shard_as("blocks", Network(), shape)
    network.blocks[2].set_unshard_in_backward(False)
    checkpoint_modules(network)
    with pytest.raises(RuntimeError, match=r"`blocks\.2` .* `set_unshard_in_backward\(False\)`"):
        accumulate(network)


def test_refusals(ranks):
    run(ranks, SHARDS, refuse)
