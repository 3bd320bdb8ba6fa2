"""Walking the nested containers and records in which arguments and batches arrive."""

import copy
import dataclasses
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

PLAIN_DICTS = frozenset({dict, OrderedDict, defaultdict, Counter})
PLAIN_COLLECTIONS = frozenset({list, set, deque})
ATOMS = frozenset({type(None), bool, int, float, str})


def is_cache(value: object) -> bool:
    """Key-value caches go by many argument names, but their classes all say what they are."""
    return any("Cache" in base.__name__ for base in type(value).__mro__)


def is_record(value: object) -> bool:
    """Whether the object is data to look into, rather than machinery such as a logger."""
    if isinstance(value, nn.Module | Tensor | ModuleType | type) or not hasattr(value, "__dict__"):
        return False
    return (
        isinstance(value, SimpleNamespace | UserDict | UserList)
        or dataclasses.is_dataclass(value)
        or is_cache(value)
        or any(isinstance(field, Tensor) for field in vars(value).values())
    )


def map_leaves(
    value: Any, change: Callable[[Any], Any], copies: dict[int, Any] | None = None
) -> Any:
    """Copy the containers and records, with ``change`` applied to all else.

    What is shared in the original is shared in the copy. ``copies`` receives the copy of every
    object by the id of its original.
    """
    if type(value) in ATOMS:
        return value
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    result: Any
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
        items = [map_leaves(item, change, copies) for item in value]
        result = tuple.__new__(type(value), items)
    elif type(value) in (list, deque):
        result = copies[id(value)] = copy.copy(value)
        for index, item in enumerate(value):
            result[index] = map_leaves(item, change, copies)
    elif type(value) in PLAIN_DICTS or (isinstance(value, dict) and is_record(value)):
        result = copies[id(value)] = copy.copy(value)
        for key, item in value.items():
            result[key] = map_leaves(item, change, copies)
    elif is_record(value) and (result := copy.copy(value)) is not value:
        copies[id(value)] = result
        for name, field in vars(value).items():
            vars(result)[name] = map_leaves(field, change, copies)
    else:
        result = change(value)
    copies[id(value)] = result
    return result


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors among an operator's arguments or results, which nest in sequences only."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
