"""All four pieces on a device that is not the CPU, and proof that the device can tell."""

import threading

import pytest
import torch
import torch.distributed as dist

from tests.simulated_device import DEVICE, like_cuda, make_simulated_trainer
from tests.stack import PIECES, SaveAfterBatch, Stack, pieces
from tests.trainers import loader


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


def train(names, *callbacks, ckpt_path=None):
    model = Stack(overflow_at=(4, 0))
    trainer = make_simulated_trainer(ddp={"bucket_cap_mb": 0.004}, **pieces(names, *callbacks))
    trainer.fit(model, loader([0] * 11), ckpt_path=ckpt_path)
    assert trainer.strategy.root_device == torch.device(DEVICE)
    assert (trainer.precision_plugin.total_steps, trainer.precision_plugin.skipped_steps) == (4, 1)
    return model.flat()


@like_cuda()
def train_resume_and_unwrap(path):
    unwrapped = [name for name in PIECES if name != "activations"]
    return [
        train(unwrapped, SaveAfterBatch(path, 7)),
        train(PIECES, SaveAfterBatch(path, 7)),
        train(PIECES, ckpt_path=path),
    ]


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_all_four_pieces_through_a_trainer(simulated, tmp_path, world_size):
    results = simulated(world_size).run(train_resume_and_unwrap, tmp_path / "middle.ckpt")
    expected = results[0][0]
    assert all(torch.equal(weights, expected) for runs in results for weights in runs)
    assert 0.01 < (expected - Stack().flat()).abs().max() < 1
