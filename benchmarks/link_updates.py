"""Step time of update compression over slow links, on the model of ``benchmarks.link``.

Methods take turns by whole periods, so that an exchange starts and lands within its own turn.
"""

import argparse
from collections import defaultdict
from statistics import median, quantiles

import torch.distributed as dist

from benchmarks import namespaces
from benchmarks.launch import join_group, leave_group
from benchmarks.link import ALONE, CONTEXT, LIMIT, OURS, UPDATES, Trainee
from benchmarks.report import write_table
from examples.language_model import byte_tokens, split_passages, standard_library_text
from lightning_efficient.compression.updates.settings import SYNC_EVERY

BLOCKING = f"{UPDATES}, overlap=False"
LINKS = {"1 Gbit/s": 1000, "100 Mbit/s": 100, "10 Mbit/s, 50 ms": 10}


def measure(rank: int, repeats: int) -> None:
    data = split_passages(byte_tokens(standard_library_text()), CONTEXT, 32)
    trainees = {method: Trainee(method, data) for method in (LIMIT, ALONE, UPDATES, BLOCKING, OURS)}
    for method, trainee in trainees.items():
        # Past the first exchanges, which may compile kernels, to the last step before the next.
        trainee.step({LIMIT: 3, ALONE: 3, OURS: 24}.get(method, 2 * SYNC_EVERY - 1))

    columns = {}
    for link, megabits in LINKS.items():
        namespaces.throttle(megabits)
        namespaces.route(rank, delayed=megabits == 10)
        ratios = defaultdict(list)
        for repeat in range(repeats):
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
                *(_cell(ratios[method]) for ratios in columns.values()),
            )
            for method in (UPDATES, BLOCKING, OURS, ALONE)
        ]
        write_table("link_updates", ["Time over no communication", *LINKS], rows)
        print(f"A step without communication took {1e3 * seconds[LIMIT] / SYNC_EVERY:.0f} ms.")


def _cell(ratios: list[float]) -> str:
    low, _, high = quantiles(ratios, method="inclusive")
    return f"{median(ratios):.2f} ({low:.2f} to {high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank is None:
        namespaces.run_in_both("benchmarks.link_updates")
    join_group(arguments.rank, 2, namespaces.ADDRESSES[0], 29500)
    measure(arguments.rank, arguments.repeats)
    leave_group()


if __name__ == "__main__":
    main()
