"""On machines with several ranks: each compresses one slice of its machine's mean gradient."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_efficient._compat import torch_ops
from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.gradients.residuals import KINDS, Bucket, name_of, shaped
from lightning_efficient.compression.parameters import as_real
from lightning_efficient.compression.wire.layout import Array
from lightning_efficient.compression.wire.quantization import ROW


class MachineSlices:
    """Shows the compressor a model that consists of this rank's slice of each parameter.

    As with shards, an empty slice counts as one entry whose gradient is always zero.

    Attributes:
        stand_ins: For each parameter, a flat tensor without memory of its own, as long as a slice.
    """

    def __init__(self, machine: Peers, parameters: Mapping[str, Tensor]) -> None:
        self._machine, self._parameters = machine, parameters
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._lengths: dict[str, list[int]] = {}
        self.stand_ins: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            total = (real := as_real(parameter)).numel()
            most = -(-total // (ROW * machine.size)) * ROW
            bounds = (most * np.arange(machine.size + 1)).clip(max=total)
            self._lengths[name] = np.diff(bounds).tolist()
            stand_in = real.new_zeros(()).expand(max(self._lengths[name][machine.rank], 1))
            self.stand_ins[name] = stand_in.requires_grad_(parameter.requires_grad)
        self._scattered: list[tuple[list[str], Tensor, Tensor]] = []
        self._whole: dict[str, Any] = {}
        self._largest_bucket = 0

    @property
    def has_whole(self) -> bool:
        """Whether it holds the state of all slices, as it does from a save or a load to a step."""
        return bool(self._whole)

    def working_bytes(self, model_bytes: int) -> int:
        """The most that a step adds: its slices, and a bucket on its way out and in."""
        return model_bytes // self._machine.size + 2 * (self._largest_bucket or model_bytes)

    def begin(self) -> None:
        """Start a step."""
        self._scattered, self._largest_bucket = [], 0

    def scatter(self, bucket: Bucket) -> Bucket:
        """This rank's slices of the machine's mean, added up in an order that no bucket affects."""
        machine, buffer = self._machine, as_real(bucket.buffer).view(-1)
        names = [name_of(each, self._names) for each in bucket.parameters]
        slices, sizes = self._by_rank(names, buffer)
        incoming = np.full(machine.size, sizes[machine.rank])
        received, work = machine.start_swap(torch.cat(slices), sizes, incoming)
        machine.wait(work)
        first, *others = received.div_(machine.size).view(machine.size, -1)
        mean = sum(others, first)
        self._scattered.append((names, buffer, mean))
        self._largest_bucket = max(self._largest_bucket, buffer.nbytes)
        return Bucket(mean, [self.stand_ins[name] for name in names])

    def gather(self, *, is_clean: bool) -> dict[str, Tensor]:
        """Fill the buckets with all ranks' results. Returns each parameter's, flat."""
        machine, gradients = self._machine, dict[str, Tensor]()
        self._whole = {} if is_clean else self._whole
        while self._scattered:
            names, buffer, own = self._scattered.pop(0)
            slices, sizes = self._by_rank(names, buffer)
            outgoing = np.full(machine.size, len(own))
            received, work = machine.start_swap(own.repeat(machine.size), outgoing, sizes)
            machine.wait(work)
            torch_ops.copy_all(slices, received.split([*map(len, slices)]))
            totals = [sum(self._lengths[name]) for name in names]
            gradients |= zip(names, buffer.split(totals), strict=True)
        return gradients

    def unpadded(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Residuals in the parameters' shapes, whose mean over all ranks is what waits."""
        size = self._machine.size
        return {name: self._among_zeros(name, own * size) for name, own in values.items()}

    def joined(self, state: Mapping[str, Any], *, synchronize: bool) -> dict[str, Any]:
        """A compressor's state with whole tensors. Alone, the other slices count as zero."""
        if self._whole.get("steps") == state["steps"] and not synchronize:
            return dict(state) | self._whole
        join = self._from_all_ranks if synchronize else self._among_zeros
        whole: dict[str, Any] = {k: {n: join(n, x) for n, x in state[k].items()} for k in KINDS}
        self._whole = whole | {"steps": state["steps"]} if synchronize else {}
        return dict(state) | whole

    def own_part(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The opposite of ``joined``."""
        self._whole = {key: state[key] for key in ("steps", *KINDS)}
        own = {kind: {n: self._slice_of(n, x) for n, x in state[kind].items()} for kind in KINDS}
        return dict(state) | own

    def _by_rank(self, names: Sequence[str], buffer: Tensor) -> tuple[list[Tensor], Array]:
        """The bucket's slices in the order of their ranks, and each rank's number of entries."""
        lengths, ranks = np.array([self._lengths[name] for name in names]), self._machine.size
        parts = buffer.split(lengths.flatten().tolist())
        ordered = (part for rank in range(ranks) for part in parts[rank::ranks])
        padding = iter(buffer.new_zeros(int((lengths == 0).sum()), 1))
        slices = [part if part.numel() else next(padding) for part in ordered]
        return slices, lengths.clip(min=1).sum(axis=0)

    def _from_all_ranks(self, name: str, own: Tensor) -> Tensor:
        own = own[: self._lengths[name][self._machine.rank]].to(self._machine.device)
        return shaped(self._machine.concatenate(own)[0].cpu(), self._parameters[name])

    def _among_zeros(self, name: str, own: Tensor) -> Tensor:
        flat = own.new_zeros(sum(self._lengths[name]))
        place = flat.split(self._lengths[name])[self._machine.rank]
        place.copy_(own[: len(place)])
        return shaped(flat, self._parameters[name])

    def _slice_of(self, name: str, whole: Tensor) -> Tensor:
        flat = whole.new_empty(whole.numel())
        shaped(flat, self._parameters[name]).copy_(whole)
        own: Tensor = flat.split(self._lengths[name])[self._machine.rank]
        return own.clone() if len(own) else own.new_zeros(1)
