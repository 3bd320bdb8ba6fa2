"""``threshold_hook`` under plain DDP: applied + mean residual = the true mean gradients."""

import copy
import io
import math
import os
import random
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient import (
    AdaptiveThreshold,
    CompressionState,
    FixedThreshold,
    LossScaler,
    TargetDensityThreshold,
    compress_gradients,
    threshold_hook,
)
from tests.compression.probe import Experiment, Probe, assert_replicated, mean
from tests.ranks import Ranks

TARGET = TargetDensityThreshold(0.05)


def conserve_under_random_conditions(seed, device="cpu"):
    shared = random.Random(seed)
    settings = [
        {"threshold": TARGET, "relative": True},
        {"threshold": 1.5, "encoding": "sign"},
        {"threshold": AdaptiveThreshold(), "encoding": "bfloat16", "warmup_steps": 3},
        {"threshold": TARGET, "encoding": "sign", "relative": True},
        {"threshold": TARGET, "encoding": "float32", "relative": False},
    ][seed % 5]
    ddp = [{}, {"find_unused_parameters": True}, {"static_graph": True}][seed % 3]
    ddp |= {"gradient_as_bucket_view": shared.random() < 0.5}
    dtypes = [torch.float32, torch.float64, torch.complex64, torch.float16, torch.bfloat16]
    dtypes = dtypes[: shared.choice([1, 2, 5])]
    if "warmup_steps" in settings:  # dense steps round as dense DDP does
        dtypes = dtypes[:3]
    experiment = Experiment(
        Probe(dtypes=dtypes, channels_last=seed % 2).to(device), ddp, **settings
    )
    rank, world_size = experiment.rank, experiment.world_size

    skipped = 0
    for step in range(25):
        experiment.scaler.scale = 2.0 ** shared.randint(0, 8)
        gradients = experiment.model.draw(step, rank)
        if "static_graph" in ddp:
            gradients[4] = None
        if "find_unused_parameters" in ddp:
            for index in range(1, len(gradients)):
                users = shared.choice([range(world_size), [shared.randrange(world_size)], []])
                gradients[index] = gradients[index] if rank in users else None
        overflow = step in (seed % 4, 11, 12)
        culprit = shared.choice([0] if "find_unused_parameters" in ddp else [0, 1, 3, 5])
        if rank == shared.randrange(world_size) and overflow:
            gradients[culprit].view(-1)[-1] = [math.inf, math.nan][step % 2]

        before = [residual.clone() for residual in experiment.residuals()]
        thresholds = experiment.state.state_dict(synchronize=False)["thresholds"]
        assert experiment.step(gradients) != overflow
        if overflow:
            skipped += 1
            assert experiment.state.state_dict(synchronize=False)["thresholds"] == thresholds
            assert all(map(torch.equal, before, experiment.residuals()))
    experiment.assert_conserved()
    assert experiment.state.steps == 25 - skipped
    assert any(residual.any() for residual in experiment.residuals())
    assert any(applied.any() for applied in experiment.applied)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("world_size", "seed"),
    [(2, seed) for seed in range(15)] + [(3, seed) for seed in range(15, 30)] + [(5, 30), (5, 31)],
)
def test_no_gradient_is_lost(ranks, world_size, seed):
    ranks(world_size).run(conserve_under_random_conditions, seed)


def conserve_in_float64():
    experiment = Experiment(Probe(dtypes=[torch.float64]), threshold=TARGET)
    experiment.run(range(20))
    experiment.assert_conserved(1e-12)


@pytest.mark.slow
def test_float64_is_conserved_to_its_own_precision(ranks):
    ranks(3).run(conserve_in_float64)


def silent_and_flooding_ranks():
    experiment = Experiment(threshold=1.0)
    for step in range(5):
        magnitude = [0.0, 1e4, 1.0][experiment.rank]
        assert experiment.step(experiment.model.draw(step, experiment.rank, magnitude))
    experiment.assert_conserved(1e-2)


@pytest.mark.parametrize("world_size", [2, 3])
def test_one_rank_sends_nothing_and_one_everything(ranks, world_size):
    ranks(world_size).run(silent_and_flooding_ranks)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 12, sparse=True)
        self.convolution = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.rotation = nn.Parameter(torch.randn(4, dtype=torch.complex64))

    def forward(self, tokens, poison=1.0):
        features = self.convolution((self.embedding(tokens) * poison).view(-1, 3, 2, 2))
        return (features.flatten(1) * self.rotation).abs().mean()


def compare_with_dense(device="cpu"):
    torch.manual_seed(0)
    dense, hooked = (copy.deepcopy(model) for model in [Mixed().to(device)] * 2)
    dense.embedding.sparse = dist.get_backend() == "gloo"  # NCCL has no sparse all-reduce
    dense, hooked = DistributedDataParallel(dense), DistributedDataParallel(hooked)
    state = CompressionState(hooked, FixedThreshold(0), encoding="float32")
    hooked.register_comm_hook(state, threshold_hook)
    torch.manual_seed(dist.get_rank())
    for _ in range(4):
        tokens = torch.randint(50, (8,)).to(device)
        for model in (dense, hooked):
            model.zero_grad()
            model(tokens).backward()
        for ours, theirs in zip(hooked.parameters(), dense.parameters(), strict=True):
            tolerance = 0 if (dist.get_world_size(), device) == (2, "cpu") else 1e-6
            assert ours.grad.is_sparse == (ours is hooked.module.embedding.weight)
            pair = ours.grad.to_dense(), theirs.grad.to_dense()
            torch.testing.assert_close(*pair, rtol=0, atol=tolerance)
    assert state.residual_norm() == 0
    hooked(tokens, math.nan if dist.get_rank() == 0 else 1.0).backward()
    assert hooked.module.convolution.weight.grad.isnan().all()
    assert state.residual_norm() == 0


@pytest.mark.parametrize("world_size", [2, 3])
def test_zero_threshold_equals_dense_with_sparse_and_complex_gradients(ranks, world_size):
    ranks(world_size).run(compare_with_dense)


def with_grad_scaler():
    model = Probe()
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.002)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)
    state = CompressionState(model, TARGET, scaler=scaler)  # the bare module works too
    ddp.register_comm_hook(state, threshold_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    given, scales = 0, set()
    for step in range(15):
        gradients = model.draw(step, dist.get_rank())
        if step == 7 and dist.get_rank() == 1:
            gradients[1][0] = math.inf
        given += gradients[0] * (step != 7)
        optimizer.zero_grad()
        scaler.scale(ddp(gradients)).backward()
        assert state.non_finite_parameters == (["weights.1"] if step == 7 else [])
        scaler.step(optimizer)
        scaler.update()
        scales.add(scaler.get_scale())
    assert len(scales) >= 3
    residual = state.state_dict()["residual"]["tied"]
    torch.testing.assert_close(residual - model.tied.detach(), mean(given))


def test_grad_scaler_in_plain_ddp(ranks):
    ranks(2).run(with_grad_scaler)


def stale_gradients_of_unused_parameters():
    experiment = Experiment(ddp={"find_unused_parameters": True}, threshold=TARGET)
    experiment.run(range(5))
    weight, gradients = experiment.model.weights[4], experiment.model.draw(5, experiment.rank)
    stale, residual = weight.grad.clone(), experiment.residuals()[4].clone()
    assert stale.any()
    gradients[4] = None
    experiment.ddp(gradients).backward()
    assert torch.equal(weight.grad, stale)
    assert torch.equal(experiment.residuals()[4], residual)


def test_an_unused_parameter_keeps_its_old_gradient_out_of_the_residual(ranks):
    ranks(2).run(stale_gradients_of_unused_parameters)


def on_two_subgroups():
    rank = dist.get_rank()
    members = [[0, 3], [1, 2, 4]][rank in (1, 2, 4)]
    group = [dist.new_group(each) for each in ([0, 3], [1, 2, 4])][rank in (1, 2, 4)]
    model = Probe()
    ddp = DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.002)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    state = compress_gradients(ddp, optimizer)
    for step in range(len(members) + 3):  # the groups need not keep in step
        optimizer.zero_grad()
        ddp(model.draw(step, rank)).backward()
        optimizer.step()
    given = sum(model.draw(step, each)[0] for step in range(state.steps) for each in members)
    residual = state.state_dict()["residual"]["tied"]
    torch.testing.assert_close(residual - model.tied.detach(), given / len(members))


def test_the_group_need_not_be_the_world(ranks):
    ranks(5).run(on_two_subgroups)


def with_an_ignored_parameter():
    model = Probe([(5,), (1024 + dist.get_rank(),), (4000,)])
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["weights.1"])
    with pytest.raises(ValueError, match="checksum of sizes"):
        CompressionState(model)
    experiment = Experiment(model, threshold=0, encoding="float32")
    experiment.run([0])
    torch.testing.assert_close(experiment.applied[2], mean(experiment.given[2]), rtol=0, atol=1e-6)


def test_what_ddp_ignores_may_differ_between_ranks(ranks):
    ranks(3).run(with_an_ignored_parameter)


def with_a_scaler_of_several_models():
    model = Probe()
    ddp, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), lr=1)
    scaler = LossScaler(nn.ModuleList([ddp, nn.Linear(1, 1)]), init_scale=4, growth_interval=1)
    state = compress_gradients(ddp, optimizer)
    for step in range(4):
        optimizer.zero_grad()
        scaler.scale(ddp(model.draw(step, dist.get_rank()))).backward()
        scaler.step(optimizer)
        scaler.update()
    given = mean(sum(model.draw(step, dist.get_rank())[0] for step in range(4)))
    torch.testing.assert_close(state.state_dict()["residual"]["tied"] - model.tied.detach(), given)


def test_a_loss_scaler_on_a_container_is_found(ranks):
    ranks(2).run(with_a_scaler_of_several_models)


def sudden_flood():
    experiment = Experiment(Probe([(20_000,)] * 3), threshold=5.0, encoding="float32")
    assert max(experiment.run(range(4))) < 0.02
    assert experiment.run([4], magnitude=1e4)[0] > 0.99
    assert all(residual.abs().max() < 5 for residual in experiment.residuals())
    experiment.run(range(5, 7))
    experiment.assert_conserved(1e-2)


@pytest.mark.parametrize("world_size", [2, 3])
def test_a_fixed_threshold_sends_all_that_reaches_it_however_unexpected(ranks, world_size):
    ranks(world_size).run(sudden_flood)


def first_densities(magnitude, relative):
    experiment = Experiment(threshold=TARGET, relative=relative)
    return experiment.run(range(30), magnitude)


@pytest.mark.sweep
@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize("magnitude", [1e-25, 1.0, 1e25])
def test_first_steps_are_calibrated(ranks, magnitude, relative):
    densities = ranks(2).run(first_densities, magnitude, relative)[0]
    assert densities[0] == pytest.approx(0.05, rel=0.25)
    assert max(densities) < 0.09  # although the residuals fill up


def densities_after(change, relative):
    experiment = Experiment(threshold=TargetDensityThreshold(0.02), relative=relative)
    experiment.run(range(30))
    if change == 0:
        experiment.run(range(250), 0.0)
    densities = experiment.run(range(30, 110), change or 1.0)
    experiment.assert_conserved(1e-4 * max(change, 1))
    return densities


@pytest.mark.slow
@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize("change", [0, 1e-6, 1e6])
def test_threshold_recovers_from_silence_and_jumps(ranks, change, relative):
    densities = ranks(2).run(densities_after, change, relative)[0]
    assert sum(density > 0.2 for density in densities) <= 6
    assert 0.004 < sum(densities[-30:]) / 30 < 0.06


class Doubling:
    initial_threshold = 0.25

    def next_threshold(self, threshold, density):
        return threshold * 2 if threshold < 1 else -1


def default_densities():
    return Experiment(Probe([(200, 100)]), relative=True).run(range(400))


@pytest.mark.slow
def test_the_default_starts_denser(ranks):
    densities = ranks(2).run(default_densities)[0]
    assert densities[0] == pytest.approx(0.04, rel=0.1)
    assert sum(densities[-50:]) / 50 == pytest.approx(0.0185, rel=0.2)


def own_rule():
    experiment = Experiment(threshold=Doubling())
    experiment.run(range(2))
    assert experiment.state.last_step.threshold == 0.5
    with pytest.raises(ValueError, match=r"Doubling.next_threshold.*returned -1"):
        experiment.run([2])


def test_a_users_rule_is_followed_and_checked(ranks):
    ranks(2).run(own_rule)


def largest_residual(residual_clip):
    experiment = Experiment(threshold=0.1, encoding="sign", residual_clip=residual_clip)
    experiment.run(range(5))
    return max(float(residual.abs().max()) for residual in experiment.residuals())


def test_residual_clip(ranks):
    assert ranks(2).run(largest_residual, 5)[0] == pytest.approx(0.5)
    assert ranks(2).run(largest_residual, None)[0] > 3


def traffic_per_step(shapes=((300, 200), (40_000,)), **settings):
    experiment = Experiment(Probe(shapes), threshold=TargetDensityThreshold(0.006), **settings)
    experiment.run(range(40))
    sent = experiment.state.sent_bytes - experiment.state.timing.link_test_bytes
    return sent / 40, experiment.state.dense_bytes / 40


@pytest.mark.slow
def test_traffic_is_sparse_and_barely_grows_with_the_ranks(ranks):
    (two, dense), (five, _) = (ranks(n).run(traffic_per_step)[0] for n in (2, 5))
    assert dense == 400_000
    assert two < dense / 100
    assert five < 2.3 * two  # an all-gather would send four times as much


def test_warm_up_is_dense_and_counted(ranks):
    sent, dense = ranks(2).run(traffic_per_step, warmup_steps=20)[0]
    assert sent == pytest.approx(dense / 2, rel=0.05)


def save_and_continue():
    experiment = Experiment(Probe(channels_last=True), threshold=TARGET, relative=True)
    experiment.run(range(10))
    file = io.BytesIO()
    torch.save(experiment.state.state_dict(), file)
    experiment.state.state_dict()  # as `save_last=True` does
    experiment.assert_conserved()
    owed = [mean(g) - a for g, a in zip(experiment.given, experiment.applied, strict=True)]
    for applied in experiment.applied:
        applied.zero_()
    experiment.run(range(10, 20))
    return file.getvalue(), owed, experiment.applied


def resume(saved, owed, channels_last):
    experiment = Experiment(Probe(channels_last=channels_last), threshold=TARGET, relative=True)
    experiment.state.load_state_dict(torch.load(io.BytesIO(saved), weights_only=True))
    for given, debt in zip(experiment.given, owed, strict=True):
        given += debt
    experiment.run(range(10, 20))
    experiment.assert_conserved()
    return experiment.applied


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "other_size"), [(2, 3), (3, 5), (5, 2)])
def test_resume_is_exact_and_loses_nothing_on_other_ranks(ranks, world_size, other_size):
    saved, owed, applied = ranks(world_size).run(save_and_continue)[0]
    assert all(map(torch.equal, ranks(world_size).run(resume, saved, owed, True)[0], applied))
    ranks(other_size).run(resume, saved, owed, False)
    assert len(saved) == len(ranks(other_size).run(save_and_continue)[0][0])


def refusals():
    experiment = Experiment()
    experiment.run([0])
    state, saved = experiment.state, experiment.state.state_dict()
    with pytest.raises(ValueError, match="needs the model that DDP wraps"):
        compress_gradients(Probe())
    with pytest.raises(ValueError, match=r"another model.*'tied' is \[40, 30\] there and \[3\]"):
        Experiment(Probe([(3,)])).state.load_state_dict(saved)
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        state.load_state_dict(saved | {"version": 99})
    with pytest.raises(ValueError, match=r"`threshold` is FixedThreshold\(0.0\) on rank 0"):
        Experiment(threshold=dist.get_rank())
    with pytest.raises(ValueError, match="skip_all_reduce_unused_params"):
        Experiment(ddp={"find_unused_parameters": True, "skip_all_reduce_unused_params": True})


def test_refusals(ranks):
    ranks(2).run(refusals)
    with pytest.raises(RuntimeError, match="init_process_group"):
        CompressionState(Probe())


def die_during_a_step():
    experiment = Experiment(threshold=TARGET)
    experiment.run(range(3))
    if experiment.rank == 1:
        experiment.model.tied.register_hook(lambda _: os._exit(1))
    with pytest.raises(RuntimeError, match=r"(?i)connection|peer|pipe"):
        experiment.run([3])
    return "raised"


def test_a_dead_rank_raises_on_the_others():
    group = Ranks(2)
    try:
        assert group.run(die_during_a_step, timeout=60, may_die=[1]) == ["raised", None]
    finally:
        group.close()


def cost_of_a_step(tensors, bucket_cap_mb):
    model = Probe([(50,)] * tensors, dtypes=[torch.bfloat16])  # which takes the tensor operators
    ddp = DistributedDataParallel(model, bucket_cap_mb=bucket_cap_mb)
    state, calls, started = CompressionState(ddp, level="sparse"), [], []

    def counted(state, bucket):
        if state.steps == 21:  # the last
            sys.setprofile(lambda frame, event, arg: calls.append(frame.f_code.co_name))
        future = threshold_hook(state, bucket)
        sys.setprofile(None)
        started.append("all_to_all_single" in calls)
        return future

    ddp.register_comm_hook(state, counted)
    for step in range(22):  # past calibration
        calls.clear()
        started.clear()
        ddp(model.draw(step, dist.get_rank())).backward()
    assert_replicated(model.tied.grad)
    return len(calls), any(started[:-1])


@pytest.mark.slow
def test_cost_does_not_grow_with_tensors_and_exchange_starts_early(ranks):
    few_calls, _ = ranks(2).run(cost_of_a_step, 50, 25)[0]
    many_calls, _ = ranks(2).run(cost_of_a_step, 400, 25)[0]
    assert 0 < many_calls <= 1.02 * few_calls
    assert ranks(2).run(cost_of_a_step, 400, 0.0005)[0][1]  # about 70 buckets


def memory_of_a_step(dtype):
    """Bytes a parameter that are kept, and that the largest allocation of a step takes."""
    entries = 2_400_000
    model = Probe([(entries // 6,)] * 6, dtypes=[dtype])
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.5)
    state = CompressionState(ddp, TargetDensityThreshold(0.001), relative=True)
    largest = 0

    def watched(state, bucket):
        nonlocal largest
        with torch.profiler.profile(profile_memory=True) as profile:
            future = threshold_hook(state, bucket)
        largest = max(largest, *(event.self_cpu_memory_usage for event in profile.events()), 0)
        return future

    def hook(state, bucket):
        return (watched if state.steps == 21 else threshold_hook)(state, bucket)

    ddp.register_comm_hook(state, hook)
    gradients = model.draw(0, dist.get_rank())
    for step in range(22):
        ddp([gradient.roll(step) for gradient in gradients]).backward()
        model.zero_grad()
    kept = [
        *state.residuals().values(),
        *state._compressor.residuals.by_name("second_moment").values(),
    ]
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in kept}
    return sum(storage.nbytes() for storage in storages.values()) / entries, largest / entries


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["numba", "operators"])
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_memory_for_each_parameter(ranks, dtype):
    kept, allocated = ranks(2).run(memory_of_a_step, dtype)[0]
    assert kept == 8
    # The operators take a float for each entry of one group, which is a third of the model.
    assert 0 < allocated < (0.5 if dtype == torch.float32 else 1.34)
