"""What each optimizer gets: the kind of threshold, the betas, and a warning."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import optim
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient import compress_gradients
from tests.compression.probe import Probe, assert_replicated, mean

with warnings.catch_warnings(action="ignore"):  # of TorchScript's deprecation
    from torch.distributed.optim import ZeroRedundancyOptimizer


class HandWritten(optim.Optimizer):
    """Has Adam's arguments and no class of torch's, whichever ``rule`` a group follows."""

    def __init__(self, params, lr=0.01, betas=(0.9, 0.99), eps=1e-8, rule="adam"):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "rule": rule})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in group["params"]:
                state = self.state[weight]
                state["step"] = step = state.get("step", 0) + 1
                first = state["exp_avg"] = (
                    beta1 * state.get("exp_avg", 0) + (1 - beta1) * weight.grad
                )
                second = state["square"] = (
                    beta2 * state.get("square", 0) + (1 - beta2) * weight.grad**2
                )
                adam = (
                    first / (1 - beta1**step) / ((second / (1 - beta2**step)).sqrt() + group["eps"])
                )
                weight -= group["lr"] * (adam if group["rule"] == "adam" else first.sign())


class Subclass(optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


def zero(parameters):
    return ZeroRedundancyOptimizer(parameters, optim.AdamW, lr=0.01)


def train(build, steps=4, **settings):
    model = Probe([(40, 30), (30, 40)])
    ddp, optimizers = DistributedDataParallel(model), build(list(model.weights))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        state = compress_gradients(ddp, optimizers, **settings)
        optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
        groups = [group for each in optimizers for group in each.param_groups]
        betas = [group.get("betas") for group in groups]
        for step in range(steps):
            model.zero_grad()
            ddp(model.draw(step, torch.distributed.get_rank())).backward()
            for optimizer in optimizers:
                optimizer.step()
    assert [group.get("betas") for group in groups] == betas
    assert_replicated(model.tied.detach())
    return model, optimizers, state, [str(each.message) for each in caught]


def treatment(build, **settings):
    """The relative parameters, those of this rank's that step without momentum, the warnings."""
    _, optimizers, state, said = train(build, **settings)
    states = {w: s for each in optimizers for w, s in getattr(each, "optim", each).state.items()}
    plain = [torch.equal(s["exp_avg"], w.grad) for w, s in states.items() if "exp_avg" in s]
    return len(state.state_dict()["second_moment"]), plain, said


@pytest.mark.parametrize("build", [Subclass, optim.NAdam, optim.RAdam, HandWritten, zero])
def test_adam_in_any_coat_is_treated_as_adam(ranks, build):
    for relative, without_momentum, said in ranks(2).run(treatment, build):
        assert (relative, set(without_momentum), said) == (2, {True}, [])


def eight_bit(parameters):
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(parameters)


def has_adjusted(build):
    *_, state, said = train(build)
    return state.settings.relative, state.has_adjusted_betas, said


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_8_bit_adam(ranks):
    pytest.importorskip("bitsandbytes")
    assert ranks(2).run(has_adjusted, eight_bit)[0] == (True, True, [])


@pytest.mark.parametrize(
    ("build", "relative"),
    [(partial(HandWritten, rule="sign"), 2), (optim.RMSprop, 2), (optim.Muon, 0)],
    ids=["like Lion", "RMSprop", "Muon"],
)
def test_an_unmeasured_optimizer_that_is_made_sparse_gets_one_warning_whose_advice_works(
    ranks, build, relative
):
    count, without_momentum, (warning,) = ranks(2).run(treatment, build, level="sparse")[0]
    assert (count, any(without_momentum)) == (relative, False)
    assert "has not been measured" in warning
    assert "`level='quantized'`" in warning
    ranks(2).run(follow_the_advice, build)


def follow_the_advice(build):
    model, _, state, said = train(build, steps=1, level="quantized")
    expected = mean(model.draw(0, torch.distributed.get_rank())[0])
    assert (model.tied.grad - expected).norm() < 0.13 * expected.norm()
    assert (said, state.has_adjusted_betas) == ([], False)
    assert state.last_step.ratio > 7


def two_rules(weights):
    return HandWritten([{"params": weights[:1]}, {"params": weights[1:], "rule": "sign"}])


def test_each_parameter_group_is_judged_alone(ranks):
    _, without_momentum, said = ranks(2).run(treatment, two_rules, level="sparse")[0]
    assert (without_momentum, len(said)) == ([True, False], 1)


def adam_beside_sgd():
    model, _, state, said = train(lambda w: [optim.AdamW(w[:1]), optim.SGD(w[1:], lr=1)], steps=30)
    saved = state.state_dict()
    assert ([*saved["second_moment"]], said) == (["tied"], [])
    assert saved["thresholds"].keys() == {"relative", "absolute"}
    assert all(0.01 < (weight.grad != 0).float().mean() < 0.2 for weight in model.weights)
    given = mean(sum(model.draw(step, torch.distributed.get_rank())[1] for step in range(30)))
    torch.testing.assert_close(saved["residual"]["weights.1"] - model.weights[1].detach(), given)


@pytest.mark.parametrize("world_size", [2, 3])
def test_adam_and_sgd_each_get_their_own_threshold(ranks, world_size):
    ranks(world_size).run(adam_beside_sgd)


def save_during_an_update():
    model = Probe()
    ddp, optimizer = DistributedDataParallel(model), optim.AdamW(model.parameters())
    compress_gradients(ddp, optimizer)
    ddp(model.draw(0, 0)).backward()
    seen = []

    def as_a_signal_would(*_):
        seen.append((optimizer.param_groups[0]["betas"], copy.deepcopy(optimizer.state_dict())))

    optimizer.register_step_pre_hook(as_a_signal_would)
    optimizer.step()
    ((in_force, saved),) = seen
    return in_force[0], saved["param_groups"][0]["betas"]


def test_a_save_in_the_middle_of_an_update_holds_the_users_betas(ranks):
    assert ranks(2).run(save_during_an_update)[0] == (0, (0.9, 0.999))
