"""The budget holds over whole runs, by the profiler, and never ends one that has started."""

import copy
import warnings

import lightning as L
import pytest
import torch
from torch import nn

import lightning_efficient as le
from benchmarks.activation_models import Transformer
from benchmarks.activation_referee import peak_bytes
from tests.activations.models import (
    WIDTH,
    Block,
    Stack,
    Task,
    assert_identical,
    assert_trains_the_same,
    fit,
    random_batches,
)
from tests.activations.planner.profiled import BatchPeaks, Heavy, heavy_batches, run_peak
from tests.trainers import MemoryLogger, loader, make_trainer

MIB = 2**20
WEIGHTS = sum(parameter.nbytes for parameter in Heavy().parameters())


def peak_beside_what_lasts(pieces, budget, rows=224, **settings):
    """What outlives the run is the optimizer's state, the buckets and the residuals."""
    callbacks = {"ours": le.GradientAccumulator(2), "compression": le.GradientCompression()}
    callbacks = [callback for name, callback in callbacks.items() if name in pieces]
    callbacks.append(activations := le.ActivationCheckpointing(memory_budget=budget))
    if "lightning's" in pieces:
        settings["accumulate_grad_batches"] = 2
    if "precision" in pieces:
        settings["plugins"] = le.LossScalingPrecision("bf16-mixed")
    lasting = 2 + torch.distributed.is_initialized() + 2 * ("compression" in pieces)
    peak = run_peak(Heavy(), heavy_batches(4, rows), *callbacks, **settings) - lasting * WEIGHTS
    assert peak <= 1.01 * activations.plan.budget, f"{peak} bytes with\n{activations.plan}"
    assert activations.plan.checkpointed_modules
    return peak


@pytest.mark.sweep
@pytest.mark.parametrize("pieces", [[], ["lightning's"], ["ours", "precision"]])
def test_a_size_holds_over_windows_and_their_steps(pieces):
    assert peak_beside_what_lasts(pieces, 2 * MIB) > 0.85 * 2 * MIB


def hold_on_ranks():
    peak_beside_what_lasts([], 2 * MIB, ddp={"gradient_as_bucket_view": True})
    fit(Task(), random_batches(8, 8), le.GradientCompression())  # compiles the kernels
    peak_beside_what_lasts(["ours", "compression"], "8.5MiB", rows=640)


@pytest.mark.slow
def test_it_holds_through_ddps_rebuild_and_with_compression(ranks):
    ranks(2).run(hold_on_ranks)


@pytest.mark.parametrize("accumulates", [None, True])
def test_the_function_allows_for_a_window(accumulates):
    model, batches = Heavy(), heavy_batches(2)
    settings = {"memory_budget": 2 * MIB, "accumulates": accumulates}
    le.checkpoint_modules(model, step=lambda: model.loss(batches[0]), **settings)
    assert 1.7 * MIB < peak_bytes(lambda: le.accumulate(model, batches, model.loss)) <= 2 * MIB


def test_a_loop_that_does_not_accumulate_can_say_so():
    model, (batch,) = Heavy(), heavy_batches(1)

    def plan(budget, **settings):
        step = lambda: model.loss(batch)  # noqa: E731
        handle = le.checkpoint_modules(model, memory_budget=budget, step=step, **settings)
        handle.remove()
        return handle.plan

    assert plan(2 * MIB, accumulates=False).recomputed_flops < plan(2 * MIB).recomputed_flops
    with pytest.warns(UserWarning, match="leanest"):
        leanest = plan("1%", accumulates=False).measured_peak
    with pytest.warns(UserWarning, match="leanest"):  # the loop may be one that fits
        plan(leanest)
    with pytest.raises(ValueError, match="the parameters' gradients"):
        plan(leanest, accumulates=True)


class Foreach(Heavy):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), foreach=True)


def test_the_optimizers_temporaries_count():
    budget = le.ActivationCheckpointing(memory_budget=int(1.5 * WEIGHTS))
    fit(Heavy(), heavy_batches(1, rows=4), budget)
    with pytest.raises(ValueError, match=r"temporaries \(Optimizer\)"):
        fit(Foreach(), heavy_batches(1, rows=4), budget)


class ReadsInStep(Heavy):
    def training_step(self, batch, batch_idx):
        self.seen.append(self.net.blocks[0].layers[0].weight.grad is not None)
        return self.loss(batch)


class ReadsInHook(Heavy):
    def on_before_zero_grad(self, optimizer):
        self.seen.append(self.net.blocks[0].layers[0].weight.grad is not None)


class KeepsZeros(ReadsInHook):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=False)


@pytest.mark.parametrize("kind", [ReadsInStep, ReadsInHook, KeepsZeros])
def test_the_last_steps_gradients_stay_for_code_that_reads_them(kind):
    task, callback = kind(), le.ActivationCheckpointing(memory_budget=2 * MIB)
    task.seen = []
    assert run_peak(task, heavy_batches(3), callback) - 2 * WEIGHTS <= 1.01 * 2 * MIB
    assert task.seen == [False, True, True]


class LayerDrop(Stack):
    def forward(self, x):
        for index, block in enumerate(self.blocks):
            block.is_dropped = self.returns_early and index in self.dropped
            x = block(x) if self.returns_early or index not in self.dropped else x
        return x


class Droppable(Block):
    def forward(self, x):
        return x if self.is_dropped else super().forward(x)


@pytest.mark.sweep
@pytest.mark.parametrize("dropped", [{0, 1}, {2, 4, 5}, {5, 6, 7}, {0, 1, 2, 3, 5, 6, 7}])
@pytest.mark.parametrize(("share", "returns_early"), [(50, True), (50, False), (100, True)])
def test_blocks_that_the_rehearsal_skipped_are_planned_for(share, dropped, returns_early):
    model, x = LayerDrop(lambda: Droppable(nn.GELU()), depth=8), torch.randn(4096, WIDTH)
    model.returns_early, model.dropped = returns_early, set()
    plain = peak_bytes(lambda: copy.deepcopy(model)(x).sum().backward())
    model.dropped = dropped
    plan = le.checkpoint_modules(model, memory_budget=f"{share}%", step=lambda: model(x).sum()).plan
    model.dropped = set()
    assert plan.unwrapped_peak == pytest.approx(plain, rel=0.04)
    assert 0.8 * plan.budget < peak_bytes(lambda: model(x).sum().backward()) <= 1.01 * plan.budget
    assert bool(plan.checkpointed_modules) == (share < 100)


def test_a_later_batch_that_cannot_fit_warns_once_and_trains_on():
    callback, batches = le.ActivationCheckpointing(memory_budget="500kB"), (256, 4096, 8192, 256)
    with pytest.warns(UserWarning, match="smallest reachable peak.*leanest plan") as caught:
        assert_trains_the_same(Task(Stack(depth=6)), random_batches(*batches), callback)
    assert sum("leanest" in str(each.message) for each in caught) == 1


def test_a_resumed_run_has_started(tmp_path):
    batches = random_batches(4096)
    fit(task := Task(), batches).save_checkpoint(tmp_path / "last.ckpt")
    callback = le.ActivationCheckpointing(memory_budget="10kB")
    trainer = make_trainer(callbacks=[callback], max_epochs=2)
    with pytest.warns(UserWarning, match="leanest plan"):
        trainer.fit(task, loader(batches), ckpt_path=tmp_path / "last.ckpt")
    assert trainer.global_step == 2


class Budgets(L.Callback):
    def __init__(self, callback):
        self.callback, self.seen = callback, []

    def on_train_batch_end(self, *args):
        self.seen.append(self.callback.plan.budget)


def test_a_short_first_or_last_batch_does_not_shrink_a_share():
    shapes = (1, 48), (16, 32), (1, 40), (1, 64)
    callback = le.ActivationCheckpointing(memory_budget="60%")
    with warnings.catch_warnings(action="ignore"):  # the first batch alone cannot meet its share
        batches = [torch.randint(16, shape) for shape in shapes]
        fit(Task(Transformer(4, 16, 16)), batches, callback, budgets := Budgets(callback))
    assert budgets.seen[0] < budgets.seen[1] == budgets.seen[2] == budgets.seen[3]
    assert callback.plan.checkpointed_modules == []


class Scores(nn.Module):
    """Attention that holds its whole matrix, so that memory is not linear in the tokens."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + (self.project(x) @ x.mT).softmax(-1) @ x


RISING = [(4, length) for length in range(24, 124)]
EQUAL = [(960 // length, length) for length in range(12, 112)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shapes", "budget"),
    [
        (RISING, "1.1MB"),
        (EQUAL, "1.8MB"),
    ],
    ids=["rising", "equal tokens"],
)
def test_changing_shapes_take_few_rehearsals_and_stay_within_the_budget(shapes, budget):
    task, calls, logger = Task(Stack(Scores, depth=4)), [], MemoryLogger()
    task.net.register_forward_hook(lambda *_: calls.append(None))
    callback = le.ActivationCheckpointing(memory_budget=budget)
    peaks, batches = BatchPeaks(every=7), [torch.randn(*shape, WIDTH) for shape in shapes]
    fit(task, batches, callback, peaks, logger=logger, log_every_n_steps=50)
    assert len(calls) - 100 <= 25
    # Each plan takes two rehearsals, and one more looks whether the step reads `.grad`.
    assert logger.history["activations/times_planned"][99] == (len(calls) - 100 - 1) / 2
    assert 0.8 * callback.plan.budget < max(peaks.seen) <= callback.plan.budget


class Cramped(Task):
    """Runs out of memory as a device would, where more than ``room`` is saved for backward."""

    def loss(self, batch):
        saved = []

        def pack(tensor):
            saved.append(tensor.nbytes)
            if sum(saved) > self.room:
                raise torch.OutOfMemoryError("No room.")
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            return super().loss(batch)


def test_a_rehearsal_that_runs_out_of_memory_is_followed_by_a_smaller_plan():
    task, batches = Cramped(Stack(lambda: Block(nn.Dropout()), 8)), random_batches(1024, 1024)
    task.room = 2**30
    fit(plain := copy.deepcopy(task), batches)
    task.room = 2 * MIB
    with pytest.raises(torch.OutOfMemoryError):
        fit(copy.deepcopy(task), batches)
    fit(task, batches, callback := le.ActivationCheckpointing(memory_budget="1GB"))
    assert 0 < len(callback.plan.checkpointed_modules) < 8
    assert_identical(task.state_dict(), plain.state_dict())


def test_if_even_the_leanest_rehearsal_runs_out_the_step_itself_decides():
    task, callback = Cramped(), le.ActivationCheckpointing(memory_budget="1GB")
    task.room = 0
    with (
        pytest.warns(UserWarning, match="ran out of memory"),
        pytest.raises(torch.OutOfMemoryError),
    ):
        fit(task, random_batches(8), callback)
    assert len(callback.plan.checkpointed_modules) == 3
