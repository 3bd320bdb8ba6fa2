"""Accounting, and what a skipped step leaves behind."""

import math

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_efficient import LossScaleError, LossScalingPrecision
from tests.precision.models import Regressor, batches
from tests.trainers import MemoryLogger, loader, make_trainer


def fit(model, data, plugin, ckpt_path=None, **settings):
    trainer = make_trainer(plugins=[plugin], **settings)
    trainer.fit(model, loader(data), ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_skipped_step_leaves_no_trace(fused, window, precision):
    data = batches(6 * window)
    poisoned = [0, 3 * window]  # the first micro-batch of steps 0 and 3
    spoiled = [(x * math.inf, y) if i in poisoned else (x, y) for i, (x, y) in enumerate(data)]
    clean = [batch for i, batch in enumerate(data) if i // window not in (0, 3)]
    runs = []
    for run_data in (spoiled, clean):
        model = Regressor(torch.optim.AdamW, fused=fused)
        plugin = LossScalingPrecision(precision, init_scale=128, dynamic=False)
        trainer = fit(model, run_data, plugin, accumulate_grad_batches=window)
        optimizer = trainer.optimizers[0]
        state = model.state_dict(), optimizer.state_dict()["state"], optimizer.param_groups[0]["lr"]
        runs.append((state, plugin.total_steps, plugin.skipped_steps))
        assert trainer.global_step == plugin.total_steps
        assert trainer.lr_scheduler_configs[0].frequency == 1
    torch.testing.assert_close(runs[0][0], runs[1][0], rtol=0, atol=0)
    assert [run[1:] for run in runs] == [(6, 2), (4, 0)]
    assert runs[0][0][2] == pytest.approx(0.1 * 0.9**4)
    assert plugin.loss_scale == (128 if precision == "16-mixed" else 1)


def test_counts_and_logs_down_to_the_floor():
    plugin, logger = LossScalingPrecision(init_scale=4, growth_interval=2), MemoryLogger()
    model, data = Regressor(lr=0.0), batches(7, poisoned=(1, 2, 3, 6))
    fit(model, data, plugin, logger=logger, log_every_n_steps=1)
    history = {tag: list(values.values()) for tag, values in logger.history.items()}
    assert history["precision/loss_scale"] == [4, 2, 1, 1, 1, 2, 1]
    assert history["precision/skipped_steps"] == [0, 1, 2, 3, 3, 3, 4]
    assert history["precision/consecutive_skips"] == [0, 1, 2, 3, 0, 0, 1]
    assert history["precision/skip_rate"][-1] == 4 / 7
    assert plugin.last_step_skipped
    assert math.isnan(plugin.last_loss)
    assert ("net.0.weight", 4) in plugin.statistics().most_overflowed
    assert "7 steps, 4 skipped (57.1%)" in str(plugin.statistics())


def test_last_loss_is_unscaled_even_on_a_skip():
    model, plugin, data = Regressor(), LossScalingPrecision(init_scale=2**24), batches(2)
    fit(model, data, plugin, accumulate_grad_batches=2)
    assert plugin.last_step_skipped
    assert plugin.last_loss == pytest.approx(model.loss(data[1]).item(), rel=0.01)


class SingularGradient(Regressor):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + self.gate.sqrt()


def test_failure_names_the_parameter_when_only_gradients_overflow():
    plugin = LossScalingPrecision(init_scale=4, max_consecutive_skips=3)
    with pytest.raises(
        LossScaleError, match=r"4 steps.*only the gradients.*gradients: gate\. What"
    ):
        fit(SingularGradient(), batches(9), plugin, gradient_clip_val=1.0)
    assert plugin.total_steps == 4


def fail_on_one_rank():
    poisoned = range(2, 9) if dist.get_rank() == 1 else ()
    plugin = LossScalingPrecision(init_scale=64, max_consecutive_skips=2)
    with pytest.raises(LossScaleError, match="loss was already non-finite"):
        fit(Regressor(), batches(9, poisoned, seed=dist.get_rank()), plugin)
    healthy = LossScalingPrecision(init_scale=64)
    fit(Regressor(), batches(3, poisoned and [1], seed=dist.get_rank()), healthy)
    return plugin.total_steps, healthy.statistics()


def test_ranks_agree_and_all_raise(ranks):
    first, second = ranks(2).run(fail_on_one_rank)
    assert first == second
    assert (first[0], first[1].skipped_steps) == (5, 1)


class ByIndex(Regressor):
    data = batches(8, poisoned=(1, 4))

    def training_step(self, batch, batch_idx):
        return self.loss(self.data[batch_idx])


class Subclass(LossScalingPrecision):
    pass


@pytest.mark.parametrize("resumed_class", [LossScalingPrecision, Subclass])
def test_resume(tmp_path, resumed_class):
    settings = {"init_scale": 256, "growth_interval": 2, "hysteresis": 2}
    whole, resumed = LossScalingPrecision(**settings), resumed_class(**settings)
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    models = ByIndex(), ByIndex()
    fit(models[0], ByIndex.data, whole, callbacks=[saver], enable_checkpointing=True)
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    path = tmp_path / "step=3.ckpt"
    fit(models[1], ByIndex.data, resumed, path, callbacks=[saver], enable_checkpointing=True)
    assert resumed.statistics() == whole.statistics()
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="format version 99"):
        resumed.load_state_dict(whole.state_dict() | {"version": 99})


@pytest.mark.parametrize(("version", "scale"), [(1, 256), (2, 128)])
def test_an_overflow_after_resuming_counts_toward_the_hysteresis(tmp_path, version, scale):
    settings, path = {"init_scale": 256, "hysteresis": 2}, tmp_path / "saved.ckpt"
    data = batches(3, poisoned=[1])
    fit(Regressor(), data, LossScalingPrecision(**settings)).save_checkpoint(path)
    if version == 1:
        saved = torch.load(path)
        del saved["LossScalingPrecision"]["overflows_since_growth"]
        saved["LossScalingPrecision"]["version"] = 1
        torch.save(saved, path)
    fit(Regressor(), data, resumed := LossScalingPrecision(**settings), path, max_epochs=2)
    assert (resumed.loss_scale, resumed.skipped_steps) == (scale, 2)


@pytest.mark.parametrize(
    ("earlier", "scale"),
    [
        (lambda: MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 32)), 64),
        (lambda: LossScalingPrecision("bf16-mixed"), 512),
    ],
)
def test_resume_from_another_plugin(tmp_path, earlier, scale):
    fit(Regressor(), batches(2), earlier()).save_checkpoint(tmp_path / "earlier.ckpt")
    plugin = LossScalingPrecision(init_scale=512, growth_interval=4)
    fit(Regressor(), batches(2), plugin, tmp_path / "earlier.ckpt", max_epochs=2)
    assert plugin.loss_scale == scale


def test_refusals():
    with pytest.raises(ValueError, match="LBFGS"):
        fit(Regressor(torch.optim.LBFGS), batches(1), LossScalingPrecision())
    with pytest.raises(ValueError, match=r"'net.0.weight' is torch.float16.*model.float\(\)"):
        fit(Regressor().half(), batches(1), LossScalingPrecision())
    with pytest.raises(ValueError, match=r"`fp32_modules`: 'norm\*' matches no.*BatchNorm1d"):
        fit(Regressor(), batches(1), LossScalingPrecision(fp32_modules="norm*"))
    with pytest.raises((TypeError, ValueError), match=r"(?i)FSDP"):
        fit(Regressor(), batches(1), LossScalingPrecision(), strategy=FSDPStrategy())


def test_a_clean_step_reads_from_the_device_once():
    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.count += func.__name__ in ("item", "tolist", "__bool__", "__float__", "isfinite")
            return func(*args, **(kwargs or {}))

    counts = []
    for steps in (2, 6):
        with Reads() as reads:
            fit(
                Regressor(), batches(steps), LossScalingPrecision(init_scale=8), gradient_clip_val=1
            )
        counts.append(reads.count)
    assert counts[1] - counts[0] == 4 * 2  # one read, and one finiteness check: that of the loss


class ReturnsNoneForNaN(Regressor):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return loss if loss.isfinite() else None


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_returning_none_for_a_bad_loss_leaves_buffers_finite(window):
    model, plugin = ReturnsNoneForNaN(), LossScalingPrecision(init_scale=8)
    fit(model, batches(6, poisoned=[1]), plugin, accumulate_grad_batches=window)
    assert plugin.skipped_steps == 0
    assert all(buffer.isfinite().all() for buffer in model.buffers())


class SpoilsGradients(Regressor):
    def on_after_backward(self):
        self.net[0].weight.grad /= 0


def test_a_hook_that_spoils_a_gradient_causes_a_skip():
    model, plugin = SpoilsGradients(), LossScalingPrecision(init_scale=8)
    fit(model, batches(2), plugin)
    assert plugin.skipped_steps == 2
    assert model.net[0].weight.isfinite().all()


class StepsDirectly(Regressor):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.optimizer.step(closure=closure)


def test_a_step_past_the_guard_is_refused():
    with pytest.raises(RuntimeError, match=r"SGD.step\(\) was called directly"):
        fit(StepsDirectly(), batches(1), LossScalingPrecision())


def test_the_forward_context_outlives_the_run():
    model, plugin = Regressor(), LossScalingPrecision(init_scale=8)
    fit(model, batches(1), plugin)
    with plugin.forward_context():  # as `ModelSummary(model)` enters it
        assert model.net(torch.ones(2, 4)).dtype == torch.float16
