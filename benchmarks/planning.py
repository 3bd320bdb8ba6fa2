"""How long the activation planner takes for a model of a hundred blocks."""

import time

import torch

from benchmarks.activation_models import VOCABULARY, Transformer
from benchmarks.report import write_table
from benchmarks.timing import interleave
from lightning_efficient import checkpoint_modules
from lightning_efficient.activations.budget import parse_budget
from lightning_efficient.activations.plan import make_plan
from lightning_efficient.activations.sandbox import probe_step


def main() -> None:
    torch.set_num_threads(1)
    cpu = torch.device("cpu")
    model, tokens = Transformer(depth=100, width=128), torch.randint(VOCABULARY, (4, 256))
    step = interleave({"step": lambda: model(tokens).backward()}, 2, cpu)["step"]
    model.zero_grad()
    forwards = checkpoint_modules(model).forwards
    rehearsals: list[float] = []

    def probe(mode: object) -> object:
        start = time.perf_counter()
        gradients = probe_step(model, lambda: model(tokens), mode)
        rehearsals.append(time.perf_counter() - start)
        return gradients

    rows = []
    for budget in ("50%", "25%"):
        rehearsals.clear()
        start = time.perf_counter()
        make_plan(probe, forwards, parse_budget(budget), cpu)
        total = time.perf_counter() - start
        rows.append((budget, f"{total - sum(rehearsals):.2f} s", f"{total / step:.1f} steps"))
    write_table("planning", ["Budget", "Planning, once measured", "With its rehearsals"], rows)


if __name__ == "__main__":
    main()
