"""Fine-tuning with LoRA, where almost all weights are frozen and half of the rest start at zero."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lightning_efficient as le
from tests.compression.updates.models import (
    PLAIN_AVERAGING,
    Module,
    Steps,
    assert_all_equal,
    batch,
    flat,
    local_sgd,
    loss_of,
    network,
)
from tests.trainers import make_trainer


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs):
        return self.base(inputs) + self.up(self.down(inputs))


def adapted():
    model = network()
    model[0], model[3] = LowRank(model[0]), LowRank(model[3])
    return model


def fine_tune(steps, **settings):
    module, callback = Module(), le.UpdateCompression(measure_link=False, **settings)
    module.network = adapted()
    make_trainer(callbacks=[callback], limit_val_batches=0).fit(module, Steps(steps))
    return module.network, callback.handle.sent_bytes, callback.handle.dense_bytes


def test_plain_averaging_of_adapters_is_local_sgd(ranks):
    models, sent, dense = zip(
        *ranks(2).run(fine_tune, 12, sync_every=4, **PLAIN_AVERAGING), strict=True
    )
    assert_all_equal(list(map(flat, models)))
    assert_close(flat(models[0]), local_sgd(2, 12, 4, make=adapted))
    trained = 4 * sum(each.numel() for each in adapted().parameters() if each.requires_grad)
    assert dense[0] == 12 * trained
    assert 3 * trained < sent[0] < 4 * trained


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [2, 3])
def test_the_defaults_train_the_adapters_and_leave_the_base_alone(ranks, world_size):
    models, before = [model for model, *_ in ranks(world_size).run(fine_tune, 300)], adapted()
    assert_all_equal(list(map(flat, models)))
    for index in (0, 3):
        assert torch.equal(flat(models[0][index].base), flat(before[index].base))
    unseen = batch(999, rank=200)
    assert loss_of(models[0], unseen) < 0.5 * loss_of(before, unseen)
