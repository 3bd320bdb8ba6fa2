"""The pieces beside Lightning's own callbacks, loggers, stages and launchers."""

import csv
import os
from functools import partial

import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.tuner import Tuner

from lightning_efficient import GradientAccumulator, summary
from tests.commands import STARTUP
from tests.ranks import free_port
from tests.stack import PIECES, Stack, pieces
from tests.trainers import MemoryLogger, loader, make_trainer

DATA = loader([0] * 9)


def fit(*others, names=PIECES, validation=None, **settings):
    model, trainer = Stack(), make_trainer(**pieces(names, *others), **settings)
    trainer.fit(model, DATA, validation)
    return model, trainer


def monitored(folder):
    saver = callbacks.ModelCheckpoint(folder, monitor="accumulation/loss")
    stopper = callbacks.EarlyStopping("precision/skipped_steps", patience=2)
    _, trainer = fit(saver, stopper, max_epochs=9, enable_checkpointing=True)
    assert trainer.current_epoch == 3
    assert saver.best_model_score == trainer.callback_metrics["accumulation/loss"]
    assert "compression/ratio" in trainer.callback_metrics
    return saver.best_model_path


@pytest.mark.slow
def test_tags_can_be_monitored_without_a_logger(ranks, tmp_path):
    best = ranks(2).run(monitored, tmp_path)[0]
    assert Stack.load_from_checkpoint(best).flat().ne(Stack().flat()).any()


def test_several_loggers_share_lightnings_step_axis(tmp_path):
    memory, table = MemoryLogger(), CSVLogger(tmp_path, "", "")
    fit(callbacks.LearningRateMonitor(), logger=[memory, table], log_every_n_steps=2, max_epochs=2)
    assert (
        list(memory.history["lr-AdamW"]) == list(memory.history["accumulation/loss"]) == [1, 3, 5]
    )
    with (tmp_path / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["precision/loss_scale"]]
    assert [float(row["precision/loss_scale"]) for row in rows] == [512, 1024, 2048]


class Recorder(callbacks.Callback):
    def __init__(self):
        self.weights = {}

    def on_train_batch_end(self, trainer, pl_module, *args):
        self.weights[trainer.global_step] = pl_module.flat()


def averaged():
    recorder = Recorder()
    model, _ = fit(recorder, callbacks.WeightAveraging())
    torch.testing.assert_close(model.flat(), sum(recorder.weights[s] for s in (1, 2, 3)) / 3)


@pytest.mark.skipif(not hasattr(callbacks, "WeightAveraging"), reason="needs Lightning 2.6")
def test_weight_averaging(ranks):
    ranks(2).run(averaged)


@pytest.mark.filterwarnings("ignore:SWA is currently only supported every epoch")
def test_stochastic_weight_averaging():
    recorder = Recorder()
    model, _ = fit(recorder, callbacks.StochasticWeightAveraging(0.01, 1), max_epochs=3)
    at_epoch_starts = [Stack().flat(), recorder.weights[3], recorder.weights[6]]
    torch.testing.assert_close(model.flat(), sum(at_epoch_starts) / 3)


def tuned(folder):
    model, trainer = Stack(), make_trainer(**pieces(), default_root_dir=folder)
    finder = Tuner(trainer).lr_find(model, DATA, num_training=3, update_attr=False)
    assert len(finder.results["loss"]) == 3
    assert torch.equal(model.flat(), Stack().flat())
    assert trainer.precision_plugin.total_steps == 0
    trainer.fit(model, DATA)
    assert torch.equal(model.flat(), fit()[0].flat())


@pytest.mark.slow
def test_the_learning_rate_finder_leaves_no_trace(ranks, tmp_path):
    tuned(tmp_path)
    ranks(2).run(tuned, tmp_path)


def test_the_learning_rate_finder_sees_the_accumulators_gradient(tmp_path):
    class Norms(Stack):
        def on_before_optimizer_step(self, optimizer):
            norms.append(self.norm.weight.grad.norm())

    norms = []
    for normalize in (True, False):
        accumulator = GradientAccumulator(3, normalize=normalize, weight=None)
        trainer = make_trainer(callbacks=[accumulator], default_root_dir=tmp_path)
        Tuner(trainer).lr_find(Norms(), DATA, num_training=2, update_attr=False)
    torch.testing.assert_close(norms[2], 3 * norms[0])


def other_stages(path):
    model, trainer = fit(validation=loader([0]), num_sanity_val_steps=1)
    trainer.save_checkpoint(path)
    during_fit = float(trainer.callback_metrics["loss"])
    for runner in (trainer, make_trainer(**pieces())):
        for stage in (runner.validate, runner.test):
            assert stage(model, loader([0]), ckpt_path=path, verbose=False) == [
                {"loss": during_fit}
            ]
    return trainer.predict(model, loader([0]))[0]


@pytest.mark.filterwarnings("ignore:Couldn't infer the batch indices")
def test_validate_test_and_predict(ranks, tmp_path):
    assert ranks(2).run(other_stages, tmp_path / "fitted.ckpt")[0].shape == (200, 8)


def on_started_ranks():
    return fit()[0].flat()


@pytest.mark.slow
def test_ddp_spawn_matches_ranks_that_were_started_outside(ranks, monkeypatch):
    monkeypatch.setenv("MASTER_PORT", str(free_port()))  # Lightning would leave its own behind
    monkeypatch.setenv("PYTHONPATH", str(STARTUP), prepend=os.pathsep)
    model, trainer = fit(strategy="ddp_spawn", devices=2)
    assert torch.equal(model.flat(), ranks(2).run(on_started_ranks)[0])
    assert trainer.callback_metrics["compression/ratio"] > 10
    assert summary(trainer)["dense_mib"] * 2**20 == 3 * model.flat().nbytes
    assert "Steps skipped" in str(summary(trainer))


@pytest.mark.parametrize("name", PIECES)
def test_each_piece_refuses_a_sharding_strategy_by_name(name):
    model, trainer = Stack(), make_trainer(**pieces([name]))
    # Swapped in afterwards, because Lightning lets no sharding strategy start on a CPU.
    plugin, model.trainer = trainer.precision_plugin, trainer
    trainer._accelerator_connector.strategy = FSDPStrategy()
    if name == "precision":
        start = partial(plugin.connect, model, [], [])
    else:
        start = partial(trainer.callbacks[0].setup, trainer, model, "fit")
    with pytest.raises(ValueError, match=r"support FSDPStrategy.*strategy='ddp'.*sharding.md"):
        start()
