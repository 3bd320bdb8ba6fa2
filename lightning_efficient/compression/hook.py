"""The DDP communication hook, and one step of it from first bucket to last."""

# No `from __future__ import annotations` here: DDP compares the hook's annotations with types.
import math
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_efficient._private import GradBucket
from lightning_efficient.compression.control import ThresholdControl, threshold_for_count
from lightning_efficient.compression.kernels import kernels_for
from lightning_efficient.compression.ledger import split_span
from lightning_efficient.compression.routes import Route
from lightning_efficient.compression.spans import Parcel, Span
from lightning_efficient.compression.state import CompressionState, Traffic
from lightning_efficient.compression.torch_kernels import clip_residual

# Buckets travel in about this many parcels. Early ones overlap backward, and the number of host
# synchronisations does not grow with the model.
_PARCELS = 3


def threshold_hook(state: CompressionState, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    """Send only the entries that reach the threshold; keep the rest for later steps.

    Register it with ``ddp.register_comm_hook(CompressionState(ddp), threshold_hook)``.
    """
    step: _Step = state.pending or _Step(state)
    state.pending = None  # so that a step that raises is not continued
    with torch.no_grad():
        is_last = step.is_last(bucket)
        future = step.add(bucket, is_last)
        if is_last:
            step.finish()
        else:
            state.pending = step
    return future


class _Uncompressed(NamedTuple):
    buffer: Tensor
    work: dist.Work


class _Step:
    """Nothing is committed until every bucket on every rank has proved finite."""

    def __init__(self, state: CompressionState) -> None:
        self.state = state
        self.network = state.network
        self.scale = 1.0 if state.scaler is None else float(state.scaler.get_scale())
        # Beyond this, the ranks' scaled sum could overflow after the residuals were committed.
        headroom = 4 * self.network.world_size * max(self.scale, 1.0)
        self.ceiling = torch.finfo(torch.float32).max / headroom
        self.compressing = state.steps >= state.settings.warmup_steps
        self.threshold = state.control.threshold or 0.0
        self.sent_before = self.network.sent_bytes
        self.dense_bytes = self.counted_parameters = 0
        self.futures: list[tuple[torch.futures.Future[Tensor], Tensor]] = []
        self.uncompressed: list[_Uncompressed] = []
        self.waiting: list[Span] = []
        self.routes: list[Route] = []
        self.seeded: dict[str, Tensor] = {}

    def is_last(self, bucket: GradBucket) -> bool:
        # With `static_graph`, each bucket of the first step has index 0, and none is the last.
        if not self.state.last_step:
            self.counted_parameters += len(bucket.parameters())
        return bucket.is_last() or self.counted_parameters == self.state.trained_tensors

    def add(self, bucket: GradBucket, is_last: bool) -> torch.futures.Future[Tensor]:
        buffer = bucket.buffer()
        if self.state.scratch.device != buffer.device:
            self.state.scratch = self.state.scratch.to(buffer.device)
        self.dense_bytes += self.network.ring_bytes(buffer)
        if buffer.is_sparse or not self.compressing:
            work = self.network.start_sum(buffer.div_(self.network.world_size))
            self.uncompressed.append(_Uncompressed(buffer, work))
        else:
            self.waiting.append(self.state.ledger.span(bucket))

        gathered = sum(len(span.gradient) for span in self.waiting)
        full = gathered * _PARCELS >= self.state.trained_entries
        # Calibration looks at the whole gradient before anything is sent.
        if self.waiting and (is_last or (full and not self.state.control.needs_calibration)):
            self._send()

        devices: list[Any] | None = None if buffer.device.type == "cpu" else [buffer.device]
        future: torch.futures.Future[Tensor] = torch.futures.Future(devices=devices)
        self.futures.append((future, buffer))
        return future

    def finish(self) -> None:
        state = self.state
        whole = Parcel(
            [span for route in self.routes for span in route.parcel.spans],
            self.scale,
            state.scratch,
        )
        finite = self._finish_uncompressed() and all(route.finite for route in self.routes)
        state.ledger.settle_sizes(self.seeded, keep=finite)
        if finite:
            density = self._commit(whole) if whole.length else 1.0
            state.steps += 1
            state.non_finite_parameters = []
            state.last_names = [span.names for span in whole.spans]
            sent_bytes = self.network.sent_bytes - self.sent_before
            threshold = self.threshold if whole.length and math.isfinite(self.threshold) else 0.0
            state.last_step = Traffic(threshold, density, sent_bytes, self.dense_bytes)
        else:
            self._spoil(whole)
        state.dense_bytes += self.dense_bytes
        if state.used is not None:
            state.used.clear()
        for future, buffer in self.futures:
            future.set_result(buffer)

    def _send(self) -> None:
        state = self.state
        parcel = Parcel(self._used(self.waiting), self.scale, state.scratch)
        self.waiting = []
        self.seeded |= state.ledger.seed_sizes(parcel.spans, parcel.unscale)
        if state.control.needs_calibration:
            self.threshold = self._calibrate(parcel, state.control, parcel.length)
        route = Route(self.network, parcel, state.settings.encoding)
        route.send(self.threshold, self.ceiling)
        self.routes.append(route)

    def _used(self, spans: list[Span]) -> list[Span]:
        """Leave out parameters that no rank used: DDP would discard what is sent for them."""
        used = self.state.used
        if used is None:
            return spans
        here = [name in used for span in spans for name in span.names]
        flags = iter(self.network.any(here, self.state.scratch.device))
        return [
            run for span in spans for run in split_span(span, list(islice(flags, len(span.names))))
        ]

    def _calibrate(self, parcel: Parcel, control: ThresholdControl, entries: float) -> float:
        """The geometric mean of the ranks' own thresholds, or infinity if all have only zeros."""
        count = control.wanted_density * entries
        own = threshold_for_count(kernels_for(parcel).score_histogram(parcel), count)
        everyone = self.network.swap_rows(own.repeat(self.network.world_size)).tolist()
        logarithms = [math.log(threshold) for threshold in everyone if threshold > 0]
        return math.exp(math.fsum(logarithms) / len(logarithms)) if logarithms else math.inf

    def _finish_uncompressed(self) -> bool:
        """Whether the sums are finite. They are equal on all ranks, and so is the answer."""
        checks = []
        for buffer, work in self.uncompressed:
            work.wait()
            values = buffer.coalesce().values() if buffer.is_sparse else buffer
            checks.append(values.isfinite().all())
        return not checks or bool(torch.stack(checks).all())

    def _commit(self, whole: Parcel) -> float:
        """Turn gradients into residuals and messages into gradients. Returns the density."""
        state, world_size = self.state, self.network.world_size
        for route in self.routes:
            route.deliver()
        density = sum(route.selected for route in self.routes) / world_size / whole.length
        state.control.update(self.threshold, density)

        highest = self.threshold
        if self.routes[0].sharded:
            highest = max(highest, self._broadcast_sums(whole))
        if state.settings.residual_clip is not None and math.isfinite(highest):
            clip_residual(whole, state.settings.residual_clip * highest)
        return density

    def _broadcast_sums(self, whole: Parcel) -> float:
        """Each owner sends what reaches its own threshold, which is returned."""
        control, world_size = self.state.owner_control, self.network.world_size
        encoding = self.state.settings.encoding
        # A sign carries one threshold, so an owner's must be larger to keep up with all ranks.
        stride = world_size if encoding == "sign" else 1
        threshold = (control.threshold or 0.0) * stride
        if control.needs_calibration:
            threshold = self._calibrate(whole, control, whole.length / world_size)
        route = Route(self.network, whole, encoding)
        route.broadcast_own_shard(threshold)
        control.update(threshold / stride, route.selected / whole.length)
        return threshold

    def _spoil(self, whole: Parcel) -> None:
        """Make every gradient NaN on every rank, so that every optimizer skips this step."""
        for route in self.routes:
            route.abandon()
        parts = [part for span in whole.spans for part in split_span(span)]
        if parts:
            within = [
                (part.gradient.abs().float() * whole.unscale <= self.ceiling).all()
                for part in parts
            ]
            flags = self.network.any((~torch.stack(within)).tolist(), whole.device)
            self.state.non_finite_parameters = [
                part.names[0] for part, flag in zip(parts, flags, strict=True) if flag
            ]
        for span in whole.spans:
            span.gradient.fill_(math.nan)
