"""What a settled step asks of a device, counted as ``benchmarks.device`` counts it."""

import gc
import sys
import warnings
import weakref
from contextlib import ExitStack

import pytest
import torch

from benchmarks.device import count, prepare
from benchmarks.mirror import even_thirds, mirrored_world
from tests.compression.probe import INTERPRETED, needs_interpreter

pytestmark = INTERPRETED
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _world():
    with mirrored_world(24):
        yield


@pytest.mark.slow
@needs_interpreter
@pytest.mark.parametrize("world_size", [2, 3, 8])
def test_triton_keeps_to_its_limits(world_size):
    counts = count(prepare("Ours, Triton", even_thirds(18, 24), world_size, CPU), with_triton=True)
    assert 9 < counts.passes <= 10
    assert counts.launches <= 100 + 4 * 18
    assert (counts.waits, counts.early_waits) == (1 if world_size == 2 else 2, 0)


@pytest.mark.slow
def test_the_operators_launches_do_not_grow_with_the_ranks():
    counts = [
        count(prepare("Ours, operators", even_thirds(6, 240), world_size, CPU), with_triton=False)
        for world_size in (3, 8, 24)
    ]
    assert len({each.launches for each in counts}) == 1
    assert {(each.waits, each.early_waits) for each in counts} == {(2, 0)}


@pytest.mark.parametrize(("method", "passes"), [("Dense", 2), ("fp16", 4)])
def test_the_counts_of_torchs_hooks_are_those_worked_out_by_hand(method, passes):
    """Dense divides in place. fp16 converts, divides half the bytes, and converts back."""
    counts = count(prepare(method, even_thirds(6, 24), 2, CPU), with_triton=False)
    assert (counts.passes, counts.waits) == (passes, 0)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["torch", "numba"])
def test_no_python_runs_for_each_peer(kernels):
    def lines_run(world_size):
        rank, lines = prepare("Ours, operators", even_thirds(3, 240), world_size, CPU), []
        rank.use_kernels(kernels)

        def trace(frame, event, arg):
            if "lightning_efficient" in frame.f_code.co_filename:
                lines.append(event)
                return trace
            return None

        sys.settrace(trace)
        try:
            rank.step()
        finally:
            sys.settrace(None)
        return len(lines)

    assert lines_run(24) == pytest.approx(lines_run(3), abs=8)  # a rule's branches differ


@pytest.mark.parametrize("method", ["Ours, Triton", "Ours, operators"])
@pytest.mark.parametrize("world_size", [2, 8])
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_cuda_itself_sees_no_other_wait(device, method, world_size):
    if (device, method) == ("cpu", "Ours, Triton"):
        pytest.skip("the interpreter is too slow for so many tiles")
    rank = prepare(method, [240 if device == "cuda" else 8] * 24, world_size, torch.device(device))
    rank.step()
    with warnings.catch_warnings(record=True) as caught, ExitStack() as modes:
        warnings.filterwarnings("always", "called a synchronizing")
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
            modes.callback(torch.cuda.set_sync_debug_mode, "default")
        rank.step()
    places = [f"{each.filename}:{each.lineno}" for each in caught]
    assert len(places) == (0 if device == "cpu" else 1 if world_size == 2 else 2), places


@pytest.mark.parametrize("method", ["Ours, operators", "PowerSGD, rank 4"])
def test_a_case_of_the_benchmark_frees_its_model(method):
    rank = prepare(method, even_thirds(3, 24), 2, CPU)
    weight = weakref.ref(next(rank.ddp.parameters()))
    del rank
    gc.collect()
    assert weight() is None
