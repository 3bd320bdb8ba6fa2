"""``training_step`` returns None under DDP, on any subset of ranks."""

import importlib
import random

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_efficient import GradientAccumulator, LossScalingPrecision, UpdateCompression
from lightning_efficient.trainer.namespaces import Callback
from tests.accumulation.regression import (
    Regression,
    fit,
    make_batches,
    mean_of_means,
    network,
    own,
    train_by_big_batches,
    windows_of,
)
from tests.accumulation.test_exactness import CountReductions
from tests.compression.updates.models import PLAIN_AVERAGING
from tests.stack import SaveAfterBatch
from tests.trainers import NAMESPACES

pytestmark = pytest.mark.filterwarnings("ignore:`training_step` returned `None`")


class Outputs(Callback):
    def __init__(self):
        self.empty = []

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.empty += [] if outputs else [batch_idx]


class InFloat32(Regression):
    def training_step(self, batch, batch_idx):
        with torch.autocast("cpu", enabled=False):
            return super().training_step(batch.float(), batch_idx)


def plugin_of(name):
    if name == "stock":
        return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64))
    return LossScalingPrecision(init_scale=64, growth_interval=1) if name else None


def run(per_rank, gaps, length, weight, ddp, plugin, *callbacks, ckpt_path=None):
    model = InFloat32(own(gaps), own(per_rank)).float()
    outputs, reductions = Outputs(), CountReductions()
    callbacks = GradientAccumulator(length, weight=weight), outputs, reductions, *callbacks
    settings = {"ddp": ddp, "plugins": plugin_of(plugin), "ckpt_path": ckpt_path}
    fit(model, own(per_rank), *callbacks, **settings)
    return model.net.double().state_dict(), outputs.empty, reductions.count


def kept_windows(per_rank, gaps, length):
    return [
        [
            batches[i]
            for batches, bad in zip(per_rank, gaps, strict=True)
            for i in window
            if i not in bad
        ]
        for window in windows_of(range(len(per_rank[0])), length)
    ]


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12))
def test_any_subset_of_ranks_leaves_out_any_batch(ranks, seed):
    random.seed(seed)
    world_size, length = 2 + seed % 2, 1 + seed % 3
    per_rank = [make_batches(random.choices([1, 3, 9], k=11), rank) for rank in range(world_size)]
    everywhere = range(start := length * random.randrange(3), start + length)
    gaps = [{*everywhere, *random.sample(range(11), 4)} for _ in per_rank]
    weight, plugin = random.choice([None, "samples"]), [None, "ours", "stock"][seed // 4]
    ddp = {
        key: random.random() < 0.5 for key in ("find_unused_parameters", "gradient_as_bucket_view")
    }
    windows = kept_windows(per_rank, gaps, length)
    net = train_by_big_batches(windows, weight or mean_of_means)[0]
    results = ranks(world_size).run(run, per_rank, gaps, length, weight, ddp, plugin)
    for (weights, empty, reductions), bad in zip(results, gaps, strict=True):
        torch.testing.assert_close(weights, net.state_dict(), rtol=0, atol=2e-6)
        assert (empty, reductions) == (sorted(bad), sum(map(bool, windows)))


@pytest.mark.sweep
@pytest.mark.parametrize("plugin", [None, "ours"])
@pytest.mark.parametrize("gaps", [[{3, 4}, {5}], [{5}, {3, 4}], [{3, 4}, {3, 4}]])
def test_a_save_while_some_ranks_hold_nothing(ranks, tmp_path, gaps, plugin):
    per_rank, path = [make_batches([2, 5, 1] * 3, rank) for rank in range(2)], tmp_path / "4.ckpt"
    net = train_by_big_batches(kept_windows(per_rank, gaps, 3))[0]
    settings = per_rank, gaps, 3, "samples", None, plugin
    saving = ranks(2).run(run, *settings, SaveAfterBatch(path, 4))
    resumed = ranks(2).run(run, *settings, ckpt_path=path)
    for weights, *_ in saving + resumed:
        torch.testing.assert_close(weights, net.state_dict(), rtol=0, atol=2e-6)


class Poisoned(InFloat32):
    """Its bad batch has reached a buffer by the time that the step finds out."""

    def training_step(self, batch, batch_idx):
        self.total += batch.sum()
        return None if batch.isnan().any() else super().training_step(batch, batch_idx)


def poison(size):
    model, data = Poisoned().float(), make_batches([2, 2])
    model.register_buffer("total", torch.zeros(()))
    data[1][0] = own([torch.nan, 0])
    fit(model, data, GradientAccumulator(micro_batch_size=size), plugins=plugin_of("ours"))
    return model.total.isfinite().item()


@pytest.mark.parametrize("size", [None, 1])
def test_loss_scaling_repairs_the_buffers_that_a_bad_batch_spoiled(ranks, size):
    assert ranks(2).run(poison, size) == [True, True]


class Decaying:
    """Any step would move its weights, even on a gradient of zero."""

    def __init__(self, gaps):
        super().__init__()
        self.net, self.idle, self.gaps = network(), nn.Parameter(torch.ones(1)), gaps
        self.table = nn.Embedding(3, 3, sparse=True, _weight=torch.ones(3, 3).double())

    def training_step(self, batch, batch_idx):
        loss = self.net(self.table(torch.tensor([dist.get_rank()]))).sum()
        return None if batch_idx in self.gaps else loss

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=False)

    def on_train_batch_end(self, *_):
        rate = self.optimizers().param_groups[0]["lr"]
        self.trail.append((rate, *(each.sum().item() for each in self.parameters())))

    def configure_optimizers(self):
        dense = {"params": [self.idle, *self.net.parameters()], "weight_decay": 0.1}
        optimizer = torch.optim.SGD([dense, {"params": self.table.parameters()}], 1 / 8)
        self.trail, halving = [], torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": halving, "interval": "step"}]


def decay(namespace):
    base = importlib.import_module(namespace).LightningModule
    model = type("Model", (Decaying, base), {})(own([{1, 2, 4}, {0, 2, 4}]))
    ddp = {"find_unused_parameters": True}
    trainer = fit(model, [0] * 5, GradientAccumulator(), ddp=ddp, namespace=namespace)
    assert trainer.lr_scheduler_configs[0].frequency == 1
    return model.trail


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_an_empty_window_takes_no_step_and_an_unused_parameter_none_at_all(ranks, namespace):
    trail, other = ranks(2).run(decay, namespace)
    assert trail == other
    assert [rate for rate, *_ in trail] == [1 / 16, 1 / 32, 1 / 32, 1 / 64, 1 / 64]
    assert trail[0][2:] != trail[1][2:] == trail[2][2:] != trail[3][2:] == trail[4][2:]
    assert {idle for _, idle, *_ in trail} == {1}


def skip_with_a_static_graph():
    with pytest.raises(ValueError, match=r"returned None.*static_graph"):
        fit(Regression({0}), make_batches([1]), GradientAccumulator(), ddp={"static_graph": True})


def test_a_static_graph_cannot_skip(ranks):
    ranks(2).run(skip_with_a_static_graph)


def with_local_steps(data, gaps):
    averaging = UpdateCompression(sync_every=2, **PLAIN_AVERAGING)
    fit(model := Regression(gaps), data, GradientAccumulator(3), averaging)
    return model.net.state_dict()


def test_a_windows_last_batch_is_left_out_under_update_compression(ranks):
    data, gaps = make_batches([4] * 12), (2, 3, 4, 5, 7, 8)
    expected = train_by_big_batches(kept_windows([data], [gaps], 3))[0].state_dict()
    for weights in ranks(2).run(with_local_steps, data, gaps):
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-6)
