"""DDP's buffers travel only when that can change a result, and what travels is counted."""

import re
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient import GradientCompression, compress_gradients
from tests.compression.probe import assert_replicated
from tests.trainers import loader, make_trainer

IO = Path("/proc/self/io")


def written_bytes():
    """The kernel's count, which includes gloo's own headers."""
    return int(re.search(r"wchar: (\d+)", IO.read_text())[1])


class Network(L.LightningModule):
    def __init__(self, width, norm=nn.BatchNorm1d):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("projection", torch.randn(32, width))
        self.layers = nn.Sequential(
            nn.Linear(width, width), norm(width), nn.ReLU(), nn.Linear(width, 4)
        )

    def forward(self, inputs):
        return self.layers(inputs @ self.projection)

    def training_step(self, step):
        inputs = batch(step)
        return (self(inputs) - inputs[:, :4]).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def batch(step):
    return torch.randn(16, 32, generator=torch.Generator().manual_seed(9 * step + dist.get_rank()))


def on_the_wire(steps, *callbacks):
    model, before = Network(768), written_bytes()
    make_trainer(callbacks=list(callbacks)).fit(model, loader(list(range(steps))))
    return written_bytes() - before, model


def count_bytes():
    compression, (short, long) = GradientCompression(), (on_the_wire(n)[0] for n in (1, 5))
    dense, start = (long - short) * 50, short - (long - short) // 4  # DDP's first broadcast
    sent, model = on_the_wire(200, compression)
    assert_replicated(model.layers[1].running_mean)
    state = compression.state
    return sent - start, dense, state.sent_bytes, state.dense_bytes


@pytest.mark.slow
@pytest.mark.skipif(not IO.exists(), reason="needs Linux's count of written bytes")
def test_the_reported_bytes_are_those_on_the_wire(ranks):
    sent, dense, reported, reported_dense = torch.tensor(ranks(2).run(count_bytes)).sum(0).tolist()
    assert dense / sent > 80
    assert reported < sent < reported + 2 * 200 * 1200  # gloo's envelopes, and Lightning's number
    assert reported_dense == pytest.approx(dense, rel=0.01)


class Renorm(nn.BatchNorm1d):
    def forward(self, inputs):
        return super().forward(inputs) + self.running_mean


def compare_with_dense(norm):
    def outputs(compress):
        ddp, seen = DistributedDataParallel(model := Network(16, norm)), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        if compress:
            compress_gradients(ddp, optimizer, threshold=0, encoding="float32")
        for step in range(12):
            if step in (2, 4) and dist.get_rank() == step // 4:
                model.projection.data.add_(0.5)
            ddp.train(step not in (5, 6, 10))
            with torch.set_grad_enabled(step not in (9, 10)):
                seen.append(ddp(batch(step)))
            if seen[-1].requires_grad:
                optimizer.zero_grad()
                seen[-1].square().mean().backward()
                optimizer.step()
        return torch.stack(seen).detach()

    assert torch.equal(outputs(compress=True), outputs(compress=False))


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, Renorm])
def test_every_rank_computes_what_it_would_with_all_buffers_sent(ranks, norm):
    ranks(2).run(compare_with_dense, norm)
