"""One call of a block: its forward pass now, and the same pass again when backward asks.

``torch.utils.checkpoint`` rests on the same hooks. It cannot show its saved tensors for
verification, nor keep them when a call turns out not to be repeatable.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from lightning_efficient._compat import torch_ops
from lightning_efficient._compat.fsdp_recompute import as_in_backward, parameter_tables
from lightning_efficient._shared.generators import Autocast
from lightning_efficient._shared.memory import is_out_of_memory
from lightning_efficient._shared.rewind import Record, Snapshot
from lightning_efficient._shared.tensors import is_freed, is_plain
from lightning_efficient._shared.write_history import HeldTensor, WriteHistory
from lightning_efficient.activations import verify
from lightning_efficient.activations.selective import KeptResults
from lightning_efficient.activations.verify import ADVICE, OnFailure, Samples

_CACHES = "transformers.cache_utils"

_kind = attrgetter("dtype", "device")


class _Nesting(threading.local):
    inside_block = False


nesting = _Nesting()


class _Complete(Exception):
    """Ends a recomputation as soon as backward has all that it needs."""


class _Collector:
    """The hooks of a second run, which ends when it has saved as many tensors as the first."""

    def __init__(self, count: int) -> None:
        self.saved: list[Tensor] = []
        self.versions: list[int] = []
        self._last = count - 1

    @torch_ops.hidden_from_compiler
    def pack(self, tensor: Tensor) -> int:
        index = len(self.saved)
        self.saved.append(tensor)
        self.versions.append(torch_ops.saved_version(tensor))
        if index == self._last:
            raise _Complete
        return index

    @torch_ops.hidden_from_compiler
    def unpack(self, index: int) -> Tensor:
        return self.saved[index]


class Recomputation:
    """Drops what a call saves for backward, and later rewinds the block to compute it again.

    Autograd holds only each saved tensor's position, and through the hooks, this object.

    Args:
        name: The block's name, for errors.
        module: The block.
        forward: Its own forward method.
        history: What its earlier calls have shown. This call adds to it.
        kept: The results that are not computed again.
        verifies: Whether to compare the values that the two runs save.
        units: The sharded modules inside the block. FSDP2 alone decides which weights they show.

    Attributes:
        on_failure: If it is set, a failed recomputation lets the backward pass go on with dummy
            tensors. Whoever hears of that must discard the gradients that follow.
    """

    on_failure: OnFailure | None = None

    def __init__(
        self,
        name: str,
        module: nn.Module,
        forward: Callable[..., Any],
        history: WriteHistory,
        kept: KeptResults | None,
        verifies: bool,
        units: Sequence[nn.Module] = (),
    ) -> None:
        self._name, self._module, self._forward, self._units = name, module, forward, units
        self._history, self._kept, self._verifies = history, kept, verifies
        self._saved: list[Any] = []  # of the latest run, with None for each that backward has read
        self._versions: list[int] = []
        self._undropped: dict[int, tuple[Tensor, int]] = {}
        self._operators: list[int] = []
        self._samples: Samples | None = None
        self._saved_parameters: dict[int, Tensor] = {}
        self._is_repeatable = False
        self._is_watchful = history.is_new
        self.met_torch_checkpoint = False
        """Whether the call ran inside ``torch.utils.checkpoint``, or the reverse."""

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the forward pass."""
        self._keywords = tuple(kwargs)
        arguments, tables = (*args, *kwargs.values()), parameter_tables(self._units)
        self._snapshot = Snapshot([self._module], arguments, self._history, leave_alone=tables)
        self._autocast = Autocast(self._snapshot.devices)
        try:
            # Its tensors stay until it ends: no more memory than the recomputation will need.
            output = self._run_first(args, kwargs)
            self._is_repeatable = self._snapshot.note_writes()
        finally:  # a result that stayed here would keep its own graph alive
            saved, self._saved = self._saved, [None] * len(self._saved)
            state = self._snapshot.shrink()
        if state or not self._is_repeatable:
            self._keep(saved, state)
        if not self._is_repeatable:  # it wrote to a tensor for the first time, so without a copy
            self._kept = None
            del self._snapshot
            return output
        for record in self._snapshot.argument_records:
            if issubclass(record.kind, getattr(sys.modules.get(_CACHES), "Cache", ())):
                _drop_other_layers(record)
        self._shapes = _shapes(saved)
        if self.on_failure is not None:
            self._kinds = list(map(_kind, saved))
        self._weight_versions = torch_ops.versions(self._snapshot.weights)
        if self._verifies and not verify.is_capturing():
            self._take_samples(saved, state)
        if self._kept is not None:
            self._kept.finish_forward(output)
        return output

    def _take_samples(self, saved: list[Tensor], state: set[int]) -> None:
        """Weights have negative keys: a second run must not write those that it does not rewind."""
        call, weights = self._history.calls, self._snapshot.weights
        turn = None if self._is_watchful else call
        tensors: dict[int, Tensor] = {}
        for index in verify.worth_comparing(saved, self._operators, self._undropped, turn):
            # A parameter need not be read if the second run saves the very same one.
            is_parameter = type(saved[index]) is nn.Parameter
            (self._saved_parameters if is_parameter else tensors)[index] = saved[index]
        for index in verify.worth_watching(weights, turn):
            if is_plain(weight := weights[index]) and id(weight.untyped_storage()) not in state:
                tensors[~index] = weight
        self._samples = Samples(tensors, call)
        verify.check_arrived()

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

    def _keep(self, saved: list[Tensor], state: set[int]) -> None:
        # Backward must see a later write to a buffer through `.data`, as it would unwrapped.
        for index, tensor in enumerate(saved):
            is_state = is_plain(tensor) and id(tensor.untyped_storage()) in state
            if is_state or not self._is_repeatable:
                self._undropped[index] = tensor.detach(), self._versions[index]

    @torch_ops.hidden_from_compiler
    def _pack(self, tensor: Tensor) -> Any:
        index = len(self._saved)
        self._saved.append(tensor)
        self._versions.append(torch_ops.saved_version(tensor))
        self._operators.append(torch_ops.autograd_node_number())
        if self._is_watchful:
            self.met_torch_checkpoint |= torch_ops.in_torch_checkpoint()
        return index

    @torch_ops.hidden_from_compiler
    def _unpack(self, index: Any) -> Tensor:
        if index in self._undropped:
            kept, version = self._undropped[index]
            if torch_ops.saved_version(kept) == version:
                return kept
        if self._saved[index] is None and self._is_repeatable:
            try:
                self._run_again()
            except Exception as error:
                if self.on_failure is None or is_out_of_memory(error):
                    raise
                self._use_dummies(error, self.on_failure)
        tensor: Tensor | None = self._saved[index]
        if tensor is None or torch_ops.saved_version(tensor) != self._versions[index]:
            raise RuntimeError(
                f"A tensor that `{self._name}` saved for the backward pass was changed in place. "
                "Make that change out of place."
            )
        if self._is_repeatable:  # whoever reads it a second time has it computed again
            self._saved[index] = None
        return tensor

    def _use_dummies(self, error: Exception, on_failure: OnFailure) -> None:
        """Zeros are valid as indices too. What is computed from them does not count."""
        on_failure(error, False)
        kinds = zip(self._shapes, self._kinds, strict=True)
        self._saved = [torch.zeros(x or (), dtype=dtype, device=at) for x, (dtype, at) in kinds]
        self._versions = torch_ops.versions(self._saved)

    @torch_ops.hidden_from_compiler
    def _run_again(self) -> None:
        if self._weight_versions != torch_ops.versions(self._snapshot.weights):
            raise RuntimeError(
                f"A parameter of {type(self._module).__name__} was changed in place between the "
                f"forward and the backward pass, so `{self._name}` cannot be recomputed. Step the "
                "optimizer after the last backward pass that uses this forward pass."
            )
        if self._is_watchful and not self._units and any(map(is_freed, self._snapshot.weights)):
            raise RuntimeError(
                f"`{self._name}` cannot be recomputed, because its weights are not in memory "
                "during its backward pass. Remove `set_unshard_in_backward(False)`, or leave the "
                "block out of `modules`."
            )
        collector = _Collector(len(self._saved))
        try:
            with as_in_backward(self._units):
                self._recompute(collector)
            self._compare(collector.saved)
            self._saved, self._versions = collector.saved, collector.versions
        finally:
            collector.saved = []  # their own graph holds the collector

    def _recompute(self, collector: _Collector) -> None:
        if self._kept is not None:
            self._kept.start_recomputation()
        with torch.enable_grad(), self._snapshot.rewound(self._name) as arguments:
            split = len(arguments) - len(self._keywords)
            kwargs = dict(zip(self._keywords, arguments[split:], strict=True))
            hooks = saved_tensors_hooks(collector.pack, collector.unpack)
            try:
                self._autocast.run(self._call, hooks, arguments[:split], kwargs)
            except Exception as error:
                # TorchScript turns `_Complete` into an error of its own.
                if len(collector.saved) < len(self._saved):
                    error.add_note(f"This happened while recomputing `{self._name}`. {ADVICE}")
                    raise

    def _compare(self, saved: list[Tensor]) -> None:
        block = f"`{self._name}` ({type(self._module).__name__})"
        if len(saved) != (count := len(self._saved)):
            raise verify.mismatch(block, f"it saved {len(saved)} tensors for backward, not {count}")
        if (shapes := _shapes(saved)) != self._shapes:
            now, before = next(p for p in zip(shapes, self._shapes, strict=True) if p[0] != p[1])
            raise verify.mismatch(block, f"it saved a tensor of {now}, not of {before}")
        if (first := self._samples) is not None:
            weights = self._snapshot.weights
            tensors = {key: weights[~key] if key < 0 else saved[key] for key in first.spacings}
            verify.compare(block, first, tensors, self.on_failure)
            for index, parameter in self._saved_parameters.items():
                if saved[index] is not parameter:
                    own = Samples({index: parameter}, first.call)
                    tensors = {key: saved[key] for key in own.spacings}
                    verify.compare(block, own, tensors, self.on_failure)


def _shapes(tensors: list[Tensor]) -> list[torch.Size | None]:
    try:
        return list(map(Tensor.size, tensors))
    except RuntimeError:  # a strided nested tensor has no size
        return [None if tensor.is_nested else tensor.shape for tensor in tensors]


def _drop_other_layers(cache: Record) -> None:
    """Of a Hugging Face key-value cache, a block needs its own layer and the others' shapes.

    Their contents would outweigh the block's input. A block that did read them would get meta
    tensors, and fail loudly.
    """
    if type(listed := cache.contents.get("layers")) is not Record or listed.kind is not list:
        return
    if not all(type(each) is Record for each in listed.contents.values()):
        return
    others, layers = [], cache.target().layers
    for layer, record in zip(layers, listed.contents.values(), strict=False):
        parts = {name: part for name, part in vars(layer).items() if isinstance(part, Tensor)}
        held = {name: record.contents.get(name) for name in parts}
        if all(_is_unchanged(held[name], part) for name, part in parts.items()):
            others.append(held.values())
    if len(others) < len(layers):
        for tensor in (tensor for layer in others for tensor in layer if tensor.value.ndim > 1):
            tensor.share(tensor.value.to("meta"))


def _is_unchanged(held: Any, tensor: Tensor) -> bool:
    if type(held) is not HeldTensor or not is_plain(tensor):
        return False
    if held.copied or not tensor.numel():
        return held.value.shape == tensor.shape and held.value.equal(tensor)
    return held.value.is_set_to(tensor) and held.version == torch_ops.version(tensor)
