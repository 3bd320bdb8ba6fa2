"""Step time of update compression over slow links, on the model of ``benchmarks.link``.

Methods take turns by whole periods, so that an exchange starts and lands within its own turn.
"""

import argparse
from collections import defaultdict

import torch.distributed as dist

from benchmarks import namespaces
from benchmarks.link import ALONE, LIMIT, OURS, UPDATES, Trainee, passages
from benchmarks.report import median_and_quartiles, write_table
from benchmarks.timing import keep_freed_memory
from lightning_efficient.compression.settings import SYNC_EVERY

BLOCKING = f"{UPDATES}, overlap=False"
LINKS = {"1 Gbit/s": 1000, "100 Mbit/s": 100, "10 Mbit/s, 50 ms": 10}


def measure(arguments: argparse.Namespace) -> None:
    keep_freed_memory()
    data = passages()
    trainees = {method: Trainee(method, data) for method in (LIMIT, ALONE, UPDATES, BLOCKING, OURS)}
    for method, trainee in trainees.items():
        # Past the first exchanges, which may compile kernels, to the last step before the next.
        trainee.step({LIMIT: 3, ALONE: 3, OURS: 24}.get(method, 2 * SYNC_EVERY - 1))

    columns = {}
    for link, megabits in LINKS.items():
        namespaces.throttle(megabits)
        namespaces.route(arguments.rank, delayed=megabits == 10)
        ratios = defaultdict(list)
        for repeat in range(arguments.repeats):
            methods = [ALONE, LIMIT, UPDATES, *([BLOCKING, OURS] if repeat < 2 else [])]
            order = methods[:: -1 if repeat % 2 else 1]
            seconds = {method: trainees[method].step(SYNC_EVERY) for method in order}
            for method in methods:
                ratios[method].append(seconds[method] / seconds[LIMIT])
        columns[link] = ratios
    if dist.get_rank() == 0:
        rows = [
            (
                "GradientCompression" if method == OURS else method,
                *(median_and_quartiles(ratios[method]) for ratios in columns.values()),
            )
            for method in (UPDATES, BLOCKING, OURS, ALONE)
        ]
        write_table("link_updates", ["Time over no communication", *LINKS], rows)
        print(f"A step without communication took {1e3 * seconds[LIMIT] / SYNC_EVERY:.0f} ms.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    namespaces.run_in_both("benchmarks.link_updates", parser, measure)


if __name__ == "__main__":
    main()
