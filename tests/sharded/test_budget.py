"""A budget under FSDP2 holds by the profiler, and a rank plans without the others noticing."""

import gc
import importlib
import warnings

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import lightning_efficient as le
from benchmarks.activation_referee import peak_bytes
from lightning_efficient._compat import fsdp
from lightning_efficient.activations.planner.predict import GATHERED, GRADIENTS
from tests.activations.models import Block, Stack, assert_identical
from tests.sharded.models import (
    HYBRID,
    SHARDS,
    Network,
    Sharded,
    ShardedHooks,
    batch_of,
    gradients_of,
    joined,
    mesh_of,
    run,
    shard,
    sharded_trainer,
    weights_of,
)
from tests.sharded.test_activations import BF16, collectives, gradients_of_one_process, shard_as
from tests.trainers import NAMESPACES, loader

WIDTH = 63  # odd, so that shards are padded


def heavy(shape, layout="blocks", **options):
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    torch.manual_seed(0)
    stack = Stack(lambda: Block(nn.GELU(), width=WIDTH), depth=4)
    for block in stack.blocks:
        inner = block.layers[0], block.layers[3]
        for each in {"blocks": [block], "inside": inner, "around": []}[layout]:
            fully_shard(each, mesh=mesh_of(shape), **options)
    return fully_shard(stack, mesh=mesh_of(shape), **options)


def profiled_peak(model, train, expected):
    """gloo's thread may be the last to let go of a buffer, and the profiler then never sees it go.

    That only ever adds to a peak, so the lowest is the true one.
    """
    peaks = []
    while len(peaks) < 24:
        model.zero_grad()
        gc.collect()
        peaks.append(peak_bytes(train))
        is_settled = torch.tensor(float(min(peaks) <= 1.01 * expected))
        dist.all_reduce(is_settled, dist.ReduceOp.MIN)
        if is_settled:
            break
    return min(peaks)


def compare_with_profiler(shape, layout, options, rows, budget, passes):
    model, batch = heavy(shape, layout, **options), torch.randn(rows, WIDTH)

    def step():
        return model(batch).square().mean()

    def train():
        for _ in range(passes):
            step().backward()

    plan = le.checkpoint_modules(
        model, memory_budget=budget, step=step, accumulates=passes > 1
    ).plan
    assert plan.predicted_peak <= plan.budget
    assert bool(plan.checkpointed_modules) == (budget != "100%")
    assert plan.measured_peak == pytest.approx(plan.predicted_peak, rel=0.01)
    peak = profiled_peak(model, train, plan.predicted_peak)
    assert peak == pytest.approx(plan.predicted_peak, rel=0.01)


PEAKS = {
    "activations": (SHARDS, "blocks", {}, 224, "70%", 1),
    "weights": (SHARDS, "blocks", {}, 2, "100%", 2),
    "kept gathered": (SHARDS, "blocks", {"reshard_after_forward": False}, 224, "80%", 2),
    "mixed precision": (SHARDS, "blocks", {"mp_policy": BF16}, 2, "100%", 2),
    "units inside": (SHARDS, "inside", {}, 224, "70%", 1),
    "one unit": (SHARDS, "around", {}, 224, "85%", 1),
    "replicas": (HYBRID, "blocks", {}, 2, "100%", 1),
    "replicas in a window": (HYBRID, "blocks", {"mp_policy": BF16}, 224, "80%", 2),
}


@pytest.mark.sweep
@pytest.mark.parametrize("case", PEAKS)
def test_the_predicted_peak_is_the_profilers(ranks, case):
    run(ranks, PEAKS[case][0], compare_with_profiler, *PEAKS[case][1:])


def predict_before_and_after_a_first_pass(shape):
    peaks, batch = [], torch.randn(2, WIDTH)
    for has_run in (False, True):
        model = heavy(shape)
        if has_run:
            model(batch).sum().backward()
            model.zero_grad()
        handle = le.checkpoint_modules(model, step=lambda model=model: model(batch).sum())
        peaks.append(handle.plan.predicted_peak)
    assert peaks[0] == peaks[1]


def test_what_a_first_pass_does_to_short_shards_is_no_part_of_the_peak(ranks):
    run(ranks, SHARDS, predict_before_and_after_a_first_pass)


def keep_whole_gradients(shape):
    model, batches = heavy(shape), [torch.randn(224, WIDTH)] * 2
    settings = {"reduce_scatter": "window"}

    def loss(batch):
        return model(batch).square().mean()

    handle = le.checkpoint_modules(
        model, memory_budget="3MB", step=lambda: loss(batches[0]), **settings
    )
    predicted = handle.plan.predicted_peak
    peak = profiled_peak(model, lambda: le.accumulate(model, batches, loss, **settings), predicted)
    assert 0.8 * predicted < peak <= 1.01 * predicted


def test_the_function_allows_for_a_windows_whole_gradients(ranks):
    run(ranks, SHARDS, keep_whole_gradients)


def fit_by_window(shape):
    callback = le.ActivationCheckpointing(memory_budget="1MB")
    callbacks = [callback, le.GradientAccumulator(2, reduce_scatter="window")]
    sharded_trainer(callbacks=callbacks).fit(Sharded(shape), loader([batch_of(0, 0)] * 2))
    return callback.plan.inside_step


def test_the_callback_allows_for_them_too(ranks):
    whole = sum(each.nbytes for each in Network().parameters() if each.requires_grad)
    assert whole in run(ranks, SHARDS, fit_by_window)[0].values()


def count_shards(shape):
    model, batch = heavy(shape), torch.randn(8, WIDTH)
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.no_grad():
        model(batch)
    settings = {"device_memory": "1GiB", "optimizer": optimizer}
    plan = le.checkpoint_modules(model, step=lambda: model(batch).sum(), **settings).plan
    model(batch).sum().backward()
    optimizer.step()

    def held(tensors):
        storages = {id(s): s for s in (fsdp.local(each).untyped_storage() for each in tensors)}
        return sum(storage.nbytes() for storage in storages.values())

    moments = [each for state in optimizer.state.values() for each in state.values() if each.ndim]
    assert plan.outside_step["Weights and buffers"] == held(model.parameters())
    assert plan.outside_step["Optimizer"] == held(moments)
    assert plan.inside_step[GRADIENTS] == held(each.grad for each in model.parameters())
    assert plan.inside_step[GATHERED] > 2 * sum(p.nbytes for p in model.blocks[0].parameters())


def test_an_automatic_budget_counts_shards(ranks):
    run(ranks, SHARDS, count_shards)


def interrupt_window(shape, layout, setter):
    network, batch, calls = shard_as(layout, Network(), shape), batch_of(9, 0), []
    network.head.bias.register_post_accumulate_grad_hook(calls.append)
    handle = le.checkpoint_modules(network, step=lambda: network(batch))
    getattr(network, setter)(False)
    network(batch_of(0, dist.get_rank())).backward()
    with torch.no_grad():
        network(batch)  # as a validation does, this leaves the root gathered
    calls.clear()
    if dist.get_rank() == 1:
        before = collectives(network)
        assert handle.plan_for(lambda: network(batch))
        assert torch.equal(collectives(network), before)
    assert not calls
    getattr(network, setter)(True)
    network(batch_of(1, dist.get_rank())).backward()
    torch.testing.assert_close(gradients_of(network), gradients_of_one_process())


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "layout", "setter"),
    [
        (SHARDS, "one block", "set_requires_gradient_sync"),
        (SHARDS, "both", "set_reshard_after_backward"),
        (HYBRID, "blocks", "set_requires_all_reduce"),
    ],
)
def test_one_rank_rehearses_inside_a_window(ranks, shape, layout, setter):
    run(ranks, shape, interrupt_window, layout, setter)


def rehearse_with_a_teacher(shape):
    student, teacher, batch = shard(Network(), shape), shard(Network(), shape), batch_of(0, 0)
    teacher.requires_grad_(False)
    average = student.head.bias.detach().clone()

    def step():
        average.mul_(2)
        return student(batch) * teacher(batch) * average.square().sum().full_tensor()

    le.checkpoint_modules(student, memory_budget="1GB", step=step)
    assert_identical(teacher(batch), Network()(batch).detach())
    assert_identical(average.full_tensor(), Network().head.bias.detach())


def test_other_sharded_models_and_tensors_are_left_as_they_were(ranks):
    run(ranks, SHARDS, rehearse_with_a_teacher)


def divide_by_a_weight(shape):
    network = Network()
    network.temperature = nn.Parameter(torch.ones(1))
    batch = batch_of(0, 0)

    def check(module, args, loss):
        assert (loss / module.temperature).isfinite()
        return loss / module.temperature

    network.register_forward_hook(check)
    le.checkpoint_modules(shard(network, shape), step=lambda: network(batch))


def test_a_rank_with_an_empty_shard_rehearses_with_a_weight_that_is_not_zero(ranks):
    run(ranks, SHARDS, divide_by_a_weight)


def growing_batches(rank):
    """Only the last rank meets a larger batch, in the middle of a window."""
    large = 400 if rank == dist.get_world_size() - 1 else 100
    return [batch_of(index, rank, samples) for index, samples in enumerate([100, large, 100, 100])]


def weights_of_one_process():
    network, ranks = Network(), range(dist.get_world_size())
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    for window in (slice(0, 2), slice(2, 4)):
        batches = [batch for rank in ranks for batch in growing_batches(rank)[window]]
        optimizer.zero_grad()
        (sum(map(network, batches)) / len(batches)).backward()
        optimizer.step()
    return weights_of(network)


def fit(model, callback, **settings):
    trainer = sharded_trainer(callbacks=[callback], accumulate_grad_batches=2, **settings)
    trainer.fit(model, loader(growing_batches(dist.get_rank())))
    torch.testing.assert_close(weights_of(model), weights_of_one_process())
    return callback.plan


def fit_growing_batches(shape, namespace):
    module = type("Model", (ShardedHooks, importlib.import_module(namespace).LightningModule), {})
    plan = fit(module(shape), le.ActivationCheckpointing(memory_budget="1MB"), namespace=namespace)
    return plan.checkpointed_modules


@pytest.mark.sweep
@pytest.mark.parametrize(("shape", "namespace"), [(SHARDS, NAMESPACES[0]), (HYBRID, NAMESPACES[1])])
def test_one_rank_plans_again_for_a_larger_batch(ranks, shape, namespace):
    *relaxed, pressed = run(ranks, shape, fit_growing_batches, namespace)
    assert pressed
    assert not any(relaxed)


class Failing(Sharded):
    """Its first pass over a large batch, which is a rehearsal, stops half way through backward."""

    def training_step(self, batch, batch_idx):
        def fail(gradient):
            if self.errors and len(batch["inputs"]) > 100:
                raise self.errors.pop()

        def watch(module, args, output):
            output.register_hook(fail)

        with self.network.blocks[1].register_forward_hook(watch):
            return self.network(batch)


def fail_in_a_rehearsal(shape, error):
    model, errors = Failing(shape), [error]
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        patch.setattr(
            Failing, "errors", errors, raising=False
        )  # on the class, which no one rewinds
        warnings.filterwarnings("always", "A rehearsal")
        fit(model, le.ActivationCheckpointing(memory_budget="1MB"))
    return [str(each.message) for each in caught]


@pytest.mark.parametrize(
    ("error", "warning"), [(torch.OutOfMemoryError(), "ran out of"), (KeyError("x"), "KeyError")]
)
def test_one_ranks_failed_rehearsal_stops_nobody(ranks, error, warning):
    unaffected, (message,) = run(ranks, SHARDS, fail_in_a_rehearsal, error)
    assert not unaffected
    assert warning in message


def fit_with_all_pieces(shape, *more):
    accumulator = le.GradientAccumulator(2, weight="tokens", micro_batch_size=300)
    callbacks = [accumulator, le.GradientCompression(kernels="torch"), *more]
    model, plugin = Sharded(shape), le.LossScalingPrecision("16-mixed")
    trainer = sharded_trainer(callbacks=callbacks, plugins=plugin)
    trainer.fit(model, loader(growing_batches(dist.get_rank())))
    return weights_of(model)


def plan_among_other_pieces(shape):
    callback = le.ActivationCheckpointing(memory_budget="80%")
    weights = fit_with_all_pieces(shape, callback)
    assert_identical(weights, fit_with_all_pieces(shape))
    assert not torch.equal(weights, weights_of(Network()))
    assert callback.plan.checkpointed_modules


@pytest.mark.slow
def test_rehearsals_leave_residuals_windows_and_the_scale_alone(ranks):
    run(ranks, HYBRID, plan_among_other_pieces)


def split_automatically(shape):
    callback = le.ActivationCheckpointing(memory_budget="400kB")
    accumulator = le.GradientAccumulator(2, weight="tokens", micro_batch_size="auto")
    model, network = Sharded(shape), Network()
    batches = [growing_batches(rank)[:2] for rank in range(2)]
    sharded_trainer(callbacks=[callback, accumulator]).fit(model, loader(batches[dist.get_rank()]))
    network(joined(batches[0] + batches[1])).backward()
    torch.optim.SGD(network.parameters(), lr=0.1).step()
    torch.testing.assert_close(weights_of(model), weights_of(network))
    assert callback.plan.predicted_peak <= callback.plan.budget
    return callback.plan.micro_batch_size


def test_ranks_that_need_different_numbers_of_parts_get_the_big_batchs_step(ranks):
    whole, part = run(ranks, SHARDS, split_automatically)
    assert whole == 100
    assert part < 400


def start_with_too_large_a_batch(shape):
    trainer = sharded_trainer(callbacks=[le.ActivationCheckpointing(memory_budget="100kB")])
    with pytest.raises((ValueError, RuntimeError)) as raised:
        trainer.fit(Sharded(shape), loader([batch_of(0, 0, 2 + 400 * dist.get_rank())]))
    return str(raised.value)


def test_all_ranks_fail_if_ones_first_batch_cannot_fit(ranks):
    small, large = run(ranks, SHARDS, start_with_too_large_a_batch)
    assert "first batch of rank 1" in small
    assert "smallest reachable peak" in large


class Reading(Sharded):
    def training_step(self, batch, batch_idx):
        self.seen.append(self.network.head.bias.grad is not None)
        return self.network(batch)


def read_gradients(shape):
    model = Reading(shape)
    model.seen = []
    trainer = sharded_trainer(callbacks=[le.ActivationCheckpointing(memory_budget="1MB")])
    trainer.fit(model, loader([batch_of(0, 0)] * 3))
    return model.seen


def test_the_last_steps_shards_stay_for_a_step_that_reads_them(ranks):
    assert run(ranks, SHARDS, read_gradients) == [[False, True, True]] * 2


def train_under_fabric(shape):
    strategy = L.fabric.strategies.ModelParallelStrategy(
        lambda network, mesh: shard(network, shape), data_parallel_size=2, tensor_parallel_size=1
    )
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    network, large = fabric.setup(Network()), batch_of(0, 0, 100)
    handle = le.checkpoint_modules(network, memory_budget="80%", step=lambda: network(large))
    assert handle.plan.checkpointed_modules
    for index in range(2):
        with fabric.no_backward_sync(network, enabled=index == 0):
            fabric.backward(network(batch_of(index, dist.get_rank())))
    torch.testing.assert_close(gradients_of(network.module), gradients_of_one_process())


def test_fabric(ranks):
    run(ranks, SHARDS, train_under_fabric)


def plan_before_sharding(shape):
    network, batch = Network(), batch_of(0, 0, 100)
    budget = ["60%", "100%"][dist.get_rank()]
    le.checkpoint_modules(network, memory_budget=budget, step=lambda: network(batch))
    shard_as("both", network, shape)
    for index in range(2):
        network(batch_of(index, dist.get_rank())).backward()
    torch.testing.assert_close(gradients_of(network), gradients_of_one_process())


def test_plans_that_were_made_before_sharding_are_exact(ranks):
    run(ranks, SHARDS, plan_before_sharding)
