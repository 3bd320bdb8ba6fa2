"""The buckets of one backward pass, from DDP's first call of the hook to its last."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_efficient._private import GradBucket
from lightning_efficient.compression.compressor import Compressor, Outcome, Overflow
from lightning_efficient.compression.residuals import Residuals
from lightning_efficient.compression.transport import Transport

# Buckets travel in about this many groups, of which all but the last overlap backward.
_GROUPS = 3
# A group costs an accelerator some fifty launches, which fewer buckets than this would not repay.
_LEAST_BUCKETS_ON_A_DEVICE = 8


class BackwardPass:
    """Hands dense buckets to the compressor in groups, and averages the others as they are."""

    def __init__(
        self,
        compressor: Compressor | None,
        residuals: Residuals,
        transport: Transport,
        model_bytes: int,
    ) -> None:
        """Without a ``compressor``, as during warm-up, no bucket is compressed."""
        self._compressor, self._residuals, self._transport = compressor, residuals, transport
        self._model_bytes = model_bytes
        self._waiting: defaultdict[Any, list[GradBucket]] = defaultdict(list)
        self._waiting_bytes: defaultdict[Any, int] = defaultdict(int)
        self._uncompressed: list[tuple[Tensor, dist.Work | None]] = []
        self._results: list[tuple[torch.futures.Future[Tensor], Tensor]] = []
        self._dense_bytes = 0

    @property
    def dense_bytes(self) -> int:
        """What dense DDP would have sent for these buckets."""
        return self._dense_bytes

    def add(self, bucket: GradBucket, is_last: bool) -> torch.futures.Future[Tensor]:
        """Take a bucket. Its future completes in ``complete``."""
        buffer, transport = bucket.buffer(), self._transport
        self._dense_bytes += transport.dense_bytes(buffer)
        if buffer.is_sparse:
            buffer = transport.sum_sparse(buffer / transport.world_size)
            self._uncompressed.append((buffer.values(), None))
        elif self._compressor is None:
            work = transport.start_reduce(buffer.div_(transport.world_size))
            self._uncompressed.append((buffer, work))
        else:
            kind = buffer.device, buffer.dtype
            self._waiting[kind].append(bucket)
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

    def finish(self) -> Outcome | Overflow:
        """Fill the buckets with their results. Returns what ``Compressor.finish`` does."""
        checks = []
        for mean, work in self._uncompressed:
            if work is not None:
                work.wait()
            checks.append(mean.isfinite().all().to(self._transport.device))
        # The means are equal on all ranks, and so is the answer.
        is_finite = not checks or bool(torch.stack(checks).all())
        if self._compressor is None:
            return Outcome() if is_finite else Overflow()
        return self._compressor.finish(is_finite)

    def complete(self) -> None:
        """Give the results to DDP."""
        for future, buffer in self._results:
            future.set_result(buffer)

    def _hand_over(self, kind: Any, is_last: bool) -> None:
        assert self._compressor is not None
        del self._waiting_bytes[kind]
        for group in self._residuals.groups_of(self._waiting.pop(kind)):
            self._compressor.add(group, is_last)
