"""With a fused optimizer the device skips the step, and the host learns of it later."""

import math
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_efficient import LossScaleError, LossScaler, LossScalingPrecision, accumulate
from tests.precision.models import Regressor, batches
from tests.simulated_device import DEVICE
from tests.trainers import loader, make_trainer

POISONED = [0, 3, 4, 8]


@pytest.fixture(autouse=True)
def _cpu_as_a_device(monkeypatch):
    monkeypatch.setattr("lightning_efficient.precision.scaler._SYNCHRONOUS_DEVICES", ())


class Stateful(nn.Module):
    """Has buffers of several dtypes, a cache that an overflow spoils, and a mask with -inf."""

    def __init__(self):
        super().__init__()
        self.net = Regressor().net
        self.register_buffer("flag", torch.tensor(False))
        self.register_buffer("mask", torch.tensor([0, -math.inf]), persistent=False)
        self.register_buffer("peaks", torch.zeros(2), persistent=False)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, batch):
        self.flag.logical_not_()
        self.calls += 1
        self.peaks[0] += 1
        self.peaks[1] += batch[0].sum()
        return nn.functional.mse_loss(self.net(batch[0]).float(), batch[1])


def data_on(device, count=10, poisoned=POISONED):
    return [
        (x.to(device) * (math.inf if index in poisoned else 1), y.to(device))
        for index, (x, y) in enumerate(batches(count))
    ]


def step(model, optimizer, scaler, window):
    def loss_fn(batch):
        with scaler.autocast():
            return model(batch)

    optimizer.zero_grad()
    accumulate(model, window, loss_fn, backward=lambda loss: scaler.scale(loss).backward())
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize(
    ("kind", "settings"), [(torch.optim.AdamW, {}), (torch.optim.SGD, {"momentum": 0.9})]
)
def test_skipping_on_the_device_equals_skipping_on_the_host(device, precision, kind, settings):
    compare_skips(device, precision, kind, settings)


def test_on_a_second_device(simulated):
    simulated(1).run(compare_skips, DEVICE, "16-mixed", torch.optim.AdamW, {})


def compare_skips(device, precision, kind, settings):
    runs = []
    for on_host in (False, True):
        model = Stateful().to(device)
        optimizer = kind(model.parameters(), 0.01, fused=True, **settings)
        if on_host:
            optimizer.register_step_post_hook(lambda *_: None)  # which must not run on a skip
        scaler = LossScaler(model, precision, init_scale=64, growth_interval=2)
        for batch in data_on(device):
            step(model, optimizer, scaler, [batch])
        tensors = [*model.parameters(), *model.buffers()], optimizer.state_dict()["state"]
        runs.append((tensors, scaler.statistics(), scaler.state_dict()))
        assert (model.calls, model.peaks[0], model.net[1].num_batches_tracked) == (10, 6, 6)
    torch.testing.assert_close(runs[0][0], runs[1][0], rtol=0, atol=0)
    assert runs[0][1:] == runs[1][1:]
    assert runs[0][1].skipped_steps == len(POISONED)


def test_the_error_comes_on_the_same_step_and_names_the_parameter(device):
    model = Stateful().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler, data = LossScaler(model, init_scale=8, max_consecutive_skips=2), data_on(device, 4, [])
    step(model, optimizer, scaler, data)
    model.net[3].bias.register_hook(lambda gradient: gradient * math.nan)
    step(model, optimizer, scaler, data)
    step(model, optimizer, scaler, data)
    with pytest.raises(LossScaleError, match=r"3 steps.*gradients: net\.3\.bias\. What"):
        step(model, optimizer, scaler, data)
    assert scaler.statistics().most_overflowed == (("net.3.bias", 3),)


class Order(TorchFunctionMode):
    """Lists the forward passes (f), the optimizer's steps (s) and the reads by the host (r)."""

    events = ""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        letters = {"mse_loss": "f", "_fused_adamw_": "s"}
        letters |= dict.fromkeys(["item", "tolist", "__bool__", "__float__"], "r")
        self.events += letters.get(func.__name__, "")
        return func(*args, **(kwargs or {}))


class Fused(Regressor):
    def __init__(self, scheduled=False, context=nullcontext):
        super().__init__(torch.optim.AdamW, fused=True)
        self.scheduled, self.context = scheduled, context

    def configure_optimizers(self):
        optimizers, schedulers = super().configure_optimizers()
        return optimizers, schedulers if self.scheduled else []

    def optimizer_step(self, epoch, batch_idx, *args):
        # The first steps create the optimizer's state, and the last is logged.
        with (
            self.context()
            if 2 <= batch_idx < self.trainer.num_training_batches - 1
            else nullcontext()
        ):
            super().optimizer_step(epoch, batch_idx, *args)


@pytest.mark.parametrize(("scheduled", "pattern"), [(False, "frs"), (True, "fsr")])
def test_the_host_reads_only_behind_other_work(scheduled, pattern):
    order = Order()
    trainer = make_trainer(plugins=LossScalingPrecision(init_scale=8), gradient_clip_val=1)
    trainer.fit(Fused(scheduled, lambda: order), loader(batches(7)))
    assert order.events == pattern * 4


def test_buffers_are_copied_in_one_call_for_each_dtype():
    class Copies(TorchFunctionMode):
        dtypes = []

        def __torch_function__(self, func, types, args=(), kwargs=None):
            if "copy" in func.__name__:
                self.dtypes.append({tensor.dtype for tensor in args[0]})
            return func(*args, **(kwargs or {}))

    scaler = LossScaler(nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(5))))
    with Copies() as copies:
        scaler.autocast()
    assert copies.dtypes == [{torch.float32}, {torch.int64}]


@contextmanager
def no_waiting(device):
    if device == "cpu":  # nothing waits for it
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_clean_step_never_drains_the_gpu(device, precision):
    model, data = Stateful().to(device), data_on(device, 4, [])
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = LossScaler(model, precision, init_scale=8, growth_interval=2)
    step(model, optimizer, scaler, data)
    with no_waiting(device):
        for _ in range(4):
            step(model, optimizer, scaler, data)
    assert (scaler.total_steps, scaler.skipped_steps) == (5, 0)
    fails = pytest.raises(RuntimeError, match="synchroniz") if device == "cuda" else nullcontext()
    with no_waiting(device), fails:  # the check can fail
        step(model, torch.optim.AdamW(model.parameters()), scaler, data)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize("scheduled", [False, True])
def test_nor_does_the_plugin(device, scheduled):
    plugin = LossScalingPrecision(init_scale=8)
    trainer = make_trainer(accelerator=device, plugins=plugin, gradient_clip_val=1)
    trainer.fit(Fused(scheduled, lambda: no_waiting(device)), loader(batches(7)))
    assert (plugin.total_steps, plugin.skipped_steps) == (7, 0)
