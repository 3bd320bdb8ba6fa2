"""The compressor on buffers of its caller's own, without DDP."""

import pytest
import torch
import torch.distributed as dist

from lightning_efficient import GradientCompression
from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.gradients.compressor import Compressor
from lightning_efficient.compression.gradients.residuals import Bucket
from tests.compression.probe import Probe, assert_replicated, mean


def conserve_without_ddp():
    model = Probe()
    parameters = dict(model.weights.named_parameters())
    settings = GradientCompression()._settings
    compressor = Compressor(settings, parameters, {"0", "4"}, Peers(dist.group.WORLD))
    buffer = torch.zeros(sum(weight.numel() for weight in model.weights))
    given, applied = torch.zeros_like(buffer), torch.zeros_like(buffer)
    for step in range(5):
        given += torch.cat(
            [each.flatten() for each in model.draw(step, dist.get_rank())], out=buffer
        )
        compressor.begin()
        compressor.add([Bucket(buffer, list(model.weights))])
        assert 0 < compressor.finish().density < 0.2
        applied += buffer
    compressor.share()
    saved = compressor.state_dict()
    residual = torch.cat([saved["residual"][name].flatten() for name in parameters])
    torch.testing.assert_close(applied + residual, mean(given))
    assert_replicated(applied)
    assert (saved["steps"], sorted(saved["thresholds"])) == (5, ["absolute", "relative"])


@pytest.mark.parametrize("world_size", [2, 3])
def test_what_is_applied_and_what_is_held_add_up_to_the_mean(ranks, world_size):
    ranks(world_size).run(conserve_without_ddp)
