"""A float64 regression, and its training by true big batches without Lightning."""

import lightning as L
import torch
import torch.distributed as dist
from torch import nn

from tests.trainers import loader, make_trainer


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()


def sample_losses(net, rows):
    return (net(rows[:, :3])[:, 0] - rows[:, 3]).square()


def make_batches(sizes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(size, 4, generator=generator, dtype=torch.float64) for size in sizes]


class Regression(L.LightningModule):
    """Returns None for the batch indices in ``gaps``. An empty batch gives NaN gradients."""

    def __init__(self, gaps=(), data=None, **optimizer_settings):
        super().__init__()
        self.net = network()
        self.gaps, self.data, self.optimizer_settings = gaps, data, optimizer_settings
        self.seen = []

    def training_step(self, batch, batch_idx):
        if batch_idx in self.gaps:
            return None
        loss = sample_losses(self.net, batch).sum() + 0 * self.net[0].bias.sum()
        return {"loss": loss / len(batch)}

    def on_before_batch_transfer(self, batch, dataloader_idx):
        # By index, because Lightning starts a plain loader over when it resumes.
        if self.data is None or not self.trainer.training:
            return batch
        return self.data[self.trainer.fit_loop.batch_idx + 1]

    def on_before_optimizer_step(self, optimizer):
        if self.net[0].bias.grad is not None:
            self.seen.append(torch.cat([p.grad.flatten() for p in self.parameters()]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, **self.optimizer_settings)


def fit(model, data, *callbacks, ckpt_path=None, validation=None, **settings):
    trainer = make_trainer(callbacks=list(callbacks), **settings)
    data = loader(data) if isinstance(data, list) else data
    trainer.fit(model, data, validation, ckpt_path=ckpt_path)
    return trainer


def windows_of(batches, length):
    return [batches[start : start + length] for start in range(0, len(batches), length)]


def train_by_big_batches(windows, objective="samples", clip=None):
    """Return the final network, and each step's loss and gradient."""
    net, losses, gradients = network(), [], []
    for window in filter(None, windows):
        if objective == "samples":
            losses_of_rows = sample_losses(net, torch.cat(window))
            loss = losses_of_rows.sum() / max(len(losses_of_rows), 1)
        else:
            loss = objective([sample_losses(net, batch) for batch in window])
        net.zero_grad()
        loss.backward()
        losses.append(loss.item())
        gradients.append(torch.cat([p.grad.flatten() for p in net.parameters()]))
        if clip:
            nn.utils.clip_grad_norm_(net.parameters(), clip)
        torch.optim.SGD(net.parameters(), lr=0.1).step()
    return net, losses, gradients


def mean_of_means(losses):
    return sum(each.mean() for each in losses) / len(losses)


def assert_same_weights(model, net, tolerance=1e-12):
    torch.testing.assert_close(model.net.state_dict(), net.state_dict(), rtol=0, atol=tolerance)
    assert not torch.equal(net[0].weight, network()[0].weight)


def own(per_rank):
    return per_rank[dist.get_rank()]


def merged_windows(per_rank, length):
    each = [windows_of(batches, length) for batches in per_rank]
    return [[batch for part in parts for batch in part] for parts in zip(*each, strict=True)]
