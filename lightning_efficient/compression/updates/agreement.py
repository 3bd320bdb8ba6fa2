"""Making the ranks agree on what is not exchanged: buffers, and the state of optimizers."""

import io
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_efficient._compat import torch_ops, torch_wrappers
from lightning_efficient._compat.fsdp import held_gradients, is_dtensor, local
from lightning_efficient._shared.gradients import gradient_values
from lightning_efficient._shared.peers import Peers
from lightning_efficient._shared.sharding import named_parameters
from lightning_efficient.compression.parameters import as_real

_CHUNK = 1 << 20  # entries, which bounds the temporaries
_SMALL = 256  # entries, of a tensor that is not worth a message of its own
# No entry is read as 64 bits, whose signs would cancel in pairs when a checksum wraps.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def saved_tensors(module: nn.Module, ignored: Collection[str] = ()) -> dict[str, Tensor]:
    """Parameters, or their shards, and persistent buffers. Other buffers are a rank's caches."""
    buffers = (
        (name, buffer)
        for name, buffer, is_saved in torch_wrappers.named_buffers(module)
        if is_saved
    )
    found: dict[Tensor, str] = {}
    for name, tensor in (*named_parameters(module).items(), *buffers):
        # DDP knows a parameter of the outermost module as ".name".
        if tensor.layout == torch.strided and name not in ignored and f".{name}" not in ignored:
            found.setdefault(tensor, name)
    return {name: local(tensor).detach() for tensor, name in found.items()}


def whole_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Those of them that no rank holds as a shard, such as BatchNorm's statistics."""
    sharded = {name for name, each in named_parameters(module).items() if is_dtensor(each)}
    return saved_tensors(module, sharded)


def equalize(tensors: Mapping[str, Tensor], peers: Peers, *, average: bool) -> None:
    """Give all ranks the mean, or the first rank's, of those that differ. Only they are sent."""
    if not tensors:
        return
    sizes = torch.tensor([each.numel() for each in tensors.values()], device=peers.device)
    sums = torch.stack([_checksum(each).to(peers.device) for each in tensors.values()])
    extremes = torch.stack([sizes, sums, ~sizes, ~sums])  # the maximum of ~x is ~ of x's minimum
    peers.max(extremes)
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
        flat = torch.cat([each.flatten().to(peers.device) for each in alike])
        if average and dtype.is_floating_point:
            flat = flat.to(torch.promote_types(dtype, torch.float32))
            adopt_mean([flat], peers)
        else:
            peers.broadcast(flat.view(torch.uint8))
        for tensor, part in zip(alike, flat.split([each.numel() for each in alike]), strict=True):
            tensor.copy_(part.view_as(tensor))


def adopt_mean(tensors: Sequence[Tensor], peers: Peers) -> None:
    """Replace each tensor with the ranks' mean."""
    for tensor in tensors:
        _in_chunks(tensor, peers.device, peers.mean)


def adopt_states(stateful: Sequence[Any], peers: Peers, mesh: Any = None) -> None:
    """Load the first rank's ``state_dict`` into each, as a run that resumed from a file would."""
    for each in stateful:
        state = _first_ranks(each.state_dict(), peers, mesh)
        if peers.rank:
            each.load_state_dict(state)


def adopt_scaler(scaler: Any, module: nn.Module, peers: Peers) -> None:
    """Go on with the first rank's loss scale."""
    scale = scaler.get_scale()
    adopt_states([scaler], peers)
    if scale and not hasattr(scaler, "gradient_scale"):
        # A GradScaler takes the gradients of an open window to carry its present scale.
        gradients = gradient_values(named_parameters(module).values()) + held_gradients(module)
        torch_ops.multiply_all(gradients, scaler.get_scale() / scale)


class _TensorSpec(NamedTuple):
    """A tensor without its values. A DTensor's mesh would mean nothing to another process."""

    shape: torch.Size
    dtype: torch.dtype
    layout: dict[str, Any] | None


def _first_ranks(value: Any, peers: Peers, mesh: Any) -> Any:
    """The first rank's state dict. It overwrites the tensors of this rank's ``value`` that fit.

    Its DTensors arrive as this rank's, on ``mesh``.
    """
    own: dict[tuple[Any, ...], Tensor] = {}

    def outline(path: tuple[Any, ...], leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.layout != torch.strided:
            return leaf
        layout = None
        if is_dtensor(leaf):
            sharded: Any = leaf
            layout = {
                "placements": sharded.placements,
                "shape": leaf.shape,
                "stride": leaf.stride(),
            }
        elif type(leaf) is not Tensor or leaf.numel() <= _SMALL:
            return leaf
        own[path] = local(leaf).detach()
        return _TensorSpec(own[path].shape, leaf.dtype, layout)

    def fill(path: tuple[Any, ...], leaf: Any) -> Any:
        if not isinstance(leaf, _TensorSpec):
            return leaf
        tensor = own.get(path)
        if tensor is None or (tensor.shape, tensor.dtype) != leaf[:2]:
            tensor = torch.empty(leaf.shape, dtype=leaf.dtype)
        _in_chunks(tensor, peers.device, lambda c: peers.broadcast(c.view(torch.uint8)))
        return tensor if leaf.layout is None else _on_mesh(tensor, mesh, leaf.layout)

    filled = _map(fill, _first_ranks_object(_map(outline, value), peers))
    return filled if peers.rank else value


def all_ranks(value: Any, peers: Peers) -> list[Any]:
    """Every rank's small ``value``, which may hold tensors."""
    torch.save(value, file := io.BytesIO())
    own = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    data, lengths = peers.concatenate(own.to(peers.device))
    files = (io.BytesIO(part.numpy().tobytes()) for part in data.cpu().split(lengths))
    return [torch.load(each, map_location="cpu", weights_only=False) for each in files]


def _first_ranks_object(value: Any, peers: Peers) -> Any:
    file = io.BytesIO()
    if peers.rank == 0:
        torch.save(value, file)
    size = peers.broadcast(torch.tensor([file.tell()], device=peers.device))
    data = (
        np.frombuffer(file.getbuffer(), np.uint8) if file.tell() else np.empty(int(size), np.uint8)
    )
    _in_chunks(torch.from_numpy(data), peers.device, peers.broadcast)
    if peers.rank == 0:
        return value
    return torch.load(io.BytesIO(data.data), map_location="cpu", weights_only=False)


def _map(change: Callable[..., Any], value: Any, path: tuple[Any, ...] = ()) -> Any:
    """Call ``change(path, leaf)`` for all that plain containers hold."""
    if type(value) is dict:
        return {key: _map(change, each, (*path, key)) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map(change, each, (*path, i)) for i, each in enumerate(value))
    return change(path, value)


def _in_chunks(tensor: Tensor, device: torch.device, change: Callable[[Tensor], object]) -> None:
    """Have a collective change a tensor in place, wherever and however that is stored."""
    flat = as_real(tensor).contiguous().view(-1)
    for chunk in flat.split(_CHUNK) if len(flat) else ():
        change(moved := chunk.to(device))
        chunk.copy_(moved)
    if not tensor.is_contiguous():
        as_real(tensor).copy_(flat.view(as_real(tensor).shape))


def _on_mesh(shard: Tensor, mesh: Any, layout: dict[str, Any]) -> Tensor:
    from torch.distributed.tensor import DTensor  # slow to import, unless a model is sharded

    return DTensor.from_local(shard, mesh, **layout)


def _checksum(tensor: Tensor) -> Tensor:
    """Of the bits and their order. Integers wrap alike on any device, as floats would not."""
    flat = as_real(tensor).flatten().contiguous()
    bits = flat.view(_INTEGERS[flat.element_size()])
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    # One for all chunks. New ones would fragment the heap, by tens of MiB.
    scratch = total.new_empty(min(len(bits), _CHUNK))
    for chunk in bits.split(_CHUNK):
        total = 31 * total + scratch[: len(chunk)].copy_(chunk).cumsum_(0).sum()
    return total
