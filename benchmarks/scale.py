"""What one rank sends as ranks are added, on a real model, with a projection to many more."""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist
from matplotlib.figure import Figure

from benchmarks import tasks
from benchmarks.launch import run_on_ranks
from benchmarks.report import write_plot, write_table
from benchmarks.training import train

MEASURED, PROJECTED = (2, 4, 8), (64, 512)
BATCH_SIZE_A_RANK = 2
# For each peer: the two rounds' headers, and each message's descriptor and mean padding.
OVERHEAD_BYTES = 20 + 12 + 2 * 14


def measure(steps: int, result: Path) -> None:
    ranks = dist.get_world_size()
    task = replace(tasks.gpt(), steps=steps, batch_size=BATCH_SIZE_A_RANK * ranks)
    ratio = train(task, "ours", seed=0).byte_ratio
    if dist.get_rank() == 0:
        model_bytes = sum(parameter.nbytes for parameter in task.network().parameters())
        result.write_text(json.dumps([dense(ranks, model_bytes) / ratio, model_bytes]))


def dense(ranks: int, model_bytes: int) -> float:
    return 2 * (ranks - 1) / ranks * model_bytes


def project(ranks: int, known_ranks: int, known_bytes: float) -> float:
    """A rank sends (n - 1) / n of a fixed payload, and a fixed overhead to each peer."""
    headers = OVERHEAD_BYTES
    payload = (known_bytes - headers * (known_ranks - 1)) * known_ranks / (known_ranks - 1)
    return payload * (ranks - 1) / ranks + headers * (ranks - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args()
    sent = {}
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result.json"
        for ranks in MEASURED:
            run_on_ranks(ranks, measure, arguments.steps, result)
            sent[ranks], model_bytes = json.loads(result.read_text())
    sent |= {ranks: project(ranks, MEASURED[-1], sent[MEASURED[-1]]) for ranks in PROJECTED}

    series = {
        "Ours": sent,
        "All-gather of the two-rank message": {ranks: sent[2] * (ranks - 1) for ranks in sent},
        "Dense": {ranks: dense(ranks, model_bytes) for ranks in sent},
    }
    rows = [
        (
            ranks if ranks in MEASURED else f"{ranks} (projection)",
            f"{sent[ranks] / sent[2]:.2f}x",
            *(f"{values[ranks] / 1024:,.1f}" for values in series.values()),
        )
        for ranks in sent
    ]
    write_table("scale", ["Ranks", "Growth", *(f"{name}, KiB a step" for name in series)], rows)
    figure = Figure(figsize=(5, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, values in series.items():
        axes.loglog(list(values), [value / 1024 for value in values.values()], "o-", label=name)
    axes.axvspan(MEASURED[-1], PROJECTED[-1], color="whitesmoke", label="projection")
    axes.set(xlabel="ranks", ylabel="KiB that a rank sends a step")
    axes.legend(fontsize="small")
    write_plot("scale", figure)


if __name__ == "__main__":
    main()
