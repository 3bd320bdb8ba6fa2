"""Whole gradients that wait in float32 meet those that the last pass made in half precision."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from lightning_efficient import accumulate
from tests.sharded.models import gradients_of, mesh_of, on_meshes, run
from tests.sharded.windows import assert_close, assert_left_as_found

ROUTES = [
    [["a"], ["a", "b"]],
    [["a"], ["b"]],
    [["a"], ["b"], ["a", "c"]],
    [["a"], ["b", "a", "b"]],
]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in "abc"})

    def forward(self, x, name):
        return self.layers[name](x).tanh()


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(4, 4, bias=False)
        self.experts = Experts()

    def forward(self, x, route):
        x = self.first(x)
        for name in route:
            x = self.experts(x, name)
        return x.float().square().mean()


def window_of(routes, rank):
    generator = torch.Generator().manual_seed(rank)
    return [(torch.randn(3, 4, generator=generator), route) for route in routes]


def use_a_layer_late(shape):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for routes in ROUTES:
        plain, model = Routed(), Routed()
        batches = [b for rank in range(dist.get_world_size()) for b in window_of(routes, rank)]
        torch.stack([plain(*batch) for batch in batches]).mean().backward()
        for each in (model.experts, model):
            fully_shard(each, mesh=mesh_of(shape), mp_policy=policy)

        def loss_of(batch, model=model):
            return model(*batch)

        window = window_of(routes, dist.get_rank())
        accumulate(model, window, loss_of, weight=None, reduce_scatter="window")
        assert_close(gradients_of(model), gradients_of(plain), 1e-3)
        assert_left_as_found(model)


@on_meshes
def test_a_layer_that_only_the_last_micro_batch_uses(ranks, shape):
    run(ranks, shape, use_a_layer_late)
