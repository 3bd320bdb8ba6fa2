"""Gradient compression between the replicas of a hybrid mesh, against one unsharded process."""

import contextlib
import copy
import gc
import importlib
import logging
import math
import weakref
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient import (
    ActivationCheckpointing,
    CompressionState,
    GradientAccumulator,
    GradientCompression,
    LossScalingPrecision,
    TargetDensityThreshold,
    compress_gradients,
)
from lightning_efficient._compat.torch_wrappers import collectives_so_far
from lightning_efficient._shared.sharding import find_sharding, separate_replicas
from tests.compression.probe import Scaler
from tests.sharded.models import (
    HYBRID,
    SHARDS,
    Network,
    Sharded,
    ShardedHooks,
    batch_of,
    gradients_of,
    mesh_of,
    run,
    shard,
    sharded_trainer,
    trained,
    weights_of,
    whole,
    wholes,
)
from tests.trainers import NAMESPACES, MemoryLogger, loader

LOSSLESS = {"threshold": 0, "encoding": "float32"}
SPARSE = TargetDensityThreshold(0.1)
REPLICAS = (4, 1)  # more than two, which send their entries to owners


def mean_loss(plain, index):
    ranks = range(dist.get_world_size())
    return sum(plain(batch_of(index, rank)) for rank in ranks) / len(ranks)


def mean_residuals(state, model):
    """Whole, and averaged over the replicas, without the save that would do so too."""
    sharding, parameters = find_sharding(model, "This"), dict(model.named_parameters())
    means = {}
    for name, own in sorted(state.residuals().items()):
        assert own.shape == parameters[name].to_local().shape
        means[name] = sharding.whole(own, parameters[name])
        dist.all_reduce(means[name], dist.ReduceOp.AVG)
    return means


def assert_equal_on_all_ranks(value):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    for theirs in everyone:
        torch.testing.assert_close(theirs, value, rtol=0, atol=0)


def train_beside_one_process(shape, **settings):
    network, plain = shard(Network(), shape), Network()
    ours, theirs = (torch.optim.AdamW(trained(each), 0.01) for each in (network, plain))
    state = compress_gradients(network, ours, max_norm=0.1, **settings)
    for index in range(3):
        network(batch_of(index, dist.get_rank())).backward()
        mean_loss(plain, index).backward()
        for model in network, plain:
            assert whole(nn.utils.clip_grad_norm_(model.parameters(), 0.1)) > 0.1
        torch.testing.assert_close(gradients_of(network), gradients_of(plain))
        for optimizer in ours, theirs:
            optimizer.step()
            optimizer.zero_grad(set_to_none=index != 1)
    torch.testing.assert_close(weights_of(network), weights_of(plain))
    assert (state.steps, state.residual_norm(), state.has_adjusted_betas) == (3, 0, False)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        (HYBRID, LOSSLESS),
        (REPLICAS, LOSSLESS),
        (HYBRID, {"warmup_steps": 3}),
        (HYBRID, {"level": "dense"}),
    ],
    ids=["2x2", "4x1", "warm-up", "dense"],
)
def test_holding_nothing_back_equals_one_process(ranks, shape, settings):
    run(ranks, shape, train_beside_one_process, **settings)


class Probe(nn.Module):
    """The inputs are the gradients. Shards are uneven, empty, by column and of two dtypes."""

    def __init__(self, shape):
        super().__init__()
        sizes = [(71, 40), (1, 9), (7,), (3, 1200)]
        self.layers = nn.ModuleList(Dot(size) for size in sizes)
        self.layers[2].double()
        for index, layer in enumerate(self.layers if shape else ()):  # each is a root
            placement = partial(lambda dim, _: Shard(dim), int(index == 3))
            fully_shard(layer, mesh=mesh_of(shape), shard_placement_fn=placement)

    def forward(self, gradients):
        pairs = zip(self.layers, gradients, strict=True)
        return sum(layer(gradient) for layer, gradient in pairs if gradient is not None)

    def draw(self, step, rank):
        generator = torch.Generator().manual_seed(1000 * step + rank)
        return [torch.randn(each.shape, generator=generator) for each in self.parameters()]


def quantize_shards(shape):
    model, rank = Probe(shape), dist.get_rank()
    state = compress_gradients(model, level="quantized")
    balance = {name: torch.zeros(x.shape, dtype=x.dtype) for name, x in model.named_parameters()}
    for step in range(5):
        model.zero_grad()
        given = model.draw(step, rank)
        given[0][0, 0] += math.inf if (step, rank) == (2, 1) else 0  # in one shard of one replica
        model(given).backward()
        assert state.has_overflowed == (step == 2)
        drawn = zip(*(model.draw(step, each) for each in range(4)), strict=True)
        for (name, applied), all_given in zip(gradients_of(model).items(), drawn, strict=True):
            assert applied.isnan().all() == (step == 2)
            balance[name] += 0 if step == 2 else sum(all_given) / 4 - applied
    torch.testing.assert_close(mean_residuals(state, model), balance, rtol=0, atol=1e-5)
    assert 0 < max(each.abs().max() for each in balance.values()) < 1


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [HYBRID, REPLICAS])
def test_quantized_shards_are_conserved(ranks, shape):
    run(ranks, shape, quantize_shards)


class Dot(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))

    def forward(self, gradient):
        return (self.weight * gradient).sum().float()


class Experiment:
    """SGD at a rate of 1, so that the weights are minus the sum of what was applied."""

    def __init__(self, shape, threshold=SPARSE, **settings):
        self.model, self.scaler = Probe(shape), Scaler()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1.0)
        self.state = compress_gradients(
            self.model, self.optimizer, scaler=self.scaler, threshold=threshold, **settings
        )
        self.given = {name: torch.zeros_like(whole(p)) for name, p in self.model.named_parameters()}

    def backward(self, step, change=lambda gradients, rank: None):
        """Returns the true mean gradients."""
        everyone = [self.model.draw(step, rank) for rank in range(dist.get_world_size())]
        for rank, gradients in enumerate(everyone):
            change(gradients, rank)
        (self.model(everyone[dist.get_rank()]) * self.scaler.scale).backward()
        columns = zip(*everyone, strict=True)
        return [sum(g for g in column if g is not None) / len(column) for column in columns]

    def step(self, *arguments):
        self.apply(self.backward(*arguments))

    def apply(self, *means):
        for given, *parts in zip(self.given.values(), *means, strict=True):
            given += sum(parts)
        self.optimizer.param_groups[0]["lr"] = 1 / self.scaler.scale
        self.optimizer.step()
        self.optimizer.zero_grad()

    def assert_conserved(self):
        residuals = mean_residuals(self.state, self.model)
        weights = wholes(dict(self.model.named_parameters()))
        assert_equal_on_all_ranks(weights)
        found = {name: residuals.get(name, 0) - weights[name] for name in weights}
        torch.testing.assert_close(found, self.given, rtol=0, atol=2e-5)


def conserve(shape, **settings):
    experiment = Experiment(shape, **settings)

    def leave_unused(step, gradients, rank):
        replica = rank // shape[1]
        if step in (0, 4) or (step == 2 and replica == 1):
            gradients[0] = None
        if step < 3 or (step == 3 and replica == 0):
            gradients[1] = None
        gradients[3][:, 600:] *= 0.01  # all of one shard, which a common threshold passes over

    for step in range(6):
        experiment.scaler.scale = 2.0**step
        means = experiment.backward(step, partial(leave_unused, step))
        has_gradient = [each.grad is not None for each in experiment.model.parameters()]
        assert has_gradient == [step not in (0, 4), step >= 3, True, True]
        experiment.apply(means)
        last = experiment.state.last_step
        assert 0.07 < last.density < 0.13
        assert_equal_on_all_ranks([last.threshold, last.density])
        experiment.assert_conserved()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "settings"),
    [(HYBRID, {}), (HYBRID, {"relative": True, "kernels": "torch"}), (REPLICAS, {})],
    ids=["2x2", "relative", "4x1"],
)
def test_no_gradient_is_lost_as_scales_change_and_replicas_skip_parameters(ranks, shape, settings):
    run(ranks, shape, conserve, **settings)


def overflow(shape, **settings):
    experiment = Experiment(shape, relative=True, **settings)
    model, state = experiment.model, experiment.state

    def poison(culprit, row, gradients, rank):
        gradients[0][row, 0] = math.inf if rank == culprit else 0

    for step, (culprit, row) in enumerate([(0, 70), (3, 0), (2, 70)]):
        before = copy.deepcopy(state.state_dict(synchronize=False))
        experiment.backward(step, partial(poison, culprit, row))
        assert state.has_overflowed
        assert all(each.grad.to_local().isnan().all() for each in model.parameters())
        after = state.state_dict(synchronize=False)
        assert (after["steps"], after["thresholds"]) == (step, before["thresholds"])
        for kind in "residual", "second_moment":
            for name, values in after[kind].items():
                assert (values == before[kind].get(name, 0)).all()
        if step >= settings.get("warmup_steps", 0):
            assert state.non_finite_parameters == ["layers.0.weight"]
        model.zero_grad()
        experiment.step(step)
    experiment.assert_conserved()


@pytest.mark.parametrize("warmup_steps", [0, 1])
def test_an_overflow_in_one_shard_commits_nothing_on_any_rank(ranks, warmup_steps):
    run(ranks, HYBRID, overflow, warmup_steps=warmup_steps)


def spike(shape):
    experiment = Experiment(shape, max_norm=100.0)
    experiment.step(0)
    experiment.backward(1, lambda gradients, rank: gradients[0][0].mul_(1e4 if rank < 2 else 1))
    # Only the first shard of the first replica holds the spike, yet that replica shrinks as one.
    draws = [experiment.model.draw(1, rank)[3] for rank in range(4)]
    residuals, name = mean_residuals(experiment.state, experiment.model), "layers.3.weight"
    weight = experiment.model.layers[3].weight
    entered = residuals[name] + whole(weight.grad) - whole(weight) - experiment.given[name]
    factors = (4 * entered - draws[2] - draws[3]) * (first := draws[0] + draws[1])
    halves = [
        each.sum() / own.square().sum()
        for each, own in zip(factors.chunk(2, 1), first.chunk(2, 1), strict=True)
    ]
    assert 0 < halves[0] < 0.01
    torch.testing.assert_close(*halves)


def test_a_spike_is_judged_by_the_norm_of_a_whole_replica(ranks):
    run(ranks, HYBRID, spike)


@contextlib.contextmanager
def flag_off(setter, model):
    setters = [getattr(layer, setter) for layer in model.layers]
    for each in setters:
        each(False)
    yield
    for each in setters:
        each(True)


def accumulate_by_hand(shape):
    experiment = Experiment(shape)
    model, state, link = experiment.model, experiment.state, mesh_of(shape).get_group(0)
    flags = "set_requires_all_reduce", "set_requires_gradient_sync"
    for step, hold in enumerate([*(partial(flag_off, flag) for flag in flags), separate_replicas]):
        before = collectives_so_far(link)
        with hold(model):
            first = experiment.backward(2 * step)
        assert collectives_so_far(link) == before
        if hold is not separate_replicas:
            model.zero_grad()  # which stock FSDP2's held gradients outlive too
        experiment.apply(first, experiment.backward(2 * step + 1))
        assert state.steps == step + 1
        experiment.assert_conserved()

    with flag_off("set_is_last_backward", model):
        first = experiment.backward(6)
    with pytest.warns(UserWarning, match=r"Several backward.*set_requires_all_reduce\(False\)"):
        experiment.apply(first, experiment.backward(7))
    experiment.assert_conserved()


def test_several_backward_passes_with_and_without_flags(ranks):
    run(ranks, HYBRID, accumulate_by_hand)


def discard(shape):
    experiment = Experiment(shape)
    experiment.backward(0)
    memory = weakref.ref(experiment.model.layers[0].weight.grad.to_local().untyped_storage())
    experiment.model.zero_grad()
    assert memory() is None
    experiment.apply(experiment.backward(1))
    experiment.backward(2)
    experiment.model.zero_grad(set_to_none=False)
    experiment.apply(experiment.backward(3))
    experiment.assert_conserved()
    assert experiment.state.steps == 2


def test_cleared_gradients_are_freed_and_taken_back(ranks):
    run(ranks, HYBRID, discard)


def mixed_precision(shape):
    for options in [
        {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
        {"mp_policy": MixedPrecisionPolicy(reduce_dtype=torch.float16)},
        {"reshard_after_forward": False},
    ]:
        ours, stock = (shard(Network(), shape, **options) for _ in range(2))
        compress_gradients(ours, torch.optim.SGD(trained(ours), 0.1), **LOSSLESS)
        gc.collect()  # the state need not be kept
        for network in ours, stock:
            network(batch_of(0, dist.get_rank())).backward()
        torch.testing.assert_close(gradients_of(ours), gradients_of(stock), rtol=2e-3, atol=1e-3)


def test_policies_of_fsdp_give_the_gradient_that_they_give_without_compression(ranks):
    run(ranks, HYBRID, mixed_precision)


def count_traffic(shape):
    groups, counts = [mesh_of(shape).get_group(dim) for dim in range(2)], []
    for compresses in False, True:
        network = shard(Network(hidden=3000), shape)
        optimizer = torch.optim.AdamW(trained(network))
        if compresses:
            rule = TargetDensityThreshold(0.01, initial_threshold=3.0)
            state = compress_gradients(network, optimizer, threshold=rule, relative=True)
        so_far = []
        for index in range(6):
            optimizer.zero_grad()
            network(batch_of(index, dist.get_rank())).backward()
            optimizer.step()
            so_far.append([*map(collectives_so_far, groups)])
        # A step that selects far more than the one before it has to start again.
        counts.append(torch.tensor(so_far).diff(dim=0).amin(dim=0))
    # The flags of use, the headers and the messages; and in a shard group, norms and densities.
    assert (counts[0][0], counts[1][0], counts[1][1] - counts[0][1]) == (4, 3, 2), counts
    last, entries = state.last_step, sum(each.to_local().numel() for each in trained(network))
    assert last.dense_bytes == pytest.approx(4 * entries, rel=1e-3)
    assert 0 < last.sent_bytes < 3 * last.density * entries + 200
    assert sum(each.numel() for each in state.residuals().values()) == entries


@pytest.mark.slow
def test_the_link_carries_three_small_collectives_a_step(ranks):
    run(ranks, HYBRID, count_traffic)


def adjust_betas(shape):
    network = shard(Network(), shape)
    optimizer = torch.optim.AdamW(trained(network))
    state = compress_gradients(network, optimizer, threshold=TargetDensityThreshold(0.03))
    for index in range(2):
        optimizer.zero_grad()
        network(batch_of(index, dist.get_rank())).backward()
        optimizer.step()
    for parameter in trained(network):  # a beta1 of 0
        torch.testing.assert_close(
            whole(optimizer.state[parameter]["exp_avg"]), whole(parameter.grad)
        )
    assert (state.settings.relative, optimizer.param_groups[0]["betas"]) == (True, (0.9, 0.999))


def test_adam_on_sharded_parameters_gets_the_betas_that_suit_the_delay(ranks):
    run(ranks, HYBRID, adjust_betas)


def batches(start, stop):
    return loader([batch_of(index, dist.get_rank()) for index in range(start, stop)])


def fit_with_stock_accumulation(shape, namespace):
    class Module(ShardedHooks, importlib.import_module(namespace).LightningModule):
        def training_step(self, batch, batch_idx):  # the last loss never reaches the model
            return self.network(batch) if batch_idx < 5 else torch.zeros((), requires_grad=True)

    model, callback, logger = Module(shape), GradientCompression(**LOSSLESS), MemoryLogger()
    sharded_trainer(
        namespace=namespace,
        callbacks=[callback],
        accumulate_grad_batches=3,
        logger=logger,
        log_every_n_steps=1,
    ).fit(model, batches(0, 6))
    plain = Network()
    optimizer = torch.optim.SGD(trained(plain), 0.1)
    for window in range(3), range(3, 5):
        optimizer.zero_grad()
        (sum(mean_loss(plain, index) for index in window) / 3).backward()
        optimizer.step()
    torch.testing.assert_close(weights_of(model), weights_of(plain))
    assert callback.state.steps == 2
    assert dist.get_rank() or len(logger.history["compression/ratio"]) == 2

    model.zero_grad()  # after the fit, FSDP2 averages the replicas again
    plain.zero_grad()
    model.network(batch_of(0, dist.get_rank())).backward()
    mean_loss(plain, 0).backward()
    torch.testing.assert_close(gradients_of(model.network), gradients_of(plain))
    assert callback.state.steps == 2


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_a_trainer_compresses_once_for_each_stock_window(ranks, namespace):
    run(ranks, HYBRID, fit_with_stock_accumulation, namespace)


class Overflowing(Sharded):
    def training_step(self, batch, batch_idx):
        return self.network(batch) * (math.inf if (batch_idx, self.global_rank) == (2, 3) else 1)


def fit_with_the_other_pieces(shape):
    def fit_with(reduce_scatter, *callbacks):
        model, plugin = Overflowing(shape), LossScalingPrecision(init_scale=64, growth_interval=1)
        accumulator = GradientAccumulator(2, weight="samples", reduce_scatter=reduce_scatter)
        trainer = sharded_trainer(callbacks=[accumulator, *callbacks], plugins=[plugin])
        trainer.fit(model, batches(0, 6))
        assert plugin.skipped_steps == 1
        return weights_of(model)

    expected, budget = fit_with("window"), ActivationCheckpointing(memory_budget="10MB")
    for others in ("window",), ("micro_batch", budget):
        weights = fit_with(*others, callback := GradientCompression(**LOSSLESS))
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-4)
        assert callback.state.steps == 2  # and none for a rehearsal


@pytest.mark.slow
def test_a_window_is_one_exchange_beside_a_loss_scale_and_a_budget(ranks):
    run(ranks, HYBRID, fit_with_the_other_pieces)


class Epochs(Sharded):
    def __init__(self, shape):
        super().__init__(shape, torch.optim.AdamW, 0.01)

    def train_dataloader(self):
        return batches(0, 2)


class SaveAfterFirstEpoch(L.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_epoch_end(self, trainer, pl_module):
        if trainer.current_epoch == 0:
            self.held = mean_residuals(trainer.callbacks[0].state, pl_module)
            trainer.save_checkpoint(self.path)


class SeeState(L.Callback):
    def on_train_start(self, trainer, pl_module):
        self.state = trainer.callbacks[0].state_dict()


def fit(shape, *others, path=None, **settings):
    model, callback = Epochs(shape), GradientCompression(SPARSE)
    trainer = sharded_trainer(callbacks=[callback, *others], max_epochs=2, **settings)
    trainer.fit(model, ckpt_path=path)
    return weights_of(model), callback.state_dict()


def tensors_of(state):
    return {kind: state[kind] for kind in ("residual", "second_moment", "steps", "spikes")}


def resume(shape, path, **settings):
    saver = SaveAfterFirstEpoch(path)
    weights, state = fit(shape, saver, **settings)
    resumed_weights, resumed = fit(shape, path=path, **settings)
    assert torch.equal(resumed_weights, weights)
    torch.testing.assert_close(tensors_of(resumed), tensors_of(state), rtol=0, atol=0)
    assert (resumed["thresholds"], state["steps"]) == (state["thresholds"], 4)
    assert_equal_on_all_ranks(tensors_of(state))

    assert all(each.any() for each in saver.held.values())
    _, moved = fit(REPLICAS, seen := SeeState(), path=path, **settings)
    torch.testing.assert_close(seen.state["residual"], saver.held)
    assert moved["steps"] == 4
    _, handed_on = fit((4,), path=path, **settings)
    torch.testing.assert_close(tensors_of(handed_on), tensors_of(seen.state), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("distributed", [True, False], ids=["distributed", "single file"])
def test_a_checkpoint_resumes_exactly_here_and_whole_on_other_meshes(ranks, tmp_path, distributed):
    run(ranks, HYBRID, resume, tmp_path / "saved.ckpt", distributed_checkpoint=distributed)


def move_between_ddp_and_shards(shape):
    plain = Probe(None)
    ddp, optimizer = DistributedDataParallel(plain), torch.optim.SGD(plain.parameters(), 1.0)
    first = compress_gradients(ddp, optimizer, threshold=SPARSE, relative=True)
    ddp(plain.draw(0, dist.get_rank())).backward()
    experiment = Experiment(shape, relative=True)
    experiment.state.load_state_dict(saved := first.state_dict())
    torch.testing.assert_close(tensors_of(experiment.state.state_dict()), tensors_of(saved))
    experiment.given = copy.deepcopy(saved["residual"])
    experiment.step(1)
    experiment.assert_conserved()

    # What the ranks would each save alone adds up to what they save together.
    assert not experiment.state.is_shared
    alone = experiment.state.state_dict(synchronize=False)["residual"]
    for each in alone.values():
        dist.all_reduce(each)
    first.load_state_dict(experiment.state.state_dict())
    torch.testing.assert_close(first.residuals(), alone)


def test_a_state_moves_between_ddp_and_shards(ranks):
    run(ranks, HYBRID, move_between_ddp_and_shards)


def fit_twice(shape):
    model, callback = Epochs(shape), GradientCompression(SPARSE)
    sharded_trainer(callbacks=[callback]).fit(model)
    held = mean_residuals(callback.state, model)
    sharded_trainer(callbacks=[callback, seen := SeeState()]).fit(model)
    torch.testing.assert_close(seen.state["residual"], held)
    assert callback.state.steps == 4


def test_a_second_fit_keeps_the_residual(ranks):
    run(ranks, HYBRID, fit_twice)


def under_fabric(shape):
    strategy = ModelParallelStrategy(
        lambda network, _: shard(network, shape), data_parallel_size=4, tensor_parallel_size=1
    )
    fabric, plain = L.Fabric(accelerator="cpu", devices=4, strategy=strategy), Network()
    fabric.launch()
    network = fabric.setup_module(Network())
    optimizer = fabric.setup_optimizers(torch.optim.SGD(trained(network), 0.1))
    state = compress_gradients(network, optimizer, **LOSSLESS)
    for index in range(2):
        with fabric.no_backward_sync(network, enabled=index == 0):
            fabric.backward(network(batch_of(index, dist.get_rank())))
        mean_loss(plain, index).backward()
    torch.testing.assert_close(gradients_of(network.module), gradients_of(plain))
    assert state.steps == 1


def test_fabric(ranks):
    run(ranks, HYBRID, under_fabric)


def without_replicas(shape):
    network, plain = shard(Network(), shape), Network()
    with pytest.warns(UserWarning, match=r"nothing to do.*\(replicate, shard\) mesh"):
        state = compress_gradients(network, torch.optim.SGD(trained(network), 0.1))
    network(batch_of(0, dist.get_rank())).backward()
    mean_loss(plain, 0).backward()
    torch.testing.assert_close(gradients_of(network), gradients_of(plain))
    assert state.state_dict()["steps"] == 0

    said, callback = [], GradientCompression()
    handler, logger = logging.Handler(), logging.getLogger("lightning.pytorch")
    handler.emit = lambda record: said.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        for _ in range(2):
            sharded_trainer(callbacks=[callback]).fit(Epochs(shape))
    finally:
        logger.setLevel(logging.WARNING)
        logger.removeHandler(handler)
    return sum("nothing to do" in each for each in said)


def test_without_replicas_it_says_once_that_it_has_nothing_to_do(ranks):
    assert run(ranks, SHARDS, without_replicas) == [1, 0]


def refusals(shape):
    network = shard(Network(), shape)
    optimizer = torch.optim.SGD(trained(network), 0.1)
    with pytest.raises(ValueError, match=r"configured differently: `warmup_steps`.*rank 3"):
        compress_gradients(network, optimizer, warmup_steps=int(dist.get_rank() == 3))
    with pytest.raises(ValueError, match="Remove `process_group`"):
        compress_gradients(network, optimizer, process_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="nothing to do"):
        CompressionState(shard(Network(), (4,)))
    state = compress_gradients(network, optimizer)
    with pytest.raises(ValueError, match=r"compressed already.*detach"):
        compress_gradients(network, optimizer)
    state.detach()
    compress_gradients(network, optimizer)
    network.blocks[2].load_state_dict(network.blocks[2].state_dict(), assign=True)
    with pytest.raises(RuntimeError, match=r"parameters were replaced.*assign=True"):
        network(batch_of(0, 0)).backward()

    model = Epochs(None)
    with pytest.raises(ValueError, match=r"has sharded nothing.*fully_shard"):
        sharded_trainer(callbacks=[GradientCompression()]).fit(model)


def test_what_cannot_work_is_refused_on_all_ranks(ranks):
    run(ranks, HYBRID, refusals)
