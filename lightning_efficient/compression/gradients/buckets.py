"""DDP's buckets of one backward pass, and the count of a step's bytes."""

from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor

from lightning_efficient._compat.torch_ops import GradBucket
from lightning_efficient.compression.gradients.compressor import Compressor
from lightning_efficient.compression.gradients.discards import DiscardTracker
from lightning_efficient.compression.gradients.outcomes import CleanStep, Overflow
from lightning_efficient.compression.gradients.residuals import Bucket
from lightning_efficient.compression.gradients.slices import MachineSlices
from lightning_efficient.compression.handle import Traffic

# Buckets travel in about this many groups, of which all but the last overlap backward.
_GROUPS = 3
# A group costs an accelerator some fifty launches, which fewer buckets than this would not repay.
_LEAST_BUCKETS_ON_A_DEVICE = 8


class TrafficMeter:
    """Splits the peers' growing count of bytes into steps.

    Attributes:
        dense_bytes: What dense DDP would have sent so far.
        last_step: Of the latest clean step, with all that was sent between it and the one before.
    """

    def __init__(self) -> None:
        self.dense_bytes = self._reported = self._at_begin = self._dense_at_end = 0
        self.last_step: Traffic | None = None

    def begin(self, sent_bytes: int) -> None:
        """Note the count as a step's exchange begins."""
        self._at_begin = sent_bytes

    def end(self, sent_bytes: int, dense_bytes: int, outcome: tuple[float, float] | None) -> None:
        """``outcome`` is the threshold and the density, or None after an overflow."""
        self.dense_bytes += dense_bytes
        if outcome is None:
            self._reported += sent_bytes - self._at_begin
        else:
            dense = self.dense_bytes - self._dense_at_end
            self.last_step = Traffic(*outcome, sent_bytes - self._reported, dense)
            self._reported = sent_bytes
        self._dense_at_end = self.dense_bytes


class BucketQueue:
    """One backward pass's buckets. It compresses dense ones in groups, and averages the rest."""

    def __init__(
        self,
        compressor: Compressor,
        slices: MachineSlices | None,
        model_bytes: int,
        *,
        is_warmup: bool,
    ) -> None:
        self._compressor, self._peers, self._slices = compressor, compressor.peers.holders, slices
        self._model_bytes, self._is_warmup = model_bytes, is_warmup
        if slices is not None:
            slices.begin()
        self._waiting: defaultdict[Any, list[Bucket]] = defaultdict(list)
        self._waiting_bytes: Counter[Any] = Counter()
        self._uncompressed: list[tuple[Tensor, Any]] = []
        self._results: list[tuple[torch.futures.Future[Tensor], Tensor]] = []
        self.dense_bytes = 0
        """What dense DDP would have sent for these buckets."""

    def add(self, bucket: GradBucket, is_last: bool) -> torch.futures.Future[Tensor]:
        """Take a bucket. Its future completes in ``complete``."""
        buffer, peers = bucket.buffer(), self._peers
        self.dense_bytes += (dense_bytes := peers.dense_bytes(buffer))
        if self._compressor.is_plain and not buffer.is_sparse:  # as DDP does it: with no wait
            mean: torch.futures.Future[Tensor] = peers.start_mean(buffer).get_future()
            return mean.then(lambda _: (mean.wait(), buffer)[1])
        peers.stopwatch.bucket_is_ready(len(self._results), dense_bytes)
        if buffer.is_sparse:
            buffer = peers.sum_sparse(buffer / peers.size)
            self._uncompressed.append((buffer.values(), None))
        elif self._is_warmup:
            work = peers.start_mean(buffer)
            self._uncompressed.append((buffer, work))
        else:
            kind, whole = (buffer.device, buffer.dtype), Bucket(buffer, bucket.parameters())
            self._waiting[kind].append(self._slices.scatter(whole) if self._slices else whole)
            self._waiting_bytes[kind] += buffer.nbytes
            is_enough = buffer.is_cpu or len(self._waiting[kind]) >= _LEAST_BUCKETS_ON_A_DEVICE
            if is_enough and self._waiting_bytes[kind] * _GROUPS >= self._model_bytes:
                self._hand_over(kind, is_last)
        for kind in list(self._waiting) if is_last else ():
            self._hand_over(kind, is_last)

        devices: list[Any] | None = None if buffer.is_cpu else [buffer.device]
        future: torch.futures.Future[Tensor] = torch.futures.Future(devices=devices)
        self._results.append((future, buffer))
        return future

    def finish(self, discards: DiscardTracker) -> CleanStep | Overflow:
        """Fill the buckets with their results. Returns what ``Compressor.finish`` does."""
        checks = []
        for mean, work in self._uncompressed:
            if work is not None:
                self._peers.wait(work)
            checks.append(mean.isfinite().all().to(self._peers.device))
        # The means are equal on all ranks, and so is the answer.
        is_finite = not checks or bool(torch.stack(checks).all())
        outcome = self._compressor.finish(is_finite, discards.around_commit)
        if self._slices is not None:
            discards.note_reduced(self._slices.gather(is_clean=isinstance(outcome, CleanStep)))
            self._compressor.residuals.let_go_of_gradients()
        return outcome

    def complete(self) -> None:
        """Give the results to DDP."""
        for future, buffer in self._results:
            future.set_result(buffer)

    def _hand_over(self, kind: Any, is_last: bool) -> None:
        del self._waiting_bytes[kind]
        self._compressor.add(self._waiting.pop(kind), is_last)
