"""A 2 x 2 mesh wrote the fixture, before its second optimizer had stepped. Never regenerate it."""

import lightning as L
import torch
from torch.testing import assert_close

import lightning_efficient as le
from tests.commands import ROOT
from tests.sharded.models import HYBRID, ShardedHooks, batch_of, run, sharded_trainer
from tests.trainers import loader

FIXTURE = ROOT / "tests" / "fixtures" / "sharded_updates_1.ckpt"


class TwoOptimizers(ShardedHooks, L.LightningModule):
    automatic_optimization = False

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(self.network(batch))
        self.optimizers()[0].step()

    def configure_optimizers(self):
        first, *rest = [each for each in self.parameters() if each.requires_grad]
        return torch.optim.AdamW(rest, lr=0.01), torch.optim.AdamW([first])


def fit(shape, path=None):
    callback = le.UpdateCompression(sync_every=2)
    trainer = sharded_trainer(distributed_checkpoint=False, callbacks=[callback])
    batches = loader([batch_of(index, trainer.global_rank) for index in range(4)])
    trainer.fit(TwoOptimizers(shape), batches, ckpt_path=path)
    return trainer, callback


def reopen(shape):
    trainer, callback = fit(shape, FIXTURE)
    return [bool(each.state) for each in trainer.optimizers], callback.state_dict()["optimizers"][0]


def test_it_opens_whole(ranks):
    saved = torch.load(FIXTURE, weights_only=True)["callbacks"]["UpdateCompression"]["optimizers"][
        0
    ]
    has_state, found = run(ranks, HYBRID, reopen)[0]
    assert has_state == [True, False]
    assert found["shard_thresholds"] == saved["shard_thresholds"] != [saved["thresholds"]] * 2
    assert_close(found["residual"], saved["residual"], rtol=0, atol=0)
    assert any(each.any() for each in found["residual"].values())
