"""Measuring the link, and compression's time beside what dense DDP would have waited on it."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_efficient._compat import fsdp
from lightning_efficient._shared.peers import Peers
from lightning_efficient._shared.stopwatch import Lap, Reading, Stopwatch

_LOG = logging.getLogger(__name__)

BUCKET_BYTES = 25 * 2**20  # DDP's default
_SMALLEST_TRIAL, _LARGEST_TRIAL = 2**16, 2**22
_LONG_ENOUGH = 0.02  # seconds, beside which the noise of a busy host is small

_SETTLING_STEPS = 20  # which compile kernels and calibrate thresholds
_FIRST_BUCKET_BYTES = 2**20  # as in DDP
# A verdict needs this much evidence, and this share of laps that lose by more than the estimate
# may be wrong. A count, because one pause of the machine would decide a mean.
_FEWEST_STEPS, _FEWEST_LAPS, _LOSING_SHARE, _MARGIN = 10, 3, 0.8, 1.25

_Seconds = NDArray[np.float64]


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
    """Time three all-reduces of a 64th of the model, or a 16th on a fast link. Call it on all.

    All ranks of a replica take their trials at once, since they share the link.
    """
    model_bytes = int(peers.everyone.table([model_bytes]).max())
    size = min(max(model_bytes // 64, _SMALLEST_TRIAL), model_bytes // 4, _LARGEST_TRIAL)
    latency = min(_trial(peers, 4).seconds for _ in range(5))  # a busy host only adds to it
    trials = [_trial(peers, size // peers.slices) for _ in range(2)]
    if min(trials).seconds < _LONG_ENOUGH and model_bytes // 16 > 2 * size:
        size = min(model_bytes // 16, BUCKET_BYTES)
        trials = [_trial(peers, size // peers.slices) for _ in range(2)]
    # Not the first, since a link may let a burst pass at once.
    trial = min(trials[-1], _trial(peers, size // peers.slices))
    busy = min(trial.processor_seconds / trial.seconds, 1) if peers.device.type == "cpu" else 0
    seconds_a_byte = max(trial.seconds - latency, 0) / trial.sent_bytes
    is_clear = trial.seconds > 2 * latency and size >= _SMALLEST_TRIAL
    speed = peers.slices / seconds_a_byte if is_clear else None
    return LinkSpeed(latency, seconds_a_byte, busy, speed)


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


@dataclass(frozen=True)
class Timing:
    """One rank's milliseconds in one step.

    Attributes:
        wait_ms: Waiting for the network, and for slower ranks.
        compute_ms: The rest of compression's work: selecting, encoding and decoding.
        dense_wait_ms: An estimate of what dense DDP would have waited, for slower ranks too. None
            if the link was not measured.
    """

    wait_ms: float
    compute_ms: float
    dense_wait_ms: float | None = None


class _EndedLap(NamedTuple):
    lap: Lap
    steps: int
    sent_bytes: int
    dense_bytes: int
    is_warmup: bool


class Timekeeper:
    """Reads the laps of the peers' stopwatch, and says once if compression is losing.

    Args:
        parameters: The model's. The trained ones set the size of the link test.

    Attributes:
        link: As ``measure_link`` found it. None before that, and in a single process.
        link_test_bytes: What this rank has sent to measure it.
        latest: Of the latest lap that the device has finished.
    """

    def __init__(self, name: str, peers: Peers, parameters: Iterable[Tensor]) -> None:
        self._name, self._peers = name, peers
        self._model_bytes = sum(fsdp.local(p).nbytes for p in parameters if p.requires_grad)
        self._hooks: list[RemovableHandle] = []
        self._ended: deque[_EndedLap] = deque()
        self._settling_steps, self._sent_bytes = _SETTLING_STEPS, peers.sent_bytes
        self._is_settled = self._has_warned = False
        self.link: LinkSpeed | None = None
        self.link_test_bytes = 0
        self.latest: Timing | None = None
        self._restart_mean()

    @property
    def mean(self) -> Timing | None:
        """Over the steps after the first 20 or, until then, over those after the first lap."""
        return self._timing(self._seconds, self._steps) if self._steps else self.latest

    @property
    def settled_steps(self) -> int:
        """The steps in ``mean``, or 0 while those are still the first."""
        return self._steps if self._is_settled else 0

    @property
    def is_losing(self) -> bool:
        """Whether most of this rank's steps have taken clearly longer than with dense DDP."""
        has_evidence = self.settled_steps >= _FEWEST_STEPS and self._laps >= _FEWEST_LAPS
        return has_evidence and self._lost_laps >= _LOSING_SHARE * self._laps

    def measure_link(self) -> None:
        """Measure the link, and begin the mean and the verdict anew. Call it on all ranks."""
        self._ended.clear()
        self._restart_mean()
        self._has_warned = False
        if self._peers.size > 1:
            peers = self._peers.uncounted()
            self.link = measure_link(peers, self._model_bytes)
            self.link_test_bytes += sum(each.sent_bytes for each in {peers, peers.everyone})

    def watch_backward(self, module: nn.Module, parameters: Iterable[Tensor]) -> None:
        """Learn when dense buckets would be ready, where no communication hook tells."""
        trained = dict.fromkeys(p for p in parameters if p.requires_grad and not p.is_inference())
        groups = map(fsdp.parameters_of, fsdp.parameter_groups(module))
        buckets = [[each for each in group if each in trained] for group in groups]
        for key, bucket in enumerate(filter(None, buckets or _buckets_of_ddp(trained))):
            size = sum(self._peers.holders.dense_bytes(fsdp.local(each)) for each in bucket)
            hook = partial(torch.compiler.disable(_note), self._peers.stopwatch, key, size)
            self._hooks.append(bucket[-1].register_post_accumulate_grad_hook(hook))

    def remove(self) -> None:
        """Undo ``watch_backward``."""
        while self._hooks:
            self._hooks.pop().remove()

    def end_lap(self, steps: int, dense_bytes: int, *, is_warmup: bool = False) -> None:
        """Close the lap of so many steps, or drop it if there were none."""
        lap, sent = self._peers.stopwatch.end_lap(), self._peers.sent_bytes
        if steps:
            self._ended.append(
                _EndedLap(lap, steps, sent - self._sent_bytes, dense_bytes, is_warmup)
            )
        self._sent_bytes = sent
        while self._ended and self._ended[0].lap.is_over:
            ended = self._ended.popleft()
            seconds, has_lost = self._compare(ended, ended.lap.read())
            self._add_to_mean(ended, seconds)
            if self._is_settled:
                self._judge(has_lost=has_lost)

    def forget(self) -> None:
        """Have no times, since those so far no longer describe the run."""
        self.latest = None
        self._restart_mean()

    def _restart_mean(self) -> None:
        self._seconds = np.zeros(3)  # in the order of Timing's fields
        self._steps = self._laps = self._lost_laps = 0

    def _timing(self, seconds: _Seconds, steps: int) -> Timing:
        wait, compute, dense = (1e3 * seconds / steps).tolist()
        return Timing(wait, compute, None if self.link is None else dense)

    def _compare(self, ended: _EndedLap, reading: Reading) -> tuple[_Seconds, bool]:
        """A lap's times beside dense DDP's, and whether it was clearly the slower."""
        if self.link is None:
            return np.array([reading.wait, reading.compute, 0]), False
        dense = self.link.dense_wait(reading.buckets, ended.dense_bytes / ended.steps) * ended.steps
        # What the link cannot explain was spent on slower ranks, for which dense DDP waits too.
        on_link = min(reading.wait, self.link.seconds(ended.sent_bytes, reading.waits))
        seconds = np.array([reading.wait, reading.compute, dense + reading.wait - on_link])
        return seconds, reading.compute + on_link > _MARGIN * dense

    def _add_to_mean(self, ended: _EndedLap, seconds: _Seconds) -> None:
        if self._settling_steps <= 0 and not self._is_settled:
            self._is_settled = True
            self._restart_mean()
        self._settling_steps -= 0 if ended.is_warmup else ended.steps
        if self.latest is not None:
            self._seconds += seconds
            self._steps += ended.steps
        self.latest = self._timing(seconds, ended.steps)

    def _judge(self, *, has_lost: bool) -> None:
        self._laps, self._lost_laps = self._laps + 1, self._lost_laps + has_lost
        if self._has_warned or self._peers.everyone.rank or not self.is_losing:
            return
        self._has_warned = True
        if mean := self.mean:
            _LOG.warning(
                "%s is losing time on this link: it takes %.1f ms a step, where dense training "
                "would wait about %.1f ms. Unless the bytes themselves matter, remove it.",
                self._name,
                mean.wait_ms + mean.compute_ms,
                mean.dense_wait_ms,
            )


def _note(stopwatch: Stopwatch, key: int, dense_bytes: int, _: Tensor) -> None:
    stopwatch.bucket_is_ready(key, dense_bytes)


def _buckets_of_ddp(parameters: Iterable[Tensor]) -> list[list[Tensor]]:
    """Roughly those of DDP: a backward pass tends to reach the last parameter first."""
    buckets: list[list[Tensor]] = [[]]
    room = _FIRST_BUCKET_BYTES
    for parameter in reversed(list(parameters)):
        buckets[-1].append(parameter)
        if (room := room - parameter.nbytes) <= 0:
            buckets.append([])
            room = BUCKET_BYTES
    return buckets
