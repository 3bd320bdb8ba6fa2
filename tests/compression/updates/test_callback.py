"""``UpdateCompression`` in a real Trainer, alone and with the other pieces."""

import copy
import importlib
import pickle
import random
import re
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import callbacks
from torch import nn
from torch.testing import assert_close

import lightning_efficient as le
from tests.compression.updates.models import (
    PLAIN_AVERAGING,
    Module,
    Steps,
    adamw,
    assert_all_equal,
    batch,
    counted_collectives,
    flat,
    local_sgd,
    loss_of,
    network,
    sgd,
)
from tests.trainers import NAMESPACES, MemoryLogger, loader, make_trainer

FIXTURES = Path(__file__).parents[2] / "fixtures"


def fit_in(namespace):
    class Own(importlib.import_module(namespace).LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, data):
            return loss_of(self.network, data)

        def configure_optimizers(self):
            return adamw(self.parameters())

    callback = le.UpdateCompression(sync_every=4, **PLAIN_AVERAGING)
    make_trainer(namespace=namespace, callbacks=[callback]).fit(module := Own(), Steps(10))
    return flat(module)


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_plain_averaging_is_local_sgd(ranks, namespace):
    weights = ranks(2).run(fit_in, namespace)
    assert_all_equal(weights)
    assert_close(weights[0], local_sgd(2, 10, 4))


class Both:
    """Muon for the matrices and AdamW for the rest, as one optimizer for ``local_sgd``."""

    def __init__(self, parameters):
        parameters = list(parameters)
        matrices = torch.optim.Muon([each for each in parameters if each.ndim == 2], lr=0.01)
        self.optimizers = [matrices, adamw([each for each in parameters if each.ndim == 1])]

    def zero_grad(self):
        for each in self.optimizers:
            each.zero_grad()

    def step(self):
        for each in self.optimizers:
            each.step()


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, data):
        self.zero_grad()
        self.manual_backward(loss_of(self.network, data))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return Both(self.parameters()).optimizers


def fit_manually():
    callback = le.UpdateCompression(sync_every=4, **PLAIN_AVERAGING)
    make_trainer(callbacks=[callback], limit_val_batches=0).fit(module := Manual(), Steps(6))
    return flat(module)


def test_several_optimizers_in_manual_optimization(ranks):
    # Muon rounds to bfloat16, which can turn a last bit into a larger difference.
    assert_close(ranks(2).run(fit_manually)[1], local_sgd(2, 6, 4, Both), atol=2e-4, rtol=0)


class Adversaries(Module):
    """The second optimizer's graph is built before the first one steps."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.critic = False, nn.Linear(3, 1)

    def training_step(self, data):
        critic, generator = self.optimizers()
        made = self.network(data[0])
        for optimizer, loss in (
            (critic, lambda: -self.critic(made.detach())),
            (
                generator,
                lambda: self.critic(made),
            ),
        ):
            optimizer.zero_grad()
            self.manual_backward(loss().mean())
            optimizer.step()

    def configure_optimizers(self):
        return adamw(self.critic.parameters()), sgd(self.network.parameters())


def fit_adversaries():
    trainer = make_trainer(callbacks=[le.UpdateCompression(sync_every=2)], limit_val_batches=0)
    trainer.fit(module := Adversaries(), Steps(5))
    return flat(module)


def test_an_exchange_leaves_the_other_optimizers_graph_intact(ranks):
    assert_all_equal(ranks(2).run(fit_adversaries))


class Counting(L.Callback):
    """Counts collectives from the start of each batch to its end."""

    def __init__(self):
        self.counts = []

    def on_train_batch_start(self, *_):
        self.context = counted_collectives()
        self.seen = self.context.__enter__()

    def on_train_batch_end(self, *_):
        self.context.__exit__(None, None, None)
        self.counts.append(len(self.seen))


BAD = (1, 1), (0, 8)


def window_by_hand(model, optimizer, step, rank):
    if any((rank, each) in BAD for each in (2 * step, 2 * step + 1)):
        return
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        losses = [loss_of(model, batch(2 * step + each, rank)) for each in (0, 1)]
    (sum(losses) / 2).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()


def fit_with_all_pieces():
    counting, plugin = Counting(), le.LossScalingPrecision("bf16-mixed")
    pieces = [
        le.UpdateCompression(sync_every=3, **PLAIN_AVERAGING),
        le.GradientAccumulator(2, weight="samples"),
        le.ActivationCheckpointing(nn.Sequential),
        counting,
    ]
    trainer = make_trainer(
        callbacks=pieces,
        plugins=[plugin],
        gradient_clip_val=0.5,
        limit_val_batches=0,
        logger=MemoryLogger(),
        log_every_n_steps=1,
    )
    trainer.fit(module := Module(sgd, bad=BAD), Steps(12))
    return flat(module), counting.counts, plugin.skipped_steps


def test_each_rank_weighs_clips_and_skips_its_own_window(ranks):
    weights, counts, skips = zip(*ranks(3).run(fit_with_all_pieces), strict=True)
    assert counts == ([0, 0, 0, 0, 0, 4] * 2,) * 3
    assert skips == (1, 1, 0)
    assert_close(weights[0], local_sgd(3, 6, 3, sgd, window_by_hand), atol=2e-4, rtol=0)


class Dropping(Module):
    def training_step(self, data):
        loss = super().training_step(data)
        return None if loss.isnan() else loss


def fit_with_empty_windows():
    pieces = [le.UpdateCompression(sync_every=2, **PLAIN_AVERAGING), le.GradientAccumulator(1)]
    trainer = make_trainer(callbacks=pieces, limit_val_batches=0)
    trainer.fit(module := Dropping(bad=[(1, 1), (0, 2)]), Steps(6))
    return flat(module)


def step_unless_dropped(model, optimizer, step, rank):
    if (rank, step) not in [(1, 1), (0, 2)]:
        optimizer.zero_grad()
        loss_of(model, batch(step, rank)).backward()
        optimizer.step()


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_window_that_is_empty_on_one_rank_still_counts(ranks):
    weights = ranks(2).run(fit_with_empty_windows)[0]
    assert_close(weights, local_sgd(2, 6, 2, step=step_unless_dropped))


def fail_on_one_rank():
    plugin = le.LossScalingPrecision("bf16-mixed", max_consecutive_skips=1)
    trainer = make_trainer(
        callbacks=[le.UpdateCompression()], plugins=[plugin], limit_val_batches=0
    )
    with pytest.raises(le.LossScaleError, match="On rank 1: 2 steps in a row"):
        trainer.fit(Module(bad=[(1, 2), (1, 3)]), Steps(20))
    return trainer.global_step


def test_loss_scale_error_ends_all_ranks(ranks):
    assert ranks(2).run(fail_on_one_rank) == [7, 7]


class Reader(L.Callback):
    def __init__(self):
        self.seen = []

    def on_validation_start(self, trainer, module):
        self.seen.append(flat(module))

    on_train_end = on_validation_start


def use_weights(averaging, folder):
    reader, module = Reader(), Module(norm=True)
    saver = callbacks.ModelCheckpoint(folder, "last", every_n_train_steps=7, save_weights_only=True)
    pieces = [reader, *([averaging()] if averaging else []), le.UpdateCompression(), saver]
    trainer = make_trainer(
        callbacks=pieces,
        max_epochs=3,
        val_check_interval=1.0 if averaging else 7,
        num_sanity_val_steps=1,
        enable_checkpointing=True,
    )
    trainer.fit(module, Steps(7), loader([0]))
    state = torch.cat([each.flatten() for each in module.state_dict().values()])
    saved = torch.load(saver.best_model_path)["state_dict"]
    seen = torch.cat([*reader.seen, *module.validated, state])
    return seen, module.validated, torch.cat([each.flatten() for each in saved.values()])


AVERAGERS = [None, partial(callbacks.StochasticWeightAveraging, 0.01, swa_epoch_start=2)]
if hasattr(callbacks, "WeightAveraging"):
    AVERAGERS += [partial(callbacks.EMAWeightAveraging, decay=0.5, use_buffers=False)]


@pytest.mark.parametrize("averaging", AVERAGERS)
def test_all_ranks_use_the_same_weights_and_buffers(ranks, averaging, tmp_path):
    seen, validated, saved = zip(*ranks(3).run(use_weights, averaging, tmp_path), strict=True)
    assert_all_equal(seen)
    assert not torch.equal(validated[0][1], validated[0][2])
    assert averaging or torch.equal(saved[0], validated[0][-1])


def count_bytes(validate_every):
    logger = MemoryLogger()
    callback = le.UpdateCompression(le.TargetDensityThreshold(0.2), measure_link=False)
    trainer = make_trainer(
        callbacks=[callback], logger=logger, log_every_n_steps=4, val_check_interval=validate_every
    )
    trainer.fit(Module(), Steps(32), loader([0]))
    return logger.history, callback.handle.sent_bytes, callback.handle.dense_bytes


def test_tags_and_the_bytes_of_validation(ranks):
    history, rarely, dense = ranks(2).run(count_bytes, 32)[0]
    assert dense == 32 * 4 * len(flat(network()))
    tags = "threshold", "density", "ratio", "sent_mib", "residual_norm"
    assert set(history) == {f"compression/{tag}" for tag in tags}
    assert history["compression/density"][27] == pytest.approx(0.2, rel=0.1)
    assert history["compression/ratio"][27] == pytest.approx(dense / rarely, rel=0.3)
    assert history["compression/sent_mib"][27] == pytest.approx(rarely / 32 / 2**20, rel=0.3)
    assert rarely < ranks(2).run(count_bytes, 4)[0][1] < 2 * rarely


class Saver(L.Callback):
    def __init__(self, folder, batches):
        self.folder, self.batches = folder, batches

    def on_train_batch_end(self, trainer, module, outputs, data, index):
        if (step := int(data[-1][0])) in self.batches:
            trainer.save_checkpoint(self.folder / f"{step}.ckpt")


def run_events(seed, folder, resume=False):
    """Overflows on single ranks, and two saves at any point of a window or an exchange."""
    draw = random.Random(seed)
    bad = [(draw.randrange(dist.get_world_size()), draw.randrange(16)) for _ in range(3)]
    saves, every = sorted(draw.sample(range(1, 14), 2)), draw.randint(1, 4)
    pieces = [
        le.UpdateCompression(sync_every=every, overlap=draw.randint(0, every)),
        le.GradientAccumulator(draw.randint(1, 3), weight="samples"),
        Saver(folder / "resumed" if resume else folder, saves),
    ]
    draw.shuffle(pieces)
    plugin = le.LossScalingPrecision(init_scale=64, growth_interval=3)
    module = Module(draw.choice([adamw, sgd]), norm=True, bad=bad, scheduled=True)
    trainer = make_trainer(callbacks=pieces, plugins=[plugin], limit_val_batches=0)
    trainer.fit(module, Steps(16), ckpt_path=folder / f"{saves[0]}.ckpt" if resume else None)
    return module.state_dict()


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(8))
def test_any_sequence_resumes_bit_for_bit(ranks, seed, tmp_path):
    group = ranks(2 + seed % 2)
    expected = group.run(run_events, seed, tmp_path)[0]
    assert all(each.isfinite().all() for each in expected.values())
    for resumed in group.run(run_events, seed, tmp_path, resume=True):
        assert_close(resumed, expected, atol=0, rtol=0)


def resume_fixture(path, steps, folder):
    trainer = make_trainer(
        callbacks=[le.UpdateCompression()], limit_val_batches=0, max_steps=steps, max_epochs=2
    )
    trainer.fit(Module(), Steps(20), ckpt_path=path)
    trainer.save_checkpoint(folder / "again.ckpt")
    return torch.load(folder / "again.ckpt")["callbacks"]["UpdateCompression"]["optimizers"][0]


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_format_opens_on_any_number_of_ranks(ranks, tmp_path, version):
    path = FIXTURES / f"updates_{version}.ckpt"
    (saved,) = torch.load(path)["callbacks"]["UpdateCompression"]["optimizers"]
    assert saved["steps"] == 11
    alone = resume_fixture(path, 11, tmp_path)
    for state in (alone, *(ranks(n).run(resume_fixture, path, 11, tmp_path)[0] for n in (2, 3))):
        for name, residual in saved["residual"].items():
            assert_close(state["residual"][name] * state["outer_lr"], residual * saved["outer_lr"])
    assert ranks(2).run(resume_fixture, path, 15, tmp_path)[0]["steps"] == 15


class Crash(L.Callback):
    def __init__(self, updates):
        self.updates = updates

    def on_train_batch_end(self, trainer, module, outputs, data, index):
        if index == 8:  # with an exchange under way
            with self.updates.handle.shared_weights():
                self.shared = copy.deepcopy(module.state_dict())
            raise ArithmeticError

    def on_exception(self, trainer, module, exception):
        if trainer.is_global_zero:
            self.saved = self.updates.state_dict()


def crash():
    crasher = Crash(callback := le.UpdateCompression(sync_every=4))
    trainer, module = make_trainer(callbacks=[crasher, callback], limit_val_batches=0), Module()
    with pytest.raises(ArithmeticError):
        trainer.fit(module, Steps(20))
    assert_close(module.state_dict(), crasher.shared, atol=0, rtol=0)
    patched = vars(trainer).keys() | vars(trainer.fit_loop).keys() | vars(trainer.strategy).keys()
    assert patched.isdisjoint({"save_checkpoint", "on_run_end", "optimizer_step"})
    return flat(module), getattr(crasher, "saved", None)


@pytest.mark.filterwarnings("ignore:This checkpoint is written without the other ranks")
def test_an_exception_leaves_the_shared_weights_and_a_state_that_one_rank_can_save(ranks):
    weights, states = zip(*ranks(2).run(crash), strict=True)
    assert_all_equal(weights)
    assert states[0]["optimizers"][0]["steps"] == 9


def fit_twice(stop):
    callback, module = le.UpdateCompression(sync_every=2, overlap=False), Module(build=plain_sgd)
    for steps in (range(stop), range(stop, 8)) if stop else [range(8)]:
        data = [(*batch(step), [step]) for step in steps]
        make_trainer(callbacks=[callback], limit_val_batches=0).fit(module, loader(data))
    return flat(module), repr(pickle.loads(pickle.dumps(callback)))


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05)


def test_a_second_fit_continues_the_first(ranks):
    (once, text), (twice, _) = ranks(2).run(fit_twice, 0)[0], ranks(2).run(fit_twice, 4)[0]
    assert_close(twice, once)
    assert "sync_every=2" in text


def fit_again(change):
    """With a rate of zero, so that only an old residual could move the weights."""
    callback, module = le.UpdateCompression(sync_every=2), Module()
    make_trainer(callbacks=[callback], limit_val_batches=0).fit(module, Steps(5))
    if change == "frozen":
        module.network[0].requires_grad_(False)
    elif change == "reloaded":
        module.network[0].load_state_dict(network()[0].state_dict())
    else:
        module.network[0] = network()[0]
    before, module.build = copy.deepcopy(module.network), partial(torch.optim.SGD, lr=0)
    make_trainer(callbacks=[callback], limit_val_batches=0).fit(module, Steps(5))
    return [torch.equal(flat(before[index]), flat(module.network[index])) for index in (0, 3)]


@pytest.mark.parametrize("change", ["frozen", "reloaded", "replaced"])
def test_a_second_fit_leaves_no_residual_on_a_layer_that_has_changed(ranks, change):
    assert ranks(2).run(fit_again, change) == [[True, False]] * 2


def prune():
    pruning = callbacks.ModelPruning("l1_unstructured", amount=0.3, make_pruning_permanent=False)
    pieces, module = [pruning, le.UpdateCompression()], Module()
    make_trainer(callbacks=pieces, limit_val_batches=0, max_epochs=2).fit(module, Steps(5))
    return module.network[0].weight_mask.unique().tolist()


def test_all_ranks_prune_the_same_weights(ranks):
    assert ranks(2).run(prune) == [[0, 1]] * 2


class Zero(Module):
    def configure_optimizers(self):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW)


def refuse(case, words):
    pieces, module = [le.UpdateCompression()], Zero() if case == "zero" else Module(norm=True)
    if case == "gradients":
        pieces.append(le.GradientCompression())
    elif case == "twice":
        pieces.append(type("Other", (le.UpdateCompression,), {})())
    elif case == "settings":
        pieces = [le.UpdateCompression(sync_every=4 + dist.get_rank())]
    if case == "norm":  # which DDP itself takes only on a GPU
        nn.SyncBatchNorm.convert_sync_batchnorm(module)
        call = partial(le.compress_updates, module, adamw(module.parameters()))
    elif case.startswith("plain"):
        model, optimizer = nn.parallel.DistributedDataParallel(module), adamw(module.parameters())
        first, second = [le.compress_updates, le.compress_gradients][
            :: 1 if "updates" in case else -1
        ]
        first(model, optimizer)
        call = partial(second, model, optimizer)
    else:
        call = partial(make_trainer(callbacks=pieces, limit_val_batches=0).fit, module, Steps(2))
    with pytest.raises(ValueError, match=re.escape(words)):
        call()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("gradients", "GradientCompression would do nothing"),
        ("plain gradients first", "GradientCompression would do nothing"),
        ("plain updates first", "This model's updates are compressed"),
        ("zero", "ZeroRedundancyOptimizer"),
        ("norm", "SyncBatchNorm ('network.1')"),
        ("twice", "more than one"),
        ("settings", "`sync_every` is 4 on rank 0 and 5 on rank 1"),
    ],
)
def test_what_cannot_work_is_refused_by_name(ranks, case, words):
    ranks(2).run(refuse, case, words)


@pytest.mark.parametrize(
    "bad",
    [
        {"sync_every": 0},
        {"sync_every": 2.5},
        {"outer_lr": 0},
        {"outer_momentum": 1},
        {"overlap": 9},
        {"overlap": "false"},
        {"threshold": "1%"},
        {"momentum": 0.9},
    ],
)
def test_a_bad_argument_is_named(bad):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(bad))}"):
        le.UpdateCompression(**bad)
