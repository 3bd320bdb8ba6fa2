"""Validation quality against bytes sent, for this package and torch's hooks.

Finished runs are kept in ``benchmarks/results/quality.jsonl``, so an interrupted benchmark goes on
where it stopped. Delete that file after changing the code.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean, harmonic_mean
from typing import Any

import torch
import torch.distributed as dist
from matplotlib.figure import Figure

from benchmarks import tasks
from benchmarks.launch import run_on_ranks
from benchmarks.report import RESULTS, write_plot, write_table
from benchmarks.training import train

RUNS = RESULTS / "quality.jsonl"
ADAM_METHODS = [
    "dense",
    "dense beta1=0.5",
    "ours",
    "ours 0.006 from 0.036",
    "updates",
    "fp16",
    "PowerSGD rank 1",
    "PowerSGD rank 4",
    "PowerSGD rank 4 beta1=0.5",
]
METHODS = {
    "gpt": ADAM_METHODS,
    "llama": ADAM_METHODS,
    "words": ADAM_METHODS,
    **{name: ["dense", "ours"] for name in tasks.OTHER_ADAMS},
    **{name: ["dense", "updates 0.06"] for name in tasks.OTHER_OPTIMIZERS},
    "large": ["dense", "updates"],
    "distilgpt2": ["dense", "dense beta1=0.5", "ours", "updates", "PowerSGD rank 4"],
    "cnn": ["dense", "ours", "ours 0.003", "updates 0.011", "fp16", "PowerSGD rank 1"],
}
MAIN_TASKS = ["gpt", "llama", "words", "cnn"]
MARKERS = {"ours": "o", "updates": "*", "PowerSGD": "s", "fp16": "^", "dense": "D"}
LABELS = {"ours": "GradientCompression", "updates": "UpdateCompression"}
QUALITIES, RATIOS = ("initial_loss", "loss", "accuracy"), ("byte_ratio", "late_byte_ratio")

Run = dict[str, Any]


def finished_runs() -> list[Run]:
    return list(map(json.loads, RUNS.read_text().splitlines())) if RUNS.exists() else []


def run_all(wanted: list[Run], fashion_mnist: Path) -> None:
    torch.set_flush_denormal(True)  # saturated attention can otherwise slow a step tenfold
    loaded: dict[str, tasks.Task] = {}
    for run in wanted:
        name = run["task"]
        if name not in loaded:
            loaded[name] = tasks.by_name(name, fashion_mnist)
        outcome = train(loaded[name], run["method"], run["seed"])
        if dist.get_rank() == 0:
            line = json.dumps(run | outcome._asdict())
            print(line, flush=True)
            with RUNS.open("a") as file:
                print(line, file=file)


def summarize(runs: list[Run]) -> list[Run]:
    """Means over seeds. Each run is compared with a dense run of its own seed.

    Dense DDP takes the same steps on any number of ranks, since they share one batch between them.
    """
    dense = {(r["task"], r["seed"]): r for r in runs if r["method"] == "dense"}
    groups = defaultdict(list)
    for run in runs:
        if reference := dense.get((run["task"], run["seed"])):
            groups[run["task"], run["ranks"], run["method"]].append((run, reference))
    return [
        {
            "task": task,
            "ranks": ranks,
            "method": method,
            "seeds": len(pairs),
            **{key: fmean(run[key] for run, _ in pairs) for key in QUALITIES},
            **{key: harmonic_mean(run[key] for run, _ in pairs) for key in RATIOS},
            "loss_gap": fmean(run["loss"] / base["loss"] - 1 for run, base in pairs),
            "loss_gaps": sorted(run["loss"] / base["loss"] - 1 for run, base in pairs),
            "accuracy_gap": fmean(run["accuracy"] - base["accuracy"] for run, base in pairs),
        }
        for (task, ranks, method), pairs in sorted(groups.items())
    ]


def plot(rows: list[Run]) -> Figure:
    names = [name for name in MAIN_TASKS if any(row["task"] == name for row in rows)]
    figure = Figure(figsize=(3.3 * len(names), 3.3), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        by_accuracy = name == "cnn"
        for family, marker in MARKERS.items():
            points = sorted(
                (
                    row["byte_ratio"],
                    100 * (-row["accuracy_gap"] if by_accuracy else row["loss_gap"]),
                )
                for row in rows
                if row["task"] == name and row["method"].startswith(family)
            )
            label = LABELS.get(family, family)
            axes.plot([x for x, _ in points], [y for _, y in points], marker=marker, label=label)
        axes.axhline(0.5 if by_accuracy else 1, color="grey", linestyle=":")
        loss = "accuracy lost, points" if by_accuracy else "loss above dense, %"
        axes.set(title=name, xscale="log", xlabel="times fewer bytes", ylabel=loss)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="*", choices=list(METHODS), default=MAIN_TASKS)
    parser.add_argument(
        "--methods", nargs="+", help="such as dense, 'dense beta1=0.5', ours, 'updates 0.06'"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--fashion-mnist", type=Path, default=tasks.FASHION_MNIST)
    arguments = parser.parse_args()
    if "cnn" in arguments.tasks and not arguments.fashion_mnist.is_dir():
        parser.error(
            "install Debian's dataset-fashion-mnist, or name a folder with --fashion-mnist"
        )

    RESULTS.mkdir(exist_ok=True)
    wanted = [
        {"task": task, "method": method, "seed": seed, "ranks": arguments.ranks}
        for seed in range(arguments.seeds)
        for task in arguments.tasks
        for method in arguments.methods or METHODS[task]
    ]
    done = finished_runs()
    if wanted := [run for run in wanted if not any(run.items() <= old.items() for old in done)]:
        run_on_ranks(arguments.ranks, run_all, wanted, arguments.fashion_mnist)

    rows = summarize(finished_runs())
    header = [
        "Task",
        "Ranks",
        "Method",
        "Seeds",
        "Fewer bytes",
        "After the first tenth",
        "Loss",
        "Against dense",
        "Accuracy",
    ]
    cells = [
        (
            *(row[key] for key in ("task", "ranks", "method", "seeds")),
            *(f"{row[key]:.{0 if row[key] >= 10 else 1}f}x" for key in RATIOS),
            f"{row['initial_loss']:.3f} to {row['loss']:.3f}",
            f"{row['loss_gap']:+.1%} ({row['loss_gaps'][0]:+.1%} to {row['loss_gaps'][-1]:+.1%})",
            f"{row['accuracy']:.2%}",
        )
        for row in rows
    ]
    write_table("quality", header, cells)
    if plotted := [row for row in rows if row["task"] in MAIN_TASKS and row["ranks"] == 2]:
        write_plot("quality", plot(plotted))


if __name__ == "__main__":
    main()
