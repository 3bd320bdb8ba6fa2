"""The many ways in which people hold tensors, each with an entry called ``x``."""

import dataclasses
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from types import SimpleNamespace

from lightning.pytorch.utilities import AttributeDict


class Tagged(dict):
    def __init__(self, tag, **entries):
        super().__init__(entries)
        self.tag = tag


class Ordered(OrderedDict):
    def __init__(self, x):
        super().__init__(x=x)

    def update(self, *args, **kwargs):
        raise TypeError("as a Hugging Face ModelOutput does")


class OwnAttributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


@dataclasses.dataclass(slots=True)
class Slotted:
    x: object


class Plain:
    def __init__(self, x):
        self.x = x


class Holder:
    def __init__(self, x):
        self.tensors = {"x": x}


Pair = namedtuple("Pair", "entries label")

CONTAINERS = {
    "dict": lambda x: {"x": x},
    "AttributeDict": lambda x: AttributeDict(x=x),
    "dict subclass": lambda x: Tagged("tag", x=x),
    "OrderedDict subclass": Ordered,
    "dict that is its own attributes": lambda x: OwnAttributes(x=x),
    "defaultdict": lambda x: defaultdict(list, x=x),
    "UserDict": lambda x: UserDict(x=x),
    "deque": lambda x: deque([x], maxlen=1),
    "slots dataclass": Slotted,
    "namespace": lambda x: SimpleNamespace(x=x),
    "plain object": Plain,
    "object with a dict": Holder,
    "dict in a named tuple": lambda x: Pair({"x": x}, "label"),
}


def entries_of(container):
    """Something that has ``x`` as an item, or None if it is an attribute."""
    if isinstance(container, Holder | Pair):
        return container.tensors if isinstance(container, Holder) else container.entries
    return container if isinstance(container, dict | UserDict) else None


def read(container):
    if isinstance(container, deque):
        return container[0]
    if isinstance(container, OwnAttributes) or (entries := entries_of(container)) is None:
        return container.x
    if isinstance(container, defaultdict):
        assert container["missing"] == []
    assert not isinstance(container, Tagged) or container.tag == "tag"
    return entries["x"]


def write(container, x):
    if isinstance(container, deque):
        container.append(x)
    elif (entries := entries_of(container)) is None:
        container.x = x
    else:
        entries["x"] = x
