"""What one call of a block leaves to the next, so that the next has less to record."""

from itertools import chain, filterfalse
from operator import attrgetter, is_
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from lightning_efficient._compat import torch_ops, torch_wrappers
from lightning_efficient._shared.trees import Contents, contents_of, set_contents

# Above this many elements, a frozen parameter is taken for a weight until it is seen to change.
_LARGE = 2**20
_FIRST_CALLS = 3

_requires_grad = attrgetter("requires_grad")

Place: TypeAlias = tuple[str, int]
"""A tensor's description, and how many before it in the block have the same one."""


class Containers:
    """The contents of many dicts, lists and sets. Comparing them all takes no Python loop."""

    def __init__(self, containers: list[Any]) -> None:
        self._containers = containers
        self._empty = list(filterfalse(None, containers))
        self._filled = list(filter(None, containers))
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
    return type(container) is dict and torch_wrappers.SUBMODULES in container


def refill(structure: Any, wanted: Contents) -> None:
    """Give a structure these contents, unless it has them."""
    found = contents_of(structure) or {}
    if not (all(map(is_, found.values(), wanted.values())) and found.keys() == wanted.keys()):
        set_contents(structure, wanted)


class Walk(NamedTuple):
    """All that was found in a block without state of its own, which holds until something moves."""

    containers: Containers
    weights: list[Tensor]
    seen: dict[int, Any]


class History:
    """The tensors that a block is known to change in place, and the last walk through it."""

    def __init__(self) -> None:
        self._walk: Walk | None = None
        self._calls = 0
        self._is_mostly_frozen = False
        self._written: set[Place] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_walk": None}

    @property
    def calls(self) -> int:
        """How many have been recorded."""
        return self._calls

    @property
    def is_new(self) -> bool:
        """Whether the next call is one of the first, which can afford slow checks."""
        return self._calls < _FIRST_CALLS

    def last_walk(self) -> Walk | None:
        """What ``note_walk`` was last given, if nothing in it has been moved or frozen since."""
        walk = self._walk
        if walk and walk.containers.is_unchanged() and all(map(_requires_grad, walk.weights)):
            return walk
        return None

    def note_walk(self, walk: Walk | None) -> None:
        """Keep a walk for the next call. None is for a block with state of its own."""
        self._walk = walk

    def is_written(self, place: Place) -> bool:
        """Whether an earlier call changed the tensor in this place."""
        return place in self._written

    def needs_trial_copy(self, tensor: Tensor) -> bool:
        """Whether to copy a tensor in case the next call changes it."""
        return not (self._calls or (type(tensor) is nn.Parameter and tensor.numel() > _LARGE))

    def needs_checksum(self, tensor: Tensor) -> bool:
        """Whether to look for a write through ``.data`` in the next call."""
        return not self._is_spot_checked(tensor) or _is_due(self._calls)

    def may_have_missed(self, tensor: Tensor, version: int) -> bool:
        """Whether a write that this call has found would have gone unseen in the one before."""
        is_silent = torch_ops.version(tensor) == version
        return is_silent and self._is_spot_checked(tensor) and not _is_due(self._calls - 1)

    def note_call(self, written: set[Place], weights: list[Tensor]) -> None:
        """Count a call, which changed the tensors in these places."""
        if _is_due(self._calls):
            balance = sum(w.numel() * (1 if w.requires_grad else -1) for w in weights)
            self._is_mostly_frozen = balance < 0
        self._calls += 1
        self._written |= written

    def _is_spot_checked(self, tensor: Tensor) -> bool:
        # Comparing checksums waits for an accelerator, which would slow all fine-tuning down.
        return self._is_mostly_frozen and type(tensor) is nn.Parameter and not tensor.is_cpu


def _is_due(calls: int) -> bool:
    return calls < 4 or calls.bit_count() == 1
