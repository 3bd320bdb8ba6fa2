"""A write outside the optimizer acts as in dense training."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_efficient as le
from tests import simulated_device
from tests.compression.updates.models import (
    PLAIN_AVERAGING,
    Module,
    Steps,
    adamw,
    assert_all_equal,
    batch,
    flat,
    local_sgd,
    loss_of,
    network,
    sgd,
    take_step,
)
from tests.compression.updates.test_callback import Saver
from tests.trainers import loader, make_trainer


class Constrained(Module):
    """Bounded weights, rows of unit length, a mask, and a scale that always wants to grow."""

    def __init__(self, place):
        super().__init__()
        self.place, self.scale, self.faults = place, nn.Parameter(torch.tensor(0.9)), []

    def constrain(self):
        self.network[0].weight.data.clamp_(-0.05, 0.05)
        self.network[0].bias.data[::2] = 0
        with torch.no_grad():
            self.network[3].weight.div_(self.network[3].weight.norm(dim=1, keepdim=True))
            self.scale.clamp_(max=1)

    def check(self):
        excess = [
            self.network[0].weight.abs().max() - 0.05,
            self.network[0].bias[::2].abs().max(),
            (self.network[3].weight.norm(dim=1) - 1).abs().max(),
            self.scale - 1,
        ]
        self.faults.append(torch.stack(excess).detach())

    def training_step(self, data):
        if self.place == "forward":
            self.constrain()
        if self.global_step:
            self.check()
        return super().training_step(data) - self.scale

    def on_train_batch_end(self, *_):
        if self.place == "hook":
            self.constrain()

    def validation_step(self, _):
        if self.place == "hook":
            self.check()


def fit_constrained(place, folder, resume=False, make_trainer=make_trainer):
    pieces = [le.UpdateCompression(), Saver(folder / "resumed" if resume else folder, [25])]
    trainer, module = make_trainer(callbacks=pieces, val_check_interval=13), Constrained(place)
    trainer.fit(module, Steps(60), loader([0]), ckpt_path=folder / "25.ckpt" if resume else None)
    if place == "hook":
        module.check()
    return (
        flat(module).cpu(),
        torch.stack([each.cpu() for each in module.faults]).amax(0),
        module.scale.item(),
    )


@pytest.mark.sweep
@pytest.mark.parametrize(("world_size", "place"), [(2, "hook"), (3, "hook"), (2, "forward")])
def test_a_constraint_holds_in_training_validation_and_at_the_end(
    ranks, world_size, place, tmp_path
):
    weights, faults, scales = zip(
        *ranks(world_size).run(fit_constrained, place, tmp_path), strict=True
    )
    assert_all_equal(weights)
    assert torch.stack(faults).max() < 1e-6
    assert scales[0] == pytest.approx(1, abs=0.011 * (place == "forward"))  # one step of AdamW


@pytest.mark.slow
def test_a_constraint_holds_on_an_accelerator(simulated, tmp_path):
    make = simulated_device.make_simulated_trainer
    weights, faults, _ = zip(
        *simulated(2).run(fit_constrained, "hook", tmp_path, False, make), strict=True
    )
    assert_all_equal(weights)
    assert torch.stack(faults).max() < 1e-6


def test_a_constrained_run_resumes_bit_for_bit(ranks, tmp_path):
    (expected, *_), _ = ranks(2).run(fit_constrained, "forward", tmp_path)
    assert torch.equal(ranks(2).run(fit_constrained, "forward", tmp_path, True)[1][0], expected)


def backward(model, step):
    model.zero_grad()
    loss_of(model, [each.to(model[0].weight.device) for each in batch(step)]).backward()


@pytest.fixture(params=["cpu", "simulated"])
def run_on(request):
    """Runs a function of a device on ranks. An accelerator's host hears of a write a step late."""
    is_cpu = request.param == "cpu"
    groups = request.getfixturevalue("ranks" if is_cpu else "simulated")
    device = "cpu" if is_cpu else simulated_device.DEVICE
    return lambda size, function, *args: groups(size).run(function, device, *args)


def write(device, change, steps):
    """Real steps while exchanges begin, then a rate of zero, so only what waits moves a weight."""
    model = network().to(device)
    optimizer = adamw(model.parameters())
    handle = le.compress_updates(model, optimizer, sync_every=4, measure_link=False)
    for step in range(steps + 20):
        if step == steps:
            optimizer.param_groups[0]["lr"] = 0
            if change == "reset":
                model[0].weight.data.fill_(1)
        backward(model, step)
        optimizer.step()
        if change == "shrink":
            model[0].weight.data.mul_(0.99)
    own = model[0].weight.detach().clone()
    handle.synchronize()
    return own.cpu(), model[0].weight.detach().cpu()


def test_a_write_on_every_step_acts_once(run_on):
    for weight in run_on(2, write, "shrink", 0)[1]:
        assert_close(weight, network()[0].weight * 0.99**20)


@pytest.mark.sweep
@pytest.mark.parametrize(("world_size", "steps"), [(2, 4), (2, 7), (3, 5)])
def test_nothing_that_waited_lands_on_a_layer_that_was_reset(run_on, world_size, steps):
    for weight in run_on(world_size, write, "reset", steps)[1]:
        assert_close(weight, torch.ones_like(weight))


def nudge(is_hidden, when):
    model = network().to(simulated_device.DEVICE)
    optimizer, weight = sgd(model.parameters()), model[0].weight
    settings = PLAIN_AVERAGING | {"outer_lr": 2, "sync_every": 4, "measure_link": False}
    handle = le.compress_updates(model, optimizer, **settings)
    for step in range(5):
        backward(model, step)
        if step == when:
            (weight.data if is_hidden else weight.detach()).add_(2e-4)
        optimizer.step()
    handle.synchronize()
    return flat(model).cpu()


@pytest.mark.parametrize("when", [2, 3], ids=["before a plain step", "before an exchange"])
def test_a_write_that_is_seen_late_acts_like_one_that_is_seen_at_once(simulated, when):
    late, at_once = (simulated(2).run(nudge, is_hidden, when) for is_hidden in (True, False))
    assert_all_equal(late)
    assert_close(late[0], at_once[0])


def costs_of_steps(device):
    """The reads and operators of steps without gradients, under a scaler's flag for fused ones."""

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    model, costs = network().to(device), []
    optimizer = adamw(model.parameters())
    le.compress_updates(model, optimizer, measure_link=False)
    optimizer.found_inf = torch.zeros((), device=device)
    for _ in range(4):
        before, operators = simulated_device.reads, []
        with Recorder():
            optimizer.step()
        costs.append((simulated_device.reads - before, operators))
    return costs


def test_a_step_without_an_exchange_waits_for_nothing_and_takes_few_operators(run_on):
    for reads, operators in run_on(2, costs_of_steps)[0][1:]:
        assert reads == 0
        passes = [name for name in operators if name.startswith("_foreach") or name == "view"]
        assert passes in (["view"] * 8 + ["_foreach_copy_"], ["_foreach_add_"] * 2)
        if "view" in passes:  # on a CPU, NumPy compares the bits of four weights and their copies
            operators = [name for name in operators if name != "detach"]
        assert len(operators) <= len(passes) + 6  # a flag and its copy, and the profiler's marks


class Halving:
    """A wrapper that takes back half of each step, and has no hooks."""

    def __init__(self, parameters):
        self.inner = adamw(parameters)
        self.param_groups, self.zero_grad = self.inner.param_groups, self.inner.zero_grad

    def step(self):
        before = [each.detach().clone() for each in self.param_groups[0]["params"]]
        self.inner.step()
        for weight, earlier in zip(self.param_groups[0]["params"], before, strict=True):
            weight.data.lerp_(earlier, 0.5)


def train_wrapped():
    model = network()
    optimizer = Halving(model.parameters())
    handle = le.compress_updates(model, optimizer, sync_every=3, **PLAIN_AVERAGING)
    for step in range(7):
        take_step(model, optimizer, step)
    handle.synchronize()
    handle.close()
    assert "step" not in vars(optimizer)
    return flat(model)


def test_what_an_optimizers_wrapper_writes_is_an_update(ranks):
    assert_close(ranks(2).run(train_wrapped)[1], local_sgd(2, 7, 3, Halving))
