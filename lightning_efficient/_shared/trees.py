"""Looking into the containers and objects that hold arguments, attributes and batches.

torch's pytree takes any class that nobody has registered for a leaf, dict subclasses and
dataclasses too, and cannot change a structure in place. Here a structure is anything whose state
is all in its items, its ``__dict__`` and its slots.
"""

import functools
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from itertools import chain, filterfalse
from operator import is_
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from lightning_efficient._compat import torch_wrappers

Contents: TypeAlias = dict[Any, Any]
"""A structure's parts, by key, position, attribute name or slot."""

ATOMS = frozenset({type(None), bool, int, float, str})

_CONTAINERS = (OrderedDict, defaultdict, dict, list, deque, set, tuple)
_LOCKS = frozenset({type(threading.Lock()), type(threading.RLock())})
# Objects of these packages run the training. Turning back their state would derail it.
_MACHINERY = (
    *("torch.distributed.", "torch.optim.", "torch.utils.", "torch.cuda.", "torch._"),
    *("lightning.", "pytorch_lightning.", "lightning_fabric."),
    *("lightning_efficient.activations.", "lightning_efficient.compression."),
    "lightning_efficient.accumulation.splitting.",
    *("threading.", "multiprocessing.", "logging.", "enum."),
)


class _ClassLayout(NamedTuple):
    base: Any  # its methods are used, because a subclass may forbid or redefine changes
    has_attributes: bool
    slots: tuple[Any, ...]


def contents_of(value: Any) -> Contents | None:
    """A shallow copy of the parts of a structure. None for anything else."""
    if type(value) is dict:
        return value.copy()
    kind: type = type(value)
    if (layout := _layout(kind)) is None:
        return None
    base, has_attributes, slots = layout
    if base in _CONTAINERS:
        is_mapping = issubclass(base, dict)
        contents = dict(base.items(value) if is_mapping else enumerate(base.__iter__(value)))
    else:
        contents = vars(value).copy() if has_attributes else {}
    for slot in slots:
        if (part := _read(slot, value)) is not _EMPTY:
            contents[slot] = part
    return contents


def set_contents(value: Any, contents: Contents) -> None:
    """Replace the parts of a structure in place. Only ``rebuilt`` can replace a tuple's items."""
    base, has_attributes, slots = _known_layout(type(value))
    items = _items(contents, slots)
    if base not in _CONTAINERS:
        if has_attributes:
            set_contents(vars(value), items)
    elif base is not tuple:
        base.clear(value)
        if base is OrderedDict:  # its `update` calls the subclass's `__setitem__`
            for key, item in items.items():
                base.__setitem__(value, key, item)
        elif issubclass(base, dict):
            base.update(value, items)
        else:
            (base.update if base is set else base.extend)(value, items.values())
    for slot in slots:
        if slot not in contents:
            if slot.__name__ not in _FIXED and _read(slot, value) is not _EMPTY:
                slot.__delete__(value)
        elif slot is _MAXLEN:
            if contents[slot] != value.maxlen:
                deque.__init__(value, items.values(), contents[slot])
        else:
            slot.__set__(value, contents[slot])


def rebuilt(kind: type, contents: Contents) -> Any:
    """A new structure of this class with these parts. Its ``__init__`` does not run."""
    base, _, slots = _known_layout(kind)
    items = [_items(contents, slots).values()] if base is tuple else []
    value = base.__new__(kind, *items)
    set_contents(value, contents)
    return value


def leaves(value: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """Everything in ``value`` that is not itself a structure, at any depth."""
    seen, waiting = set() if seen is None else seen, [value]
    while waiting:
        if (contents := contents_of(value := waiting.pop())) is None:
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            waiting += reversed(contents.values())


def mapped(
    value: Any,
    change: Callable[[Any], Any],
    is_leaf: Callable[[Any], bool],
    known: dict[int, Any] | None = None,
) -> Any:
    """``value`` with each leaf changed, once. Structures in which nothing changes are shared."""
    known = {} if known is None else known
    if id(value) not in known:
        known[id(value)] = value  # for a structure that holds itself
        if is_leaf(value):
            known[id(value)] = change(value)
        elif not isinstance(value, Tensor | nn.Module) and (contents := contents_of(value)):
            parts = {key: mapped(part, change, is_leaf, known) for key, part in contents.items()}
            if not all(map(is_, parts.values(), contents.values())):
                known[id(value)] = rebuilt(type(value), parts)
    return known[id(value)]


def container_of(value: Any) -> Any:
    """The one dict, list, set or deque that holds all of a structure's parts, if there is one."""
    base, has_attributes, slots = _known_layout(type(value))
    if type(value) in _CONTAINERS:
        return None if base is tuple else value
    return vars(value) if has_attributes and not slots else None


def is_shared_by_threads(contents: Contents) -> bool:
    """Whether a structure has a lock, so that it is not one thread's to change."""
    return not _LOCKS.isdisjoint(map(type, contents.values()))


class ContainerSnapshot:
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

    def present(self) -> "ContainerSnapshot":
        """The same containers as they are now."""
        return self if self.is_unchanged() else ContainerSnapshot(self._containers)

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


_EMPTY = object()
_MAXLEN = vars(deque)["maxlen"]
_FIXED = "maxlen", "default_factory", "__dict__"  # these stay when a container is emptied


def _read(slot: Any, value: Any) -> Any:
    try:
        return slot.__get__(value)
    except AttributeError:
        return _EMPTY


def _items(contents: Contents, slots: tuple[Hashable, ...]) -> Contents:
    if not slots:
        return contents
    return {key: item for key, item in contents.items() if not any(key is s for s in slots)}


def _known_layout(kind: type) -> _ClassLayout:
    if (layout := _layout(kind)) is None:
        raise TypeError(f"{kind.__name__} is not a structure.")
    return layout


@functools.lru_cache(maxsize=4096)
def _layout(kind: type) -> _ClassLayout | None:
    base: Any = next(b for b in (*_CONTAINERS, SimpleNamespace, object) if issubclass(kind, b))
    if base is object and not issubclass(kind, nn.Module):
        packages = (f"{ancestor.__module__}." for ancestor in kind.__mro__)
        if any(package.startswith(_MACHINERY) for package in packages):
            return None
    if hasattr(kind, "__del__") and not issubclass(kind, nn.Module):  # it owns a resource
        return None
    try:
        if not hasattr(kind, "__del__"):
            base.__new__(kind)
    except TypeError:  # part of its state is in C
        return None
    members = [
        (name, member) for ancestor in kind.__mro__ for name, member in vars(ancestor).items()
    ]
    attributes = [member for name, member in members if name == "__dict__"][:1]
    slots = [
        member
        for name, member in members
        if isinstance(member, MemberDescriptorType) and name not in ("__dict__", "__weakref__")
    ]
    if base not in _CONTAINERS:
        return _ClassLayout(base, bool(attributes), tuple(slots)) if attributes or slots else None
    if base is deque:
        slots.append(_MAXLEN)
    # A container's attributes are one part, so that their names do not clash with its keys.
    return _ClassLayout(base, False, (*slots, *(attributes if kind is not base else ())))
