"""One call of a block: its forward pass now, and the same pass again when backward asks.

``torch.utils.checkpoint`` rests on the same hooks. It cannot show its saved tensors for
verification, nor keep them when a call turns out not to be repeatable, and its bookkeeping alone
takes more host time than all of this.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from lightning_efficient import _private
from lightning_efficient.activations.generators import Autocast
from lightning_efficient.activations.history import History
from lightning_efficient.activations.selective import KeptResults
from lightning_efficient.activations.snapshot import Snapshot
from lightning_efficient.activations.tensors import is_plain
from lightning_efficient.activations.verify import Fingerprint, fingerprint, largest_difference


class _Nesting(threading.local):
    inside_block = False


nesting = _Nesting()


class Saved:
    """What autograd holds in place of a saved tensor. ``tensor`` is None while it is dropped."""

    __slots__ = ("__weakref__", "is_kept", "shape", "tensor", "version")

    tensor: Tensor | None
    version: int
    shape: torch.Size | None
    is_kept: bool


class _Complete(Exception):
    """Ends a recomputation as soon as backward has all that it needs."""


class _Collector:
    """The hooks of a second run, which ends when it has saved as many tensors as the first."""

    def __init__(self, count: int) -> None:
        self.missing = count
        self.tensors: list[tuple[Tensor, int]] = []

    @_private.hidden_from_compiler
    def pack(self, tensor: Tensor) -> int:
        self.tensors.append((tensor, _private.saved_version(tensor)))
        self.missing -= 1
        if self.missing <= 0:
            raise _Complete
        return len(self.tensors) - 1

    @_private.hidden_from_compiler
    def unpack(self, index: int) -> Tensor:
        return self.tensors[index][0]


class Recomputation:
    """Drops what a call saves for backward, and later rewinds the block to compute it again.

    Args:
        name: The block's name, for errors.
        module: The block.
        forward: Its own forward method.
        history: What its earlier calls changed in place. This call adds to it.
        kept: The results that are not computed again.
        on_verified: Turns verification on, and is called once the second run has matched.
    """

    def __init__(
        self,
        name: str,
        module: nn.Module,
        forward: Callable[..., Any],
        history: History,
        kept: KeptResults | None,
        on_verified: Callable[[], None] | None,
    ) -> None:
        self._name, self._module, self._forward = name, module, forward
        self._history, self._kept, self._on_verified = history, kept, on_verified
        self._saved: list[weakref.ref[Saved]] = []
        self._operators: list[int] = []
        self._fingerprints: dict[int, Fingerprint] = {}
        self._is_repeatable = False
        self._is_watchful = on_verified is not None or history.is_first_call
        self.met_torch_checkpoint = False
        """Whether the call ran inside ``torch.utils.checkpoint``, or the reverse."""

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the forward pass."""
        self._keywords = tuple(kwargs)
        self._snapshot = Snapshot([self._module], (*args, *kwargs.values()), self._history)
        self._autocast = Autocast(device.type for device in self._snapshot.devices)
        # Until the call ends, its tensors stay: no more memory than its recomputation will need.
        try:
            output = self._run_first(args, kwargs)
            self._is_repeatable, state = self._snapshot.finish_call()
            self._drop_saved(state)
        finally:
            for saved in () if self._is_repeatable else self._alive().values():
                _keep(saved)
        if not self._is_repeatable:  # it wrote to a tensor for the first time, so without a copy
            self._kept = None
            del self._snapshot
            return output
        self._versions = _private.versions(self._snapshot.weights)
        if self._kept is not None:
            self._kept.finish_forward(output)
        return output

    def _run_first(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._call(saved_tensors_hooks(self._pack, self._unpack), args, kwargs)

    def _call(self, hooks: saved_tensors_hooks, args: Any, kwargs: dict[str, Any]) -> Any:
        before, nesting.inside_block = nesting.inside_block, True
        try:
            with hooks:
                if self._kept is None:
                    return self._forward(*args, **kwargs)
                with self._kept:
                    return self._forward(*args, **kwargs)
        finally:
            nesting.inside_block = before

    @_private.hidden_from_compiler
    def _pack(self, tensor: Tensor) -> Saved:
        saved = Saved()
        saved.tensor, saved.version, saved.is_kept = tensor, _private.saved_version(tensor), True
        saved.shape = None if tensor.is_nested else tensor.shape
        self._saved.append(weakref.ref(saved))
        if self._is_watchful:
            self._operators.append(_private.autograd_node_number())
            self.met_torch_checkpoint |= _private.in_torch_checkpoint()
        return saved

    @_private.hidden_from_compiler
    def _unpack(self, saved: Saved) -> Tensor:
        tensor = saved.tensor
        if tensor is None or _private.saved_version(tensor) != saved.version:
            if self._is_repeatable:
                saved.is_kept = False
                self._run_again()
                tensor = saved.tensor
            if tensor is None or _private.saved_version(tensor) != saved.version:
                raise RuntimeError(
                    f"A tensor that `{self._name}` saved for the backward pass was changed in "
                    "place. Make that change out of place."
                )
        if not saved.is_kept:  # whoever reads it a second time has it computed again
            saved.tensor = None
        return tensor

    def _alive(self) -> dict[int, Saved]:
        found = enumerate([reference() for reference in self._saved])
        return {index: saved for index, saved in found if saved is not None}

    def _drop_saved(self, state: set[int]) -> None:
        for index, saved in self._alive().items() if self._is_repeatable else ():
            tensor: Any = saved.tensor
            # Backward must see a later write to a buffer through `.data`, as it would unwrapped.
            if state and is_plain(tensor) and id(tensor.untyped_storage()) in state:
                _keep(saved)
                continue
            if self._on_verified is not None and (mark := fingerprint(tensor)):
                self._fingerprints[index] = mark
            saved.tensor, saved.is_kept = None, False

    @_private.hidden_from_compiler
    def _run_again(self) -> None:
        if self._versions != _private.versions(self._snapshot.weights):
            raise RuntimeError(
                f"A parameter of {type(self._module).__name__} was changed in place between the "
                f"forward and the backward pass, so `{self._name}` cannot be recomputed. Step the "
                "optimizer after the last backward pass that uses this forward pass."
            )
        tensors, count = self._recompute(), len(self._saved)
        if len(tensors) < count:
            raise self._mismatch(f"it saved {len(tensors)} tensors for backward, not {count}")
        marks = {}
        for index, saved in self._alive().items():
            if saved.is_kept:
                continue
            tensor, saved.version = tensors[index]
            if saved.shape is not None and tensor.shape != saved.shape:
                shapes = f"{tuple(tensor.shape)}, not {tuple(saved.shape)}"
                raise self._mismatch(f"a tensor that it saved has the shape {shapes}")
            if index in self._fingerprints and (mark := fingerprint(tensor)):
                marks[index] = mark
            saved.tensor = tensor  # its graph holds no tensors any more
        if self._on_verified is not None:
            if difference := largest_difference(self._fingerprints, marks, self._operators):
                raise self._mismatch(f"a tensor that it saved differs by {difference:.1%}")
            self._on_verified()
            self._on_verified, self._fingerprints = None, {}

    def _recompute(self) -> list[tuple[Tensor, int]]:
        """Return the tensors that the second run saves, and their versions at that moment."""
        collector = _Collector(len(self._saved))
        if self._kept is not None:
            self._kept.start_recomputation()
        try:
            with torch.enable_grad(), self._snapshot.rewound(self._name) as arguments:
                split = len(arguments) - len(self._keywords)
                kwargs = dict(zip(self._keywords, arguments[split:], strict=True))
                with ExitStack() as stack:
                    for context in self._autocast.contexts():
                        stack.enter_context(context)
                    try:
                        hooks = saved_tensors_hooks(collector.pack, collector.unpack)
                        self._call(hooks, arguments[:split], kwargs)
                    except Exception as error:
                        if collector.missing > 0:  # TorchScript turns `_Complete` into its own
                            error.add_note(f"While recomputing `{self._name}`. {_ADVICE}")
                            raise
            return collector.tensors
        finally:
            collector.tensors = []  # their graph holds the collector

    def _mismatch(self, how: str) -> RuntimeError:
        return RuntimeError(
            f"Recomputing `{self._name}` ({type(self._module).__name__}) did not repeat its "
            f"forward pass: {how}. Its gradients would be wrong. {_ADVICE}"
            + (" `verify=False` turns this check off." if "differs" in how else "")
        )


_ADVICE = (
    "The likely causes are a global, a thread-local or a context manager that has changed by the "
    "backward pass; an iterator or a random generator that the block reaches through a closure; "
    "and arguments that share memory and are changed in place. Pass such state as an argument, or "
    "exclude the block by listing only the others in `modules`."
)


def _keep(saved: Saved) -> None:
    if saved.tensor is not None:  # detached, because a result would keep its own graph alive
        saved.tensor = saved.tensor.detach()
