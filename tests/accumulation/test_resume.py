"""Checkpoints written inside a window."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_efficient import GradientAccumulator, LossScalingPrecision
from tests.accumulation.regression import (
    Regression,
    assert_same_weights,
    fit,
    make_batches,
    mean_of_means,
    merged_windows,
    own,
    train_by_big_batches,
    windows_of,
)
from tests.test_released import FIXTURES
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


@pytest.mark.sweep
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


class StopAfter(Callback):
    """Ends training inside the first window."""

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        trainer.should_stop = batch_idx == 1


def save_alone_after_fit(per_rank, path, plugin):
    data = [batch.float() for batch in own(per_rank)]
    callbacks = GradientAccumulator(3, weight="samples"), StopAfter()
    trainer = fit(Regression().float(), data, *callbacks, plugins=PLUGINS[plugin]())
    if trainer.is_global_zero:
        trainer.save_checkpoint(path)
    else:
        trainer.strategy.barrier()  # which Lightning's own save ends with


@pytest.mark.parametrize("plugin", ["none", "ours"])
def test_rank_0_alone_saves_an_open_window_after_fit(ranks, tmp_path, plugin):
    per_rank = [make_batches([2, 6, 1], rank) for rank in range(2)]
    ranks(2).run(save_alone_after_fit, per_rank, tmp_path / "alone.ckpt", plugin, timeout=30)
    window = torch.load(tmp_path / "alone.ckpt")["callbacks"]["GradientAccumulator"]["window"]
    saved = torch.cat([gradient.flatten() for gradient in window["gradients"].values()])
    (expected,) = train_by_big_batches([per_rank[0][:2] + per_rank[1][:2]])[2]
    assert (window["world_size"], window["weight"]) == (2, 8)
    torch.testing.assert_close(saved.double() * window["divisor"] / 8, expected, rtol=0, atol=5e-3)


class Lookup(Regression):
    """Rank r looks up rows 0 and r + 1. Row 0's gradient is zero."""

    def __init__(self):
        super().__init__()
        self.net = nn.Embedding(5, 2, sparse=True)

    def training_step(self, batch, batch_idx):
        rows = self.net(torch.tensor([0, self.global_rank + 1], device=self.device))
        return 0 * rows[0].sum() + 4 * rows[1].sum()


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            self.seen.add((func.overloadpacket.__name__, args[0][0].layout))
        return func(*args, **(kwargs or {}))


class SaveState(StopAfter):
    def on_train_batch_end(self, trainer, *args):
        super().on_train_batch_end(trainer, *args)
        if trainer.should_stop:
            with Collectives() as self.collectives:
                self.state = trainer.callbacks[0].state_dict()


def save_sparse_gradients():
    saver = SaveState()
    fit(Lookup(), [0] * 4, GradientAccumulator(4), saver)
    gradient = saver.state["window"]["gradients"]["net.weight"].coalesce()
    return saver.collectives.seen, gradient.indices().tolist(), gradient.values()[:, 0].tolist()


def test_a_save_uses_only_dense_all_reduces(ranks):
    expected = {("allreduce_", torch.strided)}, [[0, 1, 2]], [0, 1, 1]
    assert ranks(2).run(save_sparse_gradients) == [expected] * 2


def damaged_windows(window):
    for key in window:
        yield {name: value for name, value in window.items() if name != key}, key
        yield window | {key: "text"}, key
    yield window | {"gradients": {"net.0.bias": torch.ones(1)}}, "net.0.bias"
    yield window | {"gradients": {"net.9.bias": torch.ones(1)}}, "net.9.bias"


def test_a_damaged_state_is_refused_by_name_and_changes_nothing():
    accumulator = GradientAccumulator(3)
    fit(Regression(), make_batches(SIZES), accumulator, StopAfter())
    state = accumulator.state_dict()
    with pytest.raises(ValueError, match=r"\['window'\] is missing"):
        accumulator.load_state_dict({"version": 1})
    for window, name in damaged_windows(state["window"]):
        with pytest.raises(ValueError, match=rf"GradientAccumulator.*\['{name}'\]"):
            accumulator.load_state_dict(state | {"window": window})
    window = accumulator.state_dict()["window"]
    torch.testing.assert_close(window.pop("gradients"), state["window"].pop("gradients"))
    assert window == state["window"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_window_that_a_release_saved_with_its_defaults(version):
    """Before version 3 the default was equal weights, and the open window ends with those."""
    data = make_batches([3, 1, 40, 2, 9, 4, 5, 7])
    path, model = FIXTURES / f"default_window_{version}.ckpt", Regression(data=data)
    fit(model, data, GradientAccumulator(3), ckpt_path=path)

    def objective(losses):
        return (
            mean_of_means(losses) if len(losses) == 3 and version < 3 else torch.cat(losses).mean()
        )

    assert_same_weights(model, train_by_big_batches(windows_of(data, 3), objective)[0])
