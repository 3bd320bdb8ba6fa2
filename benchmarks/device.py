"""Passes over the gradient, launches and waits for the device in one settled step of each hook.

On a CPU the models are scaled down but keep their number of buckets, Triton runs in its
interpreter, and the time is an estimate from the counts. With ``--device cuda`` the models have
their true size and the time is measured. The network is left out of both.
"""

import argparse
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd

from benchmarks.device_costs import Costs, counting
from benchmarks.mirror import MirroredRank, even_thirds, mirrored_world
from benchmarks.report import write_table
from lightning_efficient.compression.kernels import torch_kernels
from lightning_efficient.compression.wire.layout import TILE

MODELS = {"125M": (125e6, 21), "1B": (1e9, 153)}  # parameters, and buckets of about 25 MiB
RANKS = (2, 8, 64)
OURS = {"Ours, Triton": "triton", "Ours, operators": "torch"}
PEERS = ("Dense", "fp16", "PowerSGD, rank 4")
BYTES_A_SECOND, LAUNCH_SECONDS, WAIT_SECONDS = 3e12, 5e-6, 15e-6  # of an H100


class Counts(NamedTuple):
    passes: float
    launches: int
    waits: int
    early_waits: int  # before the last bucket


def prepare(method: str, tiles: list[int], world_size: int, device: torch.device) -> MirroredRank:
    rank = MirroredRank(tiles, world_size, device)
    if method in OURS:
        rank.settle(OURS[method])
        return rank
    if method.startswith("PowerSGD"):
        state = power_sgd.PowerSGDState(rank.group, 4, start_powerSGD_iter=2)
        rank.register(state, power_sgd.powerSGD_hook)
    else:
        hook = (
            default_hooks.allreduce_hook if method == "Dense" else default_hooks.fp16_compress_hook
        )
        rank.register(rank.group, hook)
    for _ in range(4):
        rank.step()
    return rank


def count(rank: MirroredRank, with_triton: bool) -> Counts:
    costs, early_waits = Costs(), 0

    @contextmanager
    def counted(bucket: Any) -> Iterator[None]:
        nonlocal early_waits
        early_waits = costs.waits
        with counting(costs, with_triton):
            yield

    with mock.patch.object(torch_kernels, "CPU_CHUNK", torch_kernels.DEVICE_CHUNK):
        rank.step(counted)
    return Counts(costs.moved_bytes / (4 * rank.entries), costs.launches, costs.waits, early_waits)


def estimated_row(method: str, model: str, world_size: int) -> tuple[object, ...]:
    (parameters, buckets), is_triton = MODELS[model], OURS.get(method) == "triton"
    tiles = even_thirds(buckets, max(RANKS) * (2 if is_triton else 32))
    counts = count(prepare(method, tiles, world_size, torch.device("cpu")), is_triton)
    seconds = max(counts.passes * 4 * parameters / BYTES_A_SECOND, counts.launches * LAUNCH_SECONDS)
    return (
        f"{counts.passes:.2f}",
        *counts[1:],
        f"{1e3 * (seconds + counts.waits * WAIT_SECONDS):.1f}",
    )


def measured_row(method: str, model: str, world_size: int) -> tuple[object, ...]:
    parameters, buckets = MODELS[model]
    tiles = [round(parameters / buckets / TILE / max(RANKS)) * max(RANKS)] * buckets
    rank = prepare(method, tiles, world_size, torch.device("cuda"))
    counts = count(rank, OURS.get(method) == "triton")
    seconds = median(rank.hook_seconds() for _ in range(5))
    return "", *counts[1:], f"{1e3 * seconds:.1f}"


def numba_growth() -> None:
    """The Numba path's CPU time as ranks are added, for 12.6M parameters."""
    ranks = {n: MirroredRank(even_thirds(3, 4096), n, torch.device("cpu")) for n in RANKS}
    for rank in ranks.values():
        rank.settle("numba")
    rounds = [{n: rank.hook_seconds() for n, rank in ranks.items()} for _ in range(15)]
    rows = [
        (
            n,
            f"{1e3 * median(r[n] for r in rounds):.1f}",
            f"{median(r[n] / r[2] for r in rounds):.2f}",
        )
        for n in RANKS
    ]
    write_table("device_numba", ["Ranks", "CPU time, ms", "Over two ranks"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--methods", nargs="*", choices=[*OURS, *PEERS], default=[*OURS, *PEERS])
    arguments = parser.parse_args()
    on_cpu = arguments.device == "cpu"
    if (os.environ.get("TRITON_INTERPRET") == "1") != on_cpu:
        # Triton reads this when it is imported, which torch has done already.
        os.execve(
            sys.executable, sys.orig_argv, os.environ | {"TRITON_INTERPRET": str(int(on_cpu))}
        )
    torch.set_num_threads(1)
    rows = []
    with mirrored_world(max(RANKS)):
        for method in arguments.methods:
            for model in MODELS:
                for ranks in RANKS if method in OURS else RANKS[:1]:  # the others' do not vary
                    row = (estimated_row if on_cpu else measured_row)(method, model, ranks)
                    rows.append((method, model, ranks if method in OURS else "any", *row))
                    print(*rows[-1], flush=True)
                    gc.collect()
        header = ["Hook", "Parameters", "Ranks", "fp32 passes", "Launches", "Waits", "Early waits"]
        time = "ms on an H100 (estimate)" if on_cpu else "ms (measured)"
        write_table(f"device_{arguments.device}", [*header, time], rows)
        if on_cpu:
            numba_growth()


if __name__ == "__main__":
    main()
