"""Skipped steps with weights in bfloat16, against Lightning's own "bf16-true"."""

import pytest
import torch
import torch.distributed as dist

from lightning_efficient import LossScaleError, LossScaler, LossScalingPrecision
from tests.precision.models import Regressor, batches
from tests.trainers import NAMESPACES, loader, make_trainer


class Noting(Regressor):
    def loss(self, batch):
        self.dtypes = {self.net[0].weight.dtype, batch[0].dtype, torch.ones(()).dtype}
        assert not torch.is_autocast_enabled("cpu")
        return super().loss(batch)

    def validation_step(self, batch):
        self.log("loss", self.loss(batch))


def with_nan(data, index):
    return [(x * torch.nan if at == index else x, y) for at, (x, y) in enumerate(data)]


def skip_a_step():
    rank = dist.get_rank() if dist.is_initialized() else 0
    data, plugin = batches(5, seed=rank), LossScalingPrecision("bf16-true")
    ours, stock = Noting(torch.optim.AdamW), Noting(torch.optim.AdamW)
    make_trainer(plugins=plugin).fit(ours, loader(data if rank else with_nan(data, 2)))
    make_trainer(precision="bf16-true").fit(stock, loader(data[:2] + data[3:]))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert ours.dtypes == {torch.bfloat16}
    assert (plugin.total_steps, plugin.skipped_steps, plugin.loss_scale) == (5, 1, 1)
    assert torch.get_default_dtype() == torch.float32


def test_a_bad_batch_leaves_no_trace(ranks):
    skip_a_step()
    ranks(2).run(skip_a_step)


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_new_modules_are_bfloat16(namespace):
    trainer = make_trainer(namespace=namespace, plugins=LossScalingPrecision("bf16-true"))
    with trainer.init_module():
        assert torch.nn.Linear(1, 1).weight.dtype == torch.bfloat16
    assert trainer.precision == "bf16-true"


def test_validation_and_resuming(tmp_path):
    data, model = with_nan(batches(3), 1), Noting()
    (trainer := make_trainer(plugins=LossScalingPrecision("bf16-true"))).fit(model, loader(data))
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    ours, stock = (
        each.validate(model, loader(data[:1]), verbose=False)
        for each in (trainer, make_trainer(precision="bf16-true"))
    )
    assert ours == stock
    resumed = make_trainer(plugins=(plugin := LossScalingPrecision("bf16-true")), max_epochs=2)
    resumed.fit(Noting(), loader(data), ckpt_path=tmp_path / "saved.ckpt")
    assert (plugin.total_steps, plugin.skipped_steps) == (6, 2)


def test_a_plain_loop():
    def trained(data, scaled):
        model = Noting().bfloat16()
        optimizer, scaler = torch.optim.AdamW(model.parameters()), LossScaler(model, "bf16-true")
        for x, y in data:
            optimizer.zero_grad()
            with scaler.autocast():
                loss = model.loss((x.bfloat16(), y.bfloat16()))
            (scaler.scale(loss) if scaled else loss).backward()
            scaler.step(optimizer) if scaled else optimizer.step()
            scaler.update()
        return model.state_dict(), scaler.skipped_steps

    ours, skips = trained(with_nan(data := batches(3), 0), scaled=True)
    torch.testing.assert_close(ours, trained(data[1:], scaled=False)[0], rtol=0, atol=0)
    assert skips == 1


def test_errors_give_advice_that_suits_the_precision():
    with pytest.raises(ValueError, match="use the precision 'bf16-true'"):
        LossScaler(Regressor().bfloat16(), "bf16-mixed")
    with pytest.raises(ValueError, match=r"is torch\.float16"):
        LossScaler(Regressor().half(), "bf16-true")
    with pytest.raises(ValueError, match="'bf16-true' has none"):
        LossScalingPrecision("bf16-true", fp32_modules="net.0")
    trainer = make_trainer(plugins=LossScalingPrecision("bf16-true", max_consecutive_skips=0))
    with pytest.raises(LossScaleError, match="use 'bf16-mixed'") as error:
        trainer.fit(Regressor(), loader(with_nan(batches(1), 0)))
    assert "fp32_modules" not in str(error.value)
