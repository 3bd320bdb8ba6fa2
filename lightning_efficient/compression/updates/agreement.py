"""Making the ranks agree on what is not exchanged: buffers, and the state of optimizers."""

import io
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_efficient import _private
from lightning_efficient._private_fsdp import is_dtensor, local
from lightning_efficient._sharding import named_parameters
from lightning_efficient.compression.residuals import as_real
from lightning_efficient.compression.transport import Transport

_CHUNK = 1 << 22  # entries, which bounds the temporaries on the device
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def saved_tensors(module: nn.Module, ignored: Collection[str] = ()) -> dict[str, Tensor]:
    """Parameters, or their shards, and persistent buffers. Other buffers are a rank's caches."""
    buffers = (
        (name, buffer) for name, buffer, is_saved in _private.named_buffers(module) if is_saved
    )
    found: dict[Tensor, str] = {}
    for name, tensor in (*named_parameters(module).items(), *buffers):
        # DDP knows a parameter of the outermost module as ".name".
        if tensor.layout == torch.strided and name not in ignored and f".{name}" not in ignored:
            found.setdefault(tensor, name)
    return {name: local(tensor).detach() for tensor, name in found.items()}


def equalize(tensors: Mapping[str, Tensor], transport: Transport, *, average: bool) -> None:
    """Give all ranks the mean, or the first rank's, of those that differ. Only they are sent."""
    if not tensors:
        return
    sizes = torch.tensor([each.numel() for each in tensors.values()], device=transport.device)
    sums = torch.stack([_checksum(each).to(transport.device) for each in tensors.values()])
    extremes = torch.stack([sizes, sums, ~sizes, ~sums])  # the maximum of ~x is ~ of x's minimum
    transport.start_reduce(extremes, dist.ReduceOp.MAX).wait()
    unlike_sizes, unlike_values = (extremes[:2] != ~extremes[2:]).tolist()
    if any(unlike_sizes):
        raise ValueError(
            f"{list(tensors)[unlike_sizes.index(True)]!r} has different sizes on different ranks, "
            "so they cannot hold the same model. If it is a cache, register it with "
            "`persistent=False`."
        )
    kinds: dict[torch.dtype, list[Tensor]] = {}
    for tensor, differs in zip(tensors.values(), unlike_values, strict=True):
        if differs:
            kinds.setdefault(as_real(tensor).dtype, []).append(as_real(tensor))
    for dtype, alike in kinds.items():  # in one message, since BatchNorm has many small ones
        flat = torch.cat([each.flatten().to(transport.device) for each in alike])
        if average and dtype.is_floating_point:
            flat = flat.to(torch.promote_types(dtype, torch.float32))
            adopt_mean([flat], transport)
        else:
            transport.broadcast(flat.view(torch.uint8))
        for tensor, part in zip(alike, flat.split([each.numel() for each in alike]), strict=True):
            tensor.copy_(part.view_as(tensor))


def adopt_mean(tensors: Sequence[Tensor], transport: Transport) -> None:
    """Replace each tensor with the ranks' mean."""
    for tensor in tensors:
        total = (tensor / transport.world_size).to(transport.device).contiguous()
        transport.start_reduce(total).wait()
        tensor.copy_(total)


class _Shard(NamedTuple):
    """A DTensor without its mesh, whose process groups mean nothing to another process."""

    values: Tensor
    layout: dict[str, Any]


def first_ranks(value: Any, transport: Transport, mesh: Any = None) -> Any:
    """The first rank's ``value`` on the host, as a run that resumed from a file would find it.

    Its DTensors arrive as this rank's, on ``mesh``.
    """
    file = io.BytesIO()
    if transport.rank == 0:
        torch.save(apply_to_collection(value, Tensor, _without_mesh) if mesh else value, file)
    size = transport.broadcast(torch.tensor([file.tell()], device=transport.device))
    data = (
        np.frombuffer(file.getbuffer(), np.uint8) if file.tell() else np.empty(int(size), np.uint8)
    )
    for chunk in torch.from_numpy(data).split(4 * _CHUNK):
        chunk.copy_(transport.broadcast(chunk.to(transport.device)))
    if transport.rank == 0:
        return value
    value = torch.load(io.BytesIO(data.data), map_location="cpu", weights_only=False)
    return apply_to_collection(value, _Shard, _on_mesh, mesh) if mesh else value


def all_ranks(value: Any, transport: Transport) -> list[Any]:
    """Every rank's small ``value``, which may hold tensors."""
    torch.save(value, file := io.BytesIO())
    own = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    data, lengths = transport.gather(own.to(transport.device))
    files = (io.BytesIO(part.numpy().tobytes()) for part in data.cpu().split(lengths))
    return [torch.load(each, map_location="cpu", weights_only=False) for each in files]


def _without_mesh(tensor: Any) -> Tensor | _Shard:
    if not is_dtensor(tensor):
        plain: Tensor = tensor
        return plain
    layout = {"placements": tensor.placements, "shape": tensor.shape, "stride": tensor.stride()}
    return _Shard(local(tensor), layout)


def _on_mesh(shard: _Shard, mesh: Any) -> Tensor:
    from torch.distributed.tensor import DTensor  # slow to import, unless a model is sharded

    return DTensor.from_local(shard.values, mesh, **shard.layout)


def _checksum(tensor: Tensor) -> Tensor:
    """Of the bits and their order. Integers wrap alike on any device, as floats would not."""
    bits = as_real(tensor).flatten().contiguous()
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for chunk in bits.view(_INTEGERS[bits.element_size()]).split(_CHUNK):
        odd_numbers = torch.arange(1, 2 * len(chunk) + 1, 2, device=tensor.device)
        total = 31 * total + odd_numbers.mul_(chunk).sum()
    return total
