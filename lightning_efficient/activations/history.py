"""What one call of a block leaves to the next, so that the next has less to record."""

from collections.abc import Hashable
from itertools import chain, filterfalse
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_efficient import _private
from lightning_efficient._structures import Contents, contents_of, set_contents

# Above this many elements, a frozen parameter is taken for a weight until it is seen to change.
_LARGE = 2**20


class Containers:
    """The contents of many dicts, lists and sets. Comparing them all takes no Python loop."""

    def __init__(self, containers: list[Any]) -> None:
        self._containers = containers
        self._empty, self._filled = (
            list(filterfalse(None, containers)),
            list(filter(None, containers)),
        )
        self._lengths = list(map(len, self._filled))
        self._views = [each.values() for each in self._filled if isinstance(each, dict)]
        # A module's attributes are many, and if their values are the same, so are their names.
        self._views += [each for each in self._filled if not _is_of_module(each)]
        self._parts = list(chain.from_iterable(self._views))
        self._contents: list[Contents | None] = list(map(contents_of, self._filled))

    def is_unchanged(self) -> bool:
        """Whether each container holds the very same objects as it did."""
        if any(self._empty) or self._lengths != list(map(len, self._filled)):
            return False
        return all(map(is_, self._parts, chain.from_iterable(self._views)))

    def present(self) -> "Containers":
        """The same containers as they are now."""
        return self if self.is_unchanged() else Containers(self._containers)

    def restore(self) -> None:
        """Put the recorded contents back."""
        if not self.is_unchanged():
            recorded = dict(zip(map(id, self._filled), self._contents, strict=True))
            for container in filter(lambda each: each or id(each) in recorded, self._containers):
                refill(container, recorded.get(id(container)) or {})


def _is_of_module(container: Any) -> bool:
    return type(container) is dict and _private.SUBMODULES in container


def refill(structure: Any, wanted: Contents) -> Contents:
    """Give a structure these contents, unless it has them, and return what it had."""
    found = contents_of(structure) or {}
    if not (all(map(is_, found.values(), wanted.values())) and found.keys() == wanted.keys()):
        set_contents(structure, wanted)
    return found


class Walk(NamedTuple):
    """All that was found in a block without state of its own, which holds until something moves."""

    containers: Containers
    weights: list[Tensor]
    seen: dict[int, Any]


class History:
    """The tensors that a block is known to change in place, and the last walk through it."""

    def __init__(self) -> None:
        self.walk: Walk | None = None
        self._calls = 0
        self._written: set[Hashable] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"walk": None}

    @property
    def is_first_call(self) -> bool:
        """Whether nothing is known yet."""
        return not self._calls

    @property
    def written_count(self) -> int:
        """How many tensors the block is known to change."""
        return len(self._written)

    def is_written(self, place: Hashable) -> bool:
        """Whether an earlier call changed the tensor in this place."""
        return place in self._written

    def needs_trial_copy(self, tensor: Tensor) -> bool:
        """Whether to copy a tensor in case the next call changes it."""
        return not (self._calls or (type(tensor) is nn.Parameter and tensor.numel() > _LARGE))

    def needs_checksum(self, tensor: Tensor) -> bool:
        """Comparing checksums waits for an accelerator, so its frozen weights are spot-checked."""
        if type(tensor) is not nn.Parameter or tensor.is_cpu:
            return True
        return self._calls < 4 or self._calls.bit_count() == 1

    def note_call(self, written: set[Hashable]) -> None:
        """Count a call, which changed the tensors in these places."""
        self._calls += 1
        self._written |= written
