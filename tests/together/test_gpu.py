"""The pieces together on CUDA, and on a CPU. Each feature has its own such tests too."""

import functools
import math

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import lightning_efficient as le
from tests.compression.updates import models as updates
from tests.precision.models import Regressor, assert_near, batches, weights
from tests.sharded.models import Network, batch_of, joined, weights_of
from tests.stack import PIECES, Stack, pieces
from tests.together.devices import (
    assert_all_alike_and_trained,
    runs_in_a_plain_loop,
    runs_through_a_trainer,
)
from tests.trainers import loader, make_trainer

# Lightning builds DDP on a side stream.
pytestmark = pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream does not match")


@pytest.mark.parametrize("fused", [False, True])
def test_fp16_with_clipping_and_a_skip_trains_like_fp32(device, fused):
    data, plugin = batches(5, poisoned=[2]), le.LossScalingPrecision(init_scale=64)
    changes = []
    for plugins, run_data in [(plugin, data), (None, data[:2] + data[3:])]:
        model = Regressor(fused=fused)
        trainer = make_trainer(accelerator=device, plugins=plugins, gradient_clip_val=0.5)
        trainer.fit(model, loader(run_data))
        changes.append(weights(model) - weights(Regressor()))
    assert_near(*changes)
    assert (plugin.total_steps, plugin.skipped_steps) == (5, 1)


def test_all_pieces_on_one_device(device):
    model, trainer = Stack(overflow_at=(4, 0)), make_trainer(accelerator=device, **pieces())
    trainer.fit(model, loader([0] * 14))
    assert trainer.precision_plugin.skipped_steps == 1
    assert 0.01 < (model.flat() - Stack().flat()).abs().max() < 1


def make_trainer_on(device, ddp=None, **settings):
    """For the ranks of ``on_devices``."""
    ranks, backend = range(dist.get_world_size()), dist.get_backend()
    indices = [None if device == "cpu" else rank if backend == "nccl" else 0 for rank in ranks]
    devices = [torch.device(device, index) for index in indices]
    strategy = DDPStrategy(parallel_devices=devices, process_group_backend=backend, **ddp or {})
    return make_trainer(accelerator=device, devices=1, strategy=strategy, **settings)


def through_a_trainer(device, path):
    return runs_through_a_trainer(device, functools.partial(make_trainer_on, device), path)


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [2, 3])
def test_all_four_pieces_on_ranks(on_devices, tmp_path, world_size):
    assert_all_alike_and_trained(on_devices(world_size, through_a_trainer, tmp_path / "a.ckpt"))


@pytest.mark.sweep
@pytest.mark.parametrize("world_size", [2, 3])
def test_all_four_functions_on_ranks(on_devices, world_size):
    assert_all_alike_and_trained(on_devices(world_size, runs_in_a_plain_loop))


class Updated(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = updates.network()

    def training_step(self, batch, batch_idx):
        return updates.loss_of(self.net, batch)

    def configure_optimizers(self):
        return updates.sgd(self.parameters())


def average_updates(device):
    model, callback = Updated(), le.UpdateCompression(sync_every=4, **updates.PLAIN_AVERAGING)
    data = loader([updates.batch(step) for step in range(10)])
    make_trainer_on(device, callbacks=[callback]).fit(model, data)
    return updates.flat(model)


def test_update_compression_under_a_trainer_is_local_sgd(on_devices):
    results = on_devices(2, average_updates)
    updates.assert_all_equal(results)
    torch.testing.assert_close(results[0], updates.local_sgd(2, 10, 4, updates.sgd))


def compress_updates_beside_the_others(device):
    model, settings = Stack(depth=3), pieces(PIECES[:3], le.UpdateCompression(sync_every=2))
    make_trainer_on(device, **settings).fit(model, loader([0] * 15))
    return [model.flat()] * 3


def test_update_compression_with_the_other_pieces_ends_with_equal_weights(on_devices):
    assert_all_alike_and_trained(on_devices(2, compress_updates_beside_the_others))


@functools.cache
def mesh_on(device, shape):
    """From groups, because for CUDA ``init_device_mesh`` may put NCCL in gloo's place."""
    ranks = torch.arange(math.prod(shape)).view(shape)
    groups = [dist.new_subgroups_by_enumeration(each.tolist())[0] for each in (ranks.T, ranks)]
    return DeviceMesh.from_group(groups, device, ranks, mesh_dim_names=("replicate", "shard"))


def train_sharded(device, shape, compresses):
    network = Network().to(device)
    for each in (*network.blocks, network):
        fully_shard(each, mesh=mesh_on(device, shape))
    optimizer = torch.optim.SGD([p for p in network.parameters() if p.requires_grad], 0.1)
    scaler = le.LossScaler(network, init_scale=256)
    if compresses:  # but sends every entry exactly
        exact = {"threshold": le.FixedThreshold(0), "encoding": "float32"}
        state = le.compress_gradients(network, optimizer, scaler=scaler, **exact)

    def loss_of(batch):
        return network({key: value.to(device) for key, value in batch.items()})

    def backward(loss):
        scaler.scale(loss).backward()

    largest = batch_of(0, 0, samples=256)
    le.checkpoint_modules(network, memory_budget="80%", step=lambda: loss_of(largest))
    for step in range(3):
        window = [batch_of(2 * step + index, dist.get_rank()) for index in range(2)]
        optimizer.zero_grad()
        le.accumulate(network, window, loss_of, weight="tokens", backward=backward)
        scaler.step(optimizer)
        scaler.update()
    assert not compresses or state.sent_bytes > 0
    return weights_of(network).cpu()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "compresses"), [((1, 1), False), ((1, 2), False), ((2, 2), True)], ids=str
)
def test_the_pieces_under_fsdp2_train_like_the_whole_model(on_devices, shape, compresses):
    ranks, network = range(math.prod(shape)), Network()
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    for step in range(3):
        optimizer.zero_grad()
        network(joined([batch_of(2 * step + i, r) for i in range(2) for r in ranks])).backward()
        optimizer.step()
    for result in on_devices(len(ranks), train_sharded, shape, compresses):
        torch.testing.assert_close(result, weights_of(network), rtol=1e-4, atol=1e-5)
