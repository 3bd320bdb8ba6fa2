"""Step time against peak memory: the planner and its peers, interleaved in one run.

python -m benchmarks.activations [--device cuda] [--model transformer] [--repeats 7]

On CUDA the models are larger, and in bf16.
"""

import argparse
import copy
import functools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
from torch import Tensor, nn
from torch.utils.checkpoint import (
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

from benchmarks.activation_models import WORKLOADS, Workload
from benchmarks.activation_referee import count_flops, peak_bytes
from benchmarks.report import median_and_quartiles, write_plot, write_table
from benchmarks.timing import keep_freed_memory
from lightning_efficient import checkpoint_modules
from lightning_efficient._shared.context import context_of
from lightning_efficient.accumulation.passes import Passes
from lightning_efficient.accumulation.settings import Settings
from lightning_efficient.accumulation.splitting.splitter import Splitter
from lightning_efficient.accumulation.window import Window
from lightning_efficient.activations.blocks import choose_blocks
from lightning_efficient.activations.handle import CheckpointHandle
from lightning_efficient.activations.planner.budget import TrainingLoop, parse_budget
from lightning_efficient.activations.planner.plan import Plan

COMPILER_BUDGETS = (0.45, 0.2)
OURS, EAGER, COMPILED = "lightning_efficient", "eager peers", "torch.compile (aot_eager)"
JOINT = "lightning_efficient, with splitting"

_aten = torch.ops.aten
_MATMULS = [
    _aten.mm.default,
    _aten.addmm.default,
    _aten.bmm.default,
    _aten.convolution.default,
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_cudnn_attention.default,
]


@dataclass
class Entry:
    name: str
    family: str
    model: Callable[..., Tensor]
    plan: Plan | None = None
    peak: int = 0
    flops: int | None = None
    seconds: list[float] = field(default_factory=list)


def twin(model: nn.Module) -> nn.Module:
    """A copy with the same parameters, so that no entry gains from where its weights lie."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def planned(workload: Workload, budget: str) -> Entry:
    model = twin(workload.model)
    handle = checkpoint_modules(
        model, memory_budget=budget, step=lambda: model(*workload.batch), accumulates=False
    )
    return Entry(f"memory_budget={budget}", OURS, model, handle.plan)


def split_and_planned(workload: Workload, budget: str) -> Entry:
    """What the two callbacks do for each batch, without a Trainer's own time."""
    model = twin(workload.model)
    handle = CheckpointHandle(model, None, parse_budget(budget), verify=True)
    settings = Settings(None, True, "micro_batch", "auto")
    splitter = Splitter(model, lambda: list(model.parameters()), settings, lambda: nullcontext({}))
    window = Window(model, model.parameters, settings)
    passes = Passes(model, window, workload.batch[0].device)
    context_of(model).splitter = splitter

    def loss(*batch: Tensor) -> Tensor:
        handle.plan_for(lambda part: model(*part), batch, loop=TrainingLoop("before forward"))
        return splitter.run(lambda part: model(*part), batch, 1, passes).output

    loss(*workload.batch).backward()
    name = f"memory_budget={budget}, micro_batch_size=auto ({handle.plan.micro_batch_size})"
    return Entry(name, JOINT, loss, handle.plan)


def with_torch_checkpoint(workload: Workload, every: int = 1, **options: Any) -> nn.Module:
    model = twin(workload.model)
    for block in list(choose_blocks(model, None).values())[::every]:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, **options)
    return model


def in_segments(workload: Workload, chain: str, segments: int) -> nn.Module:
    model = twin(workload.model)
    blocks = model.get_submodule(chain)
    blocks.forward = functools.partial(
        checkpoint_sequential, list(blocks.children()), segments, use_reentrant=False
    )
    return model


def compiled(workload: Workload, budget: float) -> Callable[..., Tensor]:
    """aot_eager keeps eager's kernels, so that only the choice of what to recompute differs."""
    model = twin(workload.model)
    # A backend object of its own keeps this entry from reusing another budget's graph.
    backend = functools.partial(torch._dynamo.lookup_backend("aot_eager"))
    function = torch.compile(model, backend=backend, dynamic=False)
    with torch._functorch.config.patch(
        activation_memory_budget=budget, enable_autograd_cache=False
    ):
        function(*workload.batch).backward()
    return function


def entries(workload: Workload, compiler: bool, only_splitting: bool) -> Iterator[Entry]:
    yield Entry("no checkpointing", EAGER, workload.model)
    for budget in workload.budgets_with_splitting:
        yield split_and_planned(workload, budget)
    if only_splitting:
        return
    for every in (1, 2, 3):
        name = "every block" if every == 1 else f"one block in {every}"
        yield Entry(name, EAGER, with_torch_checkpoint(workload, every))
    for segments in (2, 4) if workload.chain else ():
        model = in_segments(workload, str(workload.chain), segments)
        yield Entry(f"checkpoint_sequential, {segments} segments", EAGER, model)
    keep = functools.partial(create_selective_checkpoint_contexts, _MATMULS)
    yield Entry("keep the matmuls", EAGER, with_torch_checkpoint(workload, context_fn=keep))
    for share in COMPILER_BUDGETS if compiler else ():
        yield Entry(f"activation_memory_budget={share}", COMPILED, compiled(workload, share))

    checkpoint_modules(model := twin(workload.model))
    yield Entry("no budget", OURS, model)
    for budget in workload.budgets:
        yield planned(workload, budget)


def compare(workload: Workload, device: str, repeats: int, compared: list[Entry]) -> list[Entry]:
    def step(entry: Entry, samples: int | None = None) -> Callable[[], None]:
        def run() -> None:
            entry.model(*(tensor[:samples] for tensor in workload.batch)).backward()
            if device == "cuda":
                torch.cuda.synchronize()

        workload.model.zero_grad()
        return run

    samples = len(workload.batch[0])
    for entry in compared:
        if entry.family == JOINT:  # a single sample would get a plan of its own
            entry.flops = count_flops(step(entry)) // samples
        elif entry.family != COMPILED:
            entry.flops = count_flops(step(entry, samples=1))  # only their ratios are shown
        for _ in range(2 if entry.family == OURS else 0):  # ours verifies its first three steps
            step(entry, samples=1)()
        entry.peak = peak_bytes(step(entry), device)  # this also warms the entry up
    for repeat in range(repeats):
        for entry in random.Random(repeat).sample(compared, len(compared)):
            run, start = step(entry), time.perf_counter()
            run()
            entry.seconds.append(time.perf_counter() - start)
    return compared


def relative_times(entry: Entry, baseline: Entry) -> list[float]:
    """The ratio within each round, which cancels slow drift."""
    return [own / theirs for own, theirs in zip(entry.seconds, baseline.seconds, strict=True)]


def tabulate(name: str, compared: list[Entry]) -> None:
    baseline = compared[0]
    rows = [
        (
            entry.name,
            f"{entry.peak / 2**20:.1f}",
            f"{entry.peak / baseline.peak:.3f}",
            f"{entry.peak / entry.plan.budget:.3f}" if entry.plan and entry.plan.budget else "",
            f"{entry.flops / baseline.flops:.3f}" if entry.flops and baseline.flops else "",
            median_and_quartiles(relative_times(entry, baseline)),
            f"{1000 * statistics.median(entry.seconds):.0f}",
        )
        for entry in compared
    ]
    header = ("Policy", "Peak, MiB", "Peak", "Peak / budget", "FLOPs", "Time", "Time, ms")
    write_table(name, header, rows)


def plot(name: str, results: dict[str, list[Entry]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * len(results), 4.5))
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (model, compared) in zip(panels, results.items(), strict=True):
        baseline = compared[0]
        for family, style in ((OURS, "o-"), (JOINT, "D-"), (EAGER, "s"), (COMPILED, "^")):
            members = sorted((e for e in compared if e.family == family), key=lambda e: e.peak)
            points = [
                (e.peak / baseline.peak, statistics.median(relative_times(e, baseline)))
                for e in members
            ]
            if points:
                axes.plot(*zip(*points, strict=True), style, label=family)
            for entry, point in zip(members, points, strict=True):
                policy = entry.name.partition(", micro_batch_size")[0]
                label = policy.rpartition("=")[2].replace("checkpoint_sequential, ", "")
                offset = (4, -10) if family == OURS else (4, 4)
                axes.annotate(label, point, xytext=offset, textcoords="offset points", fontsize=7)
        axes.set(title=model, xlabel="Relative peak memory", ylabel="Relative step time")
        axes.set_xlim(0, 1.35)
    panels[0].legend(loc="upper right", fontsize=8)
    write_plot(name, figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--model", choices=WORKLOADS, action="append", help="default: all")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--only-splitting", action="store_true", help="leave out all other rows")
    options = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()

    results = {}
    for name in options.model or WORKLOADS:
        torch.manual_seed(0)
        torch.compiler.reset()
        with torch.device(options.device):
            workload = WORKLOADS[name](on_gpu := options.device == "cuda")
        if on_gpu:
            workload.model.bfloat16()
            workload.batch = tuple(
                tensor.bfloat16() if tensor.is_floating_point() else tensor
                for tensor in workload.batch
            )
        compared = list(entries(workload, not options.no_compile, options.only_splitting))
        results[name] = compare(workload, options.device, options.repeats, compared)
        tabulate(f"activations_{name}_{options.device}", results[name])
    if find_spec("matplotlib"):  # which an offline machine may lack
        plot(f"activations_{options.device}", results)


if __name__ == "__main__":
    main()
