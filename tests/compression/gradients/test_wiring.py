"""Plain loops that leave something out, drop a gradient, end early, or run one after another."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import optim
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient import (
    CompressionState,
    LossScaler,
    accumulate,
    compress_gradients,
    threshold_hook,
)
from tests.compression.probe import Probe, assert_replicated, mean


class Loop:
    def __init__(self, optimizer=optim.AdamW, **ddp):
        self.model = Probe()
        self.ddp = DistributedDataParallel(self.model, bucket_cap_mb=0.002, **ddp)
        self.optimizer = optimizer and optimizer(self.model.parameters(), lr=1)

    def loss(self, step, magnitude=1.0):
        return self.ddp(self.model.draw(step, dist.get_rank(), magnitude))

    def run(self, steps, dropped=(), set_to_none=True):
        for step in steps:
            self.optimizer.zero_grad(set_to_none)
            self.loss(step, 1e3 if step in dropped else 1.0).backward()
            if step not in dropped:
                self.optimizer.step()

    def assert_equals(self, other):
        assert all(map(torch.equal, self.model.parameters(), other.model.parameters()))


def without_the_optimizer():
    given, found = Loop(), Loop(optimizer=None)
    given_state = compress_gradients(given.ddp, given.optimizer)
    found.ddp.register_comm_hook(state := CompressionState(found.ddp), threshold_hook)
    found.optimizer = optim.AdamW(found.model.parameters(), lr=1)
    for loop in (given, found):
        loop.run(range(4))
    found.assert_equals(given)
    assert (state.settings.relative, state.has_adjusted_betas) == (True, True)

    resumed = Loop()
    compress_gradients(resumed.ddp).load_state_dict(given_state.state_dict())
    resumed.model.load_state_dict(given.model.state_dict())
    resumed.optimizer.load_state_dict(copy.deepcopy(given.optimizer.state_dict()))
    for loop in (given, resumed):
        loop.run(range(4, 7))
    resumed.assert_equals(given)


def test_an_optimizer_that_was_not_given_is_found(ranks):
    ranks(2).run(without_the_optimizer)


def without_one_of_two_optimizers():
    loop = Loop(optimizer=None)
    weights = list(loop.model.weights)
    given, other = optim.SGD(weights[1:], lr=1), optim.AdamW(weights[:1])
    state = compress_gradients(loop.ddp, given)
    for step in range(3):
        loop.model.zero_grad()
        loop.loss(step).backward()
        given.step()
        other.step()
    assert [*state.state_dict()["second_moment"]] == ["tied"]
    assert torch.equal(other.state[weights[0]]["exp_avg"], weights[0].grad)


def test_a_second_optimizer_is_taken_up_when_it_steps(ranks):
    ranks(2).run(without_one_of_two_optimizers)


def without_the_scaler():
    for fused in (False, True):
        loop, scaler = Loop(optimizer=None), torch.amp.GradScaler("cpu")
        optimizer = optim.AdamW(loop.model.parameters(), fused=fused)
        compress_gradients(loop.ddp, optimizer)
        scaler.scale(loop.loss(0)).backward()
        with pytest.raises(ValueError, match="`scaler=`"):
            scaler.step(optimizer)
        assert not any(weight.any() for weight in loop.model.weights)
    torch.amp.GradScaler("cpu", enabled=False).step(optim.SGD(loop.model.parameters()))
    assert loop.model.tied.any()


def test_a_grad_scaler_that_was_not_given_is_refused_before_any_weight_moves(ranks):
    ranks(2).run(without_the_scaler)


def drop_gradients(set_to_none, ddp):
    dropping, expected = Loop(**ddp), Loop(**ddp)
    states = [compress_gradients(loop.ddp, loop.optimizer) for loop in (dropping, expected)]
    dropping.run(range(8), dropped=(0, 3, 4, 7), set_to_none=set_to_none)
    expected.run([1, 2, 5, 6], set_to_none=set_to_none)
    dropping.assert_equals(expected)
    ours, theirs = (state.state_dict() for state in states)  # the last is not yet cleared
    for key in ("residual", "second_moment"):
        torch.testing.assert_close(ours.pop(key), theirs.pop(key), rtol=0, atol=1e-6)
    assert ours == theirs


@pytest.mark.parametrize(
    ("world_size", "set_to_none", "ddp"),
    [
        (2, True, {}),
        (2, False, {"gradient_as_bucket_view": True}),
        (3, False, {"find_unused_parameters": True}),
    ],
)
def test_a_gradient_that_is_cleared_without_a_step_leaves_no_trace(
    ranks, world_size, set_to_none, ddp
):
    ranks(world_size).run(drop_gradients, set_to_none, ddp)


def apply_what_left_grad():
    def assert_conserved(loop, state, given):
        torch.testing.assert_close(state.state_dict()["residual"]["tied"] - loop.model.tied, given)

    def surgery(loop):
        copies = []
        for step in range(2):
            loop.loss(step).backward()
            copies.append(loop.model.tied.grad.clone())
            loop.optimizer.zero_grad()
        loop.model.tied.grad = sum(copies)
        loop.optimizer.step()

    refused, copied, windows = (Loop(optim.SGD) for _ in range(3))
    given = [mean(refused.model.draw(step, dist.get_rank())[0]) for step in range(4)]
    compress_gradients(refused.ddp, refused.optimizer)
    with pytest.raises(ValueError, match="may_discard=False"):
        surgery(refused)
    assert not refused.model.tied.any()
    compress_gradients((added := Loop(optim.SGD)).ddp, added.optimizer)
    added.loss(0).backward()
    first = added.model.tied.grad.clone()
    added.optimizer.zero_grad()
    added.loss(1).backward()
    added.model.tied.grad += first
    with pytest.raises(ValueError, match="may_discard=False"):
        added.optimizer.step()
    state = compress_gradients(copied.ddp, copied.optimizer, may_discard=False)
    surgery(copied)
    assert_conserved(copied, state, sum(given[:2]))

    state = compress_gradients(windows.ddp, windows.optimizer)
    accumulate(windows.ddp, [0, 1], windows.loss, weight=None)
    with pytest.warns(UserWarning, match="Several backward passes"):
        accumulate(windows.ddp, [2, 3], windows.loss, weight=None)
    windows.optimizer.step()
    assert_conserved(windows, state, sum(given) / 2)


def test_a_gradient_that_leaves_grad_and_returns_is_conserved_or_refused(ranks):
    ranks(2).run(apply_what_left_grad)


def uneven_inputs():
    rank, loop = dist.get_rank(), Loop(optim.SGD)
    state = compress_gradients(loop.ddp, loop.optimizer)
    with loop.ddp.join():
        loop.run(range(22 + 3 * rank))
    assert_replicated(loop.model.tied.detach())
    given = mean(sum(loop.model.draw(step, rank)[0] for step in range(22 + 3 * rank)))
    torch.testing.assert_close(state.state_dict()["residual"]["tied"] - loop.model.tied, given)

    for dropped, divides_by_all in [((), False), ((0,), True)]:
        loop = Loop()
        compress_gradients(loop.ddp, loop.optimizer)
        with pytest.raises(ValueError, match=r"ddp\.join\(\)"), loop.ddp.join(divides_by_all):
            loop.run(range(2), dropped)
        assert not loop.model.tied.any()


@pytest.mark.parametrize("world_size", [2, 3])
def test_join_ends_with_equal_weights_and_loses_nothing_or_is_refused(ranks, world_size):
    ranks(world_size).run(uneven_inputs)


def finished_run():
    loop = Loop()
    loop.model.register_buffer("table", torch.ones(1000))
    scaler = LossScaler(loop.ddp)
    state = compress_gradients(loop.ddp, loop.optimizer, scaler=scaler)
    scaler.scale(loop.loss(0)).backward()
    scaler.step(loop.optimizer)
    residual = state.residuals()["tied"].untyped_storage()
    watched = [weakref.ref(each) for each in (state, loop.ddp, residual)]
    del state, residual, scaler, loop.ddp
    for _ in range(2):  # the reducer lets go of the state only as it is freed itself
        gc.collect()
    assert [each() for each in watched] == [None] * 3  # although the model and optimizer live
    watched = [weakref.ref(loop.model.tied), weakref.ref(loop.optimizer)]
    del loop
    gc.collect()
    assert [each() for each in watched] == [None] * 2


def test_a_finished_run_is_freed(ranks):
    ranks(2).run(finished_run)


def go_on_without_compression():
    loop = Loop()
    state = compress_gradients(loop.ddp, loop.optimizer)
    loop.run(range(2))
    weight, scaler = loop.model.tied, torch.amp.GradScaler("cpu")
    for optimizer in (loop.optimizer, optim.AdamW(loop.model.parameters())):
        optimizer.state.clear()
        optimizer.zero_grad()
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        torch.testing.assert_close(optimizer.state[weight]["exp_avg"], 0.1 * weight.grad)
    assert state.steps == 2


def test_a_state_that_is_still_held_leaves_later_training_alone(ranks):
    ranks(2).run(go_on_without_compression)
