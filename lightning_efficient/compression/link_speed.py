"""Measuring the link between the ranks, and what dense DDP would wait on it."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from lightning_efficient._shared.peers import Peers

BUCKET_BYTES = 25 * 2**20  # DDP's default
_SMALLEST_TRIAL = 2**16
_LONG_ENOUGH = 0.1  # seconds, beside which a link's first burst and the clock's noise are small


class LinkSpeed(NamedTuple):
    """How long an all-reduce takes. Bytes are those that one rank sends.

    Attributes:
        latency: The seconds for a single number.
        seconds_a_byte: What each byte adds to that.
        processor_share: The part of that time for which the training device itself is busy. It is
            0 unless that is the CPU, which also runs the network's code.
        bytes_a_second: None if even the largest trial took little more than the latency.
    """

    latency: float
    seconds_a_byte: float
    processor_share: float
    bytes_a_second: float | None

    def seconds(self, sent_bytes: float, collectives: float = 1) -> float:
        """The time of these collectives, one after the other."""
        return collectives * self.latency + sent_bytes * self.seconds_a_byte

    def dense_wait(self, buckets: Sequence[tuple[float, int]], dense_bytes: float) -> float:
        """The seconds by which reducing these buckets, each once it is ready, lengthens a step.

        Any part of ``dense_bytes`` that is in no bucket travels after the backward pass.
        """
        end = buckets[-1][0] if buckets else 0.0
        rest = max(dense_bytes - sum(size for _, size in buckets), 0)
        link_is_free = -np.inf
        for ready, size in [*buckets, (end, rest)]:
            link_is_free = max(link_is_free, ready) + size * self.seconds_a_byte
        exposed = link_is_free - end
        hidden = max(dense_bytes * self.seconds_a_byte - exposed, 0)
        return self.latency + exposed + hidden * self.processor_share


def measure_link(peers: Peers, model_bytes: int) -> LinkSpeed:
    """Time all-reduces of growing size, until one takes long enough. Call it on all ranks.

    Together they are smaller than the model, and on a slow link take about a second. All ranks of a
    replica take their trials at once, since they share the link.
    """
    largest = min(int(peers.everyone.table([model_bytes]).max()) // 4, BUCKET_BYTES)
    sizes = [max(largest, 4)]
    while sizes[0] >= 4 * _SMALLEST_TRIAL:
        sizes.insert(0, sizes[0] // 4)
    # The middle of three, because the first collective of a group may have to connect it.
    latency = sorted(_trial(peers, 4).seconds for _ in range(3))[1]
    for size in sizes:
        trials = [_trial(peers, size)]
        if trials[0].seconds - latency > _LONG_ENOUGH:  # unless something else held it up
            trials.append(_trial(peers, size))
            if (trial := min(trials)).seconds - latency > _LONG_ENOUGH:
                break
    else:
        trials += [_trial(peers, size) for _ in range(3 - len(trials))]
        trial = sorted(trials)[1]
    busy = min(trial.processor_seconds / trial.seconds, 1) if peers.device.type == "cpu" else 0
    seconds_a_byte = max(trial.seconds - latency, 0) / trial.sent_bytes
    is_clear = trial.seconds > 2 * latency and trial.sent_bytes >= _SMALLEST_TRIAL
    return LinkSpeed(latency, seconds_a_byte, busy, 1 / seconds_a_byte if is_clear else None)


class _Trial(NamedTuple):
    seconds: float
    processor_seconds: float
    sent_bytes: int


def _trial(peers: Peers, size: int) -> _Trial:
    """The result is the same on all ranks, so that they all go on or all stop."""
    zeros = torch.zeros(max(size // 4, 1), dtype=torch.float32, device=peers.device)
    peers.everyone.table([0])  # a barrier, for the device too
    start = time.perf_counter(), time.process_time()
    peers.sum(zeros)
    zeros[0].item()
    own = time.perf_counter() - start[0], time.process_time() - start[1]
    seconds, processor_seconds = np.median(peers.everyone.table(own), axis=0).tolist()
    return _Trial(seconds, processor_seconds, peers.dense_bytes(zeros))
