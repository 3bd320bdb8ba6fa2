"""``checkpoint_modules`` with a budget: in a plain loop, under DDP or Fabric, and by hand."""

import copy
import importlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.activation_referee import peak_bytes
from lightning_efficient import LossScaler, checkpoint_modules
from tests.activations.models import (
    WIDTH,
    Block,
    Stack,
    Task,
    assert_identical,
    fit,
    next_random_numbers,
    random_batches,
    seed,
)


def deep_stack():
    torch.manual_seed(0)
    return Stack(lambda: Block(nn.BatchNorm1d(4 * WIDTH), nn.Dropout()), depth=6)


def train(model, batches, backward=torch.Tensor.backward):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        backward(model(batch).square().mean())
        optimizer.step()
    return [*model.state_dict().values()], next_random_numbers()


def test_a_budget_holds_and_training_is_unchanged():
    batches, plain, model = random_batches(512, 256), deep_stack(), deep_stack()
    seed()
    expected = train(plain, batches)
    seed()
    handle = checkpoint_modules(model, memory_budget="60%", step=lambda: model(batches[0]).sum())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_identical(train(model, batches), expected)
    peaks = [
        peak_bytes(lambda each=each: each(batches[0]).sum().backward())
        for each in (plain, model)
        if each.zero_grad() is None
    ]
    assert peaks[1] <= 1.02 * handle.plan.budget <= 1.04 * 0.6 * peaks[0]
    assert 0 < len(handle.plan.checkpointed_modules) < 6


def test_the_plan_without_a_budget():
    model, x = deep_stack(), torch.randn(256, WIDTH)
    plan = checkpoint_modules(copy.deepcopy(model)).plan
    assert (len(plan.checkpointed_modules), plan.measured_peak) == (6, None)
    plan = checkpoint_modules(model, step=lambda: model(x).sum()).plan
    assert len(plan.checkpointed_modules) == 6
    assert 0 < plan.measured_peak < plan.unwrapped_peak / 2


def test_a_batch_that_the_step_refers_to_is_left_as_it_was():
    model, batch, calls = deep_stack(), {"x": torch.ones(8, WIDTH), "y": torch.ones(2**15)}, []

    def loss_of(batch):
        batch["x"] = batch["x"] / 255
        return model(batch["x"]).sum() * batch["y"].mul_(2).mean()

    checkpoint_modules(model, step=lambda: calls.append(None) or loss_of(batch))
    assert_identical(batch, {"x": torch.ones(8, WIDTH), "y": torch.ones(2**15)})
    assert len(calls) == 2


def test_a_rehearsal_leaves_no_mark_on_a_loss_scaler():
    model, x = deep_stack(), torch.randn(256, WIDTH)
    scaler, optimizer = LossScaler(model, "bf16-mixed"), torch.optim.SGD(model.parameters())

    def loss():
        with scaler.autocast():
            return model(x).float().square().mean()

    def step(factor):
        optimizer.zero_grad()
        scaler.scale(factor * loss()).backward()
        scaler.step(optimizer)
        scaler.update()
        return copy.deepcopy(model.state_dict())

    expected = step(1)
    assert checkpoint_modules(model, memory_budget="70%", step=loss).plan.checkpointed_modules
    # A skipped step rolls the buffers back to where its own forward pass found them.
    assert_identical(step(torch.inf), expected)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"memory_budget": "50%"}, ValueError, "needs a `step`"),
        ({"memory_budget": "lots", "step": print}, ValueError, "'6GiB'"),
        ({"step": torch.ones(())}, TypeError, "`step` must be a function"),
        ({"step": lambda: None}, ValueError, "must return a loss"),
        ({"step": lambda: torch.ones((), requires_grad=True)}, ValueError, "must return a loss"),
        ({"step": lambda: 1 / 0}, ZeroDivisionError, "division"),
    ],
)
def test_a_refusal_leaves_the_model_unwrapped(settings, error, message):
    with pytest.raises(error, match=message):
        checkpoint_modules(model := Stack(), **settings)
    assert "forward" not in vars(model.blocks[0])


def test_a_step_that_runs_backward_or_returns_many_losses_is_refused():
    model, x = Stack(), torch.randn(6, WIDTH)
    with pytest.raises(ValueError, match="must return a loss"):
        checkpoint_modules(model, step=lambda: model(x).sum().backward())
    with pytest.raises(RuntimeError, match="scalar"):
        checkpoint_modules(model, step=lambda: model(x))
    assert all(parameter.grad is None for parameter in model.parameters())


def train_under_ddp(settings, give_wrapper):
    """Only rank 1 plans, between two steps: any word to the other rank would stall both."""

    def run(plans):
        ddp, buckets = DistributedDataParallel(deep_stack(), **settings), []

        def hook(_, bucket):
            buckets.append(bucket.index())
            work = dist.all_reduce(bucket.buffer().div_(2), async_op=True)
            return work.get_future().then(lambda future: future.value()[0])

        ddp.register_comm_hook(None, hook)
        seed(dist.get_rank())
        train(ddp, (batches := random_batches(256, 256, 256))[:1])
        if plans:
            model = ddp if give_wrapper else ddp.module
            handle = checkpoint_modules(
                model, "blocks.*", memory_budget="70%", step=lambda: ddp(batches[0]).sum()
            )
            assert handle.plan.checkpointed_modules[0] == "blocks.0"
        return train(ddp, batches[1:]), buckets

    assert_identical(run(plans=dist.get_rank() == 1), run(plans=False))


@pytest.mark.parametrize(
    ("settings", "give_wrapper"),
    [
        ({}, True),
        ({}, False),
        ({"find_unused_parameters": True}, True),
        ({"static_graph": True}, True),
    ],
)
def test_planning_neither_wakes_ddps_reducer_nor_talks_to_other_ranks(
    ranks, settings, give_wrapper
):
    ranks(2).run(train_under_ddp, settings, give_wrapper)


def select_through_the_wrapper():
    return [*checkpoint_modules(DistributedDataParallel(Stack()), "module.blocks.0").forwards]


def test_names_may_start_with_the_wrappers_prefix(ranks):
    assert ranks(2).run(select_through_the_wrapper) == [["module.blocks.0"]] * 2


@pytest.mark.parametrize("namespace", ["lightning.fabric", "lightning_fabric"])
def test_fabric(namespace):
    def run(budget):
        fabric = importlib.import_module(namespace).Fabric(
            accelerator="cpu", devices=1, precision="bf16-mixed"
        )
        model = fabric.setup_module(deep_stack())
        batches = random_batches(256, 256)
        if budget:
            handle = checkpoint_modules(
                model, memory_budget=budget, step=lambda: model(batches[0]).sum()
            )
            assert handle.plan.checkpointed_modules[0].startswith("blocks.")
        return train(model, batches, fabric.backward)

    seed()
    expected = run(None)
    seed()
    assert_identical(run("70%"), expected)


class Manual(Task):
    def __init__(self, budget):
        super().__init__(deep_stack())
        self.automatic_optimization, self.budget, self.handle = False, budget, None

    def loss(self, batch):
        self.log("calls", 1.0, on_step=False, on_epoch=True, reduce_fx="sum", batch_size=1)
        return super().loss(batch)

    def training_step(self, batch, batch_idx):
        if self.budget and self.handle is None:
            self.handle = checkpoint_modules(
                self, memory_budget=self.budget, step=lambda: self.loss(batch)
            )
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


def optimize_by_hand():
    batches, results = random_batches(256, 256), []
    for budget in (None, "70%"):
        trainer = fit(task := Manual(budget), batches, precision="bf16-mixed")
        results.append((task.state_dict(), trainer.callback_metrics["calls"]))
    assert_identical(*results)
    assert task.handle.plan.checkpointed_modules


def test_the_fix_that_the_callback_names_for_manual_optimization(ranks):
    optimize_by_hand()
    ranks(2).run(optimize_by_hand)


@pytest.mark.parametrize("budget", [None, "70%"])
def test_a_teacher_under_no_grad_is_not_listed_as_checkpointed(budget):
    model = nn.ModuleDict({"student": Stack(depth=6), "teacher": Stack()})
    batch = torch.randn(256, WIDTH)

    def step():
        with torch.no_grad():
            target = model.teacher(batch)
        return (model.student(batch) - target).square().mean()

    handle = checkpoint_modules(model, memory_budget=budget, step=step if budget else None)
    with torch.no_grad():
        step()
    assert "student.blocks.0" in handle.plan.checkpointed_modules
    step().backward()
    assert {name.split(".")[0] for name in handle.plan.checkpointed_modules} == {"student"}
    assert str(handle.plan).count("runs without gradients") == 3
    model.teacher(batch).sum().backward()
    assert "teacher.blocks.0" in handle.plan.checkpointed_modules
