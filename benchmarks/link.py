"""Step time over a throttled link, against no communication, dense DDP, fp16 and PowerSGD.

Each method trains its own copy of a 12.9M-parameter transformer, and they take turns step by
step. The default rule starts denser, so it is timed in its first steps and once it has settled.
Compression's own estimate of dense DDP's wait, and its verdict, are checked against these times.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field
from itertools import chain, cycle
from statistics import fmean, median
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks import namespaces
from benchmarks.peers import ddp_settings, register_peer
from benchmarks.report import median_and_quartiles, write_table
from benchmarks.tasks import loss_and_logits
from examples.language_model import Transformer, byte_tokens, split_passages, standard_library_text
from lightning_efficient import CompressionState, compress_updates, threshold_hook
from lightning_efficient.compression.settings import SYNC_EVERY
from lightning_efficient.compression.timing import Timekeeper, Timing

LIMIT, OURS, OURS_EARLY = "no communication", "ours", "ours, first steps"
ALONE, UPDATES = "no DDP at all", "UpdateCompression"
OURS_SLOW = "ours, tensor operators"  # which should lose on a fast link, and say so
LEVELS = {f"ours, {level}": level for level in ("quantized", "dense", "auto")}
METHODS = [LIMIT, "dense", *LEVELS, OURS, OURS_EARLY, OURS_SLOW, "PowerSGD rank 4", "fp16"]
LINKS = {"100 Mbit/s": 100, "1 Gbit/s": 1000, "unthrottled": None}
CONTEXT, BATCH_SIZE = 128, 2
LEARNING_RATE, WARMUP_STEPS = 5e-4, 30
UNTIMED_STEPS = 3  # DDP rebuilds its buckets, and PowerSGD starts


def passages() -> list[torch.utils.data.Dataset]:
    return split_passages(byte_tokens(standard_library_text()), CONTEXT, 32)


class Trainee:
    def __init__(self, method: str, data: list[torch.utils.data.Dataset], width: int = 512) -> None:
        torch.manual_seed(0)
        self.network = Transformer(width=width, depth=4, context=CONTEXT, heads=8)
        self.model = self.parallelize(method)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=LEARNING_RATE, fused=True)
        self.scheduler = torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.03, 1, WARMUP_STEPS)
        self.state: CompressionState | None = None
        self.communicate(method)
        self.batches = cycle(DataLoader(data[0], BATCH_SIZE, sampler=DistributedSampler(data[0])))

    def parallelize(self, method: str) -> nn.Module:
        if method == ALONE:
            return self.network
        return DistributedDataParallel(self.network, **ddp_settings(method))

    def communicate(self, method: str) -> None:
        ddp: Any = self.model
        if method.startswith(OURS):
            kernels = "torch" if method == OURS_SLOW else "auto"
            self.state = CompressionState(
                ddp,
                level=LEVELS.get(method, "sparse"),
                optimizer=self.optimizer,
                kernels=kernels,
                may_discard=False,
            )
            ddp.register_comm_hook(self.state, threshold_hook)
        elif method.startswith(UPDATES):
            self.updates = compress_updates(ddp, self.optimizer, overlap=method == UPDATES)
        elif method != ALONE:
            register_peer(ddp, method)

    def step(self, count: int = 1) -> float:
        """Seconds until the slower rank has finished so many steps."""
        batches = [next(self.batches) for _ in range(count)]
        dist.barrier()
        start = time.perf_counter()
        for batch in batches:
            self.optimizer.zero_grad()
            loss_and_logits(self.model, batch)[0].backward()
            self.optimizer.step()
            self.scheduler.step()
        seconds = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item()


@dataclass
class Rounds:
    """What was measured on one link, by method."""

    seconds: defaultdict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    wire_bytes: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    logged_bytes: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    timings: defaultdict[str, list[Timing]] = field(default_factory=lambda: defaultdict(list))
    is_losing: dict[str, bool] = field(default_factory=dict)

    def median_seconds(self, method: str) -> float:
        return median(self.seconds[method].values())

    def ratios(self, method: str) -> list[float]:
        """Over the limit's time in the same round."""
        return [time / self.seconds[LIMIT][key] for key, time in self.seconds[method].items()]

    def added_ms(self, method: str) -> list[float]:
        """Beyond the limit's time in the same round."""
        limit = self.seconds[LIMIT]
        return [1e3 * (time - limit[key]) for key, time in self.seconds[method].items()]

    def note_timing(self, method: str, timekeeper: Timekeeper) -> None:
        """That of the rank that waited less, which is the slower one, as in ``Trainee.step``."""
        both: list[Any] = [None, None]
        dist.all_gather_object(both, timekeeper.latest)
        self.timings[method].append(min(both, key=lambda timing: timing.wait_ms))
        self.is_losing[method] = timekeeper.is_losing


def measure(arguments: argparse.Namespace) -> None:
    data = passages()
    trainees = {method: Trainee(method, data) for method in METHODS if method != OURS_EARLY}
    while (ours := trainees[OURS]).state and ours.state.steps < arguments.settling_steps:
        ours.step()
    trainees[OURS_SLOW].step(20)  # until it gives verdicts
    updating = Trainee(UPDATES, data)
    updating.step(3 * SYNC_EVERY)
    print("Timing begins.", flush=True)

    results = {link: Rounds() for link in LINKS}
    for link, megabits in LINKS.items():
        namespaces.throttle(None)
        trainees[OURS_EARLY] = Trainee(OURS_EARLY, data)
        for trainee in trainees.values():
            trainee.step(UNTIMED_STEPS)
        namespaces.throttle(megabits)
        trainees["ours, auto"] = Trainee("ours, auto", data)  # which chooses once, and says so
        trainees["ours, auto"].step(arguments.auto_steps)
        take_turns(trainees, results[link], arguments.repeats, is_slow=megabits == 100)
        updating.updates.timing.measure_link()
        for key in range(3):
            seconds = [each.step(SYNC_EVERY) / SYNC_EVERY for each in (trainees[LIMIT], updating)]
            results[link].seconds[LIMIT][-1 - key], results[link].seconds[UPDATES][-1 - key] = (
                seconds
            )
            results[link].note_timing(UPDATES, updating.updates.timing)
    if dist.get_rank() == 0:
        report(results)
        report_estimates(results)


def take_turns(trainees: dict[str, Trainee], rounds: Rounds, repeats: int, is_slow: bool) -> None:
    for trainee in trainees.values():
        if trainee.state:
            trainee.state.timing.measure_link()
    for repeat in range(repeats):
        for method in METHODS[:: -1 if repeat % 2 else 1]:
            if is_slow and method in ("dense", "ours, dense", "fp16") and repeat % 5:
                continue  # seconds a step, and bound by the link alone
            before = namespaces.transmitted_bytes()
            rounds.seconds[method][repeat] = trainees[method].step()
            rounds.wire_bytes[method].append(namespaces.transmitted_bytes() - before)
            if (state := trainees[method].state) and state.last_step:
                rounds.logged_bytes[method].append(state.last_step.sent_bytes)
                if state.timing.latest is not None:
                    rounds.note_timing(method, state.timing)


def report_estimates(results: dict[str, Rounds]) -> None:
    rows = []
    for link, rounds in results.items():
        dense = rounds.added_ms("dense")
        for method in OURS, OURS_SLOW, UPDATES:
            wait, compute, estimate = map(
                median, zip(*map(astuple, rounds.timings[method]), strict=True)
            )
            rows.append(
                (
                    link,
                    method,
                    median_and_quartiles(dense, decimals=0),
                    f"{estimate:.0f} ({estimate / median(dense) - 1:+.0%})",
                    median_and_quartiles(rounds.added_ms(method), decimals=0),
                    f"{compute:.0f} + {wait:.0f}",
                    "losing" if rounds.is_losing[method] else "",
                )
            )
    header = ["Dense adds, ms", "Estimate", "The method adds", "Logged compute + wait", "Verdict"]
    write_table("link_estimates", ["Link", "Method", *header], rows)


def report(results: dict[str, Rounds]) -> None:
    def mean_mib(counts: Iterable[list[int]]) -> str:
        return f"{fmean(every) / 2**20:.3f}" if (every := [*chain(*counts)]) else ""

    rows = [
        (
            method,
            *(median_and_quartiles(rounds.ratios(method)) for rounds in results.values()),
            mean_mib(rounds.wire_bytes[method] for rounds in results.values()),
            mean_mib(rounds.logged_bytes[method] for rounds in results.values()),
        )
        for method in METHODS[1:]
    ]
    write_table("link", ["Method", *LINKS, "MiB a step, interface", "MiB a step, logged"], rows)
    for link, rounds in results.items():
        plain = rounds.seconds["dense"]
        ratios = [time / plain[key] for key, time in rounds.seconds["ours, dense"].items()]
        print(f"{link}: level='dense' over plain DDP is {median_and_quartiles(ratios)}.")
    limits = (f"{1e3 * rounds.median_seconds(LIMIT):.0f}" for rounds in results.values())
    print(f"A step without communication took {', '.join(limits)} ms.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--auto-steps", type=int, default=30, help="before it is timed")
    parser.add_argument("--settling-steps", type=int, default=300)
    namespaces.run_in_both("benchmarks.link", parser, measure)


if __name__ == "__main__":
    main()
