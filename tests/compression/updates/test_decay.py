"""Weight decay is the user's, whatever the outer rate."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.testing import assert_close

import lightning_efficient as le
from tests.compression.updates.models import assert_all_equal, flat


def decay(build, steps, compressed=True, skips=False, **settings):
    """Zero gradients, none for the last bias, and a rate that falls."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 20), nn.Linear(20, 20))
    optimizer = build(model.parameters(), lr=0.01, weight_decay=0.1)
    handle = le.compress_updates(model, optimizer, **settings) if compressed else None
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / steps / 2)
        for weight in [*model.parameters()][:-1]:
            weight.grad = torch.zeros_like(weight)
        is_skipped = skips and dist.get_rank() == 1
        if optimizer.defaults["fused"]:  # as a scaler skips it
            optimizer.found_inf, is_skipped = torch.tensor(float(is_skipped)), False
        handle.count_skip(optimizer) if is_skipped else optimizer.step()
        if handle and step in (20, steps - 1):
            handle.state_dict()
    return flat(model)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("world_size", "build", "settings", "tolerance"),
    [
        (2, optim.AdamW, {}, 1e-4),
        (3, optim.AdamW, {}, 1e-4),
        (2, optim.AdamW, {"momentum": "keep", "outer_momentum": 0.5}, 1e-4),
        (2, optim.SGD, {}, 1e-4),
        (2, partial(optim.SGD, momentum=0.5), {}, 5e-3),
    ],
)
def test_the_weights_decay_as_in_dense_training(ranks, world_size, build, settings, tolerance):
    weights = ranks(world_size).run(decay, build, 203, **settings)
    assert_all_equal(weights)
    assert_close(weights[0], decay(build, 203, compressed=False), rtol=tolerance, atol=1e-6)


@pytest.mark.parametrize("fused", [False, True])
def test_ranks_that_decay_unlike_agree_on_the_mean(ranks, fused):
    weights = ranks(2).run(decay, partial(optim.AdamW, fused=fused), 50, skips=True)
    assert_all_equal(weights)

    def halved(parameters, lr, weight_decay):
        return optim.AdamW(parameters, lr, weight_decay=weight_decay / 2)

    assert_close(weights[0], decay(halved, 50, compressed=False), rtol=1e-3, atol=1e-6)
