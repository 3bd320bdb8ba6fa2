"""Cutting DDP's broadcast of the buffers down to those that can change a result.

Before a forward pass, DDP gives all ranks the first rank's buffers. That is idle for a buffer that
no rank has changed since, and for the statistics of a batch norm that no rank is about to read.
"""

import inspect
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient._compat import torch_wrappers
from lightning_efficient._compat.patches import Patches
from lightning_efficient._shared.context import Footprint
from lightning_efficient._shared.hooks import WeakHook
from lightning_efficient._shared.peers import Peers
from lightning_efficient.compression.gradients.buckets import TrafficMeter

_BROADCAST = "_default_broadcast_coalesced"
_STATISTICS = {"running_mean", "running_var", "num_batches_tracked"}
# Below this share of the gradients' bytes, buffers are not worth a wait for the device.
_NEGLIGIBLE = 1 / 2000


class BufferBroadcast:
    """Stands in for DDP's broadcast, whenever DDP would make one, and counts the bytes."""

    def __init__(self, ddp: DistributedDataParallel, peers: Peers, meter: TrafficMeter) -> None:
        # The reducer holds the hook's state where the garbage collector cannot see it.
        self._ddp, self._peers, self._meter = weakref.ref(ddp), peers, meter
        self._negligible_bytes = _NEGLIGIBLE * torch_wrappers.reduced_size(ddp)[1]
        self._last_sent: dict[str, Tensor] = {}
        self._norms = [_BatchNorm(each) for each in _plain_batch_norms(ddp.module)]
        self._is_on, self._is_behind, self._has_gradients = True, False, True
        self._handle = ddp.register_forward_pre_hook(WeakHook(self._note_grad_mode))
        # To undo this, it would have to hold `ddp`.
        Patches().replace(ddp, _BROADCAST, torch.compiler.disable(self._broadcast))

    def catch_up(self) -> None:
        """Send what was put off, for ranks that are about to read it without DDP. Call on all."""
        if self._is_behind and (ddp := self._ddp()) is not None:
            self._is_behind = False
            statistics = set().union(*(norm.buffer_ids() for norm in self._norms))
            with torch.no_grad():
                self._send({n: b for n, b in _buffers(ddp).items() if id(b) in statistics})

    def footprint(self) -> Footprint:
        """The copies that show a change."""
        ddp = self._ddp()
        needed = 0 if ddp is None else sum(each.nbytes for each in _buffers(ddp).values())
        existing = sum(each.nbytes for each in self._last_sent.values())
        return Footprint(needed * (needed > self._negligible_bytes), existing)

    def remove(self) -> None:
        """Let DDP send all buffers again."""
        self._is_on, self._is_behind, self._last_sent = False, False, {}
        self._handle.remove()
        while self._norms:
            self._norms.pop().handle.remove()

    def _broadcast(self, authoritative_rank: int = 0) -> None:
        ddp = self._ddp()
        assert ddp is not None
        buffers = _buffers(ddp)
        self._meter.dense_bytes += self._share_of(buffers)
        is_small = sum(each.nbytes for each in buffers.values()) <= self._negligible_bytes
        # Under `join` the source changes, and so each rank must always have the latest.
        if is_small or not self._is_on or authoritative_rank or torch_wrappers.is_joining(ddp):
            self._last_sent, self._is_behind = {}, False
            self._send(buffers, authoritative_rank)
            return
        # After a forward pass without gradients, DDP will not broadcast before the next.
        norms = self._norms if self._has_gradients else ()
        unread = set().union(*(norm.buffer_ids() for norm in norms if norm.may_wait()))
        read = {name: each for name, each in buffers.items() if id(each) not in unread}
        unchanged = self._unchanged(read)
        own = [name in read for name in buffers] + [name not in unchanged for name in buffers]
        is_read, has_changed = self._peers.any(own).view(2, -1).tolist()
        flags = zip(buffers.items(), is_read, has_changed, strict=True)
        due = dict(item for item, *both in flags if all(both))
        self._send(due)
        self._is_behind = not all(is_read)
        self._last_sent = {name: each for name, each in self._last_sent.items() if name in read}
        with torch.inference_mode(False):
            self._last_sent |= {name: each.detach().clone() for name, each in due.items()}

    def _note_grad_mode(self) -> None:
        self._has_gradients = torch.is_grad_enabled()

    def _unchanged(self, buffers: dict[str, Tensor]) -> set[str]:
        """By value: neither a write through ``.data`` nor batch norm's kernel leaves a trace."""
        same = {
            name: (buffer == last).all().to(self._peers.device)
            for name, buffer in buffers.items()
            if (last := self._last_sent.get(name)) is not None
            and (last.shape, last.dtype, last.device) == (buffer.shape, buffer.dtype, buffer.device)
        }
        flags = torch.stack([*same.values()]).tolist() if same else []
        return {name for name, flag in zip(same, flags, strict=True) if flag}

    def _send(self, buffers: dict[str, Tensor], source: int = 0) -> None:
        if buffers:
            self._peers.count(self._share_of(buffers))
            broadcast = getattr(DistributedDataParallel, _BROADCAST)
            broadcast(self._ddp(), [*buffers.values()], authoritative_rank=source)

    def _share_of(self, buffers: dict[str, Tensor]) -> int:
        """All ranks count equal shares of a broadcast."""
        return sum(map(self._peers.dense_bytes, buffers.values())) // 2


class _BatchNorm:
    """In training mode it writes its statistics, but its output does not depend on them."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._switches_mode, self._was_training = module, False, False
        self.handle = module.register_forward_pre_hook(WeakHook(self._note_mode))

    def buffer_ids(self) -> set[int]:
        return set(map(id, self._module.buffers(recurse=False)))

    def may_wait(self) -> bool:
        """Whether the coming forward pass will leave the statistics unread."""
        self._was_training = self._module.training
        return self._was_training and not self._switches_mode

    def _note_mode(self) -> None:
        """A forward pass may itself call ``eval()``, say for a teacher's predictions."""
        is_training_pass = self._was_training and torch_wrappers.running_ddp() is not None
        self._switches_mode |= is_training_pass and not self._module.training


def _buffers(ddp: DistributedDataParallel) -> dict[str, Tensor]:
    named = ddp.module.named_buffers()
    return {name: each for name, each in named if name not in ddp.parameters_to_ignore}


def _plain_batch_norms(model: nn.Module) -> list[nn.Module]:
    """None, if any code but torch's layers names their statistics, as in batch renormalization."""
    norms = [each for each in model.modules() if torch_wrappers.is_batch_norm(each)]
    classes = {base for each in model.modules() for base in type(each).__mro__} if norms else ()
    for kind in classes:
        if not kind.__module__.startswith("torch.nn.modules."):
            methods = map(inspect.unwrap, filter(inspect.isfunction, vars(kind).values()))
            codes = (each.__code__ for each in methods if inspect.isfunction(each))
            if any(_STATISTICS.intersection(_names_in(code)) for code in codes):
                return []
    return norms


def _names_in(code: CodeType) -> Iterator[Any]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, CodeType) else (constant,)
