"""The ranks' windows, and what they should come to: the true big batch in one unsharded process."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy

from lightning_efficient._compat import fsdp
from tests.sharded.models import (
    Network,
    batch_of,
    gradients_of,
    joined,
    sharded_trainer,
    weights_of,
)
from tests.trainers import loader

SETTINGS = ("micro_batch", "window")
HALF = {"mp_policy": MixedPrecisionPolicy(torch.float16, torch.float32)}


def tokens(batch):
    return int((batch["labels"] != -100).sum())


def own(count):
    return [batch_of(index, dist.get_rank()) for index in range(count)]


def everybodys(indices):
    return [batch_of(index, rank) for index in indices for rank in range(dist.get_world_size())]


def windows_of(count, length):
    return [everybodys(range(at, min(at + length, count))) for at in range(0, count, length)]


def loss_of(network, window, weight="tokens", normalize=True):
    """What a window should come to."""
    if weight == "tokens":
        mean, total = network(joined(window)), tokens(joined(window))
    else:
        weights = [1 if weight is None else len(batch["labels"]) for batch in window]
        total = sum(weights)
        mean = sum(network(batch) * each for batch, each in zip(window, weights, strict=True))
        mean = mean / total
    return mean if normalize else mean * total / dist.get_world_size()


def big_gradient(window, network=None, **arithmetic):
    network = network or Network()
    loss_of(network, window, **arithmetic).backward()
    return gradients_of(network)


def trained(windows, optimizer=torch.optim.SGD, lr=0.1, **arithmetic):
    network = Network()
    optimizer = optimizer([each for each in network.parameters() if each.requires_grad], lr=lr)
    for window in windows:
        optimizer.zero_grad()
        loss_of(network, window, **arithmetic).backward()
        optimizer.step()
    return weights_of(network)


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_left_as_found(network):
    assert fsdp.held_gradients(network) == []
    assert all(map(fsdp.is_dtensor, network.parameters()))
    assert all(map(fsdp.reduces_over_replicas, fsdp.parameter_groups(network)))


def fit(model, batches, accumulator, *callbacks, ckpt_path=None, **settings):
    trainer = sharded_trainer(callbacks=[accumulator, *callbacks], **settings)
    trainer.fit(model, loader(batches), ckpt_path=ckpt_path)
    assert_left_as_found(model)
    return weights_of(model)
