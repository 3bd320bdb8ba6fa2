"""All four pieces on a device that is not the CPU, and proof that the device can tell."""

import threading

import pytest
import torch
import torch.distributed as dist

from tests.simulated_device import DEVICE, NAME, make_simulated_trainer
from tests.together.devices import (
    assert_all_alike_and_trained,
    runs_in_a_plain_loop,
    runs_through_a_trainer,
)


def behave_like_an_accelerator():
    x = torch.arange(3.0).to(DEVICE).requires_grad_()
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        x.detach().numpy()

    threads = []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    (x * x).sum().backward()
    assert x.grad.tolist() == [0, 2, 4]
    assert threads != [threading.get_ident()]

    of_host = torch.get_rng_state()
    assert not torch.equal(torch.rand(4, device=DEVICE), torch.rand(4, device=DEVICE))
    assert torch.equal(torch.get_rng_state(), of_host)


def test_the_device_behaves_like_an_accelerator(simulated):
    simulated(1).run(behave_like_an_accelerator)


def sum_of_ranks():
    work = dist.all_reduce(torch.ones(2, device=DEVICE) + dist.get_rank(), async_op=True)
    (total,) = work.get_future().wait()
    return str(total.device), total.tolist()


def test_its_collectives_stay_on_the_device(simulated):
    assert simulated(2).run(sum_of_ranks) == [(DEVICE, [3, 3])] * 2


@pytest.mark.sweep
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_all_four_pieces_through_a_trainer(simulated, tmp_path, world_size):
    arguments = NAME, make_simulated_trainer, tmp_path / "middle.ckpt"
    results = simulated(world_size).run(runs_through_a_trainer, *arguments, timeout=240)
    assert_all_alike_and_trained(results)


@pytest.mark.slow
def test_all_four_functions_in_a_plain_loop(simulated):
    assert_all_alike_and_trained(simulated(2).run(runs_in_a_plain_loop, DEVICE, timeout=240))
