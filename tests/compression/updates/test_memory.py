"""What update compression holds beside the model and its optimizer."""

import gc
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import lightning_efficient as le
from lightning_efficient._shared.context import context_of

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


def resident(key):
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_of_a_save():
    """Each tensor is so large that the allocator takes it from the kernel, and hands it back."""
    model = nn.Embedding(6 << 10, 4 << 10)  # beside which a few chunks of scratch are small
    optimizer = torch.optim.AdamW(model.parameters())
    handle = le.compress_updates(model, optimizer, measure_link=False)
    for steps in (3, 2):  # the first save compiles the kernels
        for _ in range(steps):
            model.weight.grad = torch.randn_like(model.weight)
            optimizer.step()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS")
        handle.state_dict()
    handle.close()
    return (resident("VmHWM") - before) / model.weight.numel()


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's counters")
def test_a_save_takes_four_more_bytes_a_parameter(ranks):
    assert max(ranks(2).run(peak_of_a_save)) < 4.75


def allocated_to_compare(entries):
    """All the bytes that are ever allocated, since even freed ones can fragment the heap."""
    model = nn.Linear(2, 2)
    model.register_buffer("table", torch.ones(entries))
    handle = le.compress_updates(model, torch.optim.AdamW(model.parameters()), measure_link=False)
    with torch.autograd.profiler.profile(profile_memory=True) as run:
        handle.synchronize()
    handle.close()
    return sum(max(each.self_cpu_memory_usage, 0) for each in run.function_events)


def test_comparing_the_ranks_tensors_allocates_no_more_for_larger_ones(ranks):
    small, large = (
        ranks(2).run(allocated_to_compare, entries)[0] for entries in (1 << 20, 1 << 23)
    )
    assert small > 0
    assert large - small < 1 << 16
