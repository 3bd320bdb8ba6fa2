"""What one accelerator asks of the pieces, shown on the simulated one."""

import gc
import warnings

import pytest
import torch
from torch import nn

import lightning_efficient as le
from tests.precision.models import Regressor, assert_near, batches
from tests.simulated_device import DEVICE, NAME, like_mps, make_simulated_trainer
from tests.stack import Stack, pieces
from tests.trainers import MemoryLogger, loader, make_trainer


def fit_with_all_pieces(model, compression):
    settings = pieces(("precision", "activations"), compression())
    settings["callbacks"].append(le.GradientAccumulator(3, micro_batch_size=120))
    trainer = make_simulated_trainer(logger=MemoryLogger(), log_every_n_steps=1, **settings)
    with warnings.catch_warnings(action="ignore"):  # that compression has nothing to do
        trainer.fit(model, loader([0] * 7))
    assert trainer.precision_plugin.total_steps == 3
    return trainer


def fit_without_float64(compression):
    with like_mps():
        fit_with_all_pieces(Stack(overflow_at=(4, 0), depth=3), compression)
        with pytest.raises(TypeError, match="no float64"):
            torch.ones(1, device=DEVICE).double()


@pytest.mark.parametrize("compression", [le.GradientCompression, le.UpdateCompression])
def test_one_device_needs_no_float64(simulated, compression):
    simulated(1).run(fit_without_float64, compression)


def on_the_device():
    gc.collect()
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    return [each for each in tensors if each.device.type == NAME]


def left_after_fit():
    earlier, model = on_the_device(), Stack(overflow_at=(4, 0), depth=3)
    model.register_buffer("constant", torch.ones(1000))
    trainer = fit_with_all_pieces(model, le.GradientCompression)
    # Moving a module off this device makes new parameters, and the optimizer keeps the old.
    old = trainer.optimizers[0].param_groups[0]["params"]
    known = set(map(id, [*earlier, *old, *(each.grad for each in old)]))
    left = [tuple(each.shape) for each in on_the_device() if each.ndim and id(each) not in known]
    assert not left, left
    assert trainer.precision_plugin.state_dict()["total_steps"] == 3


def test_fit_leaves_no_array_on_the_device(simulated):
    simulated(1).run(left_after_fit)


class Thawing(Regressor):
    """Its first layer is frozen in half precision, until the third batch."""

    def __init__(self, dtype):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.net[0].to(dtype).requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        self.net[0].requires_grad_(batch_idx >= 2)


def thaw_bf16():
    data, plugin = batches(6, poisoned=[3]), le.LossScalingPrecision(init_scale=64)
    model, expected = Thawing(torch.bfloat16), Thawing(torch.bfloat16).float()
    start = expected.net[0].weight.detach().clone()
    make_simulated_trainer(plugins=plugin).fit(model, loader(data))
    make_trainer().fit(expected, loader(data[:3] + data[4:]))
    assert (plugin.total_steps, plugin.skipped_steps) == (6, 1)
    assert_near(model.net[0].weight - start, expected.net[0].weight - start, tolerance=0.1)


def test_a_bf16_layer_that_is_thawed_trains(simulated):
    simulated(1).run(thaw_bf16)


def test_an_fp16_layer_that_is_thawed_is_refused_before_it_moves():
    model, plugin = Thawing(torch.float16), le.LossScalingPrecision(init_scale=64)
    with pytest.raises(ValueError, match=r"'net.0.weight' is torch.float16.*float\(\)"):
        make_trainer(plugins=plugin).fit(model, loader(batches(4)))
    assert torch.equal(model.net[0].weight, Thawing(torch.float16).net[0].weight)
