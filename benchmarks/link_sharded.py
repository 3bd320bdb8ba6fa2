"""Hybrid sharding on 2 x 2 ranks, with only the link between the replicas throttled.

Each replica has a network namespace, inside which its two shards talk at full speed. The model is
that of ``benchmarks.link``. Methods take turns, update compression by whole periods.
"""

import argparse
import warnings
from collections import defaultdict
from contextlib import ExitStack
from functools import cache
from statistics import fmean, median

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks import namespaces
from benchmarks.link import Trainee, passages
from benchmarks.report import median_and_quartiles, write_table
from lightning_efficient import TargetDensityThreshold, compress_gradients, compress_updates
from lightning_efficient._shared.sharding import separate_replicas
from lightning_efficient.compression.settings import SYNC_EVERY

LIMIT, STOCK, BFLOAT16 = "no traffic between replicas", "stock", "stock, bfloat16 `reduce_dtype`"
SETTLED, EARLY = "`compress_gradients`, final density", "`compress_gradients`, first steps"
UPDATES = "`compress_updates`"
METHODS = {
    "gradients": [SETTLED, EARLY],
    "updates": [UPDATES],
    "stock": [BFLOAT16, STOCK],
}
REPLICAS = SHARDS = 2
STOCK_ROUNDS = 2  # seconds a step, and bound by the link alone


@cache
def mesh() -> DeviceMesh:
    return init_device_mesh("cpu", (REPLICAS, SHARDS), mesh_dim_names=("replicate", "shard"))


class ShardedTrainee(Trainee):
    def parallelize(self, method: str) -> nn.Module:
        policy = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16 if method == BFLOAT16 else None)
        for module in (*self.network.blocks, self.network):
            fully_shard(module, mesh=mesh(), mp_policy=policy)
        return self.network

    def communicate(self, method: str) -> None:
        if method == LIMIT:
            self.separation = ExitStack()
            self.separation.enter_context(separate_replicas(self.network))
        elif method == UPDATES:
            self.updates = compress_updates(self.network, self.optimizer)
        elif method in (SETTLED, EARLY):
            # The default rule takes hundreds of steps to come down to this one's density.
            rule = TargetDensityThreshold() if method == SETTLED else None
            self.state = compress_gradients(
                self.network, self.optimizer, threshold=rule, may_discard=False
            )

    def logged_bytes(self) -> int:
        """What the ranks of this replica say that they have sent."""
        counter = self.state or getattr(self, "updates", None)
        total = torch.tensor(counter.sent_bytes if counter else 0)
        dist.all_reduce(total, group=mesh().get_group("shard"))
        return int(total)


def measure(arguments: argparse.Namespace) -> None:
    warnings.filterwarnings("ignore", "FSDP2-wrapped module.*returned a view")  # never changed
    data = passages()
    methods = [LIMIT, *(method for kind in arguments.methods for method in METHODS[kind])]
    trainees = {method: ShardedTrainee(method, data, arguments.width) for method in methods}
    # Updates go past their first exchanges, to the last step before the next.
    untimed = {SETTLED: arguments.settling_steps, UPDATES: 2 * SYNC_EVERY - 1}
    for method, trainee in trainees.items():
        trainee.step(untimed.get(method, 2))
    if arguments.rank % SHARDS == 0:
        namespaces.throttle(arguments.megabits)

    seconds, ratios, on_link, logged, densities = (defaultdict(list) for _ in range(5))
    for repeat in range(arguments.repeats):
        turns = [m for m in methods if repeat < STOCK_ROUNDS or m not in METHODS["stock"]]
        for method in turns[:: -1 if repeat % 2 else 1]:
            trainee = trainees[method]
            steps = SYNC_EVERY if method == UPDATES else 1 if method in METHODS["stock"] else 2
            before = trainee.logged_bytes(), namespaces.transmitted_bytes()
            seconds[method].append(trainee.step(steps) / steps)
            logged[method].append((trainee.logged_bytes() - before[0]) / steps)
            on_link[method].append((namespaces.transmitted_bytes() - before[1]) / steps)
            if trainee.state and trainee.state.last_step:
                densities[method].append(trainee.state.last_step.density)
        for method in turns:
            ratios[method].append(seconds[method][-1] / seconds[LIMIT][-1])
    if arguments.rank == 0:
        rows = [
            (
                method,
                f"{1e3 * median(seconds[method]):.0f} ms",
                median_and_quartiles(ratios[method]),
                f"{fmean(on_link[method]) / 2**20:.3f}",
                f"{fmean(logged[method]) / 2**20:.3f}" if any(logged[method]) else "",
                f"{fmean(on_link[STOCK]) / fmean(on_link[method]):.0f}x"
                if STOCK in methods and method != LIMIT
                else "",
                f"{fmean(densities[method]):.1%}" if method in densities else "",
            )
            for method in methods
        ]
        header = ["Step", "Over no traffic", "MiB a step, interface", "Logged", "Fewer than stock"]
        write_table("link_sharded", [f"At {arguments.megabits} Mbit/s", *header, "Density"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--megabits", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--settling-steps", type=int, default=24, help="the first 20 calibrate")
    parser.add_argument("--width", type=int, default=512)
    namespaces.run_in_both("benchmarks.link_sharded", parser, measure, ranks_in_each=SHARDS)


if __name__ == "__main__":
    main()
