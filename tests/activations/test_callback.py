"""The callback in a real Trainer."""

import copy
import dataclasses
import pickle
import random

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_efficient import ActivationCheckpointing
from lightning_efficient.activations.planner.batches import extent_of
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
from tests.trainers import MemoryLogger, loader, make_trainer

BUDGETS = [None, "70%"]


def deep_stack():
    return Stack(lambda: Block(nn.BatchNorm1d(4 * WIDTH), nn.Dropout()), depth=6)


def is_wrapped(task):
    return "forward" in vars(task.net.blocks[0])


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_training_is_unchanged_and_the_model_is_restored(precision, budget):
    callback = ActivationCheckpointing(memory_budget=budget)
    # The larger batches arrive with gradients already accumulated.
    batches = random_batches(256, 384, 256, 512)
    settings = {"precision": precision, "accumulate_grad_batches": 2}
    task = assert_trains_the_same(Task(deep_stack()), batches, callback, **settings)
    assert callback.plan.checkpointed_modules
    assert not is_wrapped(task)


class Busy(Task):
    """Has every side effect that people put into a training step."""

    def __init__(self):
        super().__init__(deep_stack())
        self.teacher = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.register_buffer("queue", torch.zeros(4096, WIDTH))
        self.mean_loss, self.losses, self.steps, self.events = MeanMetric(), [], 0, []
        self.averages = [torch.zeros(())]

    def on_train_batch_start(self, batch, batch_idx):
        self.factor = 1 + batch_idx

    def training_step(self, batch, batch_idx):
        x = batch.pop("x").mul_(random.random() * self.factor)
        x = x + self.averages[0].add_(1)
        with torch.no_grad():
            self.teacher.weight.mul_(0.9)
            self.teacher.bias.data = self.teacher.bias.data + 1
            self.net.blocks[0].layers[0].weight.mul_(0.99)
            self.queue[: len(x)] += x
        loss = self.loss(self.teacher(x) + self.queue.mean())
        self.steps += 1
        self.losses.append(loss.detach())
        self.mean_loss(loss)
        self.log_dict({"loss": loss, "metric": self.mean_loss}, on_epoch=True, batch_size=len(x))
        return {"loss": loss}

    def on_before_backward(self, loss):
        self.events.append("backward")

    def on_before_zero_grad(self, optimizer):
        self.events.append("zero_grad")


def test_planning_leaves_no_mark():
    def run(*callbacks):
        torch.manual_seed(0)
        task, logger, accumulated = Busy(), MemoryLogger(), []
        task.net.blocks[0].layers[0].weight.register_post_accumulate_grad_hook(accumulated.append)
        samples = [{"x": x} for x in torch.randn(512, WIDTH)]
        trainer = make_trainer(callbacks=list(callbacks), logger=logger, log_every_n_steps=1)
        random.seed(0)
        trainer.fit(task, DataLoader(samples, batch_size=256, shuffle=True))
        logs = {tag: values for tag, values in logger.history.items() if "/" not in tag}
        counts = task.steps, task.events, len(accumulated), logs
        return counts, (task.state_dict(), task.losses, torch.rand(()), random.random())

    counts, tensors = run(ActivationCheckpointing(memory_budget="70%"))
    expected_counts, expected_tensors = run()
    assert counts == expected_counts
    assert_identical(tensors, expected_tensors)


class Plans(L.Callback):
    def __init__(self, callback):
        self.callback, self.seen = callback, []

    def on_train_batch_end(self, *args):
        self.seen.append(self.callback.plan)


def test_only_a_larger_batch_is_planned_for_again():
    callback = ActivationCheckpointing(memory_budget="1 MiB")
    fit(Task(deep_stack()), random_batches(256, 128, 512, 384), callback, plans := Plans(callback))
    first, second, third, fourth = plans.seen
    assert first is second
    assert third is fourth
    assert first.checkpointed_modules == []
    assert third.measured_peak <= 2**20 < third.unwrapped_peak


def test_unfreezing_is_planned_for_again():
    class Unfreezing(Task):
        def on_train_epoch_start(self):
            self.net.blocks[:4].requires_grad_(self.current_epoch > 0)

    callback = ActivationCheckpointing(memory_budget="1 MiB")
    plans = Plans(callback)
    fit(Unfreezing(deep_stack()), random_batches(512), callback, plans, max_epochs=2)
    assert [bool(plan.checkpointed_modules) for plan in plans.seen] == [False, True]


@dataclasses.dataclass
class Record:
    tokens: torch.Tensor


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ({"x": torch.ones(2, 3)}, {"x": torch.ones(2, 4)}),
        (Record(torch.ones(2)), Record(torch.ones(3))),
        ([[torch.ones(2), torch.ones(3)], 0], [[torch.ones(4), torch.ones(1)], 0]),
        ((["ab"], None), (["abc"], None)),
    ],
)
def test_the_size_of_structured_batches(small, large):
    assert extent_of(small) < extent_of(large)


def test_fewer_but_longer_sequences_are_not_covered():
    assert not extent_of(torch.ones(2, 8)) <= extent_of(torch.ones(8, 4))


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_first_step_that_is_skipped_does_not_leave_the_rest_unplanned():
    class Skipping(Task):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) if batch_idx else None

    callback = ActivationCheckpointing(memory_budget="70%")
    fit(Skipping(deep_stack()), random_batches(256, 256), callback)
    assert callback.plan.checkpointed_modules
    assert callback.plan.measured_peak <= callback.plan.budget


class Late(Task):
    def __init__(self):
        L.LightningModule.__init__(self)
        self.net = None

    def configure_model(self):
        if self.net is None:
            self.net = deep_stack()


@pytest.mark.parametrize("budget", BUDGETS)
def test_a_model_built_in_configure_model_saves_and_loads(budget, tmp_path):
    class Save(L.Callback):
        def on_train_end(self, trainer, task):
            assert is_wrapped(task)
            trainer.save_checkpoint(tmp_path / "late.ckpt")

    fit(plain := Late(), batches := random_batches(256, 256))
    fit(Late(), batches, ActivationCheckpointing(Block, memory_budget=budget), Save())
    loaded = Late.load_from_checkpoint(tmp_path / "late.ckpt")
    assert_identical(loaded.state_dict(), plain.state_dict())


class Manual(Task):
    def __init__(self):
        super().__init__(deep_stack())
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Iterating(Task):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


def test_manual_optimization_without_a_budget():
    assert_trains_the_same(Manual(), random_batches(8, 8), ActivationCheckpointing())


@pytest.mark.parametrize(
    ("make_task", "callbacks", "message"),
    [
        (Iterating, [{"measure": True}], "dataloader_iter"),
        (lambda: Task(Stack(lambda: Block(nn.LazyLinear(32)))), [{"measure": True}], "lazy"),
        (Task, [{}, {}], "more than one"),
        (Task, [{"modules": "layers"}], "matches no submodule of Task.*net.blocks"),
    ],
)
@pytest.mark.filterwarnings("ignore:You are using the `dataloader_iter` step flavor")
def test_refusals_come_before_the_first_step(make_task, callbacks, message):
    task = make_task()
    with pytest.raises(ValueError, match=message):
        fit(task, random_batches(8), *(ActivationCheckpointing(**given) for given in callbacks))
    assert task.trainer.global_step == 0
    assert not is_wrapped(task)


def test_without_a_budget_the_peaks_are_measured_only_on_request():
    calls, task = [], Task(deep_stack())
    task.net.register_forward_hook(lambda *_: calls.append(None))
    fit(task, random_batches(256), callback := ActivationCheckpointing())
    assert (len(calls), callback.plan.measured_peak) == (1, None)
    assert str(callback.plan).splitlines()[1] == "net.blocks.0  recompute everything"

    fit(task, random_batches(256), callback := ActivationCheckpointing(measure=True))
    assert len(callback.plan.checkpointed_modules) == 6
    assert 0 < callback.plan.measured_peak < callback.plan.unwrapped_peak / 2


def test_tags_are_logged_at_the_trainers_interval():
    callback, logger = ActivationCheckpointing(memory_budget="70%"), MemoryLogger()
    fit(
        Task(deep_stack()), random_batches(*[256] * 4), callback, logger=logger, log_every_n_steps=2
    )
    expected = {
        "activations/checkpointed_modules": len(callback.plan.checkpointed_modules),
        "activations/predicted_peak_mib": callback.plan.predicted_peak / 2**20,
        "activations/measured_peak_mib": callback.plan.measured_peak / 2**20,
        "activations/times_planned": 1,
    }
    history = {tag: x for tag, x in logger.history.items() if "/plan/" not in tag}  # logged once
    assert history == {tag: {1: value, 3: value} for tag, value in expected.items()}


@pytest.mark.parametrize("budget", BUDGETS)
def test_the_plan_appears_as_tensorboard_text(budget, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logger = TensorBoardLogger(tmp_path)
    callback = ActivationCheckpointing(memory_budget=budget)
    fit(Task(deep_stack()), random_batches(256), callback, logger=logger)
    (text,) = (
        events.EventAccumulator(logger.log_dir).Reload().Tensors("activations/plan/text_summary")
    )
    assert str(callback.plan).splitlines()[1] in text.tensor_proto.string_val[0].decode()


class Complete(Task):
    def __init__(self, lr: float = 0.1):
        super().__init__(deep_stack())
        self.lr, self.wrapped_steps = lr, []

    def on_train_batch_end(self, *args):
        self.wrapped_steps.append(is_wrapped(self))

    def validation_step(self, batch):
        return self.loss(batch)

    test_step = validation_step

    def forward(self, batch):
        return self.net(batch)

    def train_dataloader(self):
        return loader(random_batches(256, 256))


def test_other_stages_a_second_fit_and_pickling():
    task, callback = Complete(), ActivationCheckpointing(memory_budget="70%")
    trainer, batches = make_trainer(callbacks=[callback]), loader(random_batches(4))
    trainer.validate(task, batches, verbose=False)
    assert callback.plan is None
    trainer.fit(task, val_dataloaders=batches)
    trainer.test(task, batches, verbose=False)
    assert trainer.predict(task, batches)[0].shape == (4, WIDTH)

    first, callback = callback.plan, pickle.loads(pickle.dumps(callback))
    make_trainer(callbacks=[callback]).fit(task.train(), loader(random_batches(128)), batches)
    assert callback.plan.unwrapped_peak < first.unwrapped_peak
    assert task.wrapped_steps == [True] * 3
    assert "on_train_batch_start" not in vars(trainer.strategy)


def test_the_learning_rate_finder_runs_checkpointed(tmp_path):
    task, callback = Complete(), ActivationCheckpointing(memory_budget="70%")
    trainer = make_trainer(callbacks=[callback], default_root_dir=tmp_path, limit_val_batches=0)
    Tuner(trainer).lr_find(task, num_training=2, update_attr=False)
    assert not is_wrapped(task)
    trainer.fit(task)
    assert set(task.wrapped_steps) == {True}
    assert callback.plan.checkpointed_modules


@pytest.mark.parametrize("first", [False, True])
def test_weight_averaging(first):
    def run(*callbacks):
        averaging = StochasticWeightAveraging(0.05, swa_epoch_start=1, annealing_epochs=1)
        ordered = [*callbacks, averaging] if first else [averaging, *callbacks]
        fit(trained := copy.deepcopy(task), batches, *ordered, max_epochs=3)
        return trained.state_dict()

    task, batches = Task(Stack(depth=6)), random_batches(256)
    assert_identical(run(ActivationCheckpointing(memory_budget="70%")), run())


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_a_compiled_lightning_module_with_a_budget():
    torch.compiler.reset()
    task, batches = Task(Stack(depth=6)), random_batches(256, 256)
    compiled, callback = copy.deepcopy(task), ActivationCheckpointing(memory_budget="70%")
    fit(task, batches)
    fit(torch.compile(compiled, backend="aot_eager"), batches, callback)
    assert callback.plan.checkpointed_modules
    torch.testing.assert_close(compiled.state_dict(), task.state_dict())


@pytest.mark.parametrize(
    "settings",
    [
        "{modules: net.blocks.*, memory_budget: 70 %}",
        "{modules: tests.activations.models.Block, memory_budget: '500000'}",
        "{modules: [Block, tests.activations.models.Block], memory_budget: 5e5}",
    ],
)
def test_lightning_cli(settings, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    config = tmp_path / "config.yaml"
    config.write_text(
        "trainer:\n  callbacks:\n"
        "  - class_path: lightning_efficient.ActivationCheckpointing\n"
        f"    init_args: {settings}\n"
    )
    quiet = {"accelerator": "cpu", "max_epochs": 1, "barebones": True, "limit_val_batches": 0}
    for _ in ("written", "saved"):
        arguments = ["--config", str(config)]
        cli = LightningCLI(
            Complete,
            args=arguments,
            run=False,
            seed_everything_default=False,
            trainer_defaults=quiet,
            save_config_callback=None,
        )
        cli.trainer.fit(cli.model)
        assert 0 < len(cli.trainer.callbacks[0].plan.checkpointed_modules) < 6
        config.write_text(cli.parser.dump(cli.config))
