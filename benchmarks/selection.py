"""The cost of choosing entries, against a plain pass over the same arrays and ``topk``."""

import argparse
from collections.abc import Callable

import numba
import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks.report import write_plot, write_table
from benchmarks.timing import interleave
from lightning_efficient.compression import numba_kernels, torch_kernels
from lightning_efficient.compression.codec import Codec, quantize
from lightning_efficient.compression.control import threshold_for_count
from lightning_efficient.compression.kernels import Kernels
from lightning_efficient.compression.rules import DEFAULT_DENSITY
from lightning_efficient.compression.spans import Entries, Parcel, Posting, Span

PLAIN = "plain pass"


@numba.njit(fastmath=True)
def read_all(gradient: np.ndarray, residual: np.ndarray, size: np.ndarray) -> float:
    """The memory-bound limit: each array is read once, and nothing is written."""
    total = np.float32(0)
    for i in range(len(gradient)):
        total += gradient[i] + residual[i] + size[i]
    return total


def rivals(length: int, density: float, device: torch.device) -> dict[str, Callable[[], object]]:
    def random_parcel() -> Parcel:
        gradient, residual = torch.randn(2, length, device=device)
        span = Span(
            gradient, residual, torch.rand_like(gradient) + 1, ["p"], torch.tensor([length])
        )
        return Parcel([span], 1.0, torch.empty(0, dtype=torch.bool, device=device))

    parcel, spare = random_parcel(), random_parcel()  # absorbing changes its arrays
    arrays, count = parcel.spans[0][:3], int(density * length)
    threshold = float(threshold_for_count(torch_kernels.score_histogram(parcel), count))
    indices, values = torch_kernels.select(parcel, threshold, 1e30)
    entries = Entries(indices, quantize(values, "exponent", threshold))
    postings = [Posting(entries, -1, "residual"), *[Posting(entries, 0.5, "gradient")] * 2]

    def stages(name: str, kernels: Kernels) -> dict[str, Callable[[], object]]:
        codec = Codec(length, "exponent", kernels)
        return {
            f"{name} select": lambda: kernels.select(parcel, threshold, 1e30),
            f"{name} absorb": lambda: kernels.absorb(spare, postings),
            f"{name} encode and decode": lambda: codec.decode(codec.encode([entries])[0]),
        }

    on_any_device = stages("Operator", torch_kernels) | {
        "topk": lambda: (arrays[0] + arrays[1]).abs().topk(count, sorted=False)
    }
    if device.type != "cpu":
        return {PLAIN: lambda: [array.sum() for array in arrays]} | on_any_device
    plain = {PLAIN: lambda: read_all(*(array.numpy() for array in arrays))}
    return plain | stages("Numba", numba_kernels) | on_any_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--millions", type=float, nargs="+", default=[1, 13, 100])
    parser.add_argument("--density", type=float, default=DEFAULT_DENSITY)
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    device, sizes = arguments.device, arguments.millions
    results = [
        interleave(rivals(int(m * 1e6), arguments.density, device), arguments.repeats, device)
        for m in sizes
    ]
    rows = [
        (name, *(f"{1e3 * t[name]:.1f} ms, {t[name] / t[PLAIN]:.2f}x" for t in results))
        for name in results[0]
    ]
    write_table("selection", ["Pass", *(f"{m:g}M entries" for m in sizes)], rows)
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name in results[0]:
        axes.loglog(sizes, [1e3 * times[name] for times in results], marker="o", label=name)
    axes.set(xlabel="millions of entries", ylabel="ms")
    axes.legend(fontsize="small")
    write_plot("selection", figure)


if __name__ == "__main__":
    main()
