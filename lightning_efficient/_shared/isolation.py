"""Keeping a rehearsal from older tensors, from DDP and loggers, and from the other ranks.

Ranks meet new batches, errors and a lack of memory at different times, so a rehearsal that
communicated would have to be agreed on before every batch, and could not be left half way.
"""

import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient._compat import torch_ops, torch_wrappers
from lightning_efficient._compat.fsdp import is_dtensor
from lightning_efficient._compat.patches import Patches
from lightning_efficient._compat.torch_ops import name_of
from lightning_efficient._shared.rewind import run_to_the_end
from lightning_efficient._shared.tensors import is_plain, tensors_in

_STARTS_COLLECTIVE = re.compile("reduce|gather|scatter|broadcast|to_?all|barrier|send|recv")
_COPYING_COLLECTIVES = frozenset(
    {"allgather_", "_allgather_base_", "reduce_scatter_", "_reduce_scatter_base_", "alltoall_"}
)


@contextmanager
def without_other_ranks() -> Iterator[None]:
    """Answer collectives locally, and undo what is written to older tensors."""
    with IsolationMode().undoing_writes():
        yield


@contextmanager
def before_collectives(listener: Callable[[], None]) -> Iterator[None]:
    """Call ``listener``, which may raise, when this thread is about to start one on any group."""
    patches, thread = Patches(), threading.get_ident()
    look_up = dist.ProcessGroup.__getattribute__

    def watch(group: Any, name: str) -> Any:
        if _STARTS_COLLECTIVE.search(name) and threading.get_ident() == thread:
            listener()
        return look_up(group, name)

    try:
        patches.replace(dist.ProcessGroup, "__getattribute__", watch)
        yield
    finally:
        patches.restore()


class IsolationMode(torch_ops.DispatchMode):
    """Backs older tensors up just before they are overwritten, and answers collectives locally.

    Attributes:
        has_communicated: Whether it has met a collective that moves no weights of FSDP2's.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._covered: set[int] = set()  # addresses of memory that is new or backed up
        self._backups: list[tuple[UntypedStorage, UntypedStorage]] = []
        self._backs_up, self.has_communicated = True, False

    def has_written(self, tensor: Tensor) -> bool:
        """Whether an operator has changed this older tensor."""
        own = _storages(tensor)
        return any(storage.data_ptr() in own for storage, _ in self._backups)

    @contextmanager
    def undoing_writes(self) -> Iterator[None]:
        try:
            with self:
                yield
        finally:
            run_to_the_end(self._undo)

    def _undo(self) -> None:
        for storage, backup in self._backups:
            if storage.nbytes() == backup.nbytes():
                storage.copy_(backup)

    @contextmanager
    def without_backups(self) -> Iterator[None]:
        """For code that is known to write only to the rehearsal's own tensors."""
        before, self._backs_up = self._backs_up, False
        try:
            yield
        finally:
            self._backs_up = before

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        if types and any(map(is_dtensor, tensors_in(args))):
            return NotImplemented  # it comes back as collectives, and operators on the shards
        self.has_communicated |= self._backs_up and name.startswith(("c10d::", "_c10d_"))
        if name.startswith("_c10d_functional"):
            return _answer_functional(name.partition("::")[2], args)
        if name.startswith("c10d::"):
            self._back_up(args[0])
            return _answer_locally(name.partition("::")[2], args)
        self._back_up(torch_ops.written_arguments(func, args, kwargs))
        if name.endswith("batch_norm"):  # their schemas omit these writes
            self._back_up(args[3:5])
        given = set(_storages((args, *kwargs.values())))
        result = func(*args, **kwargs)
        self._covered |= _storages(result).keys() - given
        return result

    def _back_up(self, written: Any) -> None:
        for address, storage in _storages(written).items():
            if self._backs_up and address not in self._covered:
                self._backups.append((storage, UntypedStorage(storage.nbytes()).copy_(storage)))
                self._covered.add(address)


def _storages(value: Any) -> dict[int, UntypedStorage]:
    storages = (tensor.untyped_storage() for tensor in tensors_in(value) if is_plain(tensor))
    return {storage.data_ptr(): storage for storage in storages}


def _answer_locally(collective: str, args: Sequence[Any]) -> Any:
    """Pretend that the other ranks hold what this one does. Only the sizes need to be right."""
    if collective == "barrier":
        return torch_wrappers.finished_work()
    if collective in _COPYING_COLLECTIVES:
        for target in tensors_in(args[0]):
            fill_by_repeating(target, next(tensors_in(args[1])))
    elif collective == "scatter_":  # gloo's stand-in for the backward pass of a gather
        for target in tensors_in(args[0]):
            target.zero_()
    elif collective != "allreduce_":
        _refuse(collective)
    return args[0], torch_wrappers.finished_work()


def _answer_functional(collective: str, args: Sequence[Any]) -> Any:
    """The same for those that return a new tensor, on which a DTensor's methods rest."""
    if collective in ("wait_tensor", "_wrap_tensor_autograd"):
        return args[0]
    if collective == "all_reduce":
        return args[0].clone()
    if collective == "all_gather_into_tensor":
        return torch.cat([args[0]] * args[1])
    if collective != "reduce_scatter_tensor":
        _refuse(collective)
    return args[0].chunk(args[2])[0].clone()


def _refuse(collective: str) -> NoReturn:
    raise ValueError(
        f"The training step runs the collective `{collective}`, which a rank cannot rehearse "
        "alone while it plans. Move it to another hook, or choose `modules` without a "
        "`memory_budget`."
    )


def fill_by_repeating(target: Tensor, source: Tensor) -> None:
    """Without a temporary of the target's size, which may be that of a block's weights."""
    if not source.numel():
        return
    flat, source = target.reshape(-1), source.flatten()
    rows, rest = divmod(len(flat), len(source))
    if source.untyped_storage() is flat.untyped_storage():  # as in FSDP2's all-gather
        for row in flat[: len(flat) - rest].split(len(source)):
            row.copy_(source[: len(row)])
    else:
        flat[: len(flat) - rest].view(rows, len(source)).copy_(source)
    flat[len(flat) - rest :].copy_(source[:rest])
    if not target.is_contiguous():
        target.copy_(flat.view_as(target))


@contextmanager
def hidden_from_wrappers(model: nn.Module) -> Iterator[None]:
    """Keep DDP, Fabric and Lightning's loggers from noticing the step."""
    patches = Patches()
    try:
        # On the class, because the step may call a wrapper that it alone knows.
        patches.replace(DistributedDataParallel, "forward", _forward_without_reducer)
        for wrappers in torch_wrappers.fabric_wrappers():
            patches.replace(wrappers, torch_wrappers.IN_FABRIC_BACKWARD, True)
        if utilities := sys.modules.get("lightning_utilities.core.rank_zero"):
            patches.replace(utilities.rank_zero_only, "rank", 1)  # whose loggers do nothing
        for module in filter(torch_wrappers.is_lightning_module, model.modules()):
            patches.replace(module, "log", lambda *args, **kwargs: None)
        yield
    finally:
        patches.restore()


def _forward_without_reducer(ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    if ddp.device_ids and (args or kwargs):
        (args,), (kwargs,) = ddp.to_kwargs(args, kwargs, ddp.device_ids[0])
    return ddp.module(*args, **kwargs)
