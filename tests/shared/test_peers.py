"""The collectives and the count of their bytes, alone and on a grid of ranks."""

import torch
import torch.distributed as dist

from lightning_efficient._shared.peers import Peers
from tests.sharded.models import mesh_of


def test_a_process_that_is_alone_gets_its_own_values_and_sends_nothing():
    peers, values = Peers(None), torch.tensor([1.0, 2.0])
    for collective in (peers.sum, peers.mean, peers.max, peers.broadcast, peers.replica.sum):
        assert collective(values).tolist() == [1, 2]
    assert peers.gather([1, 2]) == peers.table([1, 2]).T.tolist() == [[1], [2]]
    assert (peers.handshake("own"), peers.any([True, False]).tolist()) == (["own"], [1, 0])
    assert (peers.everyone, peers.on_side_group(), peers.sent_bytes) == (peers, peers, 0)


def on_a_grid():
    mesh, rank = mesh_of((2, 2)), dist.get_rank()
    peers = Peers(mesh.get_group(0), replica_group=mesh.get_group(1))
    views = peers, peers.replica, peers.everyone
    assert [each.handshake(rank) for each in views] == [
        [rank % 2, rank % 2 + 2],
        [rank // 2 * 2, rank // 2 * 2 + 1],
        [0, 1, 2, 3],
    ]
    peers.uncounted().sum(torch.zeros(100))
    assert [each.sent_bytes for each in views] == [0, 0, 0]
    sums = [each.sum(torch.full((100,), 10.0**rank))[0].item() for each in views]
    assert [each.sent_bytes for each in views] == [400, 400, 600]  # those of a ring
    return sums


def test_a_grid_counts_the_bytes_between_replicas_apart_from_those_inside(ranks):
    sums = ranks(4).run(on_a_grid)
    assert sums == [[101, 11, 1111], [1010, 11, 1111], [101, 1100, 1111], [1010, 1100, 1111]]
