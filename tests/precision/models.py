import lightning as L
import torch
import torch.nn.functional as F
from torch import nn


def batches(count, poisoned=(), seed=0):
    """A poisoned batch overflows fp16 in the forward pass."""
    generator = torch.Generator().manual_seed(seed)
    data = torch.randn(count, 8, 5, generator=generator)
    return [(x[:, :4] * (1e6 if i in poisoned else 1), x[:, 4:]) for i, x in enumerate(data)]


class Regressor(L.LightningModule):
    def __init__(self, optimizer=torch.optim.SGD, loss_factor=1.0, **settings):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
        self.make_optimizer = lambda parameters: optimizer(parameters, **{"lr": 0.1} | settings)
        self.loss_factor = loss_factor

    def loss(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1]) * self.loss_factor

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def gradients(module):
    return torch.cat([p.grad.to_dense().flatten() for p in module.parameters()])


def assert_near(actual, expected, tolerance=0.01):
    """Equal within half-precision error."""
    assert expected.norm() > 0
    assert (actual - expected).norm() <= tolerance * expected.norm()
