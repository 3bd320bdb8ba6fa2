"""Running a step that leaves no mark on the model, the batch, the random state or other ranks."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_efficient import _private
from lightning_efficient._patches import Patches
from lightning_efficient._structures import leaves
from lightning_efficient.activations.operators import name_of
from lightning_efficient.activations.snapshot import Snapshot
from lightning_efficient.activations.tensors import is_plain, tensors_in

_COPYING_COLLECTIVES = frozenset(
    {"allgather_", "_allgather_base_", "reduce_scatter_", "_reduce_scatter_base_", "alltoall_"}
)


class Observer(_private.DispatchMode):
    """Sees every operator of a rehearsal, and is told of its backward pass."""

    def note_gradient_read(self) -> None:
        """The forward pass has looked at a parameter's ``.grad``."""

    def note_output(self, tensor: Tensor) -> None:
        """The step has returned this beside its loss."""

    def start_backward(self) -> None:
        """The forward pass has ended."""

    def note_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        """A parameter's gradient is complete, and about to be freed."""


def probe_step(
    model: nn.Module,
    step: Callable[..., Any],
    mode: Observer,
    batch: Sequence[Any] = (),
    others: Sequence[Any] = (),
) -> None:
    """Compute ``step(*batch)`` and its gradients inside ``mode``, as if it had never happened.

    The step returns its loss, or a mapping with it, which lives through the backward pass as it
    does in Lightning. ``others`` are further objects that the step may change.
    """
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with (
        torch.enable_grad(),
        Snapshot([model, *others], batch, None).rewound("the step") as own_batch,
        _weights_restored(model),
        _alone(model),
        # Compiled code hides its tensors, and would be compiled again for each trial.
        torch.compiler.set_stance("force_eager"),
        _Guard().undoing_writes(),
        mode,
    ):
        with _watching_gradients(mode):
            output = step(*own_batch)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not (isinstance(loss, Tensor) and loss.requires_grad and trainable):
            return
        for leaf in leaves(output):
            if isinstance(leaf, Tensor) and leaf is not loss:
                mode.note_output(leaf)
        with ExitStack() as hooks:
            for parameter in trainable:
                drop = functools.partial(_drop_gradient, mode, parameter)
                hooks.enter_context(parameter.register_hook(drop))
            mode.start_backward()
            # Unlike `backward`, this neither touches `.grad` nor wakes DDP's reducer.
            torch.autograd.grad(loss, trainable, allow_unused=True)


@contextmanager
def _watching_gradients(mode: Observer) -> Iterator[None]:
    attribute: Any = inspect.getattr_static(nn.Parameter, "grad")

    def read(parameter: Tensor) -> Any:
        mode.note_gradient_read()
        return attribute.__get__(parameter)

    patches = Patches()
    patches.replace(nn.Parameter, "grad", property(read, attribute.__set__, attribute.__delete__))
    try:
        yield
    finally:
        patches.restore()


def _drop_gradient(mode: Observer, parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
    """Free each at once, or a rehearsal would hold a second set beside those in ``.grad``."""
    if gradient is None:
        return None
    mode.note_gradient(parameter, gradient)
    with _private.without_dispatch_modes():
        return gradient.new_zeros(()).expand_as(gradient) if is_plain(gradient) else gradient


@contextmanager
def without_other_ranks() -> Iterator[None]:
    """Answer collectives locally, and undo what is written to older tensors."""
    with _Guard().undoing_writes():
        yield


@contextmanager
def _weights_restored(model: nn.Module) -> Iterator[None]:
    """Undo assignments to ``.data`` and ``.grad``, which no operator shows."""
    before = [(parameter, parameter.data, parameter.grad) for parameter in model.parameters()]
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        for parameter, data, gradient in before:
            if is_plain(data) and not parameter.is_set_to(data):
                parameter.data = data
            if parameter.grad is not gradient:
                parameter.grad = gradient


@contextmanager
def _alone(model: nn.Module) -> Iterator[None]:
    """Keep DDP, Fabric and Lightning's loggers from noticing the step."""
    patches = Patches()
    try:
        # On the class, because the step may call a wrapper that it alone knows.
        patches.replace(DistributedDataParallel, "forward", _forward_without_reducer)
        for wrappers in _private.fabric_wrappers():
            patches.replace(wrappers, _private.IN_FABRIC_BACKWARD, True)
        for module in filter(_private.is_lightning_module, model.modules()):
            patches.replace(module, "log", lambda *args, **kwargs: None)
        yield
    finally:
        patches.restore()


def _forward_without_reducer(ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    if ddp.device_ids and (args or kwargs):
        (args,), (kwargs,) = ddp.to_kwargs(args, kwargs, ddp.device_ids[0])
    return ddp.module(*args, **kwargs)


class _Guard(_private.DispatchMode):
    """Backs older tensors up just before they are overwritten, and answers collectives locally."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._covered: set[int] = set()  # addresses of memory that is new or backed up
        self._backups: list[tuple[UntypedStorage, UntypedStorage]] = []

    @contextmanager
    def undoing_writes(self) -> Iterator[None]:
        try:
            with self:
                yield
        finally:
            for storage, backup in self._backups:
                if storage.nbytes() == backup.nbytes():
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
        if name.endswith("batch_norm"):  # their schemas omit these writes
            self._back_up(args[3:5])
        given = set(_storages((args, *kwargs.values())))
        result = func(*args, **kwargs)
        self._covered |= _storages(result).keys() - given
        return result

    def _back_up(self, written: Any) -> None:
        for address, storage in _storages(written).items():
            if address not in self._covered:
                self._covered.add(address)
                self._backups.append((storage, UntypedStorage(storage.nbytes()).copy_(storage)))


def _storages(value: Any) -> dict[int, UntypedStorage]:
    storages = (tensor.untyped_storage() for tensor in tensors_in(value) if is_plain(tensor))
    return {storage.data_ptr(): storage for storage in storages}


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
