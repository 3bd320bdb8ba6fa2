"""Each set of kernels against the memory-bound limit, which a copy measures, and ``topk``."""

import argparse
from collections.abc import Callable

import torch

from benchmarks.report import write_table
from benchmarks.timing import interleave
from lightning_efficient.compression.gradients.exchange import decode
from lightning_efficient.compression.kernels import Code
from lightning_efficient.compression.kernels.choice import load_kernels
from lightning_efficient.compression.kernels.sample import Case, random_group
from lightning_efficient.compression.rules import DEFAULT_DENSITY
from lightning_efficient.compression.thresholds import threshold_for_density
from lightning_efficient.compression.wire.codec import Entries

COPY = "Copy"
# The arrays of the gradient's size that each stage must read or write.
PASSES = {COPY: 2, "select": 3, "commit": 6, "all four": 9}
REPEATS_A_TIMING = {"cpu": 1, "cuda": 8}  # on a GPU, so that launches overlap as in a step


def rivals(length: int, density: float, device: torch.device) -> dict[str, Callable[[], object]]:
    case = Case(device, torch.float32, True, "exponent", 2, has_unused=False)
    (group, criterion), (spare, _) = (random_group(case, [length], seed) for seed in (0, 1))
    group.second_moment.add_(1)
    gradient = group.layout.segments[0]
    scores = ((group.residual + gradient / 3) / group.second_moment.sqrt()).abs()
    criterion = criterion._replace(threshold=float(threshold_for_density(scores, density)))
    capacity = int(1.5 * density * length)

    def stages(name: str) -> dict[str, Callable[[], object]]:
        kernels, layout = load_kernels(name), group.layout
        selection = kernels.select(group, criterion, capacity)
        words, word_bounds = kernels.encode(selection, layout, "exponent")
        ends, counts = word_bounds.cpu().numpy(), selection.bounds.cpu().numpy()[1:]
        sent = Entries(*(part[: counts[0]] for part in selection.entries))
        message = words, ends[:1], ends[1:], counts, layout, Code("exponent", 0.0)
        each = {
            "select": lambda: kernels.select(group, criterion, capacity),
            "encode": lambda: kernels.encode(selection, layout, "exponent"),
            "decode": lambda: decode(kernels, *message),
            "commit": lambda: kernels.commit(spare, criterion, sent, sent),  # which changes it
        }
        together = {"all four": lambda: [run() for run in each.values()]}
        return {f"{name}: {stage}": run for stage, run in (each | together).items()}

    return (
        {COPY: lambda: scores.copy_(gradient)}
        | stages("triton" if device.type == "cuda" else "numba")
        | stages("torch")
        | {
            "topk": lambda: (
                (gradient + group.residual).abs().topk(int(density * length), sorted=False)
            )
        }
    )


def milliseconds(length: int, arguments: argparse.Namespace) -> dict[str, float]:
    device, repeats = arguments.device, REPEATS_A_TIMING[arguments.device.type]
    repeated = {
        name: lambda run=run: [run() is None for _ in range(repeats)]
        for name, run in rivals(length, arguments.density, device).items()
    }
    seconds = interleave(repeated, arguments.repeats, device)
    return {name: 1e3 * each / repeats for name, each in seconds.items()}


def cell(name: str, times: dict[str, float]) -> str:
    passes = PASSES.get(name.rpartition(": ")[2])
    ratio = f" ({times[name] / (times[COPY] * passes / PASSES[COPY]):.2f}x)" if passes else ""
    return f"{times[name]:.2f}{ratio}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument(
        "--millions", type=float, nargs="+", help="default: 13 and 100, or 42 and 333"
    )
    parser.add_argument("--density", type=float, default=DEFAULT_DENSITY)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    # A GPU's are the groups of buckets of a 125M- and a 1B-parameter model.
    sizes = arguments.millions or ([13, 100] if arguments.device.type == "cpu" else [42, 333])
    results = [milliseconds(int(size * 1e6), arguments) for size in sizes]
    rows = [(name, *(cell(name, times) for times in results)) for name in results[0]]
    header = ["ms (over the limit)", *(f"{size:g}M entries" for size in sizes)]
    write_table(f"selection_{arguments.device.type}", header, rows)


if __name__ == "__main__":
    main()
