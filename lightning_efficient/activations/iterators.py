"""Keeping a rehearsal from iterators, because nothing can put back what it would draw."""

import io
from collections.abc import Iterator
from typing import Any, NoReturn


class NeedsIterator(BaseException):
    """Ends a rehearsal. It is no ``Exception``, so that the step cannot take it for its own."""


def withheld(value: Any, is_argument: bool) -> Any:
    """A stand-in for an iterator, or else ``value``. A file that a model holds is a log."""
    if isinstance(value, Iterator) and (is_argument or not isinstance(value, io.IOBase)):
        return _Withheld(type(value))
    return value


class _Withheld:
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
