"""A signal, wherever it finds the ranks, saves what a save at the end of that batch would."""

import multiprocessing
import os
import signal

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import lightning_efficient as le
from tests.signals import interruptible
from tests.trainers import loader, make_trainer

PIECES = {
    "gradients": lambda: le.GradientCompression(measure_link=False),
    "updates": lambda: le.UpdateCompression(sync_every=4, measure_link=False),
}


class Signalled(L.LightningModule):
    """Raises the signal in the batch ``at``, or saves after it if there is none."""

    def __init__(self, name, place, at, path, on_ranks):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in "abc"))
        self.name, self.place, self.at, self.path = name, place, at, path
        self.is_pending = name is not None and (not on_ranks or dist.get_rank() in on_ranks)
        self.batch_idx, self.validated = None, 0

    def reach(self, place):
        if self.is_pending and place == self.place and self.batch_idx == self.at:
            self.is_pending = False
            signal.raise_signal(signal.Signals[self.name])

    def on_train_batch_start(self, batch, batch_idx):
        self.batch_idx = batch_idx

    def training_step(self, batch):
        self.reach("forward")  # on the first batch, that of the planner's rehearsal
        return self.blocks(batch).square().mean()

    def validation_step(self, batch):
        self.reach("validation")
        self.validated += 1

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.name is None and batch_idx == self.at:
            self.trainer.save_checkpoint(self.path)
            self.trainer.should_stop = True

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        optimizer.register_step_pre_hook(lambda *_: self.reach("step"))
        return optimizer


def run(piece, name, place, at, path, on_ranks=(0, 1), validation=0):
    model = Signalled(name, place, at, path, on_ranks)
    torch.manual_seed(dist.get_rank())
    callbacks = [
        le.ActivationCheckpointing(memory_budget="1GiB"),
        le.GradientAccumulator(2, micro_batch_size="auto"),
        PIECES[piece](),
    ]
    trainer = make_trainer(
        callbacks=callbacks, max_epochs=2, limit_val_batches=bool(validation) * 1.0
    )
    with interruptible(trainer, name, path):
        held_out = loader([0] * (validation + 20 * dist.get_rank() + 1))
        trainer.fit(model, loader(list(torch.randn(9, 6, 32))), held_out)
    return model.validated


def assert_same_state(path, expected_path):
    saved, expected = (torch.load(each, weights_only=True) for each in (path, expected_path))
    for key in "state_dict", "optimizer_states", "callbacks":
        assert _numbers(saved[key]) == _numbers(expected[key])


def _numbers(value):
    if isinstance(value, dict):
        return {key: _numbers(each) for key, each in value.items() if key != "sent_bytes"}
    if isinstance(value, list | tuple):
        return list(map(_numbers, value))
    return value.tolist() if torch.is_tensor(value) else value


pytestmark = pytest.mark.filterwarnings("ignore:`memory_budget` allows")


@pytest.mark.sweep
@pytest.mark.parametrize("piece", PIECES)
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
@pytest.mark.parametrize(("place", "at"), [("forward", 0), ("forward", 6), ("step", 5)])
def test_the_batch_ends_and_the_whole_state_is_saved(ranks, tmp_path, piece, name, place, at):
    ranks(2).run(run, piece, name, place, at, tmp_path / "signal.ckpt")
    ranks(2).run(run, piece, None, None, at, tmp_path / "plain.ckpt")
    assert_same_state(tmp_path / "signal.ckpt", tmp_path / "plain.ckpt")


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
@pytest.mark.parametrize(("place", "validation"), [("forward", 0), ("validation", 2)])
def test_a_signal_to_one_rank_reaches_all(ranks, tmp_path, name, place, validation):
    arguments = tmp_path / "signal.ckpt", [1], validation
    validated = ranks(2).run(run, "gradients", name, place, 8, *arguments)
    ranks(2).run(run, "gradients", None, None, 8, tmp_path / "plain.ckpt")
    assert_same_state(tmp_path / "signal.ckpt", tmp_path / "plain.ckpt")
    if validation:  # rank 0 is done long before rank 1, which need not finish
        assert validated == [3, 8 if name == "SIGTERM" else 23]


class Counting(Signalled):
    """Lists the batches that it trains on, and the validations that it finishes."""

    def __init__(self, *args):
        super().__init__(*args, on_ranks=())
        self.done = []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.done.append((self.current_epoch, batch_idx))

    def on_validation_epoch_end(self):
        self.done.append("validation")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
@pytest.mark.parametrize(
    ("place", "at", "interval"),
    [
        *(("forward", at, interval) for at in (1, 3) for interval in (2, 3)),
        *(("validation", at, 2) for at in (1, 3)),
    ],
)
def test_a_resumed_run_leaves_nothing_out(tmp_path, name, place, at, interval):
    def fit(name, ckpt_path=None):
        model, callbacks = Counting(name, place, at, None), [le.GradientAccumulator(3)]
        trainer = make_trainer(callbacks=callbacks, max_epochs=3, val_check_interval=interval)
        with interruptible(trainer, name, tmp_path / "saved.ckpt"):
            trainer.fit(
                model, loader([torch.ones(2, 32)] * 4), loader([0] * 3), ckpt_path=ckpt_path
            )
        return model

    whole, first, rest = fit(None), fit(name), fit(None, tmp_path / "saved.ckpt")
    torch.testing.assert_close(rest.state_dict(), whole.state_dict())
    # A requeued job goes on until SLURM ends it, and so may have validated after the save.
    assert whole.done in (first.done + rest.done, first.done[:-1] + rest.done)


class SignalledTwice(Counting):
    def reach(self, place):
        if self.is_pending and place == self.place and self.batch_idx == self.at:
            signal.raise_signal(signal.SIGTERM)
        super().reach(place)


@pytest.mark.parametrize("at", [1, 3])
def test_a_requeue_that_comes_with_sigterm_repeats_no_batch(tmp_path, at):
    batches, path = loader([torch.ones(2, 32)] * 4), tmp_path / "saved.ckpt"
    first, rest = SignalledTwice("SIGUSR1", "forward", at, None), Counting(None, None, at, None)
    trainer, resumed = (
        make_trainer(callbacks=[le.GradientAccumulator(3)], max_epochs=2, limit_val_batches=0)
        for _ in range(2)
    )
    with pytest.raises(SystemExit), interruptible(trainer, "SIGUSR1", path):
        trainer.fit(first, batches)
    resumed.fit(rest, batches, ckpt_path=path)
    assert first.done + rest.done == [(epoch, batch) for epoch in (0, 1) for batch in range(4)]


class KillsWorkers(Counting):
    def reach(self, place):
        is_due = self.is_pending and self.batch_idx == self.at
        super().reach(place)
        for worker in multiprocessing.active_children() if is_due else ():
            if worker not in self.others:
                worker.kill()
                os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_batch_ends_though_the_signal_has_killed_the_loaders_workers(tmp_path):
    model = KillsWorkers("SIGTERM", "forward", 1, None)
    model.others = multiprocessing.active_children()
    trainer = make_trainer(callbacks=[le.GradientAccumulator(3)], limit_val_batches=0)
    with interruptible(trainer, "SIGTERM", tmp_path / "saved.ckpt"):
        trainer.fit(model, DataLoader(torch.ones(20, 32), 2, num_workers=1))
    assert model.done == [(0, 0), (0, 1)]
