"""Update compression between the replicas of a hybrid mesh, against local SGD by hand."""

import contextlib
import inspect
import io
import logging
import random

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_efficient as le
from tests.compression.updates.models import (
    PLAIN_AVERAGING,
    ScheduleFree,
    adamw,
    assert_all_equal,
    sgd,
)
from tests.sharded.models import (
    HYBRID,
    SHARDS,
    WIDTH,
    Network,
    Sharded,
    batch_of,
    mesh_of,
    run,
    shard,
    sharded_trainer,
    trained,
    vector_of,
    weights_of,
)
from tests.trainers import loader


def take_step(model, optimizers, index, ranks=None):
    model.zero_grad()
    ranks = ranks or [dist.get_rank()]
    (sum(model(batch_of(index, rank)) for rank in ranks) / len(ranks)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    for optimizer in optimizers:
        optimizer.step()


def with_adamw(model):
    return [adamw(trained(model))]


def with_muon(model):
    matrices = [each for each in trained(model) if each.ndim == 2 and len(each) > 1]
    rest = [each for each in trained(model) if each.ndim == 1 or len(each) == 1]
    return [torch.optim.Muon(matrices, lr=0.02), sgd(rest)]


def local_sgd_by_hand(build, steps, every):
    """Two unsharded replicas in one process, each with the batches of its two ranks."""
    models = Network(), Network()
    optimizers = [build(model) for model in models]
    for index in range(steps):
        for replica, model in enumerate(models):
            take_step(model, optimizers[replica], index, [2 * replica, 2 * replica + 1])
        if (index + 1) % every == 0 or index + 1 == steps:
            for first, second in zip(*map(trained, models), strict=True):
                first.data.copy_(second.data.lerp_(first.data, 0.5))
    return weights_of(models[0])


class GroupsUsed(TorchDispatchMode):
    """The ranks of every collective that runs, DTensor's own included."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # to see what a DTensor makes of it
        if "c10d" in operator.namespace:
            for each in args:
                with contextlib.suppress(Exception):
                    is_named = isinstance(each, str)
                    find = dist.distributed_c10d._resolve_process_group
                    group = find(each) if is_named else dist.ProcessGroup.unbox(each)
                    self.seen.add(tuple(dist.get_process_group_ranks(group)))
        return operator(*args, **kwargs or {})


def average_plainly(shape, build):
    model = shard(Network(), shape)
    optimizers = build(model)
    handle = le.compress_updates(model, optimizers, sync_every=3, **PLAIN_AVERAGING)
    with GroupsUsed() as between_exchanges:
        take_step(model, optimizers, 0)
    for index in range(1, 5):
        take_step(model, optimizers, index)
    held = [*trained(model), *(each.grad for each in trained(model))]
    held += [each for state in optimizers[0].state.values() for each in state.values() if each.ndim]
    assert {each.device_mesh for each in held} == {mesh_of(shape)}
    own = weights_of(model)
    handle.synchronize()
    shared = weights_of(model)
    handle.close()
    take_step(model, [sgd(trained(model))], 5)
    return own, shared, weights_of(model), between_exchanges.seen


@pytest.mark.sweep
@pytest.mark.parametrize(("build", "tolerance"), [(with_adamw, 1e-4), (with_muon, 0.03)])
def test_plain_averaging_is_local_sgd_of_the_replicas(ranks, build, tolerance):
    own, shared, closed, groups = zip(*run(ranks, HYBRID, average_plainly, build), strict=True)
    assert groups == ({(0, 1)}, {(0, 1)}, {(2, 3)}, {(2, 3)})
    assert not torch.equal(own[0], own[2])
    assert_all_equal(shared)
    expected = local_sgd_by_hand(build, 5, 3)
    assert (shared[0] - expected).norm() < tolerance * (expected - weights_of(Network())).norm()
    assert_all_equal(closed)  # the all-reduce is back


def average_under_fabric(shape):
    strategy = L.fabric.strategies.ModelParallelStrategy(
        lambda network, _: shard(network, shape), data_parallel_size=4, tensor_parallel_size=1
    )
    fabric = L.Fabric(accelerator="cpu", devices=4, strategy=strategy)
    fabric.launch()
    model = fabric.setup_module(Network())
    optimizer = fabric.setup_optimizers(*with_adamw(model))
    handle = le.compress_updates(model, optimizer, sync_every=2, **PLAIN_AVERAGING)
    for index in range(3):
        optimizer.zero_grad()
        fabric.backward(model(batch_of(index, dist.get_rank())))
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    handle.synchronize()
    return weights_of(model.module)


def test_fabric(ranks):
    assert_all_equal(shared := run(ranks, HYBRID, average_under_fabric))
    expected = local_sgd_by_hand(with_adamw, 3, 2)
    assert (shared[0] - expected).norm() < 1e-4 * (expected - weights_of(Network())).norm()


class Recorded(torch.optim.AdamW):
    """Sums its own steps, between all hooks."""

    travel = 0

    def step(self, closure=None):
        before = vector_of(self.param_groups[0]["params"])
        with torch.no_grad():  # torch adds the wrapper with the hooks once an AdamW has been made
            inspect.unwrap(torch.optim.AdamW.step)(self)
        after = vector_of(self.param_groups[0]["params"])
        self.travel += (after - before).double()


def conserve(shape, seed):
    """Steps, validations and saves in a random order, at a low density."""
    draw, model = random.Random(seed), shard(Network(), shape)
    adamw([torch.zeros(1, requires_grad=True)])  # gives the base class the wrapper looked through
    optimizer, rule = (
        Recorded(trained(model), lr=0.01, weight_decay=0),
        le.TargetDensityThreshold(0.05),
    )
    handle = le.compress_updates(model, optimizer, threshold=rule, sync_every=draw.randint(1, 3))
    first = vector_of(trained(model))
    get_optimizer_state_dict(model, optimizer)  # whose step is none of ours
    assert handle.dense_bytes == 0
    for index in range(8):
        take_step(model, [optimizer], index)
        draw.choice([handle.synchronize, handle.state_dict, list, list])()
    residual = handle.state_dict()["optimizers"][0]["residual"]
    names = [name for name, each in model.named_parameters() if each.requires_grad]
    waiting = torch.cat([residual[name].flatten() for name in names])
    now = vector_of(trained(model))
    dist.all_reduce(optimizer.travel)
    (rate,) = handle.outer_lrs
    assert waiting.norm() > 0.01
    assert not torch.equal(now, first)
    assert_close(now - rate * waiting, first + rate * optimizer.travel.float() / 4)
    shards = sum(each.to_local().numel() for each in trained(model))
    assert sum(len(a.residual) for loop in handle._loops for a in loop.arrays) == shards
    handle.close()


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "seed"), [(HYBRID, 0), (HYBRID, 1), ((4, 1), 2)])
def test_no_update_is_lost(ranks, shape, seed):
    run(ranks, shape, conserve, seed)


def use_shared_weights(shape):
    model = Network()
    model.blocks[0].down = nn.Sequential(model.blocks[0].down, nn.Flatten(1), nn.BatchNorm1d(35))
    model.blocks[0].down.append(nn.Unflatten(1, (-1, WIDTH)))
    optimizer = ScheduleFree(trained(shard(model, shape)))
    handle = le.compress_updates(model, optimizer, sync_every=2, overlap=False)

    @torch.no_grad()
    def evaluate():  # leaves the outermost weights gathered
        loss = model.eval()(batch_of(9, 0))
        model.train()
        return loss

    losses = []
    for index in range(3):
        take_step(model, [optimizer], index)
    losses.append(evaluate())
    with handle.shared_weights():
        losses.append(evaluate())
    losses.append(evaluate())
    handle.synchronize()
    losses.append(evaluate())
    torch.save(handle.state_dict(), file := io.BytesIO())
    handle.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    handle.load_state_dict(handle.state_dict(synchronize=False))
    take_step(model, [optimizer], 3)
    handle.synchronize()
    optimizer.eval()
    handle.close()
    return losses, weights_of(model)


def test_all_ranks_use_the_same_weights_and_buffers(ranks):
    losses, weights = zip(*run(ranks, HYBRID, use_shared_weights), strict=True)
    own, shown, own_again, _ = losses[0]
    assert own == own_again != shown
    assert_all_equal([each[-1] for each in losses])
    assert_all_equal(weights)


def break_one_shard(shape):
    model = shard(Network(), shape)
    optimizer = sgd(trained(model))
    handle = le.compress_updates(model, optimizer, sync_every=1)
    with pytest.raises(ValueError, match="compressed already"):
        le.compress_updates(model, optimizer)
    with pytest.raises(ValueError, match="Leave `process_group` out"):
        le.compress_updates(model, optimizer, process_group=mesh_of(shape).get_group(0))
    if dist.get_rank() == 3:
        model.head.bias.to_local().data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="weights of replica 1"):
        optimizer.step()
    handle.close()


def test_one_broken_shard_ends_all_ranks(ranks):
    run(ranks, HYBRID, break_one_shard)


class Validated(Sharded):
    """The second replica overflows at first, so its optimizer is later in getting a state."""

    def training_step(self, batch, batch_idx):
        is_bad = self.global_rank == 3 and self.current_epoch == 0
        return super().training_step(batch, batch_idx) * (torch.inf if is_bad else 1)

    def validation_step(self, batch):
        self.validated = self.network(batch)

    def train_dataloader(self):
        return loader([batch_of(3 * self.current_epoch + i, self.global_rank) for i in range(3)])

    def val_dataloader(self):
        return loader([batch_of(99, 0)])


class Proportional:
    """A rule under which each shard's threshold goes its own way."""

    initial_threshold = 0.01

    def next_threshold(self, threshold, density):
        return threshold * (0.2 + 2 * density)


def fit(shape, folder, path=None, *, is_distributed=True, epochs=3, **settings):
    callback = le.UpdateCompression(Proportional(), sync_every=2, **settings)
    trainer = sharded_trainer(
        distributed_checkpoint=is_distributed,
        plugins=[le.LossScalingPrecision("bf16-mixed")],
        callbacks=[callback, ModelCheckpoint(folder, "{epoch}", save_top_k=0 if path else -1)],
        enable_checkpointing=True,
        max_epochs=epochs,
        reload_dataloaders_every_n_epochs=1,
    )
    model = Validated(shape, torch.optim.AdamW, lr=0.01)
    trainer.fit(model, ckpt_path=path)
    return weights_of(model), callback.state_dict(), getattr(model, "validated", None)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("is_distributed", [True, False])
def test_resumes_bit_for_bit_and_on_other_meshes(ranks, tmp_path, is_distributed):
    settings = {"is_distributed": is_distributed, "outer_momentum": 0.5, "outer_lr": 1.0}
    whole_run = run(ranks, HYBRID, fit, tmp_path, epochs=2, **settings)
    weights, state, validated = zip(*whole_run, strict=True)
    assert_all_equal(weights)
    assert_all_equal(validated)
    (saved,) = state[0]["optimizers"]
    assert saved["shard_thresholds"][0] != saved["shard_thresholds"][1]

    resumed = run(ranks, HYBRID, fit, tmp_path, tmp_path / "epoch=0.ckpt", epochs=2, **settings)
    assert torch.equal(resumed[0][0], weights[0])
    for shape in (2, 1), SHARDS:
        moved = run(ranks, shape, fit, tmp_path, tmp_path / "epoch=1.ckpt", epochs=2, **settings)
        assert torch.equal(moved[0][0], weights[0])
        (found,) = moved[0][1]["optimizers"]
        for kind in "residual", "velocity":
            assert_close(found[kind], saved[kind], rtol=0, atol=0)
            assert any(each.any() for each in found[kind].values())


def without_replicas(shape):
    model = shard(Network(), shape)
    with pytest.warns(UserWarning, match="nothing to do without replicas"):
        assert le.compress_updates(model, sgd(trained(model))).is_idle
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    logger.addHandler(handler := logging.StreamHandler(said := io.StringIO()))
    logger.setLevel(logging.INFO)
    results = []
    for callbacks in [le.UpdateCompression()], []:
        batches = loader([batch_of(index, dist.get_rank()) for index in range(3)])
        sharded_trainer(callbacks=callbacks).fit(module := Sharded(shape), batches)
        results.append(weights_of(module))
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)
    assert_all_equal(results)
    return said.getvalue().count("nothing to do without replicas")


def test_without_replicas_it_says_once_that_it_has_nothing_to_do(ranks):
    assert run(ranks, SHARDS, without_replicas) == [1, 0]


class SavesInsideAWindow(Sharded):
    """The second replica skips the first step, which may lower its loss scale."""

    def training_step(self, batch, batch_idx):
        is_bad = (batch_idx, self.global_rank) == (0, 1)
        return super().training_step(batch, batch_idx) * (torch.inf if is_bad else 1)

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 3:
            self.trainer.save_checkpoint(self.path)


def saved_window(shape, path, reduce_scatter, order, backoff_factor):
    accumulator = le.GradientAccumulator(2, reduce_scatter=reduce_scatter)
    pace = {"backoff_factor": backoff_factor} if backoff_factor else {"dynamic": False}
    trainer = sharded_trainer(
        distributed_checkpoint=False,
        callbacks=[accumulator, le.UpdateCompression()][::order],
        plugins=le.LossScalingPrecision(init_scale=1024, **pace),
    )
    model = SavesInsideAWindow(shape)
    model.path = path
    trainer.fit(model, loader([batch_of(index, dist.get_rank()) for index in range(4)]))
    window = torch.load(path)["callbacks"]["GradientAccumulator"]["window"]
    return torch.cat([each.flatten() for each in window["gradients"].values()])


def test_a_saved_window_is_right_though_the_replicas_loss_scales_differ(ranks, tmp_path):
    alike = run(ranks, (2, 1), saved_window, tmp_path / "alike", "micro_batch", 1, None)[0]
    for setting, order in ("micro_batch", 1), ("window", -1):
        found = run(ranks, (2, 1), saved_window, tmp_path / setting, setting, order, 0.25)[0]
        assert (found - alike).norm() < 2e-3 * alike.norm()


def fit_again_after_resuming(shape, path):
    def start(epochs):
        callback = le.UpdateCompression(sync_every=2)
        return callback, sharded_trainer(callbacks=[callback], max_epochs=epochs)

    batches = loader([batch_of(index, dist.get_rank()) for index in range(2)])
    _, trainer = start(1)
    trainer.fit(Sharded(shape), batches)
    trainer.save_checkpoint(path)
    (callback, trainer), model, found = start(2), Sharded(shape), []
    trainer.fit(model, batches, ckpt_path=path)
    left = callback.handle.residual_norm()
    model.on_train_epoch_start = lambda: found.append(callback.handle.residual_norm())
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, batches)
    assert found == [left] != [0]


def test_a_second_fit_keeps_the_residual_of_a_resumed_one(ranks, tmp_path):
    run(ranks, (2, 1), fit_again_after_resuming, tmp_path / "saved")


def compress_a_part(shape):
    model = shard(Network(), shape)
    for compress in le.compress_gradients, le.compress_updates:
        with pytest.raises(ValueError, match="only a part of a sharded FSDPNetwork"):
            compress(model.blocks, sgd(trained(model.blocks)))


def test_both_compressions_refuse_a_part_of_a_sharded_model(ranks):
    run(ranks, (2, 1), compress_a_part)
