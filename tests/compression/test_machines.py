"""Machines with several ranks: each must act as one rank with the mean of their gradients."""

import itertools
import os
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lightning_efficient as le
from lightning_efficient._shared.machines import by_machine
from lightning_efficient._shared.peers import Peers, world_group
from tests.compression.gradients import test_levels
from tests.compression.gradients.test_levels import saved
from tests.compression.probe import Experiment, Probe, assert_replicated, mean
from tests.compression.updates import models
from tests.stack import Stack, pieces
from tests.trainers import loader, make_trainer


def on_machines(size, function, *args, **kwargs):
    """Call a function as if torchrun had started this many ranks on each machine."""
    machine, local_rank = divmod(dist.get_rank(), size)
    told = {"GROUP_RANK": machine, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": size}
    with patch.dict(os.environ, {name: str(value) for name, value in told.items()}):
        return function(*args, **kwargs)


def machine_by(variable, values):
    with patch.dict(os.environ):
        del os.environ["GROUP_RANK"], os.environ["LOCAL_RANK"]
        os.environ[variable] = str(values[dist.get_rank()])
        return by_machine(Peers(world_group()), nn.Identity()).replica.handshake(dist.get_rank())


@pytest.mark.parametrize(
    ("variable", "values", "machine"),
    [
        ("GROUP_RANK", [0, 0, 1, 1], [0, 1]),
        ("NODE_RANK", [0, 0, 1, 1], [0, 1]),
        ("SLURM_NODEID", [0, 1, 0, 1], [0, 2]),
        ("LOCAL_RANK", [0, 1, 0, 1], [0, 1]),
        ("GROUP_RANK", [0, 0, 0, 0], [0]),
        ("GROUP_RANK", [0, 0, 0, 1], [0]),
        ("GROUP_RANK", [0, 1, 2, 3], [0]),
        ("HOSTNAME", "aabb", [0]),
    ],
)
def test_the_launcher_tells_the_machines(ranks, variable, values, machine):
    assert ranks(4).run(machine_by, variable, values)[0] == machine


@pytest.mark.sweep
@pytest.mark.parametrize("level", ["sparse", "quantized"])
@pytest.mark.parametrize(
    ("world", "size", "seed"), [(4, 2, 1), (4, 2, 0), (4, 2, 2), (6, 3, 4), (6, 2, 1)]
)
def test_gradients_are_conserved_through_overflows(ranks, world, size, seed, level):
    ranks(world).run(on_machines, size, test_levels.conserve, seed, level=level, kinds=3)


@pytest.mark.slow
def test_half_precision_rounds_inside_a_machine_as_in_dense_ddp(ranks):
    ranks(4).run(on_machines, 2, test_levels.conserve, 0, level="sparse", tolerance=0.03)


def resume(size):
    def start(size):
        model = Probe([(50, 30), (7,), (6, 5, 3, 3), (900,)], channels_last=True)
        return on_machines(size, Experiment, model, relative=True)

    first, second, other = start(size), start(size), start(1)
    first.run(range(3))
    assert not first.state.is_shared
    state = saved(first.state)
    assert first.state.is_shared  # so a rank that is alone can save it all again
    for kind in "residual", "second_moment":
        torch.testing.assert_close(first.state.state_dict(synchronize=False)[kind], state[kind])
    for run in second, other:
        run.state.load_state_dict(state)
        run.given, run.applied = ([x.clone() for x in xs] for xs in (first.given, first.applied))
    for run in first, second, other:  # whose buckets differ at first
        run.run(range(3, 6))
        run.assert_conserved()
    assert all(map(torch.equal, first.applied, second.applied))

    alone = first.state.state_dict(synchronize=False)["residual"]["tied"]
    torch.testing.assert_close(mean(alone) * first.world_size, mean(first.residuals()[0]).float())
    second.state.load_state_dict(saved(other.state))
    second.given, second.applied = other.given, other.applied
    second.run([6])
    second.assert_conserved()


@pytest.mark.sweep
@pytest.mark.parametrize(("world", "size"), [(4, 2), (6, 3)])
def test_a_state_resumes_bit_for_bit_and_on_other_machines(ranks, world, size):
    ranks(world).run(resume, size)


def test_no_change_of_level_loses_a_gradient(ranks):
    levels = ["sparse", "quantized", "dense"]
    ranks(4).run(on_machines, 2, test_levels.change_levels, levels)


def dropping(drops):
    ddp = DistributedDataParallel(model := Probe())
    optimizer = torch.optim.AdamW(model.weights)
    le.compress_gradients(ddp, optimizer, threshold=le.TargetDensityThreshold(0.2))
    for step in range(4):
        for each in [99, step] if drops and step else [step]:
            optimizer.zero_grad(set_to_none=step % 2)
            ddp(model.draw(each, dist.get_rank())).backward()
        optimizer.step()
    return models.flat(model)


def test_a_dropped_gradient_leaves_no_trace(ranks):
    with_drops, without = (ranks(4).run(on_machines, 2, dropping, x)[0] for x in (True, False))
    assert torch.equal(with_drops, without)


def sent_by_a_machine(size, kind):
    """Bytes by its own count, and by the sizes of the collectives that reach another machine."""
    ddp = DistributedDataParallel(model := Probe([(300, 200), (70,), (9000,)]))
    optimizer = torch.optim.SGD(model.weights, 0.1)
    handle = kind(ddp, optimizer, measure_link=False)
    before, swap, crossing = handle.sent_bytes, dist.all_to_all_single, []

    def counted(received, data, incoming=None, outgoing=None, group=None, **kwargs):
        members = dist.get_process_group_ranks(group)
        sizes = outgoing or [data.numel() // len(members)] * len(members)
        pairs = zip(members, sizes, strict=True)
        crossing.extend(n * data.itemsize for r, n in pairs if r // size != dist.get_rank() // size)
        return swap(received, data, incoming, outgoing, group, **kwargs)

    with patch.object(dist, "all_to_all_single", counted):
        for step in range(24):
            optimizer.zero_grad()
            ddp(model.draw(step, dist.get_rank())).backward()
            optimizer.step()
    totals = torch.tensor([handle.sent_bytes - before, sum(crossing), handle.dense_bytes]).double()
    (handle.detach if kind is le.compress_gradients else handle.close)()
    return (mean(totals) * size).tolist()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("size", "kind"), [*itertools.product([2, 3], [le.compress_gradients, le.compress_updates])]
)
def test_a_machine_sends_as_much_as_one_rank(ranks, size, kind):
    single, _, dense = ranks(2).run(on_machines, 1, sent_by_a_machine, 1, kind)[0]
    reported, sent, ring = ranks(2 * size).run(on_machines, size, sent_by_a_machine, size, kind)[0]
    assert sent < 1.3 * single
    assert reported == pytest.approx(sent, rel=0.01)
    assert ring == pytest.approx(dense * (2 - 1 / size), rel=0.001)


def local_steps(size, ddp):
    ddp = DistributedDataParallel(model := models.network(), **ddp)
    optimizer = models.adamw(model.parameters())
    handle = le.compress_updates(ddp, optimizer, sync_every=3, **models.PLAIN_AVERAGING)
    for step in range(7):
        models.take_step(ddp, optimizer, step)
    handle.synchronize()
    handle.close()

    def step_of_machine(model, optimizer, step, machine):
        optimizer.zero_grad()
        for rank in range(machine * size, (machine + 1) * size):
            (models.loss_of(model, models.batch(step, rank)) / size).backward()
        optimizer.step()

    expected = models.local_sgd(dist.get_world_size() // size, 7, 3, step=step_of_machine)
    torch.testing.assert_close(models.flat(model), expected, rtol=0, atol=2e-5)
    for step in range(2):  # DDP is whole again
        models.take_step(ddp, optimizer, step)
        assert_replicated(model[0].weight.grad)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("world", "size", "ddp"),
    [(4, 2, {}), (6, 3, {"find_unused_parameters": True}), (6, 2, {"static_graph": True})],
)
def test_a_machine_is_one_replica_of_local_sgd(ranks, world, size, ddp):
    ranks(world).run(on_machines, size, local_steps, size, ddp)


def waiting_updates(saved=None):
    """Takes some steps, or resumes. Returns the state, and the change of weights that waits."""
    ddp = DistributedDataParallel(model := models.network())
    optimizer = models.adamw(model.parameters())
    handle = le.compress_updates(ddp, optimizer, sync_every=2)
    if saved is not None:
        handle.load_state_dict(saved)
    for step in range(0 if saved else 7):
        models.take_step(ddp, optimizer, step)
    (loop,) = (state := handle.state_dict())["optimizers"]
    handle.close()
    return state, {name: each * loop["outer_lr"] for name, each in loop["residual"].items()}


@pytest.mark.slow
@pytest.mark.parametrize(("world", "size"), [(3, 1), (6, 2)])
def test_updates_that_wait_on_two_machines_still_wait_on_three(ranks, world, size):
    state, expected = ranks(4).run(on_machines, 2, waiting_updates)[0]
    assert all(each.any() for each in expected.values())
    for _, actual in ranks(world).run(on_machines, size, waiting_updates, state):
        torch.testing.assert_close(actual, expected)


def fit(kind, folder, checkpoint=None):
    callback = kind(**({"sync_every": 2} if kind is le.UpdateCompression else {}))
    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, enable_version_counter=False)
    settings = pieces(["precision", "accumulation"], callback, saver)
    trainer = make_trainer(
        **settings, devices=2, num_nodes=2, max_epochs=2, enable_checkpointing=True
    )
    trainer.fit(model := Stack(overflow_at=(4, 1)), loader([0] * 15), ckpt_path=checkpoint)
    assert_replicated(model.flat())
    return model.flat(), callback._handle._peers.slices, le.summary(trainer)["skipped_steps"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [le.GradientCompression, le.UpdateCompression])
def test_a_trainer_on_two_machines_skips_an_overflow_and_resumes(ranks, kind, tmp_path):
    whole = ranks(4).run(on_machines, 2, fit, kind, tmp_path)
    resumed = ranks(4).run(on_machines, 2, fit, kind, tmp_path, tmp_path / "epoch=0.ckpt")
    assert torch.equal(whole[0][0], resumed[0][0])
    assert [each[1:] for each in whole] == [(2, 2)] * 4
