"""The time that compression takes, beside what dense DDP would have waited on the same link."""

import logging
from collections import deque
from collections.abc import Iterable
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
from lightning_efficient.compression.link_speed import BUCKET_BYTES, LinkSpeed, measure_link

_LOG = logging.getLogger(__name__)

_SETTLING_STEPS = 20  # which compile kernels and calibrate thresholds
_FIRST_BUCKET_BYTES = 2**20  # as in DDP
# A verdict needs this much evidence, and this share of laps that lose by more than the estimate
# may be wrong. A count, because one pause of the machine would decide a mean.
_FEWEST_STEPS, _FEWEST_LAPS, _LOSING_SHARE, _MARGIN = 10, 3, 0.8, 1.25

_Seconds = NDArray[np.float64]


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


class _Ended(NamedTuple):
    lap: Lap
    steps: int
    sent_bytes: int
    dense_bytes: int
    is_warmup: bool


class Timekeeper:
    """Reads the laps of the peers' stopwatch, and says once if compression is losing.

    Args:
        parameters: The model's. Frozen ones too, since they may be thawed.

    Attributes:
        link: As ``measure_link`` found it. None before that, and in a single process.
        link_test_bytes: What this rank has sent to measure it.
        latest: Of the latest lap that the device has finished.
    """

    def __init__(self, name: str, peers: Peers, parameters: Iterable[Tensor]) -> None:
        self._name, self._model_bytes = name, sum(fsdp.local(each).nbytes for each in parameters)
        self._peers = peers
        self._hooks: list[RemovableHandle] = []
        self._ended: deque[_Ended] = deque()
        self._settling_steps, self._sent_bytes = _SETTLING_STEPS, peers.sent_bytes
        self._is_settled = self._has_warned = False
        self.link: LinkSpeed | None = None
        self.link_test_bytes = 0
        self.latest: Timing | None = None
        self._forget()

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
        self._forget()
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
            size = sum(self._peers.dense_bytes(fsdp.local(each)) for each in bucket)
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
            self._ended.append(_Ended(lap, steps, sent - self._sent_bytes, dense_bytes, is_warmup))
        self._sent_bytes = sent
        while self._ended and self._ended[0].lap.is_over:
            ended = self._ended.popleft()
            seconds, has_lost = self._compare(ended, ended.lap.read())
            self._add_to_mean(ended, seconds)
            if self._is_settled:
                self._judge(has_lost=has_lost)

    def _forget(self) -> None:
        self._seconds = np.zeros(3)  # in the order of Timing's fields
        self._steps = self._laps = self._lost_laps = 0

    def _timing(self, seconds: _Seconds, steps: int) -> Timing:
        wait, compute, dense = (1e3 * seconds / steps).tolist()
        return Timing(wait, compute, None if self.link is None else dense)

    def _compare(self, ended: _Ended, reading: Reading) -> tuple[_Seconds, bool]:
        """A lap's times beside dense DDP's, and whether it was clearly the slower."""
        if self.link is None:
            return np.array([reading.wait, reading.compute, 0]), False
        dense = self.link.dense_wait(reading.buckets, ended.dense_bytes / ended.steps) * ended.steps
        # What the link cannot explain was spent on slower ranks, for which dense DDP waits too.
        on_link = min(reading.wait, self.link.seconds(ended.sent_bytes, reading.waits))
        seconds = np.array([reading.wait, reading.compute, dense + reading.wait - on_link])
        return seconds, reading.compute + on_link > _MARGIN * dense

    def _add_to_mean(self, ended: _Ended, seconds: _Seconds) -> None:
        if self._settling_steps <= 0 and not self._is_settled:
            self._is_settled = True
            self._forget()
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
