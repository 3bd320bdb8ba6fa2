"""Finding a model's mesh, moving between shards and wholes, and the set-ups that are refused."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from lightning_efficient._compat.fsdp import has_separate_replicas
from lightning_efficient._shared.sharding import find_sharding, named_parameters, separate_replicas
from tests.sharded.models import (
    HYBRID,
    Network,
    batch_of,
    gradients_of,
    mesh_of,
    on_meshes,
    run,
    shard,
    wholes,
)


def there_and_back(shape):
    by_columns = fully_shard(
        nn.Linear(4, 3, bias=False), mesh=mesh_of(shape), shard_placement_fn=lambda _: Shard(1)
    )
    for model in shard(Network(), shape), by_columns:
        sharding = find_sharding(model, "This")
        assert (sharding.replicate_group is None) == (len(shape) == 1)
        gathered = wholes(dict(model.named_parameters()))  # which the other tests rely on
        for name, parameter in model.named_parameters():
            expected, own = parameter.full_tensor().detach(), parameter.to_local().detach()
            assert torch.equal(gathered[name], expected)
            assert torch.equal(sharding.whole(own, parameter), expected)
            assert torch.equal(sharding.shard_of(expected, parameter), own)


@on_meshes
def test_uneven_and_empty_shards_make_up_their_whole(ranks, shape):
    run(ranks, shape, there_and_back)


def gradients_of_a_replica(shape):
    network, plain, rank = shard(Network(), shape), Network(), dist.get_rank()
    held = named_parameters(network)
    for averaged in [(rank // 2 * 2, rank // 2 * 2 + 1), range(4)]:
        network.zero_grad()
        plain.zero_grad()
        loss = network(batch_of(0, rank))
        assert list(map(id, named_parameters(network).values())) == list(map(id, held.values()))
        if len(averaged) == 2:
            with separate_replicas(network):
                loss.backward()
        else:
            loss.backward()
        (sum(plain(batch_of(0, each)) for each in averaged) / len(averaged)).backward()
        torch.testing.assert_close(gradients_of(network), gradients_of(plain))


def test_separate_replicas_average_inside_their_shard_group_only(ranks):
    run(ranks, HYBRID, gradients_of_a_replica)


def accumulate_in_a_replica(shape):
    plain, first = Network(), dist.get_rank() // 2 * 2
    for index in range(2):
        (sum(plain(batch_of(index, first + each)) for each in range(2)) / 2).backward()
    # FSDP2 divides float16 by the size of its groups, where it asks the backend for an average.
    for dtype, tolerance in [(None, 1e-5), (torch.float16, 5e-3)]:
        network = shard(Network(), shape, mp_policy=MixedPrecisionPolicy(reduce_dtype=dtype))
        with separate_replicas(network):
            assert has_separate_replicas(network)
            for index in range(2):
                assert all(each.grad is None for each in network.parameters())
                network.set_requires_all_reduce(index == 1)
                network(batch_of(index, dist.get_rank())).backward()
        assert not has_separate_replicas(network)
        torch.testing.assert_close(
            gradients_of(network), gradients_of(plain), rtol=tolerance, atol=tolerance
        )


def test_separate_replicas_hold_a_gradient_back_as_others_do(ranks):
    run(ranks, HYBRID, accumulate_in_a_replica)


def refusals(shape):
    mesh = mesh_of(shape)

    def layer(**options):
        return fully_shard(nn.Linear(2, 2), **{"mesh": mesh} | options)

    def split():
        return parallelize_module(nn.Linear(2, 2), mesh["shard"], ColwiseParallel())

    divided, hooked = layer(), layer()
    divided.set_gradient_divide_factor(3)
    hooked.set_all_reduce_hook(print)
    for model, message in [
        (split(), "tensor parallelism.*'weight'"),
        (fully_shard(split(), mesh=mesh["replicate"]), "tensor parallelism"),
        (layer(mesh=mesh["shard"]), "all 4 ranks.*over 2"),
        (nn.Sequential(layer(), layer(mesh=mesh_of((4,)))), "one mesh.*'1.weight'"),
        (nn.Sequential(layer(), nn.Linear(2, 2)), "'1.weight' is trained but not sharded"),
        (divided, "set_gradient_divide_factor"),
        (hooked, "set_all_reduce_hook"),
        (layer(offload_policy=CPUOffloadPolicy(pin_memory=False)), "CPUOffloadPolicy"),
    ]:
        with pytest.raises(ValueError, match=f"^This .*{message}"):
            find_sharding(model, "This")
    assert find_sharding(nn.Sequential(layer(), nn.Linear(2, 2).requires_grad_(False)), "This")
    assert find_sharding(nn.Linear(2, 2), "This") is None


def test_what_cannot_work_is_refused_by_name(ranks):
    run(ranks, HYBRID, refusals)
