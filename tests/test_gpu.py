"""CUDA and NCCL. The planner's test against the CUDA allocator is with the planner's tests."""

import pytest

from lightning_efficient import LossScalingPrecision
from tests.precision.models import Regressor, assert_near, batches, weights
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
