"""What update compression holds beside the model and its optimizer."""

import gc

import pytest
import torch
from torch import nn

import lightning_efficient as le
from lightning_efficient._context import context_of

WIDTH = 512


def live_bytes():
    """Of every tensor that Python can reach, so that it asks nothing of the package."""
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
    storages = (each.untyped_storage() for each in tensors if each.layout == torch.strided)
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def bytes_a_trained_parameter(**settings):
    torch.manual_seed(torch.distributed.get_rank())
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH).requires_grad_(False), nn.Linear(WIDTH, WIDTH))
    optimizer = torch.optim.AdamW(model.parameters())

    def train(steps):
        for _ in range(steps):
            model(torch.randn(4, WIDTH)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    train(1)
    before = live_bytes()
    handle = le.compress_updates(model, optimizer, sync_every=4, **settings)
    train(10)  # the second exchange has just landed
    between = live_bytes()
    handle.synchronize()
    in_use = live_bytes()
    (declared,) = context_of(model).footprints().values()
    handle.close()
    return [each / WIDTH**2 for each in (between - before, in_use - before, declared.lasting)]


@pytest.mark.parametrize(
    ("world_size", "settings", "expected"),
    [(2, {}, 8), (3, {}, 8), (2, {"outer_momentum": 0.5}, 12)],
)
def test_it_holds_eight_bytes_a_trained_parameter(ranks, world_size, settings, expected):
    for sizes in ranks(world_size).run(bytes_a_trained_parameter, **settings):
        assert all(expected <= each < expected + 0.5 for each in sizes), sizes
