"""``LossScaler`` in a plain loop, under Fabric and in manual optimization."""

import copy
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from lightning import Fabric
from lightning.fabric.plugins import MixedPrecision
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient import LossScaleError, LossScaler, LossScalingPrecision
from lightning_efficient._shared.context import context_of
from tests.precision.models import Regressor, assert_near, batches, gradients, weights
from tests.trainers import loader, make_trainer


def network():
    return Regressor().net


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]).float(), batch[1])


def train(model, optimizer, scaler, data, backward=torch.Tensor.backward):
    for batch in data:
        optimizer.zero_grad()
        with scaler.autocast():
            loss = loss_of(model, batch)
        backward(scaler.scale(loss))
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()


def train_in_fp32(data):
    model = network()
    for batch in data:
        model.zero_grad()
        loss_of(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        torch.optim.SGD(model.parameters(), 0.1).step()
    return model


def assert_trained_on(model, data):
    expected = train_in_fp32(data)
    assert_near(weights(model) - weights(network()), weights(expected) - weights(network()))
    torch.testing.assert_close([*model.buffers()], [*expected.buffers()], rtol=0.01, atol=1e-3)


DATA = batches(6, poisoned=[0, 3])
CLEAN = [DATA[index] for index in (1, 2, 4, 5)]


def test_a_plain_loop_matches_fp32_and_the_plugin():
    model, settings = network(), {"init_scale": 256, "growth_interval": 2}
    scaler, plugin = LossScaler(model, **settings), LossScalingPrecision(**settings)
    train(model, torch.optim.SGD(model.parameters(), 0.1), scaler, DATA)
    assert_trained_on(model, CLEAN)
    make_trainer(plugins=plugin).fit(Regressor(), loader(DATA))
    for name in ("loss_scale", "total_steps", "skipped_steps", "consecutive_skips"):
        assert getattr(scaler, name) == getattr(plugin, name)
    assert (scaler.skipped_steps, type(scaler.get_scale())) == (2, float)
    assert ("0.weight", 2) in scaler.statistics().most_overflowed
    assert context_of(model).scaler is scaler


def under_fabric():
    fabric = Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy="ddp")
    fabric.launch()
    model = network()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    scaler = LossScaler(model, init_scale=256)
    data = DATA if fabric.global_rank else batches(6)  # only one rank overflows
    train(model, optimizer, scaler, data, fabric.backward)
    assert_trained_on(model, CLEAN)
    return scaler.statistics()


def test_under_fabric_all_ranks_skip(ranks):
    first, second = ranks(2).run(under_fabric)
    assert first == second
    assert (first.skipped_steps, first.loss_scale) == (2, 64)


def in_groups():
    """Ranks 0 and 2 train one model, and rank 1 another, which takes fewer steps."""
    group = [dist.new_group([0, 2]), dist.new_group([1])][dist.get_rank() % 2]
    model = DistributedDataParallel(network(), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = LossScaler(model, init_scale=256, max_consecutive_skips=1)
    if dist.get_rank() == 1:
        train(model, optimizer, scaler, batches(2))
    else:
        with pytest.raises(LossScaleError, match="loss was already non-finite"):
            train(model, optimizer, scaler, batches(9, range(3, 9) if dist.get_rank() else ()))
    return scaler.total_steps, scaler.skipped_steps


def test_a_group_that_is_not_the_world(ranks):
    assert ranks(3).run(in_groups) == [(5, 2), (2, 0), (5, 2)]


class Manual(Regressor):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.make_optimizer = False, plain_sgd
        self.scaler = LossScaler(self, init_scale=256)

    def training_step(self, batch):
        train(self.net, self.optimizers(), self.scaler, [batch], self.manual_backward)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def in_manual_optimization():
    make_trainer().fit(model := pickle.loads(pickle.dumps(Manual())), loader(DATA))
    assert_trained_on(model, CLEAN)
    assert model.scaler.skipped_steps == 2


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, 0.1)


def test_in_manual_optimization(ranks):
    in_manual_optimization()
    ranks(2).run(in_manual_optimization)


def test_a_second_scaler_on_the_optimizer_is_refused():
    with pytest.raises(ValueError, match="cannot share an optimizer with LossScalingPrecision"):
        make_trainer(plugins=LossScalingPrecision()).fit(Manual(), loader(CLEAN))
    fabric = Fabric(accelerator="cpu", plugins=MixedPrecision("16-mixed", "cpu"))
    model, optimizer = fabric.setup(model := network(), plain_sgd(model.parameters()))
    with pytest.raises(ValueError, match=r"MixedPrecision.*at its default"):
        train(model, optimizer, LossScaler(model), CLEAN, fabric.backward)


def test_optimizers_that_overlap_step_rarely_or_lie_outside_the_model():
    def run(scaled):
        model, gain = network(), nn.Parameter(torch.tensor(0.5))
        optimizers = [*map(plain_sgd, [model[:3].parameters(), model[1:].parameters(), [gain]])]
        scaler = LossScaler(model, init_scale=4, growth_interval=1) if scaled else None
        for batch, stepping in zip(CLEAN, [3, 1, 1, 3], strict=True):
            loss = gain * loss_of(model, batch)
            (scaler.scale(loss) if scaled else loss).backward()
            for optimizer in optimizers[:stepping]:
                scaler.step(optimizer) if scaled else optimizer.step()
            for optimizer in optimizers[:stepping]:
                optimizer.zero_grad()
            if scaled:
                scaler.update()
        return weights(model), gain

    torch.testing.assert_close(run(scaled=True), run(scaled=False))


def test_a_loss_that_was_scaled_before_another_optimizers_step():
    scaler = LossScaler(model := nn.ParameterList([torch.ones(1), torch.ones(1)]))
    losses = scaler.scale([3 * parameter.sum() for parameter in model])
    for parameter, loss in zip(model, losses, strict=True):
        loss.backward()
        scaler.step(plain_sgd([parameter]))
    assert weights(model).tolist() == pytest.approx([0.7, 0.7])


def test_buffers_roll_back_without_the_scalers_autocast_and_after_loading_weights():
    model, trained = network(), train_in_fp32(CLEAN).state_dict()
    scaler, optimizer = LossScaler(model), plain_sgd(model.parameters())
    model(CLEAN[0][0])  # a trial
    model.load_state_dict(trained)
    copy.deepcopy(model)(CLEAN[0][0])
    with torch.autocast("cpu", torch.float16):
        scaler.scale(loss_of(model, DATA[0])).backward()
    scaler.step(optimizer)
    scaler.update()
    torch.testing.assert_close(model.state_dict(), trained, rtol=0, atol=0)

    scaler.scale(model[:2](DATA[0][0] * math.inf).sum()).backward()
    scaler.step(optimizer)
    with pytest.warns(UserWarning, match=r"inside `scaler.autocast\(\)`"):
        scaler.update()


def test_a_dropped_batch_leaves_buffers_finite():
    scaler = LossScaler(model := network())
    with scaler.autocast():
        assert not loss_of(model, DATA[0]).isfinite()
    scaler.update()
    assert all(buffer.isfinite().all() for buffer in model.buffers())
    assert (scaler.total_steps, scaler.get_scale()) == (0, 2**16)


def test_an_overflow_found_by_unscaling_alone_lowers_the_scale():
    scaler = LossScaler(model := network(), init_scale=2**24)
    with scaler.autocast():
        loss = loss_of(model, CLEAN[0])
    scaler.scale(loss).backward()
    scaler.unscale_(plain_sgd(model.parameters()))
    scaler.update()
    assert scaler.get_scale() == 2**23
    scaler.update(new_scale=torch.tensor(8.0))
    assert scaler.get_scale() == 8


def test_fp32_modules_until_the_scaler_is_closed():
    scaler = LossScaler(model := network(), fp32_modules="3")
    with scaler.autocast():
        assert model(CLEAN[0][0]).dtype == torch.float32
        scaler.close()
        assert model(CLEAN[0][0]).dtype == torch.float16
    assert context_of(model).scaler is None


@pytest.mark.parametrize("inside_window", [False, True])
def test_resume(inside_window):
    settings = {"init_scale": 256, "growth_interval": 2, "hysteresis": 2}
    scaler = LossScaler(model := network(), **settings)
    train(model, plain_sgd(model.parameters()), scaler, DATA[:3])
    if inside_window:
        scaler.scale(loss_of(model, DATA[1])).backward()
    resumed = LossScaler(other := network(), **settings)
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(scaler.state_dict())
    for each, each_scaler in (model, scaler), (other, resumed):
        train(each, plain_sgd(each.parameters()), each_scaler, DATA[3:])
        assert_trained_on(each, CLEAN)
    assert resumed.statistics() == scaler.statistics()

    resumed.load_state_dict(torch.amp.GradScaler("cpu", 32).state_dict())
    assert resumed.get_scale() == 32


def damaged_states():
    scaler = LossScaler(model := network(), init_scale=8)
    train(model, plain_sgd(model.parameters()), scaler, DATA[:2])
    model(CLEAN[0][0])
    state = scaler.state_dict()
    for key in state.keys() - {"version"}:
        yield {name: value for name, value in state.items() if name != key}, key
        yield state | {key: "text"}, key
    yield state | {"scale": math.nan}, "scale"
    yield state | {"overflows": {"0.weight": {}}}, "0.weight"
    yield state | {"buffers": {}}, "1.running_mean"
    yield state | {"buffers": state["buffers"] | {"1.running_var": torch.ones(3)}}, "1.running_var"


def test_a_damaged_state_is_refused_by_name_and_changes_nothing():
    scaler = LossScaler(network())
    before = scaler.state_dict()
    for state, name in damaged_states():
        with pytest.raises(ValueError, match=rf"\['{name}'\]"):
            scaler.load_state_dict(state)
        assert scaler.state_dict() == before


def test_a_plugin_without_a_model_keeps_a_whole_state():
    scaler, plugin = LossScaler(model := network()), LossScalingPrecision()
    model(CLEAN[0][0])
    plugin.load_state_dict(state := scaler.state_dict())
    torch.testing.assert_close(plugin.state_dict()["buffers"], state["buffers"])


def test_a_trainer_refuses_a_damaged_state(tmp_path):
    trainer, path = make_trainer(plugins=LossScalingPrecision()), tmp_path / "saved.ckpt"
    trainer.fit(Regressor(), loader(CLEAN))
    trainer.save_checkpoint(path)
    saved = torch.load(path)
    del saved["LossScalingPrecision"]["clean_steps"]
    torch.save(saved, path)
    with pytest.raises(ValueError, match=r"LossScalingPrecision.*'clean_steps'\] is missing"):
        make_trainer(plugins=LossScalingPrecision()).fit(Regressor(), loader(CLEAN), ckpt_path=path)


def test_misuse():
    with pytest.raises(TypeError, match="`model` must be"):
        LossScaler("cuda")
    with pytest.raises(ValueError, match=r"model.float\(\)"):
        LossScaler(network().half())
    scaler, optimizer = LossScaler(model := network()), plain_sgd(model.parameters())
    with pytest.raises(TypeError, match="`loss` must be"):
        scaler.scale(1.0)
    with pytest.raises(TypeError, match="`optimizer` must be"):
        scaler.step(model)
    scaler.scale(loss_of(model, CLEAN[0])).backward()
    with pytest.raises(RuntimeError, match=r"SGD.step\(\) was called directly.*scaler.step"):
        optimizer.step()
    scaler.step(optimizer)
    assert gradients(model).abs().max() < 10
    with pytest.raises(RuntimeError, match=r"scaler.update\(\)"):
        scaler.step(optimizer)
    with pytest.raises(ValueError, match="`new_scale`"):
        scaler.update(0.0)
    optimizer.step()  # between windows, the optimizer is the user's
