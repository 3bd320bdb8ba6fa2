"""Checkpoints written inside a window."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins import MixedPrecision

from lightning_efficient import GradientAccumulator, LossScalingPrecision
from tests.accumulation.regression import (
    Regression,
    assert_same_weights,
    fit,
    make_batches,
    merged_windows,
    own,
    train_by_big_batches,
    windows_of,
)
from tests.trainers import MemoryLogger, loader

SIZES = [3, 1, 40, 2, 9, 0, 5, 7]
PLUGINS = {
    "none": lambda: None,
    "ours": lambda: LossScalingPrecision(init_scale=64, growth_interval=1),
    "stock": lambda: MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64, 2, 0.5, 1)),
}


class Validated(Regression):
    def validation_step(self, batch):
        pass


class SaveAfterValidation(Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_validation_end(self, trainer, pl_module):
        trainer.save_checkpoint(self.folder / f"{trainer.fit_loop.batch_idx}.ckpt")
        trainer.save_checkpoint(self.folder / "last.ckpt")


def run(data, folder, resume_after=None, plugin="none", interval=1, steps=3):
    if plugin != "none":
        data = [batch.float() for batch in data]
    model, logger = Validated(data=data).to(data[0].dtype), MemoryLogger()
    callbacks = [GradientAccumulator(steps, weight="samples")]
    if resume_after is None:
        callbacks.append(SaveAfterValidation(folder))
    fit(
        model,
        data,
        *callbacks,
        ckpt_path=None if resume_after is None else folder / f"{resume_after}.ckpt",
        validation=loader(data[:1]),
        val_check_interval=interval,
        plugins=PLUGINS[plugin](),
        # Or DDP reorders its buckets after a run's first step, and three ranks then round anew.
        ddp={"find_unused_parameters": True},
        logger=logger,
        log_every_n_steps=1,
    )
    return model, list(logger.history["accumulation/loss"].values())


@pytest.mark.parametrize("plugin", PLUGINS)
def test_resume_from_any_batch(tmp_path, plugin):
    data = make_batches(SIZES)
    whole, losses = run(data, tmp_path, plugin=plugin)
    expected = train_by_big_batches(windows_of(data, 3))[0].to(whole.dtype)
    assert_same_weights(whole, expected, 1e-12 if plugin == "none" else 1e-3)
    for batch in range(len(data) - 1):
        resumed, later_losses = run(data, tmp_path, batch, plugin)
        assert_same_weights(resumed, whole.net, 0)
        assert later_losses == pytest.approx(losses[(batch + 1) // 3 :])


def test_resume_with_another_window_length(tmp_path):
    data = make_batches(SIZES)
    run(data, tmp_path)
    resumed, _ = run(data, tmp_path, resume_after=1, steps=2)
    assert_same_weights(resumed, train_by_big_batches([data[:4], data[4:6], data[6:]])[0])
    with pytest.raises(ValueError, match="saved inside a window"):
        fit(Regression(), data, GradientAccumulator(3), ckpt_path=tmp_path / "1.ckpt")


def on_ranks(per_rank, *arguments):
    return run(own(per_rank), *arguments, interval=2)[0].net


@pytest.mark.parametrize(("world_size", "plugin"), [(2, "none"), (3, "none"), (2, "ours")])
def test_resume_on_ranks(ranks, tmp_path, world_size, plugin):
    per_rank = [make_batches(SIZES[rank:] + SIZES[:rank], rank) for rank in range(world_size)]
    expected = train_by_big_batches(merged_windows(per_rank, 3))[0].state_dict()
    whole, *resumed = (
        ranks(world_size).run(on_ranks, per_rank, tmp_path, after, plugin)[-1].double().state_dict()
        for after in (None, 1, 3)
    )
    torch.testing.assert_close(whole, expected, rtol=0, atol=1e-12 if plugin == "none" else 1e-3)
    torch.testing.assert_close(resumed[0], whole, rtol=0, atol=1e-12 if plugin == "none" else 1e-6)
    torch.testing.assert_close(resumed[1], whole, rtol=0, atol=0)  # no later save has rounded


def test_two_ranks_resume_on_one_device(ranks, tmp_path):
    per_rank = [make_batches([2, 6, 1], rank) for rank in range(2)]
    ranks(2).run(on_ranks, per_rank, tmp_path)
    resumed, _ = run(per_rank[0], tmp_path, resume_after=1, interval=2)
    window = [*per_rank[0], *per_rank[1][:2]]
    assert_same_weights(resumed, train_by_big_batches([window])[0])


class FailsInBackward(Regression):
    def on_after_backward(self):
        if self.trainer.fit_loop.batch_idx == 1:
            raise KeyError("failure")


@pytest.mark.filterwarnings("ignore:.*was called without a model", "ignore:.*no last checkpoint")
def test_half_finished_gradients_are_not_saved(tmp_path):
    callbacks = GradientAccumulator(3), OnExceptionCheckpoint(tmp_path, "failed")
    with pytest.raises(KeyError), pytest.warns(UserWarning, match="lacks the gradients"):
        fit(FailsInBackward(), make_batches(SIZES), *callbacks, enable_checkpointing=True)
    saved = torch.load(tmp_path / "failed.ckpt", weights_only=True)
    assert saved["callbacks"]["GradientAccumulator"]["window"] is None


@pytest.mark.filterwarnings("ignore:train_dataloader yielded None")
def test_validation_does_not_clear_a_window_that_missed_its_step():
    (a, b, c), model = make_batches([1, 2, 3]), Validated()
    accumulator = GradientAccumulator(2, weight="samples")
    fit(model, [a, None, b, c], accumulator, validation=loader([a]), val_check_interval=2)
    assert_same_weights(model, train_by_big_batches([[a, b, c]])[0])
