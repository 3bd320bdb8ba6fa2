"""The peak and the FLOPs of a step, counted by torch's own tools and not by the planner."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch.autograd.profiler import profile
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count


def peak_bytes(step: Callable[[], object], device: str = "cpu") -> int:
    """The most that ``step`` holds at once, of the memory that it allocates."""
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with profile(profile_memory=True, use_kineto=True) as run:
        step()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        run.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    sizes: dict[int, int] = {}
    live = peak = 0
    for event in sorted((e for e in events if e.get("name") == "[memory]"), key=lambda e: e["ts"]):
        details = event["args"]
        if details["Device Type"] != 0:
            continue
        if details["Bytes"] > 0:
            sizes[details["Addr"]] = details["Bytes"]
            live += details["Bytes"]
            peak = max(peak, live)
        else:  # the profiler also reports frees of what an earlier profile saw allocated
            live -= sizes.pop(details["Addr"], 0)
    return peak


def count_flops(step: Callable[[], object]) -> int:
    """torch has no formula for attention on a CPU. Its forward pass is all that can be repeated."""

    def attention(
        query: torch.Size, key: torch.Size, value: torch.Size, *_: object, **__: object
    ) -> int:
        return int(sdpa_flop_count(query, key, value))

    formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        step()
    return int(counter.get_total_flops())
