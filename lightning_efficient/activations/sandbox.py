"""Running a step that leaves no mark on the model, the random state or the other ranks."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from lightning_efficient import _private
from lightning_efficient.activations.operators import name_of
from lightning_efficient.activations.state import Snapshot, is_plain
from lightning_efficient.activations.structures import tensors_in

_COPYING_COLLECTIVES = frozenset(
    {"allgather_", "_allgather_base_", "reduce_scatter_", "_reduce_scatter_base_", "alltoall_"}
)


def probe_step(
    model: nn.Module, loss: Callable[[], Tensor | None], mode: _private.DispatchMode
) -> Sequence[Tensor | None]:
    """Compute ``loss()`` and its gradients inside ``mode``, as if it had never happened.

    ``autograd.grad`` neither touches ``.grad`` nor wakes DDP's reducer.
    """
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with _sandbox(model), mode:
        value = loss()
        if value is None or not value.requires_grad:
            return ()
        return torch.autograd.grad(value, trainable, allow_unused=True)


@contextmanager
def _sandbox(model: nn.Module) -> Iterator[None]:
    parameters = list(model.parameters())
    before = [(parameter, parameter.data, parameter.grad) for parameter in parameters]
    snapshot = Snapshot(model.modules(), copy_large=False)
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    state = [*snapshot.listed, *(held.value for held in snapshot.tensors)]
    guard = _Guard([*parameters, *gradients, *state])
    accelerators = {parameter.device for parameter in parameters if not parameter.is_cpu}
    device_type = next((device.type for device in accelerators), "cpu")
    try:
        with (
            torch.random.fork_rng(list(accelerators), device_type=device_type),
            # Compiled code hides its tensors, and would be compiled again for each trial.
            torch.compiler.set_stance("force_eager"),
            snapshot.rewound(),
            guard,
        ):
            yield
    finally:
        guard.undo_writes()
        for parameter, data, gradient in before:
            if is_plain(data) and not parameter.is_set_to(data):
                parameter.data = data
            if parameter.grad is not gradient:
                parameter.grad = gradient


class _Guard(_private.DispatchMode):
    """Backs tensors up just before they are overwritten, and answers collectives locally."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        storages = (tensor.untyped_storage() for tensor in tensors if is_plain(tensor))
        self._untouched = {id(storage): storage for storage in storages}
        self._backups: list[tuple[UntypedStorage, UntypedStorage]] = []

    def undo_writes(self) -> None:
        for storage, backup in self._backups:
            storage.copy_(backup)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        if name.startswith(("c10d::", "_c10d_functional")):
            self._back_up(args[0])
            return _answer_locally(name.partition("::")[2], args)
        self._back_up(_private.written_arguments(func, args, kwargs))
        if name in ("native_batch_norm", "cudnn_batch_norm"):  # their schemas omit these writes
            self._back_up(args[3:5])
        return func(*args, **kwargs)

    def _back_up(self, written: Any) -> None:
        for tensor in filter(is_plain, tensors_in(written)):
            if (storage := self._untouched.pop(id(tensor.untyped_storage()), None)) is not None:
                self._backups.append((storage, UntypedStorage(storage.nbytes()).copy_(storage)))


def _answer_locally(collective: str, args: Sequence[Any]) -> Any:
    """Pretend that the other ranks hold what this one does. Only the sizes need to be right."""
    if collective == "barrier":
        return _private.finished_work()
    if collective in _COPYING_COLLECTIVES:
        source = next(tensors_in(args[1])).flatten()
        for target in tensors_in(args[0]):
            repeated = source.repeat(math.ceil(target.numel() / max(source.numel(), 1)))
            target.copy_(repeated[: target.numel()].view_as(target))
    elif collective == "scatter_":  # gloo's stand-in for the backward pass of a gather
        for target in tensors_in(args[0]):
            target.zero_()
    elif collective != "allreduce_":
        raise ValueError(
            f"The training step runs the collective `{collective}`, which a rank cannot rehearse "
            "alone while it plans. Move it to another hook, or choose `modules` without a "
            "`memory_budget`."
        )
    return args[0], _private.finished_work()
