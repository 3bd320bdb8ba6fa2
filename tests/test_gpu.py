"""The pieces together on CUDA. Each feature's own tests for CUDA are with its other tests."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy

from lightning_efficient import LossScalingPrecision
from tests.devices import assert_all_alike_and_trained, runs_in_a_plain_loop, runs_through_a_trainer
from tests.precision.models import Regressor, assert_near, batches, weights
from tests.stack import Stack, pieces
from tests.trainers import loader, make_trainer

pytestmark = [
    pytest.mark.gpu,
    # Lightning builds DDP on a side stream.
    pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream does not match"),
]


@pytest.mark.parametrize("fused", [False, True])
def test_fp16_with_clipping_and_a_skip_trains_like_fp32(fused):
    data, plugin = batches(5, poisoned=[2]), LossScalingPrecision(init_scale=64)
    updates = []
    for plugins, run_data in [(plugin, data), (None, data[:2] + data[3:])]:
        model = Regressor(fused=fused)
        trainer = make_trainer(accelerator="cuda", plugins=plugins, gradient_clip_val=0.5)
        trainer.fit(model, loader(run_data))
        updates.append(weights(model) - weights(Regressor()))
    assert_near(*updates)
    assert (plugin.total_steps, plugin.skipped_steps) == (5, 1)


def test_all_pieces_on_one_gpu():
    model, trainer = Stack(overflow_at=(4, 0)), make_trainer(accelerator="cuda", **pieces())
    trainer.fit(model, loader([0] * 14))
    assert trainer.precision_plugin.skipped_steps == 1
    assert 0.01 < (model.flat() - Stack().flat()).abs().max() < 1


def make_trainer_on_one_gpu(ddp):
    devices = [torch.device("cuda", 0)] * dist.get_world_size()
    strategy = DDPStrategy(parallel_devices=devices, process_group_backend="gloo", **ddp)
    return make_trainer(accelerator="cuda", devices=1, strategy=strategy)


@pytest.mark.parametrize("world_size", [2, 3])
def test_all_four_pieces_on_ranks_that_share_a_gpu(ranks, tmp_path, world_size):
    arguments = make_trainer_on_one_gpu, tmp_path / "middle.ckpt"
    results = ranks(world_size).run(runs_through_a_trainer, *arguments, timeout=240)
    assert_all_alike_and_trained(results)


@pytest.mark.parametrize("world_size", [2, 3])
def test_all_four_functions_on_ranks_that_share_a_gpu(ranks, world_size):
    assert_all_alike_and_trained(ranks(world_size).run(runs_in_a_plain_loop, "cuda", timeout=240))
