"""``auto_callbacks`` with a step that changes its ways in mid-run, once all checks have passed."""

import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn

import lightning_efficient as le
from lightning_efficient.activations.verify import check_arrived
from lightning_efficient.compression import levels
from tests.activations.logits.test_budget import Predicting, retaining, shifted, tokens
from tests.activations.models import Block, Stack, ahead_of_the_device, fit, random_batches
from tests.sharded import models as sharded
from tests.simulated_device import make_simulated_trainer
from tests.trainer.test_auto import (
    LONG,
    MIB,
    Manual,
    Model,
    batches_of,
    compare,
    lines_said,
    train,
    uncuttable,
)
from tests.trainers import loader, make_trainer

pytestmark = pytest.mark.slow

LATE = 2  # the batch from which a step changes
MODE = SimpleNamespace(kind=None)


@contextmanager
def mode(kind):
    """A setting that has been undone by the time of the backward pass."""
    MODE.kind = kind
    try:
        yield
    finally:
        MODE.kind = None


class FollowsMode(nn.Module):
    def forward(self, x):
        if MODE.kind == "more tensors":
            return x.sin().cos()
        return x * (2.0 if MODE.kind == "other values" else 1.0)


class Changes:
    """It notes the gradients, and the weights stay as they are."""

    def __init__(self, kind):
        super().__init__(FollowsMode())
        self.kind, self.gradients = kind, []

    def loss(self, batch):
        with mode(self.kind if self.trainer.fit_loop.batch_idx >= LATE else None):
            return super().loss(batch)

    def on_before_optimizer_step(self, optimizer):
        self.gradients.append(sharded.gradients_of(self))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def assert_only_dropped(actual, expected):
    """Each gradient is right, but for one batch's, of which a part is missing."""
    late, right = actual.pop(LATE), expected.pop(LATE)
    torch.testing.assert_close(actual, expected)
    kept = {name: each for name, each in late.items() if each.any()}
    assert len(kept) < len(late)
    torch.testing.assert_close(kept, {name: right[name] for name in kept})


def stops_repeating(base, kind):
    warnings.filterwarnings("ignore", ".*(leanest plan|ambiguous)")
    make = partial(type("Model", (Changes, base), {}), kind)

    def batches():
        return uncuttable(256)[:1] * 5

    expected, _ = train(make, [], batches)
    with pytest.warns(UserWarning, match="did not repeat.*get no gradient") as caught:
        actual, _ = train(make, callbacks := le.auto_callbacks(1.2 * MIB), batches)
    assert sum("did not repeat" in str(each.message) for each in caught) == 1
    assert_only_dropped(actual.gradients, expected.gradients)
    assert not callbacks[0].plan.checkpointed_modules


@pytest.mark.parametrize("base", [Model, Manual])
@pytest.mark.parametrize("kind", ["other values", "more tensors"])
def test_a_block_that_stops_repeating_gives_no_wrong_gradient(base, kind):
    stops_repeating(base, kind)


def test_nor_under_ddp(ranks):
    ranks(2).run(stops_repeating, Model, "more tensors")


@pytest.mark.filterwarnings("ignore:.*leanest plan")
def test_a_split_batch_starts_over_without_recomputation():
    make = partial(type("Model", (Changes, Model), {}), "other values")
    expected, _ = train(make, [], batches := partial(LONG, count=4))
    model = compare(make, memory="10kB", batches=batches, exact=False, aside=["recomputation"])
    torch.testing.assert_close(model.gradients, expected.gradients)
    assert set(model.sizes) == {1}


def learns_late():
    class Late(L.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = Stack(partial(Block, FollowsMode()))

        def training_step(self, batch, batch_idx):
            with mode("other values" if batch_idx >= LATE else None):
                return self.net(batch["x"]).square().mean()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            gradients.append({name: x.grad.cpu() for name, x in self.named_parameters()})
            check_arrived(wait=True)  # as a save would

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    warnings.filterwarnings("ignore", ".*leanest plan")
    batches = [{"x": x, "table": torch.ones(3)} for x in random_batches(*[512] * 4)]
    gradients = []
    trainer = make_simulated_trainer(callbacks=le.auto_callbacks("10kB"))
    with ahead_of_the_device(), pytest.warns(UserWarning, match="too late"):
        trainer.fit(Late(), loader(batches))
    gradients, late = [], gradients
    make_simulated_trainer().fit(Late(), loader(batches))
    del late[LATE], gradients[LATE]
    torch.testing.assert_close(late, gradients)


def test_a_device_that_reports_it_late_ends_no_run(simulated):
    simulated(1).run(learns_late)


class Retains(Predicting):
    def training_step(self, batch, batch_idx):
        return (retaining if batch_idx == LATE else shifted)(self.net(batch), batch)


def test_a_step_that_comes_to_need_its_logits_gradient_gets_them_whole():
    batches = tokens(*[(1, 256)] * 4)
    fit(plain := Retains(), batches)
    with lines_said() as lines, pytest.warns(UserWarning, match="leanest plan"):
        fit(task := Retains(), batches, *le.auto_callbacks("18MiB"))
    assert sum("no logits in chunks" in line for line in lines) == 1
    torch.testing.assert_close(task.state_dict(), plain.state_dict())


def test_under_a_budget_of_ones_own_that_is_an_error():
    own = le.ActivationCheckpointing(device_memory="18MiB")
    with pytest.raises(RuntimeError, match="Ask on every step"):
        fit(Retains(), tokens(*[(1, 256)] * 4), *le.auto_callbacks(), own)


class ChangesOnShards(sharded.Sharded):
    def __init__(self, shape, change, start):
        super().__init__(shape, lr=0.0 if change == "recomputation" else 0.1)
        self.change, self.start, self.sizes, self.gradients = change, start, [], []
        for block in self.network.blocks:
            block.up = nn.Sequential(FollowsMode(), block.up)

    def training_step(self, batch, batch_idx):
        self.sizes.append(len(batch["inputs"]))
        change = self.change if batch_idx >= self.start else None
        with mode("more tensors") if change == "recomputation" else nullcontext():
            loss = self.network(batch)
        if change == "fails on parts":
            batch["inputs"].view(3, sharded.LENGTH)
        is_bent = change == "stops adding up" or (change == "on one rank" and dist.get_rank())
        return loss.square() if is_bent else loss

    def on_before_optimizer_step(self, optimizer):
        self.gradients.append(sharded.gradients_of(self))


def on_shards(shape, change, start, window):
    warnings.filterwarnings("ignore", ".*leanest plan")
    batches = [sharded.batch_of(index, dist.get_rank(), 3) for index in range(6)]

    def run(callbacks):
        trainer = sharded.sharded_trainer(callbacks=callbacks, accumulate_grad_batches=window)
        trainer.fit(model := ChangesOnShards(shape, change, start), loader(batches))
        return model

    expected = run([])
    if change == "recomputation":
        batches[:] = [each | {"table": torch.ones(2)} for each in batches]
        with pytest.warns(UserWarning, match="get no gradient"):
            assert_only_dropped(run(le.auto_callbacks("2kB")).gradients, expected.gradients)
        return
    actual = run(le.auto_callbacks("2kB"))
    assert actual.sizes == [1] * 3 * start + [3] * (len(batches) - start)
    torch.testing.assert_close(actual.gradients, expected.gradients)


@pytest.mark.parametrize(
    ("shape", "change", "start", "window"),
    [
        (sharded.SHARDS, "stops adding up", 4, 3),
        (sharded.SHARDS, "on one rank", 2, 3),
        (sharded.SHARDS, "fails on parts", 1, 3),
        (sharded.HYBRID, "stops adding up", 2, 3),
        (sharded.SHARDS, "recomputation", LATE, 1),
    ],
)
def test_under_fsdp2_the_window_goes_on(ranks, shape, change, start, window):
    sharded.run(ranks, shape, on_shards, change, start, window)


SPARSE_BY = 20  # batches


class Twice(torch.optim.SGD):
    """It may evaluate its closure a second time, as a line search does."""

    repeats = False

    def step(self, closure=None):
        if self.repeats:
            closure()
        return super().step(closure)


class Compresses:
    """From ``SPARSE_BY`` on it does what compression cannot follow. It notes what it applies."""

    def setup(self, stage):
        self.levels, self.applied = [], []

    def configure_optimizers(self):
        return Twice(self.parameters(), 0.0)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.applied.append(sharded.gradients_of(self))
        states = (getattr(each, "state", None) for each in self.trainer.callbacks)
        self.levels += [each.level for each in states if isinstance(each, le.CompressionState)]

    def training_step(self, batch, batch_idx):
        change = self.change if batch_idx >= SPARSE_BY else None
        optimizer, loss = self.optimizers(), partial(self.loss, batch)

        def closure():
            optimizer.zero_grad()
            self.manual_backward(loss())

        if change == "scaler":
            optimizer.zero_grad()
            self.manual_backward((scaler := torch.amp.GradScaler("cpu")).scale(loss()))
            scaler.step(optimizer)
        elif change == "surgery":
            closure()
            copies = {each: each.grad.clone() for each in sharded.trained(self)}
            closure()
            for each, copy in copies.items():
                each.grad = (each.grad + copy) / 2
            optimizer.step()
        else:
            optimizer.optimizer.repeats = change == "closure"
            optimizer.step(closure)


class CompressesShards(Compresses, sharded.Sharded):
    def loss(self, batch):
        return self.network(batch)


def turns_dense(shape, change):
    count = SPARSE_BY + 4

    def run(callbacks):
        torch.manual_seed(0)
        if shape is None:
            model, batches = type("Model", (Compresses, Model), {})(), batches_of(count)
            trainer = make_trainer(callbacks=callbacks, limit_val_batches=0)
        else:
            model, trainer = CompressesShards(shape), sharded.sharded_trainer(callbacks=callbacks)
            batches = [sharded.batch_of(index, dist.get_rank()) for index in range(count)]
        model.change, model.automatic_optimization = change, False
        trainer.fit(model, loader(batches))
        return model

    warnings.filterwarnings("ignore", ".*(find_unused_parameters|Several backward passes)")
    slow_link = patch.multiple(levels, hides_dense=lambda *_: False, level_for=lambda *_: "sparse")
    with slow_link, lines_said() as lines:
        model = run(callbacks := le.auto_callbacks())
    assert model.levels[-5] in ("sparse", "quantized")
    assert model.levels[-4:] == ["dense"] * 4
    assert callbacks[2].state.residual_norm() == 0
    assert callbacks[2].state.state_dict()["levels"]["measured"] == "dense"
    assert sum("no automatic gradient" in line for line in lines) == (dist.get_rank() == 0)
    torch.testing.assert_close(model.applied[-2:], run([]).applied[-2:])


@pytest.mark.parametrize("change", ["closure", "surgery", "scaler"])
def test_compression_turns_dense_for_what_it_cannot_follow(ranks, change):
    ranks(2).run(turns_dense, None, change)


def test_and_on_all_shards_alike(ranks):
    sharded.run(ranks, sharded.HYBRID, turns_dense, "surgery")
