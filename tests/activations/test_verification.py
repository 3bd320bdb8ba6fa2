"""A recomputation that goes astray is caught, and one that only rounds differently is not."""

import copy
import itertools
import threading

import pytest
import torch
from torch import nn

from benchmarks.activation_models import Workload
from lightning_efficient import ActivationCheckpointing, checkpoint_modules
from tests.activations.models import (
    CHOICES,
    WIDTH,
    Block,
    Stack,
    Task,
    ahead_of_the_device,
    assert_exact,
    assert_identical,
    fit,
    outcome,
    random_batches,
    squared_output,
    wrap,
)
from tests.simulated_device import DEVICE, make_simulated_trainer
from tests.trainers import loader

settings = threading.local()


class Scaled(Block):
    def forward(self, x):
        return super().forward(x * getattr(settings, "scale", 1.0))


def scaled_loss(model, x, scale=1.3):
    settings.scale = scale
    loss = model(x).square().sum()
    del settings.scale
    return loss


def scaled_step(model, scale=1.3):
    scaled_loss(model, torch.randn(6, WIDTH), scale).backward()


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_a_thread_local_that_is_gone_by_backward(precision, choice):
    wrap(model := Stack(Scaled), choice)
    with torch.autocast("cpu", enabled=precision is torch.bfloat16):
        loss = scaled_loss(model, torch.randn(6, WIDTH))
    message = r"`blocks.2` \(Scaled\).*differs by 2\d.*thread-local.*`modules`.*verify=False"
    with pytest.raises(RuntimeError, match=message):
        loss.backward()


def test_a_difference_of_half_a_percent_is_caught():
    checkpoint_modules(model := Stack(Scaled))
    with pytest.raises(RuntimeError, match=r"differs by 0\.\d%"):
        scaled_step(model, 1.005)


def test_excluding_the_block_is_a_fix():
    kinds = iter([Block, Scaled, Block])
    assert_exact(Stack(lambda: next(kinds)()), scaled_step, modules=["blocks.0", "blocks.2"])


def test_arguments_that_share_memory_and_change_in_place():
    class Aliased(Block):
        def forward(self, x, first):
            return super().forward(x.mul_(2) + first)

    checkpoint_modules(model := Stack(Aliased))
    x = torch.randn(6, WIDTH)
    with pytest.raises(RuntimeError, match=r"`blocks.0`.*share memory"):
        model.blocks[0](x, x[:1]).sum().backward()


@pytest.mark.parametrize("kind", ["noise", "mask", "shape", "fewer"])
def test_randomness_from_a_closure_in_the_last_operator(kind):
    generator, calls = torch.Generator().manual_seed(0), itertools.count()

    class Noisy(Block):
        def forward(self, x):
            x, noise = super().forward(x), torch.rand(6, WIDTH, generator=generator)
            if kind in ("shape", "fewer"):
                is_first = next(calls) == 0
                return x[: 6 - is_first].sin() if kind == "shape" or is_first else x
            return x * noise if kind == "noise" else x.masked_fill(noise < 0.5, 0)

    checkpoint_modules(model := Stack(Noisy, depth=1), Noisy)
    with pytest.raises(RuntimeError, match="did not repeat its forward pass"):
        squared_output(model)


def test_another_parameter_in_the_last_operator():
    class Switching(Block):
        def forward(self, x):
            return super().forward(x) * self.gains[int(hasattr(settings, "scale"))]

    model = Stack(Switching, depth=1)
    model.blocks[0].gains = nn.ParameterList(torch.randn(WIDTH) for _ in range(2))
    checkpoint_modules(model, Switching)
    with pytest.raises(RuntimeError, match=r"`blocks.0` \(Switching\) did not repeat"):
        scaled_step(model)


def test_it_can_be_turned_off():
    checkpoint_modules(model := Stack(Scaled), verify=False)
    scaled_step(model)
    assert model.blocks[0].layers[0].weight.grad.any()
    with pytest.raises(TypeError, match="`verify` must be True or False"):
        checkpoint_modules(model, verify="no")


class LateScaling(Task):
    def training_step(self, batch, batch_idx):
        self.weights_before = copy.deepcopy(self.state_dict())
        return scaled_loss(self.net, batch, 1.3 if batch_idx == 21 else 1.0) / 100


@pytest.mark.parametrize("measure", [False, True])
def test_a_single_late_step_is_caught_before_any_weight_moves(measure, device):
    task, callback = LateScaling(Stack(Scaled)), ActivationCheckpointing(measure=measure)
    with pytest.raises(RuntimeError, match=r"`net.blocks.2` \(Scaled\) did not repeat"):
        fit(task, random_batches(*[6] * 22), callback, accelerator=device)
    if device == "cpu":  # elsewhere the host may be ahead
        assert task.trainer.global_step == 21
        assert_identical(task.state_dict(), task.weights_before)


@pytest.mark.parametrize("position", range(0, 12, 3))
def test_a_late_difference_anywhere_in_a_long_block_is_caught_at_once(position):
    def make_block():
        return nn.Sequential(*(Scaled() if each == position else Block() for each in range(10)))

    checkpoint_modules(model := Stack(make_block, depth=1), "blocks.*")
    for _ in range(5):
        scaled_step(model, 1.0)
    for _ in range(20):  # whichever tensors have their turn
        with pytest.raises(RuntimeError, match="did not repeat"):
            scaled_step(model)


def train_ahead_of_the_device(ending, path):
    class Ahead(LateScaling):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert not any(waits)
            if batch_idx == 21 and ending == "save":
                self.trainer.save_checkpoint(path)
            if batch_idx == 21 and ending == "exception":
                raise LookupError

    task = Ahead(Stack(Scaled))
    trainer = make_simulated_trainer(callbacks=ActivationCheckpointing())
    kind, message = LookupError if ending == "exception" else RuntimeError, "blocks.2`.*latest step"
    with ahead_of_the_device() as waits, pytest.raises(kind, match=message):
        trainer.fit(task, loader(random_batches(*[6] * 22)))
    assert not path.exists()
    assert "forward" not in vars(task.net.blocks[0])


@pytest.mark.parametrize("ending", ["last step", "save", "exception"])
def test_a_device_is_waited_for_only_at_a_save_and_at_the_end(simulated, tmp_path, ending):
    simulated(1).run(train_ahead_of_the_device, ending, tmp_path / "wrong.ckpt")


def step_once_the_device_has_caught_up():
    checkpoint_modules(model := Stack(Scaled).to(DEVICE))
    before = copy.deepcopy(model.state_dict())
    with ahead_of_the_device():
        scaled_loss(model, torch.randn(6, WIDTH).to(DEVICE)).backward()
    with pytest.raises(RuntimeError, match=r"`blocks.2`"):
        torch.optim.SGD(model.parameters()).step()
    assert all(before[name].equal(value) for name, value in model.state_dict().items())


def test_a_plain_loop_takes_no_step_that_is_known_to_be_wrong(simulated):
    simulated(1).run(step_once_the_device_has_caught_up)


def test_it_adds_no_wait_for_the_device(device):
    def waits(verify):
        checkpoint_modules(model := Stack().to(device), verify=verify)
        x = torch.randn(6, WIDTH, device=device)
        for _ in range(4):  # the first make workspaces, and pin memory
            model(x).sum().backward()
        with torch.profiler.profile(acc_events=True) as run:
            model(x).sum().backward()
        waiting = "aten::item", "aten::equal", "cudaStreamSynchronize", "cudaEventSynchronize"
        return [event.name for event in run.events() if event.name in waiting]

    assert waits(True) == waits(False)


class Writing(Block):
    def __init__(self, write):
        super().__init__()
        self.write = write

    def forward(self, x):
        self.write(self.layers[0].weight)
        return super().forward(x)


@pytest.mark.parametrize("write", [lambda w: w.data.mul_(0.9999), lambda w: w.detach().add_(1e-5)])
def test_a_weight_that_would_be_written_twice_is_refused(write):
    checkpoint_modules(model := Stack(lambda: Writing(write)))
    with pytest.raises(RuntimeError, match=r"A parameter of `blocks.2` \(Writing\).*outside"):
        squared_output(model)


@pytest.mark.parametrize("limit", [lambda w: w.clamp_(-0.1, 0.1), lambda w: w.renorm_(2, 0, 0.3)])
def test_a_limit_that_a_block_puts_on_its_weight_is_not(limit):
    model = Stack(lambda: Writing(lambda weight: limit(weight.data)))
    checkpoint_modules(wrapped := copy.deepcopy(model))
    torch.testing.assert_close(outcome(wrapped, squared_output), outcome(model, squared_output))


def test_the_benchmark_finds_the_checks():
    benchmark = pytest.importorskip("benchmarks.planning")  # it needs matplotlib
    model = nn.Sequential(Stack(), nn.Linear(WIDTH, 1))
    (share,) = benchmark.verification_shares(Workload(model, (torch.ones(WIDTH),), (), None), 1)
    assert 0 < share < 100


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sums_in_an_arbitrary_order_and_uninitialized_workspaces_pass(dtype):
    generator = torch.Generator().manual_seed(0)

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            total = torch.zeros_like(x)
            for share in torch.randperm(16, generator=generator):
                total += x * (share / 120)
            ctx.save_for_backward(total, torch.rand(5, generator=generator))
            return total

        @staticmethod
        def backward(ctx, gradient):
            return gradient + 0 * ctx.saved_tensors[0]

    class Atomic(Block):
        def forward(self, x):
            x = Kernel.apply(self.layers(x))
            return self.layers(x.masked_fill(x < 0, 0))

    model, x = Stack(Atomic).to(dtype), torch.randn(64, WIDTH, dtype=dtype)
    checkpoint_modules(model)
    assert not model(x).equal(model(x))
    model(x).sum().backward()


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_overflow_is_no_mismatch(value):
    model, x = Stack(lambda: Block(nn.LayerNorm(4 * WIDTH))), torch.randn(6, WIDTH)
    x[0] = value
    checkpoint_modules(wrapped := copy.deepcopy(model))
    gradients = [torch.autograd.grad(m(x.requires_grad_()).sum(), x) for m in (model, wrapped)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.fft.fft(x).conj().square().real,
        lambda x: x.sum().exp() * x,
        lambda x: x + x[:0].exp().sum(),
        lambda x: torch.eye(6).to_sparse() @ x,
        lambda x: x.gather(1, x.argsort(1)),
    ],
)
def test_saved_tensors_of_any_kind(make):
    class Odd(Block):
        def forward(self, x):
            return make(super().forward(x)).tanh()

    model = Stack(Odd)
    checkpoint_modules(wrapped := copy.deepcopy(model))
    assert_identical(outcome(wrapped, squared_output), outcome(model, squared_output))
