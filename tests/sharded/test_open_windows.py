"""Checkpoints of a sharded model that are written inside a window, and windows that stay open."""

import functools

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback

from lightning_efficient import (
    GradientAccumulator,
    GradientCompression,
    LossScalingPrecision,
    UpdateCompression,
    accumulate,
)
from tests.sharded.models import (
    HYBRID,
    SHARDS,
    Sharded,
    batch_of,
    gradients_of,
    run,
    sharded_trainer,
    weights_of,
)
from tests.sharded.windows import (
    HALF,
    assert_close,
    big_gradient,
    everybodys,
    fit,
    own,
    trained,
    windows_of,
)
from tests.trainers import loader, make_trainer

ADAM = functools.partial(torch.optim.Adam, eps=1e-3)
pytestmark = pytest.mark.filterwarnings(
    "ignore:You're resuming from a checkpoint that ended before the epoch ended",
    "ignore:train_dataloader yielded None",
)


class Indexed(Sharded):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        """By index, because Lightning starts a plain loader over when it resumes."""
        return batch_of(self.trainer.fit_loop.batch_idx + 1, self.global_rank)

    def configure_optimizers(self):
        """With the frozen weight, because Lightning names a DDP run's states by their position."""
        return self.make_optimizer(self.parameters())


class Watched(Indexed):
    def on_after_backward(self):
        """With this hook, the scaler unscales `.grad` after each pass, but not what FSDP2 holds."""


class SaveAfter(Callback):
    def __init__(self, batch, path):
        self.batch, self.path = batch, path

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == self.batch + 1:
            trainer.callbacks[0].state_dict()
            trainer.save_checkpoint(self.path)  # which must not average a second time


def train(
    shape, path, *others, after=None, setting="micro_batch", half=False, size=None, **settings
):
    """Saves after that batch, or else resumes."""
    model = Watched(shape, ADAM, 0.01, **HALF) if half else Indexed(shape, ADAM, 0.01)
    plugins = LossScalingPrecision(init_scale=1024, growth_interval=1) if half else None
    callbacks = others if after is None else [*others, SaveAfter(after, path)]
    passes = {"reduce_scatter": setting, "micro_batch_size": size}
    accumulator = GradientAccumulator(3, weight="tokens", **passes)
    resumed = path if after is None else None
    return fit(
        model, own(6), accumulator, *callbacks, ckpt_path=resumed, plugins=plugins, **settings
    )


def expected(*sizes):
    """After six batches, each on that many ranks."""
    batches = [[batch_of(index, rank) for rank in range(size)] for index, size in enumerate(sizes)]
    windows = [[batch for row in batches[at : at + 3] for batch in row] for at in (0, 3)]
    return trained(windows, ADAM, 0.01)


def save_and_resume(shape, path, after, settings):
    saved = train(shape, path, after=after, **settings)
    assert train(shape, path, **settings).equal(saved)
    assert_close(
        saved, expected(*[dist.get_world_size()] * 6), 2e-3 if "half" in settings else 1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "after", "settings"),
    [
        (SHARDS, 0, {"size": 2}),
        (SHARDS, 4, {"setting": "window", "half": True, "distributed_checkpoint": False}),
        (HYBRID, 3, {"setting": "window"}),
        (HYBRID, 1, {"distributed_checkpoint": False}),
    ],
)
def test_a_window_resumes_bit_for_bit(ranks, tmp_path, shape, after, settings):
    run(ranks, shape, save_and_resume, tmp_path / "saved.ckpt", after, settings)


def resume_with_compression(shape, path, make):
    settings = {"setting": "window", "distributed_checkpoint": False}
    saved = train(shape, path, make(), after=3, **settings)
    assert train(shape, path, make(), **settings).equal(saved)


@pytest.mark.slow
@pytest.mark.parametrize("make", [functools.partial(GradientCompression, 1e-3), UpdateCompression])
def test_a_window_resumes_under_compression(ranks, tmp_path, make):
    run(ranks, HYBRID, resume_with_compression, tmp_path / "saved.ckpt", make)


def train_whole(path, after=None):
    model = Indexed(None, ADAM, 0.01)
    callbacks = [GradientAccumulator(3, weight="tokens")]
    callbacks += [] if after is None else [SaveAfter(after, path)]
    make_trainer(callbacks=callbacks).fit(
        model, loader([0] * 6), ckpt_path=None if callbacks[1:] else path
    )
    return weights_of(model)


def test_a_window_resumes_on_another_mesh(ranks, tmp_path):
    path = tmp_path / "saved.ckpt"
    run(ranks, HYBRID, train, path, after=4, distributed_checkpoint=False)
    assert_close(run(ranks, SHARDS, train, path, setting="window")[0], expected(4, 4, 4, 4, 4, 2))
    assert_close(train_whole(path), expected(4, 4, 4, 4, 4, 1))
    train_whole(path, after=3)
    assert_close(run(ranks, SHARDS, train, path)[0], expected(1, 1, 1, 1, 2, 2))


class StopAfterTwo(Callback):
    def __init__(self, fails):
        self.fails = fails

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        trainer.should_stop = batch_idx == 1
        if trainer.should_stop and self.fails:
            raise KeyError


def stop_inside_a_window(shape):
    accumulator = GradientAccumulator(3, weight="tokens", reduce_scatter="window")
    fit(Sharded(shape), own(3), accumulator, StopAfterTwo(fails=False))
    big = big_gradient(everybodys(range(2)))
    if dist.get_rank() == 1:  # alone
        window = accumulator.state_dict()["window"]
        factor = window["divisor"] / window["weight"]
        saved = {name[len("network.") :]: x * factor for name, x in window["gradients"].items()}
        assert_close(saved, big)

    model = Sharded(shape)
    with pytest.raises(KeyError):
        fit(model, own(3), accumulator, StopAfterTwo(fails=True))
    if dist.get_rank() == 0:
        with pytest.warns(UserWarning, match="lacks the gradients of the unfinished window"):
            assert accumulator.state_dict()["window"] is None
    accumulate(model.network, own(2), model.network, weight="tokens")
    assert_close(gradients_of(model.network), big)


def test_one_rank_may_ask_for_the_state_once_training_has_stopped(ranks):
    run(ranks, SHARDS, stop_inside_a_window)


def save_after_fit(shape, path):
    """Before the optimizer's first step, so that it has no state to save."""
    momentum = functools.partial(torch.optim.SGD, momentum=0.9)
    accumulator = GradientAccumulator(3, weight="tokens")
    trainer = sharded_trainer(callbacks=[accumulator, StopAfterTwo(fails=False)], max_epochs=2)
    trainer.fit(Sharded(shape, momentum), loader(own(3)))
    trainer.save_checkpoint(path)
    resumed = GradientAccumulator(3, weight="tokens")
    weights = fit(Sharded(shape, momentum), own(3)[2:], resumed, ckpt_path=path, max_epochs=2)
    assert_close(weights, trained([everybodys(range(3))], momentum))


def test_a_checkpoint_after_fit_holds_the_open_window(ranks, tmp_path):
    run(ranks, SHARDS, save_after_fit, tmp_path / "saved.ckpt")


class Validated(Sharded):
    def validation_step(self, batch):
        self.network(batch)

    def val_dataloader(self):
        return loader(own(1))


def validate_inside_windows(shape):
    accumulator = GradientAccumulator(2, weight="tokens", reduce_scatter="window")
    model, trainer = Validated(shape), sharded_trainer(callbacks=accumulator, val_check_interval=1)
    trainer.fit(model, loader(own(4)))
    assert_close(weights_of(model), trained(windows_of(4, 2)))


def test_validation_leaves_held_gradients_alone(ranks):
    run(ranks, SHARDS, validate_inside_windows)


def miss_a_step(shape):
    a, b, c = own(3)
    for setting, size in ("window", None), ("micro_batch", 2):
        passes = {"reduce_scatter": setting, "micro_batch_size": size}
        weights = fit(
            Sharded(shape), [a, None, b, c], GradientAccumulator(2, weight="tokens", **passes)
        )
        assert_close(weights, trained([everybodys(range(3))]))


def test_a_window_that_missed_its_step_goes_on(ranks):
    run(ranks, HYBRID, miss_a_step)
