"""Each private name of FSDP2 still exists, and still means what the package takes it to mean."""

import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy

from lightning_efficient._compat import fsdp
from tests.sharded.models import HYBRID, SHARDS, Network, batch_of, gradients_of, run, shard


def look_at_parameters(shape):
    plain, network = Network(), shard(Network(), shape)
    weight, sharded = network.embedding.weight, set(network.parameters())
    assert (fsdp.is_dtensor(weight), fsdp.is_dtensor(plain.head.weight)) == (True, False)
    assert fsdp.local(weight).data_ptr() == weight.to_local().data_ptr()
    assert fsdp.local(plain.head.weight) is plain.head.weight
    assert fsdp.units(network) == [network, *network.blocks]
    assert (len(fsdp.parameter_groups(network)), fsdp.parameter_groups(plain)) == (4, [])
    assert fsdp.sharded_parameters(network) == sharded
    assert fsdp.gathered_dtypes(network) == dict.fromkeys(sharded)
    halved = shard(Network(), shape, mp_policy=MixedPrecisionPolicy(torch.float16))
    assert set(fsdp.gathered_dtypes(halved).values()) == {torch.float16}
    loss = network(batch_of(0, 0))
    assert fsdp.sharded_by_gathered(network)[network.embedding.weight] is weight
    loss.backward()


def test_sharded_and_gathered_parameters(ranks):
    run(ranks, SHARDS, look_at_parameters)


def hold_gradients(shape):
    widening = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    for setter, options in [("gradient_sync", {}), ("gradient_sync", widening), ("all_reduce", {})]:
        network = shard(Network(), shape, **options)
        network(batch_of(1, 0)).backward()
        expected = network.blocks[0].up.weight.grad
        network.zero_grad()
        getattr(network, f"set_requires_{setter}")(False)
        network(batch_of(0, 0)).backward()
        assert all(each.grad is None for each in network.parameters())
        assert len(set(fsdp.held_gradients(network))) == len(fsdp.held_gradients(network))
        for held in fsdp.held_gradients(network):
            held.zero_()
        getattr(network, f"set_requires_{setter}")(True)
        network(batch_of(1, 0)).backward()
        torch.testing.assert_close(network.blocks[0].up.weight.grad, expected)
        assert fsdp.held_gradients(network) == []


def test_held_gradients_are_all_that_a_put_off_reduction_adds(ranks):
    run(ranks, HYBRID, hold_gradients)


def put_off_and_reduce(shape):
    network = shard(Network(), shape)
    groups = fsdp.parameter_groups(network)
    assert not any(map(fsdp.has_been_gathered, groups))
    network(batch_of(0, 0)).backward()
    assert all(map(fsdp.has_been_gathered, groups))
    expected = gradients_of(network)
    network.set_requires_gradient_sync(False)
    assert not any(vars(each)[flag] for each in groups for flag in (fsdp.REDUCES, fsdp.ALL_REDUCES))
    network.zero_grad()
    network(batch_of(1, 0)).backward()
    assert fsdp.whole_gradient_bytes(network) == sum(x.nbytes for x in fsdp.held_gradients(network))
    fsdp.drop_held_gradients(network)
    network(batch_of(0, 0)).backward()
    for group in groups:
        setattr(group, fsdp.REDUCES, True)
        setattr(group, fsdp.MESH_INFO, fsdp.mesh_info_of_shard_group(group))
    fsdp.end_backward(network, only_holding=True)
    torch.testing.assert_close(gradients_of(network), expected)


def test_held_gradients_can_be_dropped_or_reduced_without_a_backward_pass(ranks):
    run(ranks, HYBRID, put_off_and_reduce)


def measure_whole_gradients(shape):
    for dtypes in [(torch.bfloat16,), (torch.bfloat16, torch.float32), (None, torch.bfloat16)]:
        network = shard(Network(), shape, mp_policy=MixedPrecisionPolicy(*dtypes))
        expected = fsdp.whole_gradient_bytes(network)
        network.set_requires_gradient_sync(False)
        network(batch_of(0, 0)).backward()
        assert sum(each.nbytes for each in fsdp.held_gradients(network)) == expected
        fsdp.drop_held_gradients(network)
        assert fsdp.held_gradients(network) == []


def test_the_size_of_whole_gradients_is_known_before_any_pass(ranks):
    run(ranks, SHARDS, measure_whole_gradients)


def create_optimizer_state(shape):
    network, seen = shard(Network(), shape), []
    optimizer = torch.optim.AdamW(network.parameters())
    optimizer.register_step_pre_hook(lambda *_: seen.append(fsdp.is_creating_optimizer_state()))
    get_optimizer_state_dict(network, optimizer)
    optimizer.step()
    return seen


def test_the_step_that_creates_an_optimizers_state_is_recognised(ranks):
    assert run(ranks, SHARDS, create_optimizer_state) == [[True, False]] * 2
