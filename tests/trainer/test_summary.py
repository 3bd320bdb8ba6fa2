"""The table that ends a `fit`, its figures, and how they reach each kind of logger."""

import csv
import importlib
import logging
from contextlib import ExitStack, contextmanager
from logging.handlers import BufferingHandler

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger
from lightning.pytorch.tuner import Tuner

import lightning_efficient as le
from lightning_efficient.trainer.summary_table import Summary
from tests.stack import PIECES, SaveAfterBatch, Stack, pieces, stack_of
from tests.trainers import NAMESPACES, MemoryLogger, loader, make_trainer

DATA = loader([0] * 9)
ROWS = {
    "precision": ["Steps skipped"],
    "accumulation": ["Micro-batch size"],
    "activations": ["Blocks recomputed", "Memory of a step"],
    "compression": [
        "Bytes sent",
        "for a link test",
        "Compression a step",
        "Dense would wait",
        "Time ... a step",
    ],
}
CLASSES = [
    le.LossScalingPrecision,
    le.GradientAccumulator,
    le.ActivationCheckpointing,
    le.GradientCompression,
    le.UpdateCompression,
]


@contextmanager
def printed_tables():
    handler, tables = BufferingHandler(999), []
    with ExitStack() as undo:
        for logger in (logging.getLogger(f"{name}.utilities.rank_zero") for name in NAMESPACES):
            undo.callback(logger.setLevel, logger.level)
            undo.callback(logger.removeHandler, handler)
            logger.setLevel(logging.INFO)
            logger.addHandler(handler)
        yield tables
    messages = (record.getMessage().strip() for record in handler.buffer)
    tables += [each for each in messages if each.startswith("lightning_efficient\n")]


def fit(model=None, **settings):
    trainer = make_trainer(**settings)
    with printed_tables() as tables:
        trainer.fit(model or Stack(), DATA)
    return trainer, tables


def labels(table):
    rows = (line.strip().split("  ")[0] for line in table.splitlines()[1:])
    return [row.replace("saved", "...").replace("lost", "...") for row in rows]


def test_the_table():
    figures = Summary(
        steps=1200,
        skipped_steps=3,
        loss_scale=2**24,
        micro_batch_size=1,
        accumulation_steps=8,
        blocks=12,
        checkpointed_modules=7,
        peak_mib=512,
        unwrapped_peak_mib=2048,
        sent_mib=0.5,
        dense_mib=80,
        checkpoints_mib=0.25,
        link_test_mib=0.125,
        settled_steps=1177,
        wait_ms=0.5,
        compute_ms=20,
        dense_wait_ms=2.5,
        link_mbit_per_s=9400,
    )
    assert str(figures).splitlines() == [
        "Steps skipped       3 of 1,200  the loss scale ended at 16777216",
        "Micro-batch size    1 sample    8 batches of the loader to a step",
        "Blocks recomputed   7 of 12",
        "Memory of a step    512.0 MiB   25% of 2.00 GiB without checkpointing",
        "Bytes sent          512.0 KiB   160x fewer than 80.0 MiB dense",
        "  for checkpoints   256.0 KiB",
        "  for a link test   128.0 KiB",
        "Compression a step  20 ms       20 ms computing, 0.5 ms waiting",
        "Dense would wait    2.5 ms      estimated, on a link of 9,400 Mbit/s",
        "Time lost a step    18 ms",
    ]
    assert "2.0x more than" in str(Summary(figures, sent_mib=160))
    assert "Time saved a step   unknown" in str(Summary(figures, settled_steps=0))


def all_pieces(namespace):
    model = stack_of(namespace)(overflow_at=(4, 1))
    logger = importlib.import_module(namespace).loggers.logger.DummyLogger()
    trainer, tables = fit(model, namespace=namespace, logger=logger, **pieces())
    figures, (_, activations, compression) = le.summary(trainer), trainer.callbacks
    assert (figures["steps"], figures["skipped_steps"], figures["loss_scale"]) == (3, 1, 128)
    assert figures["micro_batch_size"] == 200 - 20 * trainer.global_rank
    assert (figures["accumulation_steps"], figures["blocks"]) == (3, 6)
    # The first batch is the largest, and the plan in force is for the smallest.
    assert figures["unwrapped_peak_mib"] * 2**20 > activations.plan.unwrapped_peak
    assert 0.5 < figures["peak_mib"] / figures["unwrapped_peak_mib"] <= 0.8
    assert figures["dense_mib"] * 2**20 == 3 * model.flat().nbytes
    assert figures["sent_mib"] * 2**20 == compression.state.sent_bytes
    assert all(line in "".join(tables) for line in str(figures).splitlines()) == bool(tables)
    trainer.test(model, DATA, verbose=False)
    assert le.summary(trainer) == figures
    return tables


@pytest.mark.sweep
@pytest.mark.parametrize("namespace", NAMESPACES)
def test_rank_0_prints_one_table_for_all_pieces(ranks, namespace):
    (table,), others = ranks(2).run(all_pieces, namespace)
    assert labels(table) == [row for name in PIECES for row in ROWS[name]]
    assert others == []


@pytest.mark.parametrize("name", PIECES)
def test_only_pieces_that_did_something_have_rows(name):
    trainer, tables = fit(**pieces([name]))
    assert list(map(labels, tables)) == ([] if name == "compression" else [ROWS[name]])
    assert bool(le.summary(trainer)) == bool(tables)


def logged_times(kind, folder):
    logger = MemoryLogger()
    callback = le.UpdateCompression(sync_every=4) if kind == "updates" else le.GradientCompression()
    trainer, tables = fit(
        callbacks=[callback, SaveAfterBatch(folder / "last.ckpt", 8)],
        logger=logger,
        log_every_n_steps=1,
    )
    for tag in "wait_ms", "compute_ms", "dense_wait_ms":
        assert (
            logger.times[f"compression/{tag}"].keys() == logger.history["compression/ratio"].keys()
        )
        assert min(logger.times[f"compression/{tag}"].values()) >= 0
    assert le.summary(trainer)["dense_mib"] * 2**20 == 9 * Stack().flat().nbytes
    assert le.summary(trainer)["checkpoints_mib"] * 2**20 >= Stack().flat().nbytes
    return tables


@pytest.mark.parametrize("kind", ["gradients", "updates"])
def test_both_compressions_log_their_times(ranks, kind, tmp_path):
    (table,), _ = ranks(2).run(logged_times, kind, tmp_path)
    assert labels(table) == ["Bytes sent", "for checkpoints", *ROWS["compression"][1:]]


def without_the_link_test(kind):
    logger, settings = MemoryLogger(), {"sync_every": 4} if kind is le.UpdateCompression else {}
    callback = kind(measure_link=False, **settings)
    trainer, tables = fit(callbacks=[callback], logger=logger, log_every_n_steps=1)
    assert logger.times.keys() >= {"compression/wait_ms", "compression/compute_ms"}
    assert "compression/dense_wait_ms" not in logger.times
    assert le.summary(trainer)["link_test_mib"] == 0
    return tables


@pytest.mark.parametrize("kind", [le.GradientCompression, le.UpdateCompression])
def test_without_the_link_test_there_are_times_but_no_estimate(ranks, kind):
    (table,), _ = ranks(2).run(without_the_link_test, kind)
    assert labels(table) == ["Bytes sent", "Compression a step"]
    with pytest.raises(TypeError, match="measure_link"):
        kind(measure_link="no")


@pytest.mark.parametrize(("size", "expected"), [(None, 50), (16, 13), (64, 50), ("auto", 50)])
def test_the_micro_batch_size_is_the_largest_that_ran(size, expected):
    class Uneven(Stack):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return torch.randn(batch, 8)

    trainer = make_trainer(callbacks=[le.GradientAccumulator(2, micro_batch_size=size)])
    trainer.fit(Uneven(), loader([3, 50, 20, 4]))
    assert le.summary(trainer) == {"micro_batch_size": expected, "accumulation_steps": 2}


def test_a_batch_without_rows_has_no_size():
    class Opaque(Stack):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return torch.ones(3, 8), torch.ones(5)

        def training_step(self, batch, batch_idx):
            return super().training_step(batch[0], batch_idx)

    _, (table,) = fit(Opaque(), callbacks=[le.GradientAccumulator(2)])
    assert "as loaded" in table


@pytest.mark.parametrize("measure", [False, True])
def test_memory_is_shown_once_it_has_been_measured(measure):
    trainer, (table,) = fit(callbacks=[le.ActivationCheckpointing(measure=measure)])
    assert "6 of 6" in table
    assert ("peak_mib" in le.summary(trainer), "measure=True" in table) == (measure, not measure)


@pytest.mark.parametrize("silent", CLASSES)
def test_any_piece_silences_the_table_but_not_the_data(silent):
    plugin, *callbacks = (each(enable_summary=each is not silent) for each in CLASSES)
    del callbacks[2 if silent is le.UpdateCompression else 3]
    trainer, tables = fit(plugins=plugin, callbacks=callbacks, logger=MemoryLogger())
    assert tables == [*trainer.logger.summary] == []
    assert le.summary(trainer)["steps"] == 9
    with pytest.raises(TypeError, match="`enable_summary` must be True or False"):
        silent(enable_summary="no")


def test_barebones_prints_nothing():
    assert fit(barebones=True, **pieces())[1] == []


@pytest.mark.parametrize("names", [PIECES, ["precision"]])
def test_only_a_fit_that_ends_has_a_summary(tmp_path, names):
    trainer, model = make_trainer(default_root_dir=tmp_path, **pieces(names)), Stack()
    with printed_tables() as tables:
        Tuner(trainer).lr_find(model, DATA, num_training=3, update_attr=False)
        trainer.validate(model, DATA, verbose=False)
        trainer.callbacks.append(LambdaCallback(on_train_epoch_end=lambda *_: 1 / 0))
        with pytest.raises(ZeroDivisionError):
            trainer.fit(model, DATA)
    assert (tables, le.summary(trainer)) == ([], {})


def test_a_second_fit_has_its_own_summary():
    settings = pieces(["accumulation"])
    first, _ = fit(**settings)
    second, tables = fit(limit_train_batches=0, **settings)
    assert (tables, le.summary(second)) == ([], {})
    assert le.summary(first)["accumulation_steps"] == 3


def test_the_same_trainer_forgets_its_summary_when_it_fits_again():
    seen = []
    watcher = LambdaCallback(on_train_end=lambda trainer, _: seen.append(le.summary(trainer)))
    trainer, _ = fit(**pieces(["accumulation"], watcher))
    trainer.fit_loop.max_epochs = 2
    with printed_tables() as tables:
        trainer.fit(trainer.lightning_module, DATA)
    assert (seen, len(tables)) == ([{}, {}], 1)


def test_a_subclass_with_its_own_ending_silences_nothing():
    class Own(le.GradientAccumulator):
        def on_fit_end(self, trainer, pl_module):
            pass

    _, (table,) = fit(callbacks=[Own(2), le.ActivationCheckpointing()])
    assert labels(table) == ["Micro-batch size", "Blocks recomputed"]


def test_loggers_get_the_figures_and_the_plan(tmp_path):
    own = MemoryLogger()
    trainer, _ = fit(logger=[own, CSVLogger(tmp_path, "", "")], **pieces())
    figures, plan = le.summary(trainer), trainer.callbacks[1].plan
    with (tmp_path / "metrics.csv").open() as file:
        *_, row = csv.DictReader(file)
    for key, value in figures.items():
        assert own.summary[f"summary/{key}"] == {3: value} == {3: float(row[f"summary/{key}"])}
    assert (tmp_path / "summary_table.txt").read_text() == f"{figures}\n"
    assert all(name in (tmp_path / "activations_plan.txt").read_text() for name in plan.choices)
    first_plan = [own.history[f"activations/plan/{name}"][0] for name in plan.choices]
    assert 0 < sum(first_plan) < 6


def test_a_logger_that_fails_does_not_fail_the_run(tmp_path, caplog):
    class Closed(MemoryLogger):
        log_dir = tmp_path / "a file"

        def log_metrics(self, metrics, step=None):
            raise ValueError("I/O operation on closed file")

    Closed.log_dir.touch()
    working = MemoryLogger()
    _, tables = fit(logger=[Closed(), working], **pieces())
    assert (len(tables), working.summary["summary/steps"]) == (1, {3: 3})
    assert "Closed did not take the summary" in caplog.text
    assert "Closed did not take activations/plan" in caplog.text


@pytest.mark.filterwarnings("ignore")
def test_mlflow(tmp_path, monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    logger = MLFlowLogger(tracking_uri=tmp_path.as_uri())
    trainer, _ = fit(logger=logger, **pieces())
    assert logger.experiment.get_run(logger.run_id).data.metrics["summary/steps"] == 3
    assert next(tmp_path.rglob("summary_table.txt")).read_text() == str(le.summary(trainer))
    assert "blocks.5" in next(tmp_path.rglob("activations_plan.txt")).read_text()


@pytest.mark.filterwarnings("ignore")
def test_weights_and_biases(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    wandb = pytest.importorskip("wandb")
    fit(logger=WandbLogger(save_dir=tmp_path, offline=True), **pieces())
    wandb.finish()
    tables = "".join(path.read_text() for path in tmp_path.rglob("*.table.json"))
    assert "Steps skipped" in tables
    assert "blocks.5" in tables
