"""Parts inside the model: the step and its loss see the whole batch, and only modules are cut.

The outermost call that proves separable runs in parts. One that does not runs whole, and the calls
inside it are tried in turn. So the result is exact either way, and only the saving varies.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_efficient._compat.patches import Patches
from lightning_efficient._compat.torch_ops import without_function_mode
from lightning_efficient._compat.torch_wrappers import outermost_method
from lightning_efficient._shared.context import PartWatcher, context_of
from lightning_efficient._shared.isolation import IsolationMode
from lightning_efficient._shared.local_fsdp import LocalFSDP
from lightning_efficient._shared.rehearsal import rehearsing
from lightning_efficient._shared.rewind import Snapshot
from lightning_efficient._shared.tensors import is_plain
from lightning_efficient._shared.write_history import WriteHistory
from lightning_efficient.accumulation.splitting.calls import (
    Flat,
    Returned,
    as_output,
    flattened,
    form_of,
    rows_in,
)
from lightning_efficient.accumulation.splitting.cutting import CannotSplit, even_rows
from lightning_efficient.accumulation.splitting.logged import Recorder
from lightning_efficient.accumulation.splitting.novelty import CallSigns
from lightning_efficient.accumulation.splitting.recomputed import CallInParts
from lightning_efficient.accumulation.splitting.separability import CallCheck, Cut, Verdict
from lightning_efficient.accumulation.weights.watcher import CallWatcher

_MOST_VIEWS = 4  # a call with more rows for each sample has tokens for rows, which cost less each
_MANY_MIXERS = 4  # then they are all through the model, and not just in its stem or its head


class NoSaving(CannotSplit):
    """Too little of the model runs in parts. Its text says why, as the end of a sentence."""


@dataclass
class _Known:
    """What is known of a module's calls of one form."""

    cut: Verdict
    signs: set[Hashable] = field(default_factory=set)
    is_compiled: bool = False
    history: WriteHistory = field(default_factory=WriteHistory)


class Intercepted:
    """Stands in for a module's ``forward``. It lasts, or compiled code would be compiled again."""

    def __init__(self, owner: "PartsInside", name: str, module: nn.Module) -> None:
        self.owner, self.name, self.module = owner, name, module
        self.__wrapped__: Callable[..., Any] = module.forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.owner.intercepts():
            return self.__wrapped__(*args, **kwargs)
        return self.owner.call(self, args, kwargs)


class PartsInside:
    """Runs the calls of a model's modules in parts."""

    def __init__(self, model: nn.Module, record: Recorder) -> None:
        self._model, self._record = model, record
        self._known: dict[Hashable, _Known] = {}
        self._forwards: dict[nn.Module, Intercepted] = {}
        self._watcher: PartWatcher | None = None
        self.gradients: Literal["added", "returned", "dropped"] = "returned"
        self.is_in_part = False

    def intercepts(self) -> bool:
        """Whether a call that begins now may be cut."""
        return not self.is_in_part

    def forget(self) -> None:
        """Have each call checked again."""
        self._known.clear()

    @contextmanager
    def cutting(
        self, samples: int, size: int, watcher: PartWatcher | None = None
    ) -> Iterator[None]:
        """Surrounds both passes of a step. With a ``watcher`` it is a rehearsal."""
        self._samples, self._size, self._watcher = samples, size, watcher
        self.gradients = "returned" if watcher is None else "dropped"
        self._mixers: list[Intercepted] = []
        self._kept = self._spared = 0.0
        self._has_cut, patches = False, Patches()
        try:
            for name, module in self._model.named_modules():
                if (forward := self._forwards.get(module)) is None:
                    if next(_state_of(module), None) is None:
                        continue
                    forward = self._forwards[module] = Intercepted(self, name, module)
                forward.__wrapped__ = getattr(module, method := outermost_method(module))
                patches.replace(module, method, forward)
            yield
        finally:
            patches.restore()
            self._watcher = None

    def survey(self, step: Callable[[Any], Any], batch: Any, samples: int) -> None:
        """Rehearse the forward pass alone, to raise what ``end_forward`` would."""
        owners = [self._model, context_of(self._model).scaler]
        with (
            self.cutting(samples, min(samples - 1, 2), lambda _: nullcontext()),
            rehearsing(owners, [batch], mode := IsolationMode(), LocalFSDP(mode)) as (own,),
        ):
            if step(own) is not None:
                self.end_forward()

    def end_forward(self) -> None:
        """Refuse a step of which too little ran in parts. The next backward pass is its own."""
        self._check_saving()
        if not self._has_cut:
            raise NoSaving("it calls no module that can run in parts")
        if self._watcher is None:
            self.gradients = "added"

    @contextmanager
    def in_part(self, *, with_graph: bool = False) -> Iterator[None]:
        """Calls inside run as they are."""
        earlier, self.is_in_part = self.is_in_part, True
        around = context_of(self._model).forward_context if with_graph else nullcontext
        try:
            with around(), nullcontext() if self._watcher is None else self._watcher(with_graph):
                yield
        finally:
            self.is_in_part = earlier

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def call(self, forward: Intercepted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The output of a module's call, in parts if it can be."""
        if any(map(is_lazy, state := list(_state_of(forward.module)))):
            return forward.__wrapped__(*args, **kwargs)
        arguments, columns = flattened((args, kwargs), self._samples)
        modes = tuple(each.training for each in forward.module.modules())
        flags = torch.is_grad_enabled(), *(each.requires_grad for each in state)
        key = forward.module, form_of(columns), tuple(kwargs), modes, flags
        if (known := self._known.get(key)) is None:
            known = self._known[key] = _Known(self._check(forward, arguments, columns))
        while isinstance(cut := known.cut, Cut):
            each = (total := rows_in(columns, cut.inputs)) // self._samples
            if total <= (size := self._size * (each if each > _MOST_VIEWS else 1)):
                with self.in_part():
                    return forward.__wrapped__(*args, **kwargs)
            if result := self._in_parts(forward, known, arguments, columns, even_rows(total, size)):
                self._has_cut, self._spared = True, self._spared + cut.spared * total
                self._kept += _bytes_with_gradients(columns)
                return as_output(*result, (*args, *kwargs.values()))
        earlier = len(self._mixers)
        output = forward.__wrapped__(*args, **kwargs)
        if cut == "mixes" and len(self._mixers) == earlier:  # or else one inside it is the cause
            self._mixers.append(forward)
            self._kept += _bytes_with_gradients(columns)
            if len(set(self._mixers)) >= _MANY_MIXERS:  # before memory runs out
                self._check_saving()
        return output

    def _in_parts(
        self,
        forward: Intercepted,
        known: _Known,
        arguments: Flat,
        columns: list[Any],
        rows: list[range],
    ) -> tuple[Returned, list[Tensor]] | None:
        """None if the call has shown something new. It is then undone, and ``known`` changed."""
        assert isinstance(known.cut, Cut)
        name, is_real = _name_of(forward), self._watcher is None
        snapshot = Snapshot([forward.module], (), known.history)
        call = CallInParts(self, name, forward.__wrapped__, arguments, known.cut, rows, snapshot)
        with CallSigns() as calls:
            # The compiler's kernels for inference may draw other random numbers.
            with_graph = known.is_compiled and torch.is_grad_enabled()
            first, tensors = call.first_pass(columns, with_graph=with_graph)
        is_repeatable, is_first = snapshot.note_writes(), is_real and not known.signs
        is_new = is_real and not (is_first or calls.signs <= known.signs)
        known.signs |= calls.signs if is_real else set()
        has_compiled = calls.saw_compiler and not known.is_compiled
        known.is_compiled |= has_compiled
        if tensors is not None and is_repeatable and not (is_new or has_compiled):
            snapshot.shrink()
            return first, call.with_graph(tensors, columns, forward.module, verifies=is_first)
        if not snapshot.restore():
            raise NoSaving(f"`{name}` has begun to change a large tensor in place")
        if tensors is None or not is_repeatable:
            known.cut = "whole"
        elif is_new:
            known.cut = self._check(forward, arguments, columns)
        else:
            known.signs.clear()
        return None

    def _check(self, forward: Intercepted, arguments: Flat, columns: list[Any]) -> Verdict:
        run = forward.__wrapped__
        check = CallCheck(self._model, self._record, forward.module, run, arguments, columns)
        with self.in_part(), without_function_mode(CallWatcher):  # which would weigh the trials too
            return check(self._samples, self._size)

    def _check_saving(self) -> None:
        if self._mixers and self._spared <= self._kept and self.gradients != "added":
            first = self._mixers[0]
            raise NoSaving(
                f"`{_name_of(first)}`, a {type(first.module).__name__}, mixes the batch's samples, "
                "so it must see them all at once, and parts would save little memory"
            )


def _state_of(module: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def _name_of(forward: Intercepted) -> str:
    return forward.name or type(forward.module).__name__


def _bytes_with_gradients(columns: list[Any]) -> int:
    return sum(
        x.nbytes for x in columns if isinstance(x, Tensor) and x.requires_grad and is_plain(x)
    )
