"""A model with uneven and empty shards, tied and frozen weights, and the meshes to shard it on."""

import functools
import importlib
import math

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from tests.trainers import NAMESPACES, make_trainer

SHARDS, HYBRID = (2,), (2, 2)
on_meshes = pytest.mark.parametrize("shape", [SHARDS, HYBRID], ids=["2", "2x2"])
VOCABULARY, WIDTH, LENGTH = 11, 7, 5


def run(ranks, shape, function, *args, **kwargs):
    """Call ``function(shape, ...)`` on as many ranks as the mesh has."""
    return ranks(math.prod(shape)).run(function, shape, *args, **kwargs)


@functools.cache
def mesh_of(shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)
        self.gate = nn.Linear(WIDTH, 1)  # one row, so that the other shards are empty

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x))) * self.gate(x).sigmoid()


class Network(nn.Module):
    def __init__(self, depth=3, hidden=13):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(hidden) for _ in range(depth))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embedding.weight
        self.blocks[1].up.weight.requires_grad_(False)

    def forward(self, batch):
        x = self.embedding(batch["inputs"])
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x).float().flatten(0, 1), batch["labels"].flatten())


def shard(network, shape, **options):
    """Each block by itself, and the rest together. A shape of None leaves the model whole."""
    for each in (*network.blocks, network) if shape else ():
        fully_shard(each, mesh=mesh_of(shape), **options)
    return network


def batch_of(index, rank, samples=None):
    """Batches differ in size and in padding, between ranks too."""
    generator = torch.Generator().manual_seed(100 * index + rank)
    size = samples or 2 + (index + 2 * rank) % 4, LENGTH
    inputs, labels = (torch.randint(VOCABULARY, size, generator=generator) for _ in range(2))
    labels[:, 1:][torch.rand(size, generator=generator)[:, 1:] < 0.3] = -100
    return {"inputs": inputs, "labels": labels}


def joined(batches):
    return {key: torch.cat([each[key] for each in batches]) for key in batches[0]}


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def wholes(named):
    """``whole`` of each value, with one collective for those in FSDP2's layout on one mesh."""
    layouts = (Shard(0),), (Replicate(), Shard(0))
    found, mesh = {}, None
    for name, each in named.items():
        is_sharded = getattr(each, "placements", None) in layouts
        if is_sharded and (mesh := mesh or each.device_mesh) == each.device_mesh:
            own = each.detach().to_local()
            start = mesh.get_coordinate()[-1] * math.ceil(len(each) / mesh.shape[-1])
            found[name] = own.new_zeros(each.shape)
            found[name][start : start + len(own)] = own
    if found:  # the sum of each byte and the other ranks' zeros is exact
        parts = [each.view(-1).view(torch.uint8) for each in found.values()]
        dist.all_reduce(total := torch.cat(parts), group=mesh.get_group(mesh.ndim - 1))
        for part, summed in zip(parts, total.split([*map(len, parts)]), strict=True):
            part.copy_(summed)
    return {name: found[name] if name in found else whole(each) for name, each in named.items()}


def vector_of(tensors):
    return torch.cat([each.flatten() for each in wholes(dict(enumerate(tensors))).values()])


def weights_of(model):
    """All weights as one vector. Every rank of a sharded model must ask."""
    return vector_of(model.state_dict().values())


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


def gradients_of(model):
    return wholes({name: p.grad for name, p in model.named_parameters() if p.grad is not None})


class ShardedHooks:
    def __init__(self, shape, optimizer=torch.optim.SGD, lr=0.1, **options):
        super().__init__()
        self.network, self.shape, self.options = Network(), shape, options
        self.make_optimizer = functools.partial(optimizer, lr=lr)

    def configure_model(self):
        if not isinstance(self.network.embedding.weight, DTensor):
            shard(self.network, self.shape, **self.options)

    def training_step(self, batch, batch_idx):
        return self.network(batch)

    def configure_optimizers(self):
        return self.make_optimizer([each for each in self.parameters() if each.requires_grad])


class Sharded(ShardedHooks, L.LightningModule):
    pass


# Each fit would leave a new process group behind, with a thread that wakes every 10 ms for good.
for namespace in NAMESPACES:
    module = importlib.import_module(f"{namespace}.strategies.model_parallel")
    module._setup_device_mesh = functools.cache(module._setup_device_mesh)


def sharded_trainer(*, distributed_checkpoint=True, namespace=NAMESPACES[0], **settings):
    strategy = importlib.import_module(namespace).strategies.ModelParallelStrategy(
        data_parallel_size=dist.get_world_size(),
        tensor_parallel_size=1,
        save_distributed_checkpoint=distributed_checkpoint,
    )
    return make_trainer(namespace=namespace, strategy=strategy, **settings)
