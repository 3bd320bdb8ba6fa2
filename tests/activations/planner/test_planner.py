"""Plans against the profiler, the FLOP counter and exhaustive search."""

import copy
import functools
import itertools
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.activation_models import ResNet, Transformer
from benchmarks.activation_referee import count_flops, peak_bytes
from lightning_efficient import ActivationCheckpointing, checkpoint_modules
from lightning_efficient.activations.planner.budget import parse_budget
from lightning_efficient.activations.planner.predict import Predictor
from lightning_efficient.activations.planner.rehearse import rehearse_step, trace_step
from lightning_efficient.activations.planner.search import Search
from tests.activations.models import WIDTH, Block, Stack, Task, assert_trains_the_same, fit


class Penalized(Task):
    def loss(self, batch):
        x = batch.clone().requires_grad_()
        score = self.net(x).sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        return slope.square().mean() + score / len(x)


class Autocast(Task):
    def loss(self, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return super().loss(batch)


def transformer(depth=6):
    return Task(Transformer(depth, width=32, vocabulary=32)), torch.randint(32, (8, 64))


def resnet():
    return Task(ResNet((3, 3, 2), width=8)), (torch.randn(4, 3, 32, 32), torch.randint(10, (4,)))


def reused():
    blocks = itertools.cycle([Block(nn.GELU()) for _ in range(3)])
    return Task(Stack(lambda: next(blocks), depth=9)), torch.randn(2048, WIDTH)


WORKLOADS = {
    "transformer": transformer,
    "resnet": resnet,
    "reused blocks": reused,
    "dropout": lambda: (Task(Stack(lambda: Block(nn.Dropout()), 8)), torch.randn(2048, WIDTH)),
    "autocast": lambda: (Autocast(Stack(depth=12)), torch.randn(2048, WIDTH)),
}


def plan_for(task, batch, budget):
    callback = ActivationCheckpointing(memory_budget=budget)
    fit(copy.deepcopy(task), [batch], callback)
    return callback.plan


def cost(task, batch, plan=None):
    """The peak and the FLOPs of a step, by torch's own count."""
    task = copy.deepcopy(task)
    if plan is not None:
        plan.apply(checkpoint_modules(task).forwards)
    flops = count_flops(lambda: task.loss(batch).backward())
    task.zero_grad()
    return peak_bytes(lambda: task.loss(batch).backward()), flops


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("workload", "share"),
    [*((name, 60) for name in WORKLOADS), ("transformer", 80), ("resnet", 80)],
)
def test_the_real_peak_is_within_the_budget_and_as_predicted(workload, share):
    task, batch = WORKLOADS[workload]()
    plain_peak, plain_flops = cost(task, batch)
    callback = ActivationCheckpointing(memory_budget=f"{share}%")
    assert_trains_the_same(copy.deepcopy(task), [batch] * 2, callback)
    plan = callback.plan
    peak, flops = cost(task, batch, plan)
    assert plan.measured_peak <= plan.budget
    assert peak <= 1.03 * share / 100 * plain_peak
    assert plan.unwrapped_peak == pytest.approx(plain_peak, rel=0.03)
    assert plan.predicted_peak == pytest.approx(peak, rel=0.04)
    assert plan.measured_peak == pytest.approx(peak, rel=0.04)
    assert plan.recomputed_flops == flops - plain_flops


def test_a_gradient_penalty_is_seen_to_gain_nothing():
    task, batch = Penalized(Stack(lambda: Block(nn.GELU()), 6)), torch.randn(1024, WIDTH)
    plain_peak = peak_bytes(lambda: copy.deepcopy(task).loss(batch).backward())
    assert plan_for(task, batch, "1GB").unwrapped_peak == pytest.approx(plain_peak, rel=0.05)
    # The graph of the slope holds on to whatever was recomputed for it.
    with pytest.warns(UserWarning, match="smallest reachable peak"):
        plan_for(task, batch, "50%")


def test_the_temporaries_inside_a_custom_operator_count():
    @torch.library.custom_op("tests::wasteful_sum", mutates_args=())
    def wasteful_sum(x: torch.Tensor) -> torch.Tensor:
        return x.repeat(100, 1).sum()

    class Wasteful(Task):
        def loss(self, batch):
            return super().loss(batch) + wasteful_sum(batch)

    task, batch = Wasteful(), torch.randn(256, WIDTH)
    peak = peak_bytes(lambda: task.loss(batch).backward())
    assert peak > 100 * batch.nbytes
    assert plan_for(task, batch, "1GB").measured_peak == pytest.approx(peak, rel=0.01)


@pytest.mark.sweep
@pytest.mark.parametrize("every", [1, 2, 3])
def test_checkpointing_every_nth_block_is_not_cheaper_at_its_own_peak(every):
    task, batch = transformer()
    peer = copy.deepcopy(task)
    for block in peer.net.blocks[::every]:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    peer_flops = count_flops(lambda: peer.loss(batch).backward())
    peer.zero_grad()
    peer_peak = peak_bytes(lambda: peer.loss(batch).backward())
    peak, flops = cost(task, batch, plan_for(task, batch, int(1.02 * peer_peak)))
    assert peak <= 1.02 * peer_peak
    assert flops <= peer_flops


def test_cheap_operators_are_recomputed_first():
    task, batch = Task(Transformer(4, width=192, vocabulary=32)), torch.randint(32, (16, 64))
    plan = plan_for(task, batch, "85%")
    assert plan.checkpointed_modules
    assert plan.recomputed_flops == 0
    assert "recompute all but 1 attention and 3 matmuls" in str(plan)


@pytest.mark.parametrize("budget", ["100%", "1 GB"])
def test_a_budget_that_the_model_fits_recomputes_nothing(budget):
    assert plan_for(*transformer(depth=2), budget).checkpointed_modules == []


def test_planning_never_needs_the_unwrapped_peak():
    task, batch = transformer(depth=12)
    plain_peak, _ = cost(task, batch)
    callback = ActivationCheckpointing(memory_budget="30%")
    # The whole fit also makes the optimizer's state.
    weights = sum(parameter.nbytes for parameter in task.parameters())
    assert peak_bytes(lambda: fit(task, [batch], callback)) <= 0.3 * 1.03 * plain_peak + weights


def test_an_impossible_budget_names_a_peak_that_can_be_reached():
    task, batch = transformer()
    with pytest.raises(ValueError, match=r"largest parts are: the blocks' inputs") as error:
        plan_for(task, batch, "10kB")
    assert "linear_cross_entropy" not in str(error.value)
    smallest = int(re.search(r"\((\d+) bytes", str(error.value))[1])
    assert cost(task, batch, plan_for(task, batch, smallest))[0] <= smallest
    with pytest.raises(ValueError, match="smallest reachable peak"):
        plan_for(task, batch, smallest - 1)


def test_the_plan_prints_as_a_table():
    plan = plan_for(*transformer(depth=8), "40%")
    text = str(plan)
    assert re.search(r"^net\.blocks\.0 +recompute (everything|all but \d)", text, re.MULTILINE)
    assert re.search(r"^net\.blocks\.7 +keep everything$", text, re.MULTILINE)
    assert re.search(rf"Predicted peak +{plan.predicted_peak / 2**20:.1f} MiB +\d\d%", text)
    assert re.search(rf"Measured peak +{plan.measured_peak / 2**20:.1f} MiB +\d\d%", text)


def predictor_for(task, batch):
    forwards = checkpoint_modules(task).forwards
    probe = functools.partial(rehearse_step, task, lambda: task.loss(batch))
    return Predictor(trace_step(probe, forwards, torch.device("cpu")), forwards)


def test_the_search_finds_what_trying_every_plan_finds():
    task = Task(ResNet((2, 2, 1), width=4))
    predictor = predictor_for(task, (torch.randn(8, 3, 16, 16), torch.randint(10, (8,))))
    plans = [
        (predictor.peak(options), sum(option.seconds for option in options))
        for options in itertools.product(*predictor.options.values())
    ]
    planner, peaks = Search(predictor), sorted({peak for peak, _ in plans})
    assert planner.cheapest(peaks[0] - 1) is None
    assert predictor.peak(planner.leanest().values()) == peaks[0]
    assert len(peaks) > 2  # how many depends on the scratch memory of this processor's kernels
    for limit in peaks[:: len(peaks) // 12 or 1]:
        chosen = planner.cheapest(limit).values()
        assert predictor.peak(chosen) <= limit
        best = min(seconds for peak, seconds in plans if peak <= limit)
        assert sum(option.seconds for option in chosen) == pytest.approx(best)


def test_a_hundred_blocks_use_up_their_budget():
    task = Task(Transformer(100, width=16, vocabulary=16))
    predictor = predictor_for(task, torch.randint(16, (2, 32)))
    limit = predictor.unwrapped_peak() // 2
    assert 0.98 * limit < predictor.peak(Search(predictor).cheapest(limit).values()) <= limit


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (1000, 1000),
        (6e9, 6 * 10**9),
        ("1000", 1000),
        ("6e9", 6 * 10**9),
        ("6 GB", 6 * 10**9),
        ("6gib", 6 * 2**30),
        (" 1.5 MiB ", 3 * 2**19),
        ("50 %", 200),
        ("12.5%", 50),
    ],
)
def test_budgets_as_people_write_them(written, expected):
    assert parse_budget(written).in_bytes(unwrapped_peak=400) == expected


@pytest.mark.parametrize(
    ("written", "error", "message"),
    [
        (0.5, ValueError, "write '50%'"),
        ("0.25", ValueError, "write '25%'"),
        (6, ValueError, "needs a unit, as in '6GiB'"),
        ("50", ValueError, "needs a unit.*write '50%'"),
        ("150%", ValueError, "cannot exceed 100%"),
        ("6G", ValueError, "The units are"),
        ("half", ValueError, "'6GiB'"),
        ("1.2.3 GB", ValueError, "'6GiB'"),
        (0, ValueError, "positive"),
        ("-1GB", ValueError, "positive"),
        (float("nan"), ValueError, "finite"),
        (True, TypeError, "got True"),
        ([1], TypeError, "number of bytes"),
    ],
)
def test_bad_budgets(written, error, message):
    with pytest.raises(error, match=message):
        ActivationCheckpointing(memory_budget=written)


def test_a_budget_holds_for_the_devices_allocator(device):
    class Measured(Task):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            self.zero_grad()
            self.peak = peak_bytes(closure, device)
            optimizer.step()

    width, shape = (256, (16, 256)) if device == "cuda" else (32, (8, 64))
    plain, batches = Measured(Transformer(width=width)), [torch.randint(256, shape)] * 2
    task, callback = copy.deepcopy(plain), ActivationCheckpointing(memory_budget="40%")
    fit(plain, batches, accelerator=device)
    fit(task, batches, callback, accelerator=device)
    assert task.peak <= 1.03 * callback.plan.budget
    assert callback.plan.unwrapped_peak == pytest.approx(plain.peak, rel=0.05)
    torch.testing.assert_close(task.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)
