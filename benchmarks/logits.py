"""One long sequence with a real vocabulary: logits in chunks, beside torch's fused loss.

python -m benchmarks.logits [--device cuda] [--length 4096]
"""

import argparse
import copy
import time
from collections.abc import Callable
from statistics import median

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from benchmarks.activation_referee import peak_bytes
from benchmarks.report import median_and_quartiles, write_table
from benchmarks.timing import keep_freed_memory
from lightning_efficient import checkpoint_modules

SHARE = 0.15  # of the peak with every block recomputed


def own_loss(model: nn.Module, ids: Tensor) -> Tensor:
    return model(ids, labels=ids).loss


def fused_loss(model: nn.Module, ids: Tensor) -> Tensor:
    hidden = model.model(ids).last_hidden_state[0, :-1]
    options = nn.LinearCrossEntropyOptions()  # without them, it builds the logits
    return F.linear_cross_entropy(hidden, model.lm_head.weight, ids[0, 1:], options=options)


def picked(model: nn.Module, ids: Tensor) -> Tensor:
    """A preference loss starts so. Each row's gradient is then known only in backward."""
    return -model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).mean()


def step_of(
    model: nn.Module, loss: Callable[..., Tensor], ids: Tensor, budget: int | None
) -> Callable[[], None]:
    own = copy.deepcopy(model)
    rehearsed = None if budget is None else lambda: loss(own, ids)
    checkpoint_modules(own, memory_budget=budget, step=rehearsed, accumulates=False)

    def step() -> None:
        loss(own, ids).backward()
        own.zero_grad()
        torch.get_device_module(ids.device).synchronize()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    keep_freed_memory()
    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=32000, num_hidden_layers=4, use_cache=False, **shape
    )
    model = transformers.LlamaForCausalLM(config).to(options.device)
    ids = torch.randint(32000, (1, options.length), device=options.device)

    steps = {"Every block recomputed": step_of(model, own_loss, ids, None)}
    budget = int(SHARE * peak_bytes(*steps.values(), options.device))
    steps[f"`memory_budget` of {SHARE:.0%} of that"] = step_of(model, own_loss, ids, budget)
    steps["The same, with `log_softmax` and `gather`"] = step_of(model, picked, ids, budget)
    if hasattr(F, "linear_cross_entropy"):
        steps["`F.linear_cross_entropy`, every block"] = step_of(model, fused_loss, ids, None)
    peaks = [peak_bytes(step, options.device) for step in steps.values()]
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(options.repeats):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - start)
    first = next(iter(seconds.values()))
    rows = [
        [
            name,
            f"{peak / 2**20:.0f} ({peak / peaks[0]:.1%})",
            f"{median(own):.2f}",
            median_and_quartiles([a / b for a, b in zip(own, first, strict=True)]),
        ]
        for (name, own), peak in zip(seconds.items(), peaks, strict=True)
    ]
    write_table("logits", ("Policy", "Peak, MiB", "Step, s", "Over the first"), rows)


if __name__ == "__main__":
    main()
