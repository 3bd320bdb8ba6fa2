"""Recording what a forward pass reads, so that it can run again as if for the first time."""

import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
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
from lightning_efficient._shared.trees import (
    ATOMS,
    Contents,
    container_of,
    contents_of,
    is_shared_by_threads,
    rebuilt,
)
from lightning_efficient.activations.failures import run_to_the_end
from lightning_efficient.activations.history import Containers, History, Place, Walk, refill
from lightning_efficient.activations.iterators import withheld
from lightning_efficient.activations.key_value_cache import drop_other_layers, is_key_value_cache
from lightning_efficient.activations.tensors import HeldTensor, checksum, is_freed, is_plain

# Up to this many elements, a copy is cheaper than finding out whether one is needed.
_SMALL = 2**14
# Attributes beyond these sizes are data sets and logs, and copying them would dwarf the step.
_LONGEST_LIST, _LARGEST_ARRAY = 256, 2**24

_requires_grad, _device = attrgetter("requires_grad"), attrgetter("device")


class _Record:
    """The contents of one structure, with records and held tensors among them."""

    __slots__ = ("contents", "kind", "nested", "original")

    def __init__(self, value: Any, contents: Contents, is_argument: bool) -> None:
        self.kind, self.contents = type(value), contents
        self.nested: list[Any] = []  # the keys of those records and held tensors
        # An argument may come to hold the block's output, and with it the graph that holds this
        # record. So it is not kept alive, and is rebuilt if it has died.
        self.original: Any = None
        if is_argument and self.kind.__weakrefoffset__:
            self.original = weakref.ref(value)
        elif not (is_argument or isinstance(value, tuple)):
            self.original = value

    def target(self) -> Any:
        return self.original() if type(self.original) is weakref.ref else self.original


class Snapshot:
    """Some modules, the arguments of a call and the random generators at one moment.

    Args:
        owners: The module that is called, and any other objects to rewind in place.
        arguments: What it is called with.
        history: Tells which tensors to copy. None copies the arguments and small tensors, for
            callers who guard the rest in another way, and withholds iterators.
        leave_alone: Containers that are neither looked into nor rewound.
    """

    def __init__(
        self,
        owners: Sequence[Any],
        arguments: Sequence[Any],
        history: History | None,
        leave_alone: Sequence[Any] = (),
    ) -> None:
        self.tensors: list[HeldTensor] = []
        """The tensors whose values are recorded."""
        self.weights: list[Tensor] = []
        """The parameters that are referred to, on the assumption that they stay as they are."""
        self._history, self._root = history, owners[0]
        self._seen: dict[int, Any] = {id(each): each for each in leave_alone}
        self._records: list[_Record] = []
        self._plain: list[Any] = []  # containers that hold no tensor to replace
        self._accessors: list[Accessor] = []
        self._watched: list[tuple[Place, HeldTensor, Tensor, int, Tensor | None]] = []
        self._places: dict[str, int] = {}  # how many tensors have each description
        self._copied_state: list[tuple[HeldTensor, Tensor]] = []
        self._caches: list[tuple[list[Any], _Record]] = []
        self._containers = [self._record_owners(owners)]
        self._arguments = [self._record(each, None, None, is_argument=True) for each in arguments]
        if self._plain:  # of modules among the arguments
            self._containers.append(Containers(self._plain))
        self._seen, self._plain = {}, []
        self._flags = list(map(_requires_grad, self.weights))
        values = self.weights + [held.value for held in self.tensors]
        self.devices = frozenset(map(_device, values))
        """Where the recorded tensors are."""
        accessors = self._accessors + global_generators(self.devices)
        self._states = [(accessor, accessor.get()) for accessor in accessors]

    @property
    def generator_bytes(self) -> int:
        """The memory of the generators' states, if it is on the same device as the tensors."""
        if any(device.type != "cpu" for device in self.devices):
            return 0
        return sum(state.nbytes for _, state in self._states if isinstance(state, Tensor))

    def finish_call(self) -> tuple[bool, set[int]]:
        """Let go of what the call left unchanged, and note what it changed.

        Returns whether all of that had been copied, and the ids of the storages of copied state.
        """
        written, is_complete = set(), True
        for place, held, original, version, before in self._watched:
            # A write through `.data` shows only in the checksum.
            if torch_ops.version(original) != version or (
                before is not None and not (is_freed(original) or before.equal(checksum(original)))
            ):
                written.add(place)
                if self._history and self._history.may_have_missed(original, version):
                    raise RuntimeError(
                        f"{place[0]} is written through `.data`, which may have begun unnoticed "
                        "and made recent steps inexact. Register it as a buffer, or write it "
                        "under `torch.no_grad()` without `.data`."
                    )
                is_complete &= held.copied
            elif held.copied:
                held.share(original)
        if self._history is not None:
            self._history.note_call(written, self.weights)
        for layers, record in self._caches:
            if all(type(each) is _Record for each in record.contents.values()):
                drop_other_layers(layers, [each.contents for each in record.contents.values()])
        self._states = [
            (accessor, state)
            for accessor, state in self._states
            if not accessor.is_unused(state, accessor.get())
        ]
        storages = {id(t.untyped_storage()) for held, t in self._copied_state if held.copied}
        self._watched, self._copied_state, self._caches = [], [], []
        return is_complete, storages

    @contextmanager
    def rewound(self, block: str) -> Iterator[list[Any]]:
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

    def _record_owners(self, owners: Sequence[Any]) -> Containers:
        if self._history and (walk := self._history.last_walk()):
            self.weights, self._seen = walk.weights.copy(), walk.seen.copy()
            return walk.containers
        for owner in owners:
            self._record(owner, owner, None, is_argument=False)
        containers, self._plain = Containers(self._plain), []
        if self._history is not None:
            has_state = self.tensors or self._records or self._accessors
            walk = Walk(containers, self.weights.copy(), self._seen.copy())
            self._history.note_walk(None if has_state else walk)
        return containers

    def _record(self, value: Any, owner: Any, key: Any, *, is_argument: bool) -> Any:
        """Return the record or held tensor that must replace ``value``, or else ``value``."""
        if (known := self._seen.get(id(value))) is not None:
            return known
        if isinstance(value, Tensor):
            known = self._seen[id(value)] = self._hold(value, owner, key, is_argument)
            return known
        self._seen[id(value)] = value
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
        record = _Record(value, contents, is_argument)
        if is_argument:
            self._seen[id(value)] = record
        if is_argument or not isinstance(value, list) or len(value) <= _LONGEST_LIST:
            self._record_parts(record, value, owner, key, is_argument)
        if record.original is value:
            if record.nested or (container := container_of(value)) is None:
                self._records.append(record)
            else:
                self._plain.append(container)
        if isinstance(value, tuple):
            self._seen[id(value)] = record if record.nested else value
        elif is_argument and is_key_value_cache(value):
            self._caches.append((value.layers, contents["layers"]))
        return self._seen[id(value)]

    def _opaque(self, value: Any, is_argument: bool) -> Any:
        if self._history is None:
            self._seen[id(value)] = withheld(value, is_argument)
        return self._seen[id(value)]

    def _record_parts(
        self, record: _Record, value: Any, owner: Any, key: Any, is_argument: bool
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
        is_parameter = is_subclass and isinstance(tensor, nn.Parameter)
        # Sharding and offloading free a tensor's storage and keep its shape.
        readable = is_plain(tensor) and tensor.untyped_storage().nbytes() > 0
        if is_parameter and (tensor.requires_grad or not readable):
            self.weights.append(tensor)
            return tensor
        if is_subclass and nn.parameter.is_lazy(tensor):
            return tensor
        is_input = is_argument and (owner is None or tensor.requires_grad)
        if is_input:
            description = f"An input of {type(self._root).__name__}"
        else:
            description = f"`{type(owner).__name__}.{getattr(key, '__name__', key)}`"
        place = description, self._places.setdefault(description, 0)
        self._places[description] += 1
        history = self._history
        copied = not is_input and tensor.numel() <= _SMALL and not tensor.requires_grad
        copied |= is_argument if history is None else history.is_written(place)
        if history is not None and readable and not copied:
            held = HeldTensor(tensor, description, copied=history.needs_trial_copy(tensor))
            is_summed = held.copied or (not is_input and history.needs_checksum(tensor))
            before = checksum(tensor) if is_summed else None
            self._watched.append((place, held, tensor, torch_ops.version(tensor), before))
        else:
            held = HeldTensor(tensor, description, copied=copied and readable)
        self.tensors.append(held)
        if is_parameter:
            self.weights.append(tensor)
        if held.copied and not is_input:
            self._copied_state.append((held, tensor))
        return held


def _restore(item: Any, restored: dict[Any, Any], present: list[Any], block: str) -> Any:
    """Return what ``item`` stands for, and add the structures that this changes to ``present``."""
    if not issubclass(type(item), (_Record, HeldTensor)):
        return item
    if item in restored:
        return restored[item]
    if isinstance(item, HeldTensor):
        restored[item] = item.restore(block)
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
