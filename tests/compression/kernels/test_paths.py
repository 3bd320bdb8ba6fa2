"""The three sets of kernels on real ranks, and how one is chosen."""

import warnings

import pytest
import torch
import torch.distributed as dist

from lightning_efficient import TargetDensityThreshold
from lightning_efficient.compression.gradients import buckets
from lightning_efficient.compression.kernels import choice
from tests.compression.gradients.test_hook import (
    compare_with_dense,
    conserve_under_random_conditions,
)
from tests.compression.probe import INTERPRETED, Experiment, Probe, needs_interpreter

pytestmark = INTERPRETED
SHAPES = [(40, 30), (7,), (1100,), (900,)]


def train(kernels, device="cpu", steps=4):
    """With a given first threshold, so that messages leave during backward from the start."""
    rule = TargetDensityThreshold(0.05, initial_threshold=2.0)
    model = Probe(SHAPES).to(device)
    with pytest.MonkeyPatch.context() as patch:
        if (
            device == "cpu" and dist.get_world_size() > 2
        ):  # the interpreter's trial outlasts the run
            patch.setattr(choice, "_fault", lambda case: None)
        experiment = Experiment(model, threshold=rule, relative=True, kernels=kernels)
    for step in range(steps):
        experiment.scaler.scale = 3.0 ** (step % 4)
        gradients = model.draw(step, experiment.rank)
        if (step, experiment.rank) == (2, 0):
            gradients[2][5] = torch.inf
        assert experiment.step(gradients) == (step != 2)
    experiment.assert_conserved()
    assert experiment.state.kernels == [kernels]
    tensors = [each.cpu() for each in (*experiment.applied, *experiment.residuals())]
    return tensors, experiment.state.sent_bytes


@pytest.mark.sweep
@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("kernels", ["numba", pytest.param("triton", marks=needs_interpreter)])
def test_every_path_sends_and_applies_the_same(ranks, world_size, kernels):
    results = [ranks(world_size).run(train, each) for each in (kernels, "torch")]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def train_beside_other_kernels():
    return train(["numba", "torch", "numba"][dist.get_rank()])


def test_ranks_with_different_kernels_understand_each_other(ranks):
    results = ranks(3).run(train_beside_other_kernels), ranks(3).run(train, "torch")
    torch.testing.assert_close(*results, rtol=0, atol=0)


def with_a_broken_kernel(fault):
    kernels = choice.load_kernels("triton")
    commit = kernels.commit

    def broken(group, *arguments):
        if fault == "raises":
            raise RuntimeError("ptxas is missing")
        commit(group, *arguments)
        group.residual[-1] += 1e-6

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        if dist.get_rank() == 1:
            patch.setattr(kernels, "commit", broken)
            patch.setattr(choice, "_fault", choice._fault.__wrapped__)  # past its cache
        experiment = Experiment(kernels="triton")
        experiment.run(range(3))
    experiment.assert_conserved()
    return experiment.state.kernels, [str(each.message) for each in caught]


@pytest.mark.sweep
@needs_interpreter
@pytest.mark.parametrize(
    ("fault", "said"), [("raises", "ptxas is missing"), ("differs", "residual")]
)
def test_all_ranks_fall_back_with_one_warning(ranks, fault, said):
    (first, (warning,)), second = ranks(2).run(with_a_broken_kernel, fault)
    assert (first, second) == (["torch"], (["torch"], []))
    assert "On rank 1, the Triton kernels" in warning
    assert said in warning


def refused_kernels():
    with pytest.raises(ValueError, match=r"'numba'.*a gradient is torch.bfloat16.*kernels='auto'"):
        Experiment(Probe(dtypes=[torch.bfloat16]), kernels="numba")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "0")
        with pytest.raises(ValueError, match=r"'triton'` needs (a GPU|the package)"):
            Experiment(kernels="triton")
    mixed = Experiment(Probe(dtypes=[torch.float32, torch.bfloat16]), kernels="auto")
    assert mixed.state.kernels == ["numba", "torch"]


def test_kernels_that_cannot_run_are_refused_at_once(ranks):
    ranks(2).run(refused_kernels)


def on_a_device(device):
    fused, steps, seeds = ("triton", 30, 3) if device == "cuda" else ("numba", 4, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "_LEAST_BUCKETS_ON_A_DEVICE", 1)
        results = [train(kernels, device, steps) for kernels in (fused, "torch")]
        torch.testing.assert_close(*results, rtol=0, atol=0)
        for seed in range(seeds):
            conserve_under_random_conditions(5 * seed + dist.get_world_size(), device)
    compare_with_dense(device)


@pytest.mark.sweep
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_the_hook_on_a_device(on_devices, world_size):
    on_devices(world_size, on_a_device)
