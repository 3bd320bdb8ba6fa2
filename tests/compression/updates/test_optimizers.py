"""What update compression makes of each kind of optimizer, which it tells by behaviour."""

import copy
from functools import partial

import pytest
import torch
from torch import optim
from torch.testing import assert_close

import lightning_efficient as le
from lightning_efficient import UpdateCompression
from lightning_efficient._shared.optimizers import Traits
from lightning_efficient.compression.updates.tuning import Tuning, default_update_rule
from tests.compression.updates.models import (
    PLAIN_AVERAGING,
    ScheduleFree,
    Signs,
    adamw,
    assert_all_equal,
    batch,
    flat,
    local_sgd,
    loss_of,
    network,
    take_step,
)


class Master(optim.Optimizer):
    """SGD on a copy of the weights, which then overwrites them."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            master = self.state[weight].setdefault("master", weight.clone())
            weight.copy_(master.sub_(weight.grad, alpha=self.param_groups[0]["lr"]))


def tuning_for(build, ranks=2, exchanges=0, **settings):
    optimizer, settings = (
        build([torch.nn.Parameter(torch.ones(4, 4))]),
        UpdateCompression(**settings)._settings,
    )
    tuning = Tuning(settings, settings.threshold or default_update_rule(ranks), optimizer, ranks)
    (group,) = optimizer.param_groups
    changes = tuning.overrides(Traits(optimizer, group), group, exchanges)
    return tuning.outer_lr, tuning.outer_lr * changes.pop("lr", group["lr"]) / group["lr"], changes


@pytest.mark.parametrize(
    ("build", "stretch", "changes"),
    [
        (optim.AdamW, 1.5, {"betas": (0.0, 0.999), "weight_decay": 0.02}),
        (optim.RAdam, 1.5, {"betas": (0.0, 0.999)}),
        (Signs, 1.5, {"betas": (0.5, 0.9)}),
        (optim.Muon, 1.5, {"momentum": 0.82, "weight_decay": 0.1 / 0.75}),
        (optim.Adagrad, 1.5, {}),
        (partial(optim.RMSprop, momentum=0.91), 1.5, {}),
        (optim.SGD, 1, {}),
        (partial(optim.SGD, momentum=0.9), 1, {}),
        (partial(optim.SGD, momentum=0.9, dampening=0.9), 1, {}),
        (optim.LBFGS, 1, {}),
    ],
)
def test_the_mean_update_is_as_long_as_dense_ddps(build, stretch, changes):
    assert tuning_for(build)[1:] == (pytest.approx(stretch), changes)


def test_the_outer_rate_follows_the_ranks_and_the_density():
    rates = [tuning_for(optim.AdamW, ranks)[0] for ranks in (2, 4, 8, 64)]
    assert 1 < rates[0] < rates[1] < rates[2] == rates[3] <= 8
    denser = [le.TargetDensityThreshold(density) for density in (0.2, 1)]
    assert rates[0] > tuning_for(optim.AdamW, threshold=denser[0])[0] > 1
    assert tuning_for(optim.AdamW, threshold=denser[1])[0] == 1
    assert tuning_for(optim.AdamW, 8, threshold=0.01)[0] < 2
    assert tuning_for(optim.SGD, 8)[0] < 2


@pytest.mark.parametrize(("world_size", "last"), [(4, 2), (8, 8**0.5), (64, 8**0.5)])
def test_on_more_ranks_the_mean_update_grows_to_its_length(world_size, last):
    stretches = [tuning_for(optim.AdamW, world_size, count)[1] for count in (0, 45, 90, 9000)]
    assert stretches == pytest.approx([1, (1 + last) / 2, last, last])
    assert tuning_for(optim.AdamW, world_size, 45, sync_every=16)[1] == pytest.approx(last)
    assert tuning_for(optim.SGD, world_size, 45)[1] == pytest.approx(1)


def test_nothing_changes_if_told_so_or_if_nothing_waits():
    assert tuning_for(optim.AdamW, 8, momentum="keep") == (1.5, 1.5, {})
    assert tuning_for(optim.SGD, 8, momentum="keep") == (1, 1, {})
    assert tuning_for(optim.AdamW, 8, threshold=0) == (1, 1, {})


def seen_settings():
    model, seen = network(), []
    optimizer = adamw(model.parameters())
    handle = le.compress_updates(model, optimizer)
    optimizer.register_step_pre_hook(lambda *_: seen.append(dict(optimizer.param_groups[0])))
    take_step(model, optimizer, 0)
    seen += [optimizer.param_groups[0], optimizer.state_dict()["param_groups"][0]]
    return [(each["lr"], each["betas"][0]) for each in seen], handle.adjusted_settings


def test_the_users_settings_show_outside_the_update(ranks):
    seen, names = ranks(2).run(seen_settings)[0]
    assert seen == [(0.005, 0), (0.01, 0.9), (0.01, 0.9)]
    assert names == ["betas", "lr", "weight_decay"]


def rates_around_a_save():
    rates, saved = [], None
    for steps in (range(5), range(5, 7)):
        model = network()
        optimizer = adamw(model.parameters())
        handle = le.compress_updates(model, optimizer, sync_every=2)
        if saved:
            handle.load_state_dict(saved)
        optimizer.register_step_pre_hook(lambda own, *_: rates.append(own.param_groups[0]["lr"]))
        for step in steps:
            take_step(model, optimizer, step)
        saved = handle.state_dict()
    return rates


def test_the_own_rate_grows_with_each_exchange_and_goes_on_after_a_save(ranks):
    rates, *others = ranks(3).run(rates_around_a_save)
    assert others == [rates, rates]
    assert rates[0] == rates[1] < rates[2] == rates[3] < rates[4] < rates[5] == rates[6]


def train(build, steps, **settings):
    model = network()
    optimizer = build(model.parameters())
    handle = le.compress_updates(model, optimizer, **settings)
    for step in range(steps):
        take_step(model, optimizer, step)
    handle.synchronize()
    return model


def test_an_optimizers_copy_of_the_weights_moves_with_them(ranks):
    model = ranks(2).run(train, Master, 10, sync_every=3, **PLAIN_AVERAGING)[1]
    assert_close(flat(model), local_sgd(2, 10, 3, partial(optim.SGD, lr=0.05)))


def evaluate_schedule_free(order):
    """Without ``order``, all in one process on the mean loss, which is dense DDP."""
    model, seen = network(), []
    optimizer = ScheduleFree(model.parameters())
    calls = {"eval": optimizer.eval}
    if order:  # each step is exchanged in full, and schedule-free SGD is linear
        handle = le.compress_updates(model, optimizer, sync_every=1, **PLAIN_AVERAGING)
        calls |= {"synchronize": handle.synchronize, "save": handle.state_dict}
    for step in range(12):
        optimizer.zero_grad()
        own = [None] if order else [0, 1]
        (sum(loss_of(model, batch(step, rank)) for rank in own) / len(own)).backward()
        optimizer.step()
        if step % 4 == 3:
            for name in order or ["eval"]:
                calls[name]()
            seen.append(flat(model))
            optimizer.train()
            seen.append(flat(model))
    return torch.stack(seen)


@pytest.mark.parametrize(
    "order", [["synchronize", "eval"], ["eval", "synchronize"], ["synchronize", "eval", "save"]]
)
def test_schedule_free_ranks_evaluate_the_average_of_dense_training(ranks, order):
    seen, dense = ranks(2).run(evaluate_schedule_free, order), evaluate_schedule_free([])
    assert_all_equal(seen)
    assert (dense[0] - dense[1]).abs().max() > 1e-3
    assert_close(seen[0], dense)


def find_copies(build):
    model = torch.nn.Sequential(network(), torch.nn.LayerNorm(3))
    torch.nn.init.zeros_(model[0][0].weight)
    optimizer = build(model.parameters())
    handle = le.compress_updates(model, optimizer)
    handle.count_skip(optimizer)
    take_step(model, optimizer, 0)
    return handle.state_dict()["optimizers"][0]["followers"]


@pytest.mark.parametrize(
    ("build", "keys"),
    [
        (partial(ScheduleFree, lr=0), ["z"]),
        (Master, ["master"]),
        (optim.ASGD, ["ax"]),
        (partial(optim.Adagrad, initial_accumulator_value=1), []),
        (adamw, []),
    ],
)
def test_copies_are_told_from_moments_after_a_skip_and_beside_constant_weights(ranks, build, keys):
    assert ranks(2).run(find_copies, build) == [keys, keys]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("world_size", "build"),
    [(2, adamw), (3, adamw), (2, partial(optim.SGD, lr=0.02, momentum=0.9)), (2, Signs)],
)
def test_the_defaults_learn(ranks, world_size, build):
    data = [
        torch.cat(parts) for parts in zip(*(batch(999, rank) for rank in range(9)), strict=True)
    ]
    before = copy.deepcopy(network())
    model = ranks(world_size).run(train, build, 400)[0]
    assert loss_of(model, data) < 0.4 * loss_of(before, data)


def with_steps_near_the_rounding(compresses):
    model = torch.nn.Linear(64, 64, bias=False, dtype=torch.bfloat16)
    torch.nn.init.constant_(model.weight, 1.5)
    optimizer = torch.optim.AdamW(model.parameters(), 0.75 * 2**-7, weight_decay=0)
    handle = le.compress_updates(model, optimizer) if compresses else None
    for _ in range(40):
        model.weight.grad = torch.ones_like(model.weight)
        optimizer.step()
    if handle:
        handle.synchronize()
        handle.close()
    return 1.5 - model.weight.float().mean().item()


def test_steps_that_bfloat16_weights_can_take_are_not_rounded_away(ranks):
    moved, dense = (ranks(2).run(with_steps_near_the_rounding, x)[0] for x in (True, False))
    assert dense <= moved <= 1.6 * dense
