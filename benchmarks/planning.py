"""The host's time for checkpointing: to plan, to recompute a block, and to verify that.

python -m benchmarks.planning [--against path/to/another/checkout] [--only-verification]
"""

import argparse
import copy
import functools
import importlib
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
from torch.utils.checkpoint import checkpoint

from benchmarks.activation_models import VOCABULARY, WORKLOADS, Transformer, Workload
from benchmarks.report import median_and_quartiles, write_table
from benchmarks.timing import interleave, keep_freed_memory
from lightning_efficient import checkpoint_modules
from lightning_efficient.activations.planner.rehearse import rehearse_step
from lightning_efficient.activations.recompute import Recomputation


def planning() -> None:
    cpu = torch.device("cpu")
    model, tokens = Transformer(depth=100, width=128), torch.randint(VOCABULARY, (4, 256))
    step = interleave({"step": lambda: model(tokens).backward()}, 2, cpu)["step"]
    model.zero_grad()
    rehearsals: list[float] = []

    def timed(*args: Any) -> None:
        start = time.perf_counter()
        rehearse_step(*args)
        rehearsals.append(time.perf_counter() - start)

    rows = []
    for budget in ("50%", "25%"):
        rehearsals.clear()
        start = time.perf_counter()
        with mock.patch("lightning_efficient.activations.handle.rehearse_step", timed):
            checkpoint_modules(model, memory_budget=budget, step=lambda: model(tokens)).remove()
        total = time.perf_counter() - start
        rows.append((budget, f"{total - sum(rehearsals):.2f} s", f"{total / step:.1f} steps"))
    write_table("planning", ["Budget", "Planning, once measured", "With its rehearsals"], rows)


def host_time(against: Path | None, repeats: int = 200) -> None:
    """What a block costs beyond running its forward pass twice, on tensors too small to matter."""
    blocks, x = Transformer(depth=12, width=8).blocks, torch.randn(1, 2, 8, requires_grad=True)
    wrappers = {
        "lightning_efficient": checkpoint_modules,
        "lightning_efficient, verify=False": functools.partial(checkpoint_modules, verify=False),
        "torch's checkpoint": _wrap_with_torch,
    }
    if against is not None:
        wrappers[str(against)] = _load_from(against).checkpoint_modules

    def step(model: torch.nn.Module, runs_twice: bool = False) -> None:
        if runs_twice:
            model(x)
        model(x).sum().backward()

    rivals: dict[str, Callable[[], None]] = {"unwrapped": functools.partial(step, blocks, True)}
    for name, wrap in wrappers.items():
        wrap(model := copy.deepcopy(blocks))
        rivals[name] = functools.partial(step, model)
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(repeats):
        for name, run in rivals.items():
            run()  # so that no rival pays for the caches that another has filled
            start = time.process_time()
            run()
            times[name].append((time.process_time() - start) / len(blocks))
    unwrapped = times.pop("unwrapped")
    rows = [
        (name, f"{1e6 * median(a - b for a, b in zip(own, unwrapped, strict=True)):.0f}")
        for name, own in times.items()
    ]
    write_table("host_time", ["Checkpointing", "CPU time added to a block, µs"], rows)


def verification_shares(workload: Workload, repeats: int = 15) -> list[float]:
    """The percentage of each step that is spent verifying. Whole steps vary by more than that."""
    spent: list[float] = []

    def timed(name: str) -> Any:
        method = getattr(Recomputation, name)

        def call(*args: Any) -> None:
            start = time.perf_counter()
            method(*args)
            spent.append(time.perf_counter() - start)

        return mock.patch.object(Recomputation, name, call)

    checkpoint_modules(workload.model)
    shares = []
    with timed("_take_samples"), timed("_compare"):
        for _ in range(3 + repeats):  # the first calls compare every tensor
            spent.clear()
            start = time.perf_counter()
            workload.model(*workload.batch).backward()
            shares.append(100 * sum(spent) / (time.perf_counter() - start))
    return shares[3:]


def verification() -> None:
    keep_freed_memory()
    rows = [
        (name, median_and_quartiles(verification_shares(make())))
        for name, make in WORKLOADS.items()
    ]
    write_table("verification", ["Model", "Verification, % of a step"], rows)


def _wrap_with_torch(blocks: torch.nn.Module) -> None:
    for block in blocks.children():
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def _load_from(checkout: Path) -> Any:
    """Import another version of the package beside this one."""
    ours = {name: m for name, m in sys.modules.items() if name.startswith("lightning_efficient")}
    for name in ours:
        del sys.modules[name]
    sys.path.insert(0, str(checkout))
    try:
        return importlib.import_module("lightning_efficient")
    finally:
        sys.path.pop(0)
        sys.modules.update(ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="a checkout to compare the host time with")
    parser.add_argument("--only-host-time", action="store_true")
    parser.add_argument("--only-verification", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.only_verification:
        verification()
        return
    host_time(options.against)
    if not options.only_host_time:
        planning()
        verification()


if __name__ == "__main__":
    main()
