"""Running a step as if it had never happened."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from lightning_efficient._shared.isolation import IsolationMode, hidden_from_wrappers
from lightning_efficient._shared.local_fsdp import LocalFSDP
from lightning_efficient._shared.rewind import Snapshot, run_to_the_end
from lightning_efficient._shared.surroundings import surroundings_rewound
from lightning_efficient._shared.tensors import is_plain


@contextmanager
def rehearsing(
    owners: Sequence[Any], arguments: Sequence[Any], isolation: IsolationMode, shards: LocalFSDP
) -> Iterator[list[Any]]:
    """Yield stand-ins for the arguments, and discard all that happens inside.

    ``owners`` are the model, and then any other objects that the step may change.
    """
    with (
        shards.standing_in(),
        Snapshot(owners, arguments, replace=_iterator_stand_in).rewound() as stand_ins,
        _weights_restored(owners[0]),
        surroundings_rewound(owners[0], _iterator_stand_in),
        hidden_from_wrappers(owners[0]),
        # Compiled code hides its tensors, and would be compiled again for each trial.
        torch.compiler.set_stance("force_eager"),
        isolation.undoing_writes(),
    ):
        yield stand_ins


@contextmanager
def _weights_restored(model: nn.Module) -> Iterator[None]:
    """Undo assignments to ``.data`` and ``.grad``, which no operator shows."""
    before = [(parameter, parameter.data, parameter.grad) for parameter in model.parameters()]

    def restore() -> None:
        torch.clear_autocast_cache()
        for parameter, data, gradient in before:
            if is_plain(data) and not parameter.is_set_to(data):
                parameter.data = data
            if parameter.grad is not gradient:
                parameter.grad = gradient

    torch.clear_autocast_cache()
    try:
        yield
    finally:
        run_to_the_end(restore)


class NeedsIterator(BaseException):
    """Ends a rehearsal. It is no ``Exception``, so that the step cannot take it for its own."""


def _iterator_stand_in(value: Any, is_argument: bool) -> Any:
    """Nothing could put back what a rehearsal drew. A file that a model holds is only a log."""
    if isinstance(value, Iterator) and (is_argument or not isinstance(value, io.IOBase)):
        return _IteratorStandIn(type(value))
    return value


class _IteratorStandIn:
    """Passes for an iterator until it is used."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # libraries probe for these
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: Any) -> NoReturn:
        raise NeedsIterator(self._kind.__name__)

    __iter__ = __next__ = __len__ = __enter__ = __exit__ = _refuse
