"""The copy of some parameters on which all ranks agree, and this rank's distance from it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lightning_efficient._compat import torch_ops
from lightning_efficient._compat.fsdp import is_dtensor
from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.parameters import holding, own_values
from lightning_efficient.compression.updates.copies import WeightCopies
from lightning_efficient.compression.updates.offers import Offer
from lightning_efficient.compression.updates.writes import PendingFlag, Write, WriteLog, differing
from lightning_efficient.compression.wire.codec import Entries
from lightning_efficient.compression.wire.layout import Array

_State = Literal["training", "updating", "deferring", "measured", "edited", "shown", "new"]


class SharedWeights:
    """Parameters of one device and dtype, with two flat arrays: the shared weights, and a residual.

    The residual is ``shared - parameter``, so it has the sign of a gradient. It must hold only the
    optimizer's steps, which the outer rate multiplies. So weight decay and writes from outside the
    optimizer move the shared weights too. What the second array holds depends on the state:

    - "training": a copy of the parameters as the optimizer left them, which shows such writes.
    - "updating": nothing. The optimizer is at work.
    - "deferring": the same, but it holds any writes, negated. On an accelerator, the host would
      wait to hear of them before the update. So it hears a step later, and they return to the
      copy as if they had come after the update.
    - "measured": the residual.
    - "edited": the residual, which the parameters have yet to follow.
    - "shown": the residual, while the parameters are the shared weights, for the user to use.
    - "new": the residual, for shared weights that will be whatever the parameters are.

    Attributes:
        residual: The second array.
        offer: What the kernels select from.
        copies: The optimizer's own copies of the parameters, which must move with them.
        averages: For a schedule-free optimizer, the running average of each shared tensor.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], copies: WeightCopies, peers: Peers
    ) -> None:
        self.parameters, self.copies, self.writes = dict(parameters), copies, WriteLog()
        weights = list(map(own_values, parameters.values()))
        lengths = [each.numel() for each in weights]
        dtype = torch.promote_types(weights[0].dtype, torch.float32)
        self._shapes, self._lengths = [each.shape for each in weights], lengths
        with torch.inference_mode(False):  # which a validation pass would hand down
            self._shared = weights[0].new_zeros(sum(lengths), dtype=dtype)
            self.residual = torch.zeros_like(self._shared)
            self._shared_views, self._residual_views = map(
                self._views, (self._shared, self.residual)
            )
            self.averages = self._views(self._shared.clone()) if copies.is_schedule_free else []
            self.offer = Offer(self.residual, dict(zip(parameters, lengths, strict=True)), peers)
        self._state: _State = "new"
        self._retained, self._travelling = np.ones((2, len(lengths) + 1))
        self._decays: list[tuple[list[float], Tensor | None]] = []  # not yet in `_retained`
        self._can_defer = not (self._shared.is_cpu or self.averages)
        self._has_deferred_writes: PendingFlag | bool = False
        self._are_plain = not any(is_dtensor(p) or p.is_complex() for p in parameters.values())
        self._is_travelling = False
        self._replaced: Tensor | None = None  # since the exchange under way began
        self._versions: list[int] = []
        self._first_sums: Tensor | None = None
        self._hidden: list[Tensor] | None = None  # the rank's own weights, while others are shown

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return (3 if self.averages else 2) * self._shared.nbytes + self.offer.nbytes

    @property
    def shows_shared(self) -> bool:
        """Whether the parameters stand for the shared weights, and not for the rank's own."""
        return self._state in ("shown", "new")

    @property
    def retained(self) -> Array:
        """What decay has left of each shared tensor since the last exchange began.

        The last entry is for the average's past. Applying these with each step would cost a pass.
        """
        while self._decays:
            factors, was_skipped = self._decays.pop(0)
            if not was_skipped:
                self._retained *= factors
        return self._retained

    def note_decay(self, factors: list[float], was_skipped: Tensor | None) -> None:
        """Hear of a step's part in ``retained``. A fused step's flag is read only when needed."""
        self._decays.append((factors, was_skipped))

    def adopt(self) -> None:
        """Take the parameters for the first shared weights. Later changes are writes."""
        if self._state == "new":
            self._show()
            self._first_sums = self._sums()

    def begin_update(self) -> None:
        """Return to the rank's own weights. What changes them from now on is an update."""
        if self._state == "training" and self._expects_no_write():
            torch_ops.add_all(self._residual_views, self._weights(), -1)
            self._state, self._has_deferred_writes = "deferring", PendingFlag(self.residual.any())
        elif self._state != "deferring":
            self.measure() if self.shows_shared else self._note_writes()
            self._write_parameters()
            self._state = "updating"

    def end_update(self) -> None:
        """What changes the parameters from now on is a write from outside."""
        if self.shows_shared:
            return
        weights = self._weights()
        if self._state == "deferring":
            torch_ops.add_all(self._residual_views, weights, 1)
        else:
            # A subclass that goes on after its base class's step ends an update twice.
            self._can_defer &= self._state != "training"
            self._write_parameters()
            torch_ops.copy_all(self._residual_views, weights)
        self._state, self._versions = "training", torch_ops.versions(weights)

    def measure(self) -> None:
        """Have the second array hold the residual."""
        self.adopt()
        self._note_writes()
        if self._state == "shown":
            for parameter, average in zip(self.parameters.values(), self.averages, strict=False):
                self.copies.read_average(parameter, average)
            self._state = "edited"
        elif self._state in ("training", "updating"):
            for index, weight in enumerate(self.own()):
                self._subtract(index, weight, out=self._residual_views[index])
            self._state = "measured"

    def begin_exchange(self, retained: Array) -> None:
        """Note that entries have been selected, and the decay on which the ranks have agreed."""
        if (retained != self.retained).any():
            self.measure()
            self._state = "edited"
        self._travelling, self._retained = retained, np.ones_like(retained)
        self._is_travelling = True

    @contextmanager
    def landing(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Apply an exchange to the flat shared weights and residual."""
        self.measure()
        *decays, past = self._travelling.tolist()
        for shared, decay in zip(self._shared_views, decays, strict=True):
            if decay != 1:
                shared.mul_(decay)
        yield self._shared, self.residual
        for average, shared in zip(self.averages, self._shared_views, strict=False):
            average.lerp_(shared, 1 - past)
        self._end_exchange()
        self._state = "edited"

    def without_replaced(self, entries: Entries) -> Entries:
        """Zero the entries, by offset, of weights that were replaced while those travelled."""
        if self._replaced is None:
            return entries
        is_replaced = self._replaced[entries.positions]
        return Entries(entries.positions, entries.values.masked_fill(is_replaced, 0))

    def drop_average(self, index: int) -> None:
        """Start one tensor's average again from what ``write_shared`` will write."""
        self.averages[index].copy_(self._shown(index, self.own()[index]))

    def write_shared(self) -> None:
        """Put the shared weights into the parameters. Between ``measure`` and ``rebase``."""
        for index, weight in enumerate(self.own()):
            weight.copy_(self._shown(index, weight))

    def rebase(self, gain: float) -> None:
        """Take the parameters for the shared weights. ``gain`` is the outer rate: none is lost."""
        for index, weight in enumerate(self.own()):
            excess = self._subtract(index, weight, out=self._shared_views[index])
            self._residual_views[index].sub_(excess, alpha=1 / gain)
        self.retained.fill(1)
        self._end_exchange()
        self.writes.forget()
        self._show()
        for pair, average in zip(self.parameters.items(), self.averages, strict=False):
            self.copies.show_average(*pair, average)

    def waiting(self, gain: float) -> Iterator[tuple[str, Tensor]]:
        """On the host, each parameter's residual as it belongs with ``showing_shared``."""
        self._note_writes(unless_shown=True)
        for index, (name, weight) in enumerate(zip(self.parameters, self.own(), strict=True)):
            residual = self._residual_views[index]
            if self._state in ("training", "updating"):
                residual = self._subtract(index, weight)
            if not self.shows_shared:
                residual = residual - self._subtract(index, self._shown(index, weight)) / gain
            yield name, residual.to("cpu", copy=True).nan_to_num_(0, 0, 0)

    def left_behind(self) -> Iterator[tuple[Tensor, Tensor, bool, bool]]:
        """Of a finished run: each parameter, its residual, whether the run moved it, and whether
        anything has since.
        """
        if self._first_sums is not None:
            pairs = zip(self._shared_views, self.own(), strict=True)
            changed = [not torch.equal(shared.to(weight), weight) for shared, weight in pairs]
            moved = self._sums().ne(self._first_sums).tolist()
            columns = self.parameters.values(), self._residual_views, moved, changed
            yield from zip(*columns, strict=True)

    @contextmanager
    def showing_shared(self) -> Iterator[None]:
        """Have the parameters show the shared weights, to be read. Nothing is rounded."""
        if self.shows_shared or self._hidden is not None:
            yield
            return
        self._note_writes()
        shown = [self._shown(index, weight) for index, weight in enumerate(self.own())]
        with holding(self.parameters.values(), shown) as self._hidden:
            try:
                yield
            finally:
                self._hidden = None
        self._versions = torch_ops.versions(self.own())

    def by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Each parameter's view of an array that is laid out like the residual."""
        return dict(zip(self.parameters, self._views(flat), strict=True))

    def own(self) -> list[Tensor]:
        """The values of the parameters."""
        return list(map(own_values, self._hidden or self.parameters.values()))

    def _weights(self) -> list[Tensor]:
        """``own`` without an operator for each parameter, where autograd is off."""
        return (
            list(self.parameters.values()) if self._are_plain and not self._hidden else self.own()
        )

    def _expects_no_write(self) -> bool:
        """An optimizer's own copies must hear of a write before its step, which would undo it."""
        if not self._can_defer or self.copies.keys or self.writes.constrained:
            return False
        is_touched = self.writes.is_loading or self._versions != torch_ops.versions(self._weights())
        return not (is_touched or self._has_deferred_writes)

    def _show(self) -> None:
        torch_ops.copy_all(self._shared_views, self.own())
        self._state, self.writes.is_loading = "shown", False

    def _shown(self, index: int, weight: Tensor) -> Tensor:
        """Only a rank's own values have been through the writer, which may keep them in bounds."""
        shared = self._shared_views[index]
        return weight.where(weight.isfinite(), shared) if index in self.writes else shared

    def _sums(self) -> Tensor:
        return torch.stack([each.sum() for each in self._shared_views])

    def _factor(self, index: int) -> float:
        return max(float(self.retained[index] * self._travelling[index]), 1e-12)

    def _subtract(self, index: int, other: Tensor, out: Tensor | None = None) -> Tensor:
        """The decayed shared weights, less ``other``."""
        shared, factor = self._shared_views[index], self._factor(index)
        if factor == 1:
            return torch.sub(shared, other, out=out)
        return torch.mul(shared, factor, out=out).sub_(other)

    def _end_exchange(self) -> None:
        self._travelling.fill(1)
        self._is_travelling, self._replaced = False, None

    @torch.no_grad()
    def _note_writes(self, *, unless_shown: bool = False) -> None:
        """Do to the shared weights what anything but the optimizer has done to the parameters."""
        may_be_written, self._has_deferred_writes = self._has_deferred_writes, False
        if self._state == "deferring":
            if may_be_written:
                self.end_update()
                self._note_writes()
            self._state = "updating"
        is_shown = self._state == "shown" and not unless_shown
        if not (is_shown or self._state == "training") or self.copies.is_evaluating:
            return
        weights, written = self._weights(), set()
        # A schedule-free optimizer rounds in `eval()` and `train()`, which is no write.
        rounding = 4 * torch.finfo(weights[0].dtype).eps if self.averages else 0
        if not (is_shown or rounding or self.writes.is_loading or self._hidden):
            versions, self._versions = self._versions, torch_ops.versions(weights)
            written = {
                index for index, each in enumerate(versions) if each != self._versions[index]
            }
        earlier = self._shared_views if is_shown else self._residual_views
        for index in differing(weights, earlier):
            weight, before = weights[index], earlier[index]
            residual = self._residual_views[index] if is_shown else self._subtract(index, before)
            if write := self.writes.examine(index, weight, before, residual, rounding):
                written.add(index)
                self.copies.overwrite([*self.parameters.values()][index], before)
                if is_shown:
                    residual.masked_fill_(write.is_replaced, 0)
                else:
                    self._follow(index, write)
            before.copy_(weight)
        for index in written:
            self.writes.count(index)
        self.writes.is_loading = False

    def _follow(self, index: int, write: Write) -> None:
        shared, factor = self._shared_views[index], self._factor(index)
        torch.where(
            write.change != 0, write.applied_to(shared * factor) / factor, shared, out=shared
        )
        for average in self.averages[index : index + 1]:
            average.copy_(write.applied_to(average))
        if self._is_travelling:
            with torch.inference_mode(False):
                if self._replaced is None:
                    self._replaced = torch.zeros_like(self._shared, dtype=torch.bool)
            start = sum(self._lengths[:index])
            self._replaced[start : start + shared.numel()] |= write.is_replaced.flatten()

    def _write_parameters(self) -> None:
        if self._state == "edited":
            with self.copies.moving_with(self.parameters.values()):
                for index, weight in enumerate(self.own()):
                    self._subtract(index, self._residual_views[index], out=weight)

    def _views(self, flat: Tensor) -> list[Tensor]:
        parts = zip(flat.split(self._lengths), self._shapes, strict=True)
        return [part.view(shape) for part, shape in parts]
