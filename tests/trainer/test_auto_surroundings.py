"""``auto_callbacks`` with batches of any form, and steps that reach beyond their own model."""

import copy
from collections import deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.utilities import rank_zero_only
from torch import nn

import lightning_efficient as le
from lightning_efficient._compat.torch_ops import has_dispatch_mode
from tests.trainer.test_auto import (
    BUDGET,
    LONG,
    MIB,
    ROWS,
    SPLIT,
    WIDTH,
    Manual,
    Model,
    batches_of,
    compare,
    train,
)
from tests.trainers import MemoryLogger, loader, make_trainer


class Tokenizes(Model):
    """Its batch has a string or an image for each sample, in whatever sequence."""

    def loss(self, batch):
        samples = batch if isinstance(batch[0], str) else batch[0]
        self.sizes.append(len(samples))
        x = torch.tensor([float(len(each)) for each in samples]).sin()
        return self.net(x[:, None, None].expand(-1, 256, WIDTH)).square().mean()

    def validation_step(self, batch, batch_idx):
        pass


TEXTS = tuple("x" * length for length in range(1, ROWS + 1))
SEQUENCES = {
    "texts and labels": [TEXTS, torch.arange(ROWS)],
    "bare texts": list(TEXTS),
    "detection": (
        tuple(torch.ones(3, 2, 1 + n) for n in range(ROWS)),
        ({"box": torch.ones(2)},) * ROWS,
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", SEQUENCES)
@pytest.mark.parametrize("memory", [None, 1.2 * MIB])
def test_a_batch_of_sequences_is_planned(name, memory):
    model = compare(
        Tokenizes, memory=memory, exact=not memory, batches=lambda: [SEQUENCES[name]] * 2
    )
    assert (max(model.sizes) < ROWS) == bool(memory)


class Steers(Model):
    """It acts on its Trainer, and returns what only the whole batch can tell."""

    def __init__(self, action):
        super().__init__()
        self.action, self.outputs = action, []

    def training_step(self, batch, batch_idx):
        loss, rows = self.loss(batch), batch["x"][:, 0, 0]
        self.logger.log_metrics({"direct": 1.0}, self.global_step)
        if self.action == "schedules":
            self.lr_schedulers().step()
        elif self.action == "lowers its rate later" and batch_idx == 1:
            self.optimizers().param_groups[0]["lr"] *= 0.5
        elif self.action == "stops" and (batch_idx == 2 or has_dispatch_mode()):
            self.trainer.should_stop = True  # in every rehearsal too
        numbers = {"index": batch_idx, "total": len(rows), "positive": int((rows > 0).sum())}
        return {"loss": loss, "rows": rows.numpy(), "sum": rows.sum(), **numbers}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.outputs.append(outputs)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(leanest plan|Detected call of)")
@pytest.mark.parametrize("action", [None, "schedules", "lowers its rate later", "stops"])
@pytest.mark.parametrize("memory", [None, "10kB"])
def test_what_a_step_does_to_its_trainer_and_returns_is_the_whole_batchs(action, memory):
    make, batches = partial(Steers, action), partial(LONG, count=4)
    model = compare(make, memory=memory, exact=not memory, batches=batches)
    torch.testing.assert_close(model.outputs, train(make, [], batches)[0].outputs)
    assert (min(model.sizes) == 1) == (bool(memory) and action != "schedules")


def test_a_rehearsal_reaches_no_logger():
    class Counting(MemoryLogger):
        calls = 0

        @rank_zero_only
        def log_metrics(self, metrics, step=None):
            Counting.calls += "direct" in metrics

    trainer = make_trainer(callbacks=le.auto_callbacks(), logger=Counting(), limit_val_batches=0)
    trainer.fit(Steers(None), loader(batches_of(2)))
    assert Counting.calls == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(leanest plan|SWA|Detected call of)")
def test_weight_averagings_last_epoch_finds_the_gradients_that_it_would_without():
    class Normalizes(Model):
        def loss(self, batch):
            self.net.norm(batch["x"].flatten(0, 1))
            return super().loss(batch)

    def make():
        (model := Normalizes()).net.norm = nn.BatchNorm1d(WIDTH, affine=False)
        return model

    def others():
        return [StochasticWeightAveraging(0.05, swa_epoch_start=1)]

    compare(make, memory=1.5 * MIB, exact=False, batches=LONG, others=others, max_epochs=2)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("memory", [None, 1.2 * MIB])
def test_a_run_can_be_scripted_and_copied_while_it_lasts(memory):
    class Exports(Model):
        def on_train_epoch_end(self):
            x = torch.randn(2, WIDTH, generator=torch.Generator())
            for each in torch.jit.script(self.net.blocks[0]), copy_of(self):
                torch.testing.assert_close(each(x), self.net.blocks[0](x))

    def copy_of(model):
        return copy.deepcopy(model.trainer).lightning_module.net.blocks[0]

    compare(Exports, memory=memory, exact=False, batches=LONG)


@dataclass
class Rows:
    x: torch.Tensor


HELD_OUT = {
    "dataclass": lambda: Rows(torch.ones(3, WIDTH)),
    "number": lambda: 3,
    "generator": lambda: (each for each in torch.ones(3, WIDTH)),
}


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
@pytest.mark.parametrize("name", [*HELD_OUT, "dataloader_iter"])
def test_validation_gets_its_batches_as_they_are(name):
    sizes = []

    class Validates(Model):
        def validation_step(self, batch):
            batch = getattr(batch, "x", batch)
            sizes.append(batch if isinstance(batch, int) else len(list(batch)))

    class Draws(Model):
        def validation_step(self, dataloader_iter):
            sizes.append(len(next(dataloader_iter)[0].x))

    batches = [HELD_OUT.get(name, HELD_OUT["dataclass"])() for _ in range(2)]
    trainer = make_trainer(callbacks=le.auto_callbacks())
    trainer.validate((Validates if name in HELD_OUT else Draws)(), loader(batches), verbose=False)
    assert sizes == [3, 3]


@pytest.mark.slow
def test_a_batch_too_deep_to_rehearse_trains_as_it_is():
    def batches():
        chain = None
        for _ in range(1500):
            chain = SimpleNamespace(next=chain)
        return [each | {"chain": chain} for each in batches_of(2)]

    compare(batches=batches, aside=[BUDGET, SPLIT])


class OwnOptimizer(Model):
    """It trains a probe beside its model, with an optimizer that the Trainer knows nothing of."""

    def __init__(self):
        super().__init__()
        self.probe = nn.Linear(WIDTH, 1)
        self.held = SimpleNamespace(optimizer=torch.optim.Adam(self.probe.parameters(), 0.1))

    def training_step(self, batch, batch_idx):
        self.probe(batch["x"]).square().mean().backward()
        self.held.optimizer.step()
        self.held.optimizer.zero_grad()
        return self.loss(batch)


class SetsUp(Model):
    def configure_optimizers(self):
        return torch.optim.SGD(self.net.blocks[1:].parameters(), 0.1)

    def training_step(self, batch, batch_idx):
        if self.global_step == 0:
            self.optimizers().add_param_group({"params": self.net.blocks[0].parameters()})
            self.net.blocks[1].layers[0].weight.register_hook(lambda gradient: 2 * gradient)
        return self.loss(batch)


class Converges(Manual):
    def training_step(self, batch, batch_idx):
        aim = 0.99 * self.loss(batch).detach()
        while self.loss(batch) > aim:
            super().training_step(batch, batch_idx)


STEPS = {"own optimizer": OwnOptimizer, "set-up": SetsUp, "until the loss falls": Converges}


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_a_rehearsal_leaves_optimizers_and_hooks_as_they_were(name):
    compare(STEPS[name], aside=[SPLIT] * (STEPS[name] is Converges))


class Curriculum(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.level, self.replay, self.seen = 0, deque(maxlen=3), torch.zeros(())
        self.generator = np.random.default_rng(0)

    def train_dataloader(self):
        return loader(batches_of())


class Counts(L.Callback):
    calls = 0


def test_and_so_it_does_the_datamodule_and_the_callbacks():
    class Reaches(Model):
        def training_step(self, batch, batch_idx):
            data, counts = self.trainer.datamodule, self.trainer.callbacks[0]
            data.level, counts.calls = data.level + 1, counts.calls + 1
            data.replay.append(data.generator.random())
            data.seen.add_(len(batch["x"]))
            return self.loss(batch) * (sum(data.replay) + data.level + counts.calls) / data.seen

    def fit(callbacks):
        torch.manual_seed(0)
        trainer = make_trainer(callbacks=[Counts(), *callbacks], limit_val_batches=0)
        trainer.fit(model := Reaches(), datamodule=Curriculum())
        return model.state_dict()

    torch.testing.assert_close(fit(callbacks := le.auto_callbacks()), fit([]), rtol=0, atol=0)
    assert callbacks[0].plan.has_room
    assert "__getattribute__" not in vars(Curriculum)
