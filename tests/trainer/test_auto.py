"""``auto_callbacks`` against plain Lightning: the same training, whatever a run is like."""

import copy
import importlib
import logging
import pickle
import warnings
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.nn.functional import all_gather
from torch.utils.checkpoint import checkpoint

import lightning_efficient as le
from benchmarks.activation_referee import peak_bytes
from lightning_efficient.compression import levels
from tests.activations.models import Block, Stack, next_random_numbers, seed
from tests.sharded import models as sharded
from tests.trainers import NAMESPACES, MemoryLogger, loader, make_trainer

WIDTH, ROWS, MIB = 16, 8, 2**20


class Hooks:
    """A batch has rows of tokens, of which the loss averages some."""

    def __init__(self, *middle):
        super().__init__()
        self.net = Stack(lambda: Block(*copy.deepcopy(middle), width=WIDTH))
        self.sizes = []  # of the real steps, since a rehearsal's entries are taken back

    def loss(self, batch):
        self.sizes.append(len(batch["x"]))
        logits = self.net(batch["x"].flatten(0, 1))
        return F.cross_entropy(logits.float(), batch["labels"].flatten())

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), on_epoch=True, batch_size=1, sync_dist=True)
        self.log("half", loss.new_ones((), dtype=torch.bfloat16), sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("validation", Hooks.loss(self, batch), batch_size=1, sync_dist=True)
        self.sizes.pop()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Model(Hooks, L.LightningModule):
    pass


def model_of(namespace, hooks=Hooks):
    return type("Model", (hooks, importlib.import_module(namespace).LightningModule), {})


def batches_of(count=5, length=4):
    generator = torch.Generator().manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    batches = []
    for index in range(count):
        shape = ROWS - index % 3, length
        labels = torch.randint(WIDTH, shape, generator=generator)
        labels[:, 1:][torch.rand(shape, generator=generator)[:, 1:] < 0.2 * (index % 4)] = -100
        batches.append({"x": torch.randn(*shape, WIDTH, generator=generator), "labels": labels})
    return batches


@contextmanager
def lines_said():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    loggers = [logging.getLogger(f"{each}.utilities.rank_zero") for each in NAMESPACES]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield lines
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
            logger.setLevel(logging.NOTSET)


def train(make, callbacks, batches=batches_of, others=list, **settings):
    seed()
    model, logger = make(), MemoryLogger()
    trainer = make_trainer(
        callbacks=[*callbacks, *others()], logger=logger, log_every_n_steps=1, **settings
    )
    trainer.fit(model, loader(batches()), loader(batches_of(2)))
    logs = {tag: values for tag, values in logger.history.items() if "/" not in tag}
    return model, (model.state_dict(), logs, trainer.global_step, next_random_numbers())


def compare(make=Model, *, aside=(), memory=None, exact=True, **settings):
    """Returns the model, after checking its training and which pieces said that they are off."""
    _, expected = train(make, [], **settings)
    with lines_said() as lines:
        model, actual = train(make, le.auto_callbacks(memory), **settings)
    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(actual, expected, **tolerance)
    ours = [line for line in lines if line.startswith("auto_callbacks")]
    if not dist.is_initialized():
        aside = {*aside, COMPRESSION}
    if model.global_rank == 0:
        assert sorted(line.split(".")[0].split()[-1] for line in ours) == sorted(aside), ours
    assert not any("\n" in line for line in ours)
    return model


@pytest.mark.sweep
@pytest.mark.parametrize("namespace", NAMESPACES)
@pytest.mark.parametrize("window", [3, 1])
def test_a_model_that_fits_trains_bit_for_bit_as_without(namespace, window):
    make = partial(model_of(namespace), nn.Dropout(0.2), nn.BatchNorm1d(4 * WIDTH))
    model = compare(make, namespace=namespace, accumulate_grad_batches=window, max_epochs=2)
    assert model.sizes == [len(batch["x"]) for batch in batches_of()] * 2
    assert "forward" not in vars(model.net.blocks[0])
    assert "training_step" not in vars(model.trainer.strategy)


class Manual(Model):
    def __init__(self, *middle):
        super().__init__(*middle)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class TakesIterator(Model):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class Searches(Model):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2)


class OwnBackward(Model):
    def backward(self, loss):
        loss.backward(retain_graph=True)
        loss.backward()


class ReadsTheGraph(Model):
    def on_before_backward(self, loss):
        torch.autograd.grad(loss, self.net.blocks[0].layers[0].weight, retain_graph=True)


class LeavesOut(Model):
    def training_step(self, batch, batch_idx):
        return None if batch_idx in (0, 3) else self.loss(batch)


class WithoutBlocks(Model):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(WIDTH, WIDTH)


class Lazy(Model):
    def __init__(self):
        super().__init__()
        self.net.blocks[0].layers[0] = nn.LazyLinear(4 * WIDTH)


class Reentrant(Model):
    def loss(self, batch):
        x = self.net.blocks[0](batch["x"])
        return checkpoint(self.net, x, use_reentrant=True).square().mean()


class Draws(Model):
    def __init__(self):
        super().__init__()
        self.factors = iter(range(1, 100))

    def loss(self, batch):
        return super().loss(batch) / next(self.factors)


class Compiled(Model):
    def __init__(self):
        super().__init__()
        self.net.compile(backend="eager")


def uncuttable(length=4):
    return [batch | {"table": torch.ones(3)} for batch in batches_of(3, length)]


BUDGET, SPLIT, COMPRESSION = "budget", "batches", "compression"
RUNS = {
    "manual": {"make": Manual, "aside": [SPLIT]},
    "dataloader_iter": {"make": TakesIterator, "aside": [BUDGET, SPLIT], "max_steps": 5},
    "LBFGS in a window": {"make": Searches, "accumulate_grad_batches": 2},
    "own backward": {"make": OwnBackward, "aside": [SPLIT]},
    "a hook reads the graph": {"make": ReadsTheGraph, "aside": [SPLIT]},
    "None": {"make": LeavesOut, "accumulate_grad_batches": 2},
    "no blocks": {"make": WithoutBlocks},
    "lazy": {"make": Lazy, "aside": [BUDGET]},
    "reentrant": {"make": Reentrant, "aside": [BUDGET]},
    "an iterator": {"make": Draws, "aside": [BUDGET]},
    "compiled": {"make": Compiled},
    "uncuttable": {"batches": uncuttable},
    "scheduler": {
        "others": lambda: [GradientAccumulationScheduler({0: 2, 1: 3})],
        "max_epochs": 2,
    },
    "bf16": {"precision": "bf16-mixed", "gradient_clip_val": 0.1, "num_sanity_val_steps": 1},
    "own accumulator": {"others": lambda: [le.GradientAccumulator(2)], "aside": [SPLIT]},
    "own blocks": {"others": lambda: [le.ActivationCheckpointing()], "aside": [BUDGET]},
    "own compression": {"others": lambda: [le.GradientCompression()], "aside": [COMPRESSION]},
}


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:.*(dataloader_iter|returned `None`|uninitialized|ambiguous)")
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler's own
@pytest.mark.parametrize("name", RUNS)
def test_it_refuses_no_run(name):
    torch.compiler.reset()
    compare(**RUNS[name])


@pytest.mark.slow
def test_a_host_of_unknown_memory_goes_without_a_budget(monkeypatch):
    def fail():
        raise ModuleNotFoundError("No module named 'psutil'")

    monkeypatch.setattr("lightning_efficient.activations.planner.capacity.available_on_host", fail)
    compare(aside=[BUDGET])


def test_the_steps_own_error_is_raised():
    class Fails(Model):
        def loss(self, batch):
            raise KeyError("the user's")

    with pytest.raises(KeyError, match="the user's"):
        train(Fails, le.auto_callbacks())


def test_a_wrong_argument_is_refused():
    with pytest.raises(ValueError, match="`device_memory=24` needs a unit"):
        le.auto_callbacks(24)


LONG = partial(batches_of, count=3, length=256)


@pytest.mark.slow
def test_a_model_that_does_not_fit_trains_alike_in_the_memory_given():
    settings = {"accumulate_grad_batches": 2, "batches": LONG}
    assert max(compare(memory=1.2 * MIB, exact=False, **settings).sizes) < ROWS - 2
    settings["batches"] = partial(list, LONG())
    assert peak_bytes(lambda: train(Model, le.auto_callbacks(1.2 * MIB), **settings)) < 1.2 * MIB
    assert peak_bytes(lambda: train(Model, [], **settings)) > 2 * MIB


@pytest.mark.slow
def test_a_long_batch_after_short_ones_is_planned_for():
    def batches():
        return [*batches_of(1) * 6, *LONG(count=1), *batches_of(1)]

    sizes = compare(memory=1.2 * MIB, exact=False, batches=batches).sizes
    assert [*sizes[:6], sum(sizes[6:-1]), sizes[-1]] == [ROWS] * 8 != sizes


@pytest.mark.slow
def test_a_budget_that_cannot_be_met_is_only_a_warning():
    with pytest.warns(UserWarning, match="goes on with the leanest plan"):
        assert set(compare(memory="10kB", exact=False).sizes) == {1}


class Unrepeatable(nn.Module):
    calls = 0  # on the class, where no rewinding finds it

    def forward(self, x):
        Unrepeatable.calls += 1
        return x + (x.detach() + Unrepeatable.calls).sin() * x * 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(leanest plan|ambiguous)")
def test_a_block_that_cannot_be_recomputed_is_found_before_a_real_step():
    batches = partial(uncuttable, length=256)
    compare(
        partial(Model, Unrepeatable()), memory=1.2 * MIB, batches=batches, aside=["recomputation"]
    )


class RunsOut(Model):
    """From its third batch on, as if another process had taken the memory."""

    is_tight = True

    def __init__(self):
        super().__init__()
        self.register_buffer("samples", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.samples += (size := len(batch["x"]))
        self.log("samples", float(size), on_step=False, on_epoch=True, reduce_fx="sum")
        loss = super().training_step(batch, batch_idx)
        if self.is_tight and batch_idx > 1 and size > 3:
            raise torch.OutOfMemoryError("out of memory")
        return loss


def recover(**settings):
    def make(is_tight):
        model = RunsOut()
        model.is_tight = is_tight and (not dist.is_initialized() or dist.get_rank() == 1)
        return model

    warnings.filterwarnings("ignore", ".*sync_dist=True")
    settings |= {"accumulate_grad_batches": 3, "batches": partial(LONG, count=5)}
    _, expected = train(partial(make, False), [], **settings)
    model, actual = train(partial(make, True), le.auto_callbacks(4 * MIB), **settings)
    torch.testing.assert_close(actual, expected)
    assert model.sizes[:2] == [ROWS, ROWS - 1]
    assert le.summary(model.trainer).get("micro_batch_size", 0) <= 3
    assert ("micro_batch_size" in le.summary(model.trainer)) == model.is_tight


@pytest.mark.slow
def test_a_batch_starts_over_in_parts_when_memory_runs_out_unforeseen():
    recover()


@pytest.mark.slow
def test_but_not_one_that_was_far_from_filling_it():
    with pytest.raises(torch.OutOfMemoryError, match="smaller `device_memory`"):
        train(RunsOut, le.auto_callbacks())


class ReadsGradients(Model):
    def training_step(self, batch, batch_idx):
        earlier = self.net.blocks[0].layers[0].weight.grad.norm() if batch_idx else 0
        return self.loss(batch) / (1 + 50 * earlier)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*leanest plan")
@pytest.mark.parametrize(("memory", "window"), [(None, 1), (1.2 * MIB, 1), ("10kB", 2)])
def test_a_step_that_reads_the_last_gradients_finds_them(memory, window):
    settings = {"batches": partial(LONG, count=5), "accumulate_grad_batches": window}
    compare(ReadsGradients, memory=memory, exact=False, **settings)


@pytest.mark.slow
def test_and_so_it_does_under_a_budget_of_ones_own():
    callback = le.ActivationCheckpointing(memory_budget="80%")
    expected, actual = (train(ReadsGradients, x, LONG)[1] for x in ([], [callback]))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*leanest plan")
def test_a_step_that_needs_its_whole_batch_gets_it():
    class Fixed(Model):
        def loss(self, batch):
            self.sizes.append(len(batch["x"]))
            return self.net(batch["x"].view(ROWS * 256, WIDTH)).square().mean()

    model = compare(Fixed, memory="10kB", batches=lambda: LONG(count=1) * 3, exact=False)
    assert model.sizes == [ROWS] * 3
    assert le.summary(model.trainer)["peak_mib"] < le.summary(model.trainer)["unwrapped_peak_mib"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Be aware that when using")
@pytest.mark.parametrize("first", [True, False])
def test_a_checkpoint_resumes_with_and_without(tmp_path, first):
    resume(tmp_path, first)


def resume(folder, first):
    def fit(is_on, epochs, **arguments):
        seed()
        trainer = make_trainer(callbacks=le.auto_callbacks() if is_on else [], max_epochs=epochs)
        trainer.fit(model := Model(), loader(batches_of()), loader(batches_of(1)), **arguments)
        return model

    fit(first, 1).trainer.save_checkpoint(path := folder / "saved.ckpt")
    expected = fit(False, 2).state_dict()
    for is_on in True, False:
        torch.testing.assert_close(fit(is_on, 2, ckpt_path=path).state_dict(), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(weights_only|LR finder|suggestion)")
def test_the_tuner_and_later_stages_find_what_they_would_without(tmp_path):
    def tune(callbacks):
        seed()
        model, trainer = Model(), make_trainer(callbacks=callbacks, default_root_dir=tmp_path)
        data = loader(batches_of()), loader(batches_of(1))
        found = Tuner(trainer).lr_find(model, *data, num_training=25, update_attr=False)
        trainer.fit(model, *data)
        pickle.dumps(callbacks)
        return found.results, model.state_dict(), trainer.validate(model, data[1], verbose=False)

    torch.testing.assert_close(tune(le.auto_callbacks()), tune([]))


class RegistersHook(Model):
    def on_train_start(self):
        self.trainer.strategy.model.register_comm_hook(None, allreduce_hook)


class OwnScaler(Manual):
    def on_fit_start(self):
        self.scaler = torch.amp.GradScaler("cpu")

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.scaler.scale(self.loss(batch)))
        self.scaler.step(self.optimizers())
        self.scaler.update()


class Gathers(Model):
    def loss(self, batch):
        self.sizes.append(len(batch["x"]))
        own = self.net(batch["x"]).mean(1)
        return (own @ torch.cat(all_gather(own)).T).logsumexp(1).mean()


class GathersLater(Model):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if batch_idx == 1:
            self.trainer.strategy.barrier()
            self.log("all", self.all_gather(loss.detach()).sum(), batch_size=1)
        return loss


class Synchronizes(nn.Module):
    def forward(self, x):
        dist.all_reduce(mean := x.detach().mean())
        return x - mean


def on_ranks(name):
    warnings.filterwarnings("ignore", ".*(leanest plan|find_unused_parameters|all_gather)")
    tight = 1.3 * MIB if dist.get_rank() else None  # so one rank splits, and the other does not
    if name in NAMESPACES:
        make = partial(model_of(name), nn.BatchNorm1d(4 * WIDTH))
        compare(make, namespace=name, accumulate_grad_batches=2, max_epochs=2)
    elif name == "past the choice of a level":
        with patch.object(levels, "hides_dense", lambda *_: True):  # however busy the host is
            model = compare(batches=partial(batches_of, 14))
        assert model.trainer.callbacks[2].state._levels.is_dense_for_good
    elif name == "one rank splits":
        model = compare(memory=tight, batches=LONG, exact=False, accumulate_grad_batches=2)
        assert (max(model.sizes) < ROWS) == bool(tight)
    elif name == "out of memory":
        recover(ddp={"find_unused_parameters": True})
    elif name == "the step communicates":
        assert min(compare(Gathers, memory=tight, batches=LONG).sizes) == ROWS - 2
    elif name == "it communicates later":
        model = compare(GathersLater, memory=tight, batches=LONG, exact=False)
        assert (model.sizes[0] < ROWS, model.sizes[-2:]) == (bool(tight), [ROWS - 1, ROWS - 2])
    elif name == "a block communicates":
        compare(partial(Model, Synchronizes()), memory=tight, batches=LONG)
    elif name == "static graph":
        compare(ddp={"static_graph": True}, aside=[SPLIT])
    elif name == "a later hook":
        compare(RegistersHook, aside=[COMPRESSION])
    elif name == "the strategy's hook":
        compare(ddp={"ddp_comm_hook": allreduce_hook}, aside=[COMPRESSION])
    elif name == "LBFGS":
        compare(Searches, batches=lambda: batches_of(2), aside=[COMPRESSION])
    elif name == "manual":
        assert le.summary(compare(Manual, aside=[SPLIT]).trainer)["dense_mib"] > 0
    elif name == "local steps":
        compare(others=lambda: [le.UpdateCompression(sync_every=2)], aside=[COMPRESSION])
    else:
        compare(OwnScaler, aside=[SPLIT, COMPRESSION])


ON_RANKS = (
    *NAMESPACES,
    *("one rank splits", "out of memory", "the step communicates", "a block communicates"),
    *("static graph", "a later hook", "the strategy's hook", "LBFGS", "manual", "own scaler"),
    *("local steps", "past the choice of a level", "it communicates later"),
)


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_RANKS)
def test_under_ddp(ranks, name):
    ranks(2).run(on_ranks, name)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Be aware that when using")
def test_a_checkpoint_of_several_ranks_resumes_with_and_without(ranks, tmp_path):
    ranks(2).run(resume, tmp_path, True)


class ShardedHooks(sharded.ShardedHooks):
    def __init__(self, shape, hides_count):
        super().__init__(shape)
        self.hides_count, self.sizes = hides_count, []

    def training_step(self, batch, batch_idx):
        self.sizes.append(len(batch["inputs"]))
        labels = batch["targets" if self.hides_count else "labels"]
        return self.network({"inputs": batch["inputs"], "labels": labels})

    def validation_step(self, batch, batch_idx):
        self.log("validation", self.training_step(batch, batch_idx), batch_size=1, sync_dist=True)
        self.sizes.pop()


def on_shards(shape, memory, hides_count=False, namespace=NAMESPACES[0]):
    warnings.filterwarnings("ignore", ".*leanest plan")
    batches = [sharded.batch_of(index, dist.get_rank(), 3 - index % 2) for index in range(3)]
    if hides_count:  # so that no part's share is known beforehand
        batches = [{"inputs": each["inputs"], "targets": each["labels"]} for each in batches]

    def fit(callbacks):
        settings = {"namespace": namespace, "accumulate_grad_batches": 2}
        trainer = sharded.sharded_trainer(callbacks=callbacks, **settings)
        model = model_of(namespace, ShardedHooks)(shape, hides_count)
        trainer.fit(model, loader(batches), loader(batches[:2]))
        return (sharded.weights_of(model), trainer.callback_metrics["validation"]), model.sizes

    (expected, whole), (actual, sizes) = fit([]), fit(le.auto_callbacks(memory))
    is_split = memory is not None and not hides_count
    assert (sizes != whole) == is_split, sizes
    torch.testing.assert_close(actual, expected, **{} if memory else {"rtol": 0, "atol": 0})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        (sharded.SHARDS, [None]),
        (sharded.SHARDS, ["2kB"]),
        (sharded.SHARDS, ["2kB", True]),
        (sharded.HYBRID, ["2kB"]),
        (sharded.SHARDS, [None, False, NAMESPACES[-1]]),
        (sharded.SHARDS, ["2kB", False, NAMESPACES[-1]]),
    ],
    ids=["fits", "split", "cannot split", "split on 2x2", "standalone", "standalone, split"],
)
def test_under_fsdp2(ranks, shape, settings):
    sharded.run(ranks, shape, on_shards, *settings)


def changing_over(path, first, second):
    kinds = {"auto": le.auto_callbacks, "own": lambda: [le.GradientCompression(level="sparse")]}
    callbacks = [each for name in first for each in kinds[name]()]
    trainer = make_trainer(callbacks=callbacks, limit_val_batches=0)
    with patch.multiple(levels, hides_dense=lambda *_: False, level_for=lambda *_: "sparse"):
        trainer.fit(Model(), loader(batches_of(20)))  # as on a slow link
    trainer.save_checkpoint(path)
    norms, later = [], [each for name in second for each in kinds[name]()]

    class Resumed(Model):
        def on_before_zero_grad(self, optimizer):
            norms.append(later[-1].state.residual_norm())

    resumed = make_trainer(callbacks=later, max_epochs=2, limit_val_batches=0)
    resumed.fit(Resumed(), loader(batches_of(1)), ckpt_path=path)
    assert norms == [pytest.approx(callbacks[-1].state.residual_norm())]
    assert norms[0] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"), [(["auto"], ["auto", "own"]), (["own"], ["auto"]), (["auto"], ["own"])]
)
def test_the_residual_passes_to_and_from_a_compression_of_ones_own(ranks, tmp_path, first, second):
    ranks(2).run(changing_over, tmp_path / "last.ckpt", first, second)


@pytest.mark.slow
def test_a_budget_that_cannot_be_met_names_the_peak_of_the_plan_in_force():
    callbacks = le.auto_callbacks("400KiB")
    with pytest.warns(UserWarning, match="smallest reachable peak") as caught:
        train(partial(Model, nn.BatchNorm1d(4 * WIDTH)), callbacks, lambda: batches_of(1, 64))
    (message,) = (str(each.message) for each in caught if "reachable" in str(each.message))
    assert f"({callbacks[0].plan.measured_peak} bytes" in message
    assert "BatchNorm" in message
