"""A budget with ``micro_batch_size``: planning for a part, and choosing its size."""

import copy

import pytest
import torch
from torch import nn

import lightning_efficient as le
from benchmarks.activation_models import Transformer, Workload
from benchmarks.activation_referee import peak_bytes
from lightning_efficient.activations.planner import operators
from tests.accumulation.splitting.steps import contrast
from tests.activations.models import WIDTH, Block, Stack, Task, fit, random_batches
from tests.activations.planner.profiled import run_peak


def language_model():
    """Its logits are a large part of the peak, and have too few classes to run in chunks."""
    torch.manual_seed(0)
    return Task(Transformer(2, width=16, vocabulary=255)), [torch.randint(255, (32, 32))] * 2


def weights_of(task):
    return sum(parameter.nbytes for parameter in task.parameters())


def plan_for(task, batches, budget):
    callback = le.ActivationCheckpointing(memory_budget=budget)
    fit(task, batches, le.GradientAccumulator(1, micro_batch_size="auto"), callback)
    return callback.plan


def train(task, batches, budget, size="auto", window=1):
    callback = le.ActivationCheckpointing(memory_budget=budget)
    accumulator = le.GradientAccumulator(window, micro_batch_size=size)
    peak = run_peak(task, batches, accumulator, callback) - weights_of(task)  # momentum
    return callback.plan, peak


@pytest.mark.parametrize(("share", "window"), [(50, 1), (20, 2)])
def test_a_share_of_the_unsplit_peak_holds_from_the_first_rehearsal(share, window):
    task, batches = language_model()
    plain = copy.deepcopy(task)
    plain_peak = run_peak(plain, batches, accumulate_grad_batches=window) - weights_of(task)
    plan, peak = train(task, batches, f"{share}%", window=window)
    second_set = (window > 1) * weights_of(task)
    assert plan.unwrapped_peak == pytest.approx(plain_peak + second_set, rel=0.04)
    assert 0.7 * plan.budget < peak <= 1.02 * plan.budget
    assert 1 < plan.micro_batch_size < 32
    assert task.trainer.callback_metrics["accumulation/micro_batch_size"] == plan.micro_batch_size
    torch.testing.assert_close(task.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("size", "share"), [(None, 70), ("auto", 50)])
def test_outputs_beside_the_loss_count(size, share):
    class Returning(Task):
        def training_step(self, batch, batch_idx):
            hidden = self.net(batch)
            return {"loss": hidden.square().mean(), "logits": hidden.detach().repeat(1, 8)}

    plan, peak = train(Returning(Stack(depth=8)), random_batches(2048, 2048), f"{share}%", size)
    batch_copies = 2 * random_batches(2048)[0].nbytes  # a rehearsal's
    assert plan.predicted_peak <= plan.budget
    assert 0.7 * plan.budget < peak <= 1.02 * plan.budget + batch_copies


def test_a_batch_that_fits_is_neither_split_nor_recomputed():
    plan = plan_for(*language_model(), "1GB")
    assert (plan.micro_batch_size, plan.checkpointed_modules) == (32, [])


def test_single_samples_that_do_not_fit_are_recomputed_too():
    task, batch = Task(Transformer(4, width=16, vocabulary=16)), torch.randint(16, (2, 256))
    plan, peak = train(task, [batch], "30%")
    assert plan.micro_batch_size == 1
    assert plan.checkpointed_modules
    assert peak <= 1.02 * plan.budget


def test_a_fixed_size_is_planned_for_as_it_is():
    task, batches = Task(Stack(depth=8)), random_batches(4096, 4096)
    part_peak = peak_bytes(lambda: copy.deepcopy(task).loss(batches[0][:1024]).backward())
    plan, peak = train(task, batches, "50%", size=1024)
    assert (plan.micro_batch_size, bool(plan.checkpointed_modules)) == (1024, True)
    assert plan.unwrapped_peak == pytest.approx(part_peak, rel=0.03)
    assert peak <= 1.02 * plan.budget + 2 * batches[0].nbytes / 4  # a rehearsal copies its part


def test_batch_norm_is_recomputed_rather_than_split():
    task = Task(Stack(lambda: Block(nn.BatchNorm1d(4 * WIDTH)), depth=8))
    plan = plan_for(task, random_batches(2048), "50%")
    assert (plan.micro_batch_size, bool(plan.checkpointed_modules)) == (2048, True)


def test_the_advice_for_such_a_model_does_not_offer_parts():
    task = Task(Stack(lambda: Block(nn.BatchNorm1d(4 * WIDTH)), depth=8))
    with pytest.warns(UserWarning, match="BatchNorm1d, mixes the batch's samples"):
        assert plan_for(task, random_batches(2048), "1%").micro_batch_size == 2048


class Contrasting(Task):
    def loss(self, batch):
        return contrast(*(self.net(batch + shift).mean(1) for shift in (0, 1)))


@pytest.mark.sweep
@pytest.mark.parametrize(("share", "size"), [(10, "auto"), (30, "auto"), (70, 16)])
def test_a_contrastive_step_is_exact_within_its_budget(share, size):
    task, batches = Contrasting(Stack(depth=6)), [torch.randn(64, 320, WIDTH) for _ in range(2)]
    plain = copy.deepcopy(task)
    plain_peak = run_peak(plain, batches) - weights_of(task)
    plan, peak = train(task, batches, f"{share}%", size)
    if size == "auto":
        assert plan.unwrapped_peak == pytest.approx(plain_peak, rel=0.05)
    assert 0.6 * plan.budget < peak <= 1.03 * plan.budget
    assert 1 < plan.micro_batch_size < 64
    torch.testing.assert_close(task.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


def test_parts_too_small_to_fill_an_accelerator_are_avoided(monkeypatch):
    def plan_on(speeds):
        monkeypatch.setattr(operators, "speeds_of", lambda device_type: speeds)
        return plan_for(Task(Stack(depth=8)), [torch.randn(16, 1024, WIDTH)], "45%")

    processor, accelerator = operators.speeds_of("cpu"), operators.speeds_of("cuda")
    assert plan_on(accelerator).micro_batch_size == 16 >= 2 * plan_on(processor).micro_batch_size


def test_a_rehearsal_that_runs_out_of_memory_is_followed_by_smaller_parts():
    class Cramped(Task):
        def loss(self, batch):
            if len(batch) > 20:
                raise torch.OutOfMemoryError("No room.")
            return super().loss(batch)

    plan = plan_for(Cramped(), random_batches(64, 64), "1GB")
    assert plan.micro_batch_size == 16


def test_a_real_step_that_runs_out_of_memory_lowers_later_plans():
    class FailsOnce(Task):
        def loss(self, batch):
            if self.trainer.fit_loop.batch_idx == 1 and len(batch) > 16:
                raise torch.OutOfMemoryError("No room.")
            return super().loss(batch)

    task, batches = FailsOnce(), random_batches(64, 64, 64)
    fit(plain := Task(copy.deepcopy(task.net)), batches)
    assert plan_for(task, batches, "1GB").micro_batch_size == 16
    torch.testing.assert_close(task.state_dict(), plain.state_dict())


def test_a_step_that_cannot_take_one_sample_is_not_given_one():
    class Squeezing(Task):
        def loss(self, batch):
            return self.net(batch).squeeze().mean(dim=1).mean()

    with pytest.warns(UserWarning, match="leanest plan"):
        assert plan_for(Squeezing(), random_batches(8), "1%").micro_batch_size >= 2


def test_parts_shrink_as_the_samples_grow_with_few_rehearsals():
    task, sizes = Task(Stack(depth=2)), []
    task.net.register_forward_hook(lambda _, args, output: sizes.append(args[0].shape))
    rehearsed = []
    task.net.register_forward_hook(
        lambda *_: rehearsed.append(torch._C._len_torch_dispatch_stack() > 0)
    )
    batches = [torch.randn(8, length, WIDTH) for length in range(40, 240, 10)]
    callback = le.ActivationCheckpointing(memory_budget="300kB")
    fit(task, batches, le.GradientAccumulator(1, micro_batch_size="auto"), callback)
    real = [size for size, is_rehearsal in zip(sizes, rehearsed, strict=True) if not is_rehearsal]
    assert sum(rehearsed) <= 20
    assert real[0][0] == 8 > 2 * real[-1][0]
    assert callback.plan.predicted_peak <= 300_000


def train_on_uneven_ranks():
    rank = torch.distributed.get_rank()
    torch.manual_seed(0)
    task, batches = Task(Stack(depth=4)), [torch.randn(16, 8 + 120 * rank, WIDTH)] * 2
    fit(plain := copy.deepcopy(task), batches, le.GradientAccumulator())
    plan = plan_for(task, batches, "600kB")
    torch.testing.assert_close(task.state_dict(), plain.state_dict())
    return plan.micro_batch_size


def test_each_rank_chooses_its_own_size(ranks):
    whole, split = ranks(2).run(train_on_uneven_ranks)
    assert whole == 16 > split


def test_the_benchmarks_rows_keep_their_budgets():
    benchmark = pytest.importorskip("benchmarks.activations")  # it needs matplotlib
    workload = Workload(Transformer(2, 16, 16), (torch.randint(16, (8, 64)),), (), None, ("30%",))
    rows = list(benchmark.entries(workload, compiler=False, only_splitting=True))
    plain, split = benchmark.compare(workload, "cpu", 1, rows)
    assert split.peak <= 0.31 * plain.peak
