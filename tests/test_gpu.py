"""CUDA and NCCL. The planner's test against the CUDA allocator is with the planner's tests."""

import pytest
import torch
import torch.distributed as dist

from lightning_efficient import LossScalingPrecision, TargetDensityThreshold
from lightning_efficient.compression import torch_kernels
from lightning_efficient.compression.codec import Codec
from lightning_efficient.compression.spans import Entries
from tests.compression.probe import Experiment, Probe
from tests.compression.test_codec import ENCODINGS, random_entries
from tests.precision.models import Regressor, assert_near, batches, weights
from tests.ranks import Ranks
from tests.stack import Stack, pieces
from tests.trainers import loader, make_trainer

pytestmark = pytest.mark.gpu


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


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_gpu_writes_the_messages_that_a_cpu_does(encoding):
    entries, codec = random_entries(100_000, 900, encoding), Codec(100_000, encoding, torch_kernels)
    on_gpu = codec.encode([Entries(*(part.cuda() for part in entries))])[0]
    assert torch.equal(on_gpu.payload.cpu(), codec.encode([entries])[0].payload)
    torch.testing.assert_close(codec.decode(on_gpu), entries, rtol=0, atol=0, check_device=False)


def conserve_on_nccl():
    torch.cuda.set_device(dist.get_rank())
    experiment = Experiment(Probe().cuda(), threshold=TargetDensityThreshold(0.05), relative=True)
    for step in range(20):
        experiment.scaler.scale = 2.0 ** (step % 5)
        gradients = experiment.model.draw(step, experiment.rank)
        if (step, experiment.rank) == (9, 0):
            gradients[3] *= torch.inf
        assert experiment.step(gradients) == (step != 9)
    experiment.assert_conserved()
    assert 0.01 < experiment.state.last_step.density < 0.2


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_the_hook_on_nccl(world_size):
    if torch.cuda.device_count() < world_size:
        pytest.skip(f"needs {world_size} CUDA devices")
    group = Ranks(world_size, "nccl")
    try:
        group.run(conserve_on_nccl)
    finally:
        group.close()
