"""Uneven inputs under ``ddp.join()``: a refusal before any weight moves, or equal weights."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lightning_efficient as le


def scaled(ddp, optimizer):
    scaler = le.LossScaler(ddp, init_scale=8)

    def step(batch):
        scaler.scale(ddp(batch).mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def accumulated(ddp, optimizer):
    def step(batch):
        le.accumulate(ddp, [batch, batch], lambda each: ddp(each).mean())
        optimizer.step()

    return step


def train_uneven(piece, throws):
    torch.manual_seed(0)
    ddp = DistributedDataParallel(nn.Linear(3, 1))
    start, optimizer = ddp.module.weight.clone(), torch.optim.SGD(ddp.parameters(), lr=0.1)
    step, rank = piece(ddp, optimizer), dist.get_rank()

    def train():
        with ddp.join(throw_on_early_termination=throws):
            for _ in range(2 + rank):
                optimizer.zero_grad()
                step(torch.full((2, 3), 1.0 + rank))

    error, text = (RuntimeError, "exhausted") if throws else (ValueError, r"ddp\.join\(\)")
    with pytest.raises(error, match=text):
        train()
    return (ddp.module.weight - start).detach()


@pytest.mark.parametrize("piece", [scaled, accumulated])
def test_join_is_refused_before_any_weight_moves(ranks, piece):
    for moved in ranks(2).run(train_uneven, piece, False):
        assert not moved.any()


@pytest.mark.parametrize("piece", [scaled, accumulated])
def test_a_join_that_stops_all_ranks_ends_with_equal_weights(ranks, piece):
    for moved in ranks(2).run(train_uneven, piece, True):
        torch.testing.assert_close(moved, torch.full((1, 3), -0.1 * 1.5 * 2))
