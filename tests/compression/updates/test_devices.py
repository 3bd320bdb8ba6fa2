"""The same runs on the processor and on CUDA, where gloo ranks share one GPU."""

import io

import pytest
import torch
from torch.testing import assert_close

import lightning_efficient as le
from tests.compression.updates.models import (
    PLAIN_AVERAGING,
    assert_all_equal,
    batch,
    flat,
    local_sgd,
    loss_of,
    network,
    sgd,
)

pytestmark = pytest.mark.parametrize("world_size", [2, 3])


def train(device, steps, save_after=None, saved=None, **settings):
    model = network().to(device)
    optimizer = sgd(model.parameters())
    handle = le.compress_updates(model, optimizer, sync_every=4, **settings)
    parts = handle, model, optimizer
    for part, state in zip(parts, torch.load(io.BytesIO(saved)) if saved else (), strict=False):
        part.load_state_dict(state)
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, [each.to(device) for each in batch(step)]).backward()
        optimizer.step()
        if step == save_after:
            torch.save([part.state_dict() for part in parts], file := io.BytesIO())
            saved = file.getvalue()
    handle.synchronize()
    return flat(model).cpu(), saved


def test_plain_averaging_is_local_sgd(ranks, world_size, device):
    results = ranks(world_size).run(train, device, range(10), timeout=240, **PLAIN_AVERAGING)
    assert_all_equal([weights for weights, _ in results])
    assert_close(results[0][0], local_sgd(world_size, 10, 4, sgd))


def test_a_save_while_an_exchange_travels_resumes_bit_for_bit(ranks, world_size, device):
    expected, saved = ranks(world_size).run(train, device, range(15), 4, timeout=240)[0]
    resumed = ranks(world_size).run(train, device, range(5, 15), saved=saved)
    assert_all_equal([expected, *(weights for weights, _ in resumed)])
    assert not torch.equal(expected, flat(network()))
