"""A record of a model that is cheap enough for every batch: it copies no tensor."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import Tensor, nn

from lightning_efficient._compat.torch_ops import version, versions
from lightning_efficient._shared.generators import global_generators
from lightning_efficient._shared.trees import leaves, refill

_USES = 64  # of one walk through the model, in case it gains tensors or modules


class Outline:
    """Where a model keeps its state, one level below each of its modules.

    Attributes:
        tables: The modules' attributes, and those dicts among them that are in use.
        tensors: Those in the tables, but for parameters.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._uses = model, 0

    def refresh(self) -> None:
        """Call this before each use."""
        self._uses += 1
        if self._uses % _USES != 1:
            return
        self.tables = [vars(each) for each in self._model.modules()]
        values = [each for table in self.tables for each in table.values()]
        self.lists = [each for each in values if type(each) is list]
        inner = [each for each in values if type(each) is dict and each]
        self.tables += [x for x in inner if not all(map(_is_structure, x.values()))]
        held = chain.from_iterable(table.values() for table in self.tables)
        self.tensors = [x for x in held if isinstance(x, Tensor) and not _is_structure(x)]
        self.devices = frozenset(each.device for each in self._model.parameters())


class ShallowSnapshot:
    """Rewinds attributes, appends to lists and the generators. A write in place rules that out."""

    def __init__(self, outline: Outline, batch: Any) -> None:
        outline.refresh()
        self._outline, self._batch = outline, batch
        self._leaves = list(leaves(batch))  # so that their ids stay their own
        self._marks, self._versions = _marks(self._leaves), versions(outline.tensors)
        self._tables = list(map(dict.copy, outline.tables))
        self._lengths = list(map(len, outline.lists))
        self._states = [(each, each.get()) for each in global_generators(outline.devices)]

    def restore(self) -> bool:
        """Go back to the recorded moment, or return False if that is lost."""
        outline = self._outline
        if (_marks(leaves(self._batch)), versions(outline.tensors)) != (
            self._marks,
            self._versions,
        ):
            return False
        for table, contents in zip(outline.tables, self._tables, strict=True):
            refill(table, contents)
        for items, length in zip(outline.lists, self._lengths, strict=True):
            del items[length:]
        for generator, state in self._states:
            generator.set(state)
        return True

    def note_writes(self) -> bool:
        """It learns nothing from a batch."""
        return True


def _is_structure(value: Any) -> bool:
    """Whether it is a part of the model, as opposed to its state."""
    return value is None or isinstance(value, nn.Module | nn.Parameter)


def _marks(items: Iterable[Any]) -> list[tuple[int, int | bool]]:
    return [(id(each), isinstance(each, Tensor) and version(each)) for each in items]
