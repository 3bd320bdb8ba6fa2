"""``GradientCompression`` in a real Trainer."""

import copy
import gc
import logging
import os
import pickle

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lightning_efficient import (
    GradientAccumulator,
    GradientCompression,
    LossScalingPrecision,
    TargetDensityThreshold,
)
from tests.compression.probe import Probe, assert_replicated, mean
from tests.ranks import Ranks
from tests.simulated_device import make_simulated_trainer
from tests.trainers import MemoryLogger, loader, make_trainer


class Descent(L.LightningModule):
    """By plain SGD at a rate of 1, the weights are minus the sum of the applied gradients."""

    def __init__(self, optimizer=torch.optim.SGD, overflow_at=None, **settings):
        super().__init__()
        self.probe = Probe()
        self.unoptimized = nn.Parameter(torch.zeros(3))
        self.optimizer_class, self.settings = optimizer, {"lr": 1.0} | settings
        self.overflow_at = overflow_at

    def training_step(self, step):
        gradients = self.probe.draw(step, self.global_rank)
        if (step, self.global_rank) == self.overflow_at:
            gradients[1][0] = torch.inf
        return self.probe(gradients).float() + 0 * self.unoptimized.sum()

    def configure_optimizers(self):
        return self.optimizer_class(self.probe.weights.parameters(), **self.settings)

    def given(self, steps):
        return sum(self.probe.draw(step, self.global_rank)[0] for step in steps)


def fit(model, steps, *callbacks, ckpt_path=None, **settings):
    settings = {"ddp": {"bucket_cap_mb": 0.002}} | settings
    trainer = make_trainer(callbacks=list(callbacks), **settings)
    trainer.fit(model, loader(list(steps)), ckpt_path=ckpt_path)
    return trainer


def assert_conserved(model, compression, expected):
    residual = compression.state_dict()["residual"]["probe.tied"]
    assert residual.any()
    torch.testing.assert_close(residual - model.probe.tied.detach(), expected, rtol=0, atol=2e-5)
    assert_replicated(model.probe.tied.detach())


def with_scaling_and_weighted_windows(stock):
    rank, scaling = dist.get_rank(), {"init_scale": 8.0, "growth_interval": 2}
    plugin = LossScalingPrecision(**scaling)
    if stock:
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", **scaling))
    model, compression = Descent(overflow_at=(7, 1)), GradientCompression()

    def weight(step):
        return (step + 3 * rank) % 5 * (step != 7) + (step == 7)

    fit(model, range(20), compression, GradientAccumulator(3, weight=weight), plugins=plugin)
    expected = 0
    for window in [range(start, min(start + 3, 20)) for start in range(0, 20, 3) if start != 6]:
        total = mean(torch.tensor(float(sum(map(weight, window)))))
        expected += mean(sum(weight(step) * model.given([step]) for step in window)) / total
    assert_conserved(model, compression, expected)
    if not stock:
        assert plugin.statistics().most_overflowed == (("probe.weights.1", 1),)


@pytest.mark.sweep
@pytest.mark.parametrize(("world_size", "stock"), [(2, False), (2, True), (3, False)])
def test_conserved_under_scaling_and_weighted_windows(ranks, world_size, stock):
    ranks(world_size).run(with_scaling_and_weighted_windows, stock)


def overflow_while_warming_up():
    model, compression = Descent(), GradientCompression(warmup_steps=3)
    poison = iter([1, torch.inf, *[1] * 6])
    model.unoptimized.register_hook(lambda gradient: gradient * next(poison))
    fit(model, range(8), compression, plugins=LossScalingPrecision(init_scale=4))
    return compression.state.steps, compression.state.last_step.density < 0.5


def test_an_overflow_outside_the_optimizer_does_not_prolong_the_warm_up(ranks):
    assert ranks(2).run(overflow_while_warming_up)[0] == (7, True)


def fit_twice():
    model, compression = Descent(), GradientCompression()
    trainer = fit(model, range(5), compression)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, loader(list(range(5))))
    fit(model, range(5, 9), compression)
    assert_conserved(model, compression, mean(model.given([*range(5), *range(9)])))
    other = Descent()
    fit(other, range(3), compression)
    assert_conserved(other, compression, mean(other.given(range(3))))
    assert pickle.loads(pickle.dumps(compression)).state is None


def test_a_second_fit_continues_the_same_model_only(ranks):
    ranks(2).run(fit_twice)


def first_epoch(path, compress):
    model = Descent()
    fit(model, range(6), *[GradientCompression()] * compress).save_checkpoint(path)
    return mean(model.given(range(6)))


def later_epoch(path, epochs, earlier):
    model, compression = Descent(), GradientCompression()
    fit(model, range(6), compression, ckpt_path=path, max_epochs=epochs)
    assert_conserved(model, compression, earlier + mean(model.given(range(6))))


def test_resume_on_other_ranks_even_by_way_of_one_device(ranks, tmp_path, caplog):
    first, second = tmp_path / "first.ckpt", tmp_path / "second.ckpt"
    earlier = ranks(2).run(first_epoch, first, True)[0]
    ranks(3).run(later_epoch, first, 2, earlier)

    model = Descent()
    with caplog.at_level(logging.INFO):
        trainer = fit(model, range(6), GradientCompression(), ckpt_path=first, max_epochs=2)
    assert caplog.text.count("nothing to do on a single device") == 1
    trainer.save_checkpoint(second)
    ranks(2).run(later_epoch, second, 3, earlier + model.given(range(6)))


def test_a_checkpoint_without_compression_starts_clean(ranks, tmp_path):
    earlier = ranks(2).run(first_epoch, tmp_path / "dense.ckpt", False)[0]
    ranks(2).run(later_epoch, tmp_path / "dense.ckpt", 2, earlier)


class Interrupted(Descent):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 3 and self.global_rank == 0:
            raise KeyError("failure")


class ExitAfterSaving(OnExceptionCheckpoint):
    """Lightning's barrier after a save would wait for the rank that did not fail."""

    def on_exception(self, trainer, *args):
        trainer.strategy.barrier = lambda *_: None
        with pytest.warns(UserWarning, match="lacks their compression residuals"):
            super().on_exception(trainer, *args)
        os._exit(0)


def interrupt_one_rank(folder):
    model = Interrupted()
    saver = ExitAfterSaving(folder, "interrupted")
    if dist.get_rank() == 1:
        saver.on_exception = lambda *_: None
    with pytest.raises(RuntimeError):
        fit(model, range(9), GradientCompression(), saver, enable_checkpointing=True)


@pytest.mark.filterwarnings("ignore:.*was called without a model", "ignore:.*no last checkpoint")
def test_a_save_after_one_rank_fails_writes_its_file(tmp_path):
    group = Ranks(2)
    try:
        group.run(interrupt_one_rank, tmp_path, may_die=[0], timeout=60)
    finally:
        group.close()
    saved = torch.load(tmp_path / "interrupted.ckpt", weights_only=True)
    assert saved["callbacks"]["GradientCompression"]["residual"]["probe.tied"].any()


class Cycled(Descent):
    def configure_optimizers(self):
        weights = list(self.probe.weights)
        groups = [{"params": weights[:1]}, {"params": weights[1:], "betas": (0.8, 0.9)}]
        optimizer = self.optimizer_class(groups)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
        self.betas = []
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def training_step(self, step):
        self.betas.append([group["betas"] for group in self.optimizers().param_groups])
        return super().training_step(step)


class Subclass(torch.optim.AdamW):
    pass


def momentum_run(folder, optimizer, plugin, settings):
    model, messages = Cycled(optimizer), []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    callbacks = [] if settings is None else [GradientCompression(**settings)]
    trainer = fit(model, range(8), *callbacks, plugins=plugin)
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)
    trainer.save_checkpoint(folder / "last.ckpt")
    saved = torch.load(folder / "last.ckpt", weights_only=True)["optimizer_states"][0]
    weight = model.probe.tied
    without_momentum = torch.equal(trainer.optimizers[0].state[weight]["exp_avg"], weight.grad)
    said = sum("momentum='auto'" in message for message in messages)
    return (model.betas, saved["param_groups"]), weight.detach(), without_momentum, said


@pytest.mark.parametrize("plugin", [None, LossScalingPrecision(init_scale=4)])
def test_auto_momentum_acts_only_inside_the_update(ranks, tmp_path, plugin):
    def run(settings, optimizer=torch.optim.AdamW):
        return ranks(2).run(momentum_run, tmp_path, optimizer, plugin, settings)[0]

    users_values, dense_weight, *_ = run(None)
    auto = run({})
    assert (auto[0], *auto[2:]) == (users_values, True, 1)
    assert run({"momentum": "keep"})[2:] == (False, 0)
    assert run({}, Subclass)[2:] == (True, 1)
    assert torch.equal(run({"threshold": 0, "encoding": "float32"})[1], dense_weight)


def chosen_relative(optimizer):
    compression = GradientCompression()
    fit(Descent(optimizer), range(1), compression)
    return compression.state.settings.relative


def test_the_optimizer_decides_between_relative_and_absolute(ranks):
    assert ranks(2).run(chosen_relative, torch.optim.AdamW) == [True, True]
    assert ranks(2).run(chosen_relative, torch.optim.SGD) == [False, False]


class Resets(Descent):
    resets = False

    def on_train_start(self):
        for weight in self.probe.weights if self.resets else ():
            weight.data.zero_()


def fit_after_a_reset():
    model, compression = Resets(), GradientCompression()
    fit(model, range(5), compression)
    first, model.resets = model.probe.tied.detach().clone(), True
    fit(model, range(5), compression)
    assert torch.equal(model.probe.tied, first)


def test_a_second_fit_after_a_reset_repeats_the_first(ranks):
    ranks(2).run(fit_after_a_reset)


def on_the_device():
    """Without parameters and gradients: leaving this device makes new ones, unlike leaving CUDA."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    weights = {id(t) for each in tensors if type(each) is nn.Parameter for t in (each, each.grad)}
    return sum(each.nbytes for each in tensors if not each.is_cpu and id(each) not in weights)


def leave_the_device():
    model, compression, before = Descent(torch.optim.AdamW), GradientCompression(), on_the_device()
    model.register_buffer("table", torch.ones(1000))
    del model.probe.tied  # moving to this device unties it
    trainer = make_simulated_trainer(callbacks=[compression])
    trainer.fit(model, loader([0, 1, 2]))
    trainer.optimizers[0].state.clear()
    assert on_the_device() == before
    own = compression.state.residuals()["probe.weights.0"].clone()
    torch.testing.assert_close(compression.state_dict()["residual"]["probe.weights.0"], mean(own))
    assert own.any()


def test_nothing_stays_on_the_device_after_fit(simulated):
    simulated(2).run(leave_the_device)


class DropsAGradient(L.Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        if trainer.global_step == 2:
            optimizer.zero_grad()


def drop_in_a_hook():
    model, expected = Descent(torch.optim.AdamW), Descent(torch.optim.AdamW)
    fit(model, range(6), DropsAGradient(), GradientCompression())
    fit(expected, [0, 1, 3, 4, 5], GradientCompression())
    assert all(map(torch.equal, model.parameters(), expected.parameters()))


def test_a_gradient_that_a_hook_clears_leaves_no_trace(ranks):
    ranks(2).run(drop_in_a_hook)


def resume_with_a_frozen_layer(path, earlier):
    model, compression = Descent(), GradientCompression()
    model.teacher, model.strict_loading = nn.Linear(2, 2).requires_grad_(False), False
    fit(model, range(6), compression, ckpt_path=path, max_epochs=2)
    assert_conserved(model, compression, earlier + mean(model.given(range(6))))


@pytest.mark.filterwarnings("ignore:Found keys that are in the model")
def test_resume_after_a_frozen_layer_was_added(ranks, tmp_path):
    earlier = ranks(2).run(first_epoch, tmp_path / "first.ckpt", True)[0]
    ranks(2).run(resume_with_a_frozen_layer, tmp_path / "first.ckpt", earlier)


class Adversaries(Descent):
    def __init__(self, toggle):
        super().__init__()
        self.automatic_optimization = False
        self.rival, self.toggle = copy.deepcopy(self.probe), toggle

    def configure_optimizers(self):
        return [torch.optim.SGD(net.weights.parameters(), lr=1) for net in (self.probe, self.rival)]

    def training_step(self, step):
        ours, rivals = self.optimizers()
        gradients = self.probe.draw(step, self.global_rank)
        if self.toggle:
            self.toggle_optimizer(ours)
        ours.zero_grad()
        self.manual_backward(self.probe(gradients) + 100 * self.rival(gradients))
        ours.step()
        if self.toggle:
            self.untoggle_optimizer(ours)
        rivals.zero_grad()
        self.manual_backward(self.rival(gradients))
        rivals.step()


def two_optimizers(toggle):
    model, compression = Adversaries(toggle), GradientCompression()
    ddp = {"find_unused_parameters": True, "bucket_cap_mb": 0.002}
    fit(model, range(8), compression, ddp=ddp, plugins=LossScalingPrecision(init_scale=4))
    expected = mean(model.given(range(8)))
    assert_conserved(model, compression, expected)
    residual = compression.state_dict()["residual"]["rival.tied"]
    torch.testing.assert_close(residual - model.rival.tied.detach(), expected)


@pytest.mark.parametrize("toggle", [True, False])
def test_several_optimizers(ranks, toggle):
    ranks(2).run(two_optimizers, toggle)


class FreezesAtFirst(L.Callback):
    def on_fit_start(self, trainer, pl_module):
        pl_module.probe.tied.requires_grad_(False)

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        pl_module.probe.tied.requires_grad_(batch_idx >= 3)


def thawed_later():
    model, compression = Descent(), GradientCompression()
    fit(model, range(9), FreezesAtFirst(), compression, ddp={"find_unused_parameters": True})
    assert_conserved(model, compression, mean(model.given(range(3, 9))))


@pytest.mark.parametrize("world_size", [2, 3])
def test_a_layer_that_is_frozen_before_the_hook_starts_and_thawed_later(ranks, world_size):
    ranks(world_size).run(thawed_later)


class OtherHook(L.Callback):
    def on_fit_start(self, trainer, pl_module):
        trainer.strategy.model.register_comm_hook(None, allreduce_hook)


def with_another_hook():
    with pytest.raises(ValueError, match="another is already registered"):
        fit(Descent(), range(1), OtherHook(), GradientCompression())
    with pytest.raises(ValueError, match=r"DDPStrategy\(ddp_comm_hook"):
        fit(Descent(), range(1), GradientCompression(), ddp={"ddp_comm_hook": allreduce_hook})


def test_another_hook_is_refused(ranks):
    ranks(2).run(with_another_hook)


def logged_history():
    logger, compression = MemoryLogger(), GradientCompression(TargetDensityThreshold(0.05))
    plugin, model = LossScalingPrecision(init_scale=4), Descent(overflow_at=(3, 0))
    fit(model, range(6), compression, plugins=plugin, logger=logger, log_every_n_steps=2)
    residuals = compression.state.residuals().values()
    norm = torch.cat([residual.flatten() for residual in residuals]).norm()
    return logger.history, float(norm), 4 * sum(p.numel() for p in model.parameters()) - 20


def test_logged_tags(ranks):
    history, norm, dense_bytes = ranks(2).run(logged_history)[0]
    assert list(history["compression/density"]) == [1, 3, 5]
    assert all(0.02 < density < 0.3 for density in history["compression/density"].values())
    assert history["compression/residual_norm"][5] == pytest.approx(norm)
    sent_bytes = history["compression/sent_mib"][5] * 2**20
    assert history["compression/ratio"][5] == pytest.approx(dense_bytes / sent_bytes)
    assert history["compression/threshold"][5] > history["compression/threshold"][1] > 1


class AccumulatesByHand(Descent):
    def __init__(self, reduce_each):
        super().__init__(overflow_at=(3, 1))
        self.automatic_optimization, self.reduce_each = False, reduce_each

    def training_step(self, step):
        optimizer, last = self.optimizers(), step % 2 == 1
        with optimizer.toggle_model(sync_grad=last or self.reduce_each):
            self.manual_backward(super().training_step(step))
        if last:
            optimizer.step()
            optimizer.zero_grad()


def manual_accumulation():
    model, compression = AccumulatesByHand(reduce_each=False), GradientCompression()
    fit(model, range(8), compression, plugins=LossScalingPrecision(init_scale=4))
    assert_conserved(model, compression, mean(model.given([0, 1, 4, 5, 6, 7])))
    with pytest.warns(UserWarning, match="Several backward passes were reduced"):
        fit(AccumulatesByHand(reduce_each=True), range(2), GradientCompression())


def test_manual_accumulation(ranks):
    ranks(2).run(manual_accumulation)
