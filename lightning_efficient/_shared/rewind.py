"""Rewinding a model, its arguments and the random generators to an earlier moment.

A recomputation and a rehearsal run on stand-ins, inside ``Snapshot.rewound``, and their changes are
discarded. A retry goes back for good, with ``Snapshot.restore``.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from lightning_efficient._compat import torch_ops, torch_wrappers
from lightning_efficient._shared.generators import (
    Accessor,
    accessor_of,
    global_generators,
    is_array,
)
from lightning_efficient._shared.tensors import is_plain
from lightning_efficient._shared.trees import (
    ATOMS,
    ContainerSnapshot,
    Contents,
    container_of,
    contents_of,
    is_shared_by_threads,
    rebuilt,
    refill,
)
from lightning_efficient._shared.write_history import SMALL, HeldTensor, Method, Walk, WriteHistory

# Attributes beyond these sizes are data sets and logs, and copying them would dwarf the step.
_LONGEST_LIST, _LARGEST_ARRAY = 256, 2**24

_requires_grad, _device = attrgetter("requires_grad"), attrgetter("device")


class Record:
    """The contents of one structure. ``nested`` has the keys of records and held tensors."""

    __slots__ = ("contents", "kind", "nested", "original")

    def __init__(self, value: Any, contents: Contents) -> None:
        self.kind, self.contents = type(value), contents
        self.original: Any = None if isinstance(value, tuple) else value
        self.nested: list[Any] = []

    def target(self) -> Any:
        """The structure itself, or None if it must be rebuilt."""
        return self.original() if type(self.original) is weakref.ref else self.original


class Snapshot:
    """Some modules, the arguments of a call and the random generators at one moment.

    Args:
        owners: The module that is called, and any other objects to rewind in place.
        arguments: What it is called with.
        history: Tells which tensors to copy. None copies the arguments and small tensors, for
            callers who guard the rest in another way.
        leave_alone: Containers that are neither looked into nor rewound.
        replace: Is given each object that cannot be looked into, and whether it is in an argument.
            What it returns takes that object's place in ``rewound``.

    Attributes:
        tensors: Those whose values are recorded.
        weights: The parameters that are referred to, on the assumption that they stay as they are.
        argument_records: Those of the structures in the arguments.
    """

    def __init__(
        self,
        owners: Sequence[Any],
        arguments: Sequence[Any] = (),
        history: WriteHistory | None = None,
        leave_alone: Sequence[Any] = (),
        replace: Callable[[Any, bool], Any] | None = None,
    ) -> None:
        self.tensors: list[HeldTensor] = []
        self.weights: list[Tensor] = []
        self.argument_records: list[Record] = []
        self._history, self._root, self._replace = history, owners[0], replace
        self._seen: dict[int, Any] = {id(each): each for each in leave_alone}
        self._records: list[Record] = []
        self._plain: list[Any] = []  # containers that hold no tensor to replace
        self._logs: list[tuple[list[Any], int]] = []  # long lists, and their lengths
        self._accessors: list[Accessor] = []
        self._originals: dict[HeldTensor, Tensor] = {}
        self._copied_state: list[HeldTensor] = []
        self._places: dict[str, int] = {}  # how many tensors have each description
        self._has_lazy_tensors = False
        self._containers = [self._record_owners(owners)]
        self._arguments = [self._record(each, None, None, is_argument=True) for each in arguments]
        if self._plain:  # of modules among the arguments
            self._containers.append(ContainerSnapshot(self._plain))
        self._seen, self._plain = {}, []
        self._flags = list(map(_requires_grad, self.weights))
        self.devices = frozenset(map(_device, (*self.weights, *self._originals.values())))
        accessors = self._accessors + global_generators(self.devices)
        self._states = [(accessor, accessor.get()) for accessor in accessors]

    @property
    def generator_bytes(self) -> int:
        """The memory of the generators' states, if it is on the same device as the tensors."""
        if any(device.type != "cpu" for device in self.devices):
            return 0
        return sum(state.nbytes for _, state in self._states if isinstance(state, Tensor))

    def note_writes(self) -> bool:
        """Tell the history what the call has written. Returns whether all of that was copied."""
        assert self._history is not None
        is_complete = True
        for held, original in self._originals.items():
            if held.has_changed(original):
                self._history.note_write(held, original)
                is_complete &= held.copied
            elif held.copied and held.method is not Method.COPY:
                held.share(original)
        self._history.note_call(self.weights)
        return is_complete

    def shrink(self) -> set[int]:
        """Keep only what ``rewound`` needs. Returns the ids of the storages of copied state."""
        state = (self._originals[held] for held in self._copied_state if held.copied)
        storages = {id(tensor.untyped_storage()) for tensor in state}
        self._originals = {}
        # An argument may come to hold the call's output, and with it the graph that holds this
        # snapshot. So it is not kept alive, and is rebuilt if it has died.
        for record in self.argument_records:
            is_weak = record.original is not None and record.kind.__weakrefoffset__
            record.original = weakref.ref(record.original) if is_weak else None
        self._states = [
            (each, was) for each, was in self._states if not each.is_unused(was, each.get())
        ]
        return storages

    def restore(self) -> bool:
        """Go back to the recorded moment for good, or return False if part of it is lost."""
        if self._has_lazy_tensors or any(
            not held.copied and torch_ops.version(original) != held.version
            for held, original in self._originals.items()
        ):
            return False
        for held, original in self._originals.items():
            held.write_back(original)
        for containers in self._containers:
            containers.restore()
        for log, length in self._logs:
            del log[length:]
        restored = dict(self._originals)
        for each in (*self._records, *self._arguments):
            _restore(each, restored, [], "")
        self._set(self._flags, self._states)
        return True

    @contextmanager
    def rewound(self, block: str = "the step") -> Iterator[list[Any]]:
        """Go back to the recorded moment, yield the arguments, and discard what happens there."""
        containers = [each.present() for each in self._containers]
        present: list[tuple[Any, Contents]] = []
        flags = list(map(_requires_grad, self.weights))
        states = [(accessor, accessor.get()) for accessor, _ in self._states]

        def come_back() -> None:
            for found in containers:
                found.restore()
            for structure, contents in present:
                refill(structure, contents)
            self._set(flags, states)

        try:
            for recorded, found in zip(self._containers, containers, strict=True):
                if found is not recorded:
                    recorded.restore()
            restored: dict[Any, Any] = {}
            for record in self._records:
                _restore(record, restored, present, block)
            arguments = [_restore(each, restored, present, block) for each in self._arguments]
            self._set(self._flags, self._states)
            yield arguments
        finally:
            run_to_the_end(come_back)

    def _set(self, flags: list[bool], states: list[tuple[Accessor, Any]]) -> None:
        if flags != list(map(_requires_grad, self.weights)):
            for weight, requires_grad in zip(self.weights, flags, strict=True):
                weight.requires_grad_(requires_grad)
        for accessor, state in states:
            accessor.set(state)

    def _record_owners(self, owners: Sequence[Any]) -> ContainerSnapshot:
        if self._history and (walk := self._history.valid_walk()):
            self.weights, self._seen = walk.weights.copy(), walk.seen.copy()
            return walk.containers
        for owner in owners:
            self._record(owner, owner, None, is_argument=False)
        containers, self._plain = ContainerSnapshot(self._plain), []
        if self._history is not None:
            state = self.tensors, self._records, self._accessors, self._logs, self._has_lazy_tensors
            walk = None if any(state) else Walk(containers, self.weights.copy(), self._seen.copy())
            self._history.walk = walk
        return containers

    def _record(self, value: Any, owner: Any, key: Any, *, is_argument: bool) -> Any:
        """Return the record or held tensor that must replace ``value``, or else ``value``."""
        if (known := self._seen.get(identity := id(value))) is not None:
            return known
        if isinstance(value, Tensor):
            known = self._seen[identity] = self._hold(value, owner, key, is_argument)
            return known
        self._seen[identity] = value
        is_long = not is_argument and isinstance(value, list) and len(value) > _LONGEST_LIST
        if is_long and self._history and self._history.for_retries:
            self._logs.append((value, len(value)))
            return value
        if (contents := contents_of(value)) is None:
            is_large = is_array(value) and value.nbytes > _LARGEST_ARRAY
            if (is_argument or not is_large) and (accessor := accessor_of(value)):
                self._accessors.append(accessor)
            return self._opaque(value, is_argument)
        if isinstance(value, nn.Module):
            # A reference back to the model would make each block rewind all the others.
            is_child = key is None and not is_argument
            if not is_child and any(module is self._root for module in value.modules()):
                return value
            is_argument = False
        elif is_shared_by_threads(contents):
            return self._opaque(value, is_argument)
        record = Record(value, contents)
        if is_argument:
            self._seen[identity] = record
            self.argument_records.append(record)
        if not is_long:
            self._record_parts(record, value, owner, key, is_argument)
        if record.original is None:  # a tuple
            self._seen[identity] = record if record.nested else value
        elif not is_argument:
            if record.nested or (container := container_of(value)) is None:
                self._records.append(record)
            else:
                self._plain.append(container)
        return self._seen[identity]

    def _opaque(self, value: Any, is_argument: bool) -> Any:
        if self._replace is not None:
            self._seen[id(value)] = self._replace(value, is_argument)
        return self._seen[id(value)]

    def _record_parts(
        self, record: Record, value: Any, owner: Any, key: Any, is_argument: bool
    ) -> None:
        if not isinstance(value, dict | list | tuple):
            owner = value
        are_children = key == torch_wrappers.SUBMODULES if type(key) is str else False
        contents = record.contents
        for name, part in contents.items():
            kind = type(part)
            if kind in ATOMS:
                continue
            # Most parts of a module are weights and empty tables, so these take a short cut.
            if kind is OrderedDict and not (part or is_argument):
                self._plain.append(part)
            elif (kind is dict or kind is set) and not (part or is_argument):
                self._plain.append(part)
                self._seen[id(part)] = part  # it may be an argument too
            elif kind is nn.Parameter and part.requires_grad:
                self.weights.append(part)
            else:
                known_as = None if are_children else name
                replacement = self._record(part, owner, known_as, is_argument=is_argument)
                if replacement is not part:
                    contents[name] = replacement
                    record.nested.append(name)

    def _hold(self, tensor: Tensor, owner: Any, key: Any, is_argument: bool) -> Any:
        is_subclass = type(tensor) is not Tensor  # spares plain tensors two slow checks
        if is_subclass and nn.parameter.is_lazy(tensor):
            self._has_lazy_tensors = True
            return tensor
        is_parameter = is_subclass and isinstance(tensor, nn.Parameter)
        # Sharding and offloading free a tensor's storage, and may leave a parameter empty.
        is_readable = is_plain(tensor) and (
            tensor.untyped_storage().nbytes() > 0 or not (is_parameter or tensor.numel())
        )
        if is_parameter:
            self.weights.append(tensor)
            if tensor.requires_grad or not is_readable:
                return tensor
        is_input = is_argument and (owner is None or tensor.requires_grad)
        if is_input:
            description = f"An input of {type(self._root).__name__}"
        else:
            description = f"`{type(owner).__name__}.{getattr(key, '__name__', key)}`"
        place = description, self._places.setdefault(description, 0)
        self._places[description] += 1
        if not is_readable:
            method = Method.REFERENCE
        elif self._history is not None:
            method = self._history.method_for(tensor, place, is_input)
        elif is_argument:
            method = Method.COPY_WHEN_REWOUND
        else:
            is_copied = tensor.numel() <= SMALL and not tensor.requires_grad
            method = Method.COPY if is_copied else Method.VERSION
        self.tensors.append(held := HeldTensor(tensor, place, method))
        self._originals[held] = tensor
        if held.copied and not is_input:
            self._copied_state.append(held)
        return held


def _restore(item: Any, restored: dict[Any, Any], present: list[Any], block: str) -> Any:
    """Return what ``item`` stands for, and add the structures that this changes to ``present``."""
    if not issubclass(type(item), (Record, HeldTensor)):
        return item
    if item in restored:
        return restored[item]
    if isinstance(item, HeldTensor):
        restored[item] = item.stand_in(block)
        return restored[item]
    if (target := item.target()) is None and not issubclass(item.kind, tuple):
        target = rebuilt(item.kind, {})
    restored[item], contents = target, item.contents
    if item.nested:
        contents = contents.copy()
        for key in item.nested:
            contents[key] = _restore(contents[key], restored, present, block)
    if target is None:
        restored[item] = rebuilt(item.kind, contents)
    else:
        present.append((target, contents_of(target) or {}))
        refill(target, contents)
    return restored[item]


def run_to_the_end(undo: Callable[[], None]) -> None:
    """An interrupt must not leave a model half restored. ``undo`` must bear being repeated."""
    try:
        undo()
    except BaseException:
        undo()
        raise
